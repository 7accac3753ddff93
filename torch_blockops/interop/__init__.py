"""Importing this package teaches autocast, `torch.vmap` and DTensor about the ops."""

from torch_blockops.interop import autocast, batching  # noqa: F401
from torch_blockops.interop.import_hook import import_after

# DTensor takes far longer to import than this whole library, and some builds of PyTorch lack it.
import_after("torch.distributed.tensor", "torch_blockops.interop.sharding")
