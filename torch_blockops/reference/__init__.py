"""The operators in plain PyTorch: their specification, their CPU path and their gradients.

Float ops go through fp64, because ATen's fp32 `mean` and `silu` give bits that depend on where an element lies.
"""
