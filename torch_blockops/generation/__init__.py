"""The loop that `generate` of a patched model runs on a GPU. `entry.py` is the way in, and `loop.py` the loop."""
