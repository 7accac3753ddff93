"""Changes whole models in place. Nothing here imports `transformers` until it meets one of its models."""
