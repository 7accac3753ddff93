"""The choice of each token's experts, and their weights, from a router's logits."""

from cute_kernels.routing.plan import launch, takes

__all__ = ["launch", "takes"]
