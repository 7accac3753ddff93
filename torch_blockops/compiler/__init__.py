"""The `torch.compile` backend. It is imported on first use, because it imports Inductor."""
