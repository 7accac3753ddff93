"""Chooses a model's layers and quantizes them, for `quantize` and for the command."""
