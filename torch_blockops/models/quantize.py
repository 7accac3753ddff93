"""The names that pickles of release 0.1.0 look for here. The code is in `torch_blockops.quantization`."""

from torch_blockops.quantization.quantize import quantize as quantize


def _warn_of_partial_blocks(*_: object) -> None:
    """A hook of FP8 models' state dicts. It has nothing left to do, since `save_pretrained` gives its warning."""
