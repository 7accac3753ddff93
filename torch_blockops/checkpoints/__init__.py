"""Reads and writes Hugging Face checkpoints. `transformers` and `safetensors` are imported when one is opened."""
