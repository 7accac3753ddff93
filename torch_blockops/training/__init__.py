"""The loss without logits, and linear layers that train in FP8."""
