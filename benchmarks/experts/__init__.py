"""Mixtures of experts with random weights at real sizes: one layer beside its peers, and `generate`."""
