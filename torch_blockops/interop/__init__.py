"""Importing this teaches autocast, `torch.vmap`, DTensor and Inductor about the ops, and PEFT about the layers."""

from torch_blockops.interop import autocast, batching  # noqa: F401
from torch_blockops.interop.import_hook import import_after

# These take far longer to import than this whole library, and some builds of PyTorch lack DTensor.
import_after("torch._inductor.graph", "torch_blockops.interop.inductor")
import_after("torch.distributed.tensor", "torch_blockops.interop.sharding")
import_after("peft", "torch_blockops.interop.peft")
