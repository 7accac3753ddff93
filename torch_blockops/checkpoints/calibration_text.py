"""The tokens on which the command calibrates: those of a file, or else some that the model writes."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_blockops.calibration.fit import FEWEST_TOKENS
from torch_blockops.calibration.text import read_documents, token_batches
from torch_blockops.calibration.writing import written_batches
from torch_blockops.checkpoints.load import load
from torch_blockops.checkpoints.tokenizing import read_tokenizer, start_tokens, window_length
from torch_blockops.models.patch import patch

TOKENS_READ, TOKENS_WRITTEN, _WINDOW = 128 * 2048, 16384, 2048
_BYTES_IN_NVFP4 = 4.5 / 8
_MEMINFO = Path("/proc/meminfo")


class CalibrationText:
    """It reads the file at once, so that a bad one is refused before any work."""

    def __init__(self, file: Path | None, tokens: int | None) -> None:
        self._file, self._documents = file, None if file is None else read_documents(file)
        self._tokens = tokens or (TOKENS_WRITTEN if file is None else TOKENS_READ)

    def batches(
        self, skeleton: Any, folder: Path, rounded_copy: Callable[[], Path], device: torch.device
    ) -> list[Tensor]:
        """`rounded_copy` writes the model in NVFP4, and returns its folder."""
        tokenizer, config = read_tokenizer(folder), skeleton.config.get_text_config()
        length = window_length(_WINDOW, config)
        if self._documents is not None:
            batches = token_batches(self._documents, tokenizer, self._tokens, length)
            if (count := sum(map(torch.numel, batches))) < FEWEST_TOKENS:
                raise ValueError(f"{self._file} gives {count} tokens, but calibration needs at least {FEWEST_TOKENS}")
            return batches
        if not skeleton.can_generate() or skeleton.config.is_encoder_decoder:
            raise ValueError(f"{type(skeleton).__name__} cannot write its own text; give --calibrate a file")
        too_large = ValueError(f"a 4-bit copy that writes text does not fit on {device}; give --calibrate a file")
        if skeleton.num_parameters() * _BYTES_IN_NVFP4 > _memory_of(device):
            raise too_large
        try:
            writer = load(rounded_copy(), device=device, dtype=torch.float32 if device.type == "cpu" else None)
            # A family that it does not know keeps the stock loop.
            with suppress(ValueError):
                patch(writer)
            vocabulary = min(len(tokenizer), config.vocab_size)
            return written_batches(writer, start_tokens(tokenizer), vocabulary, self._tokens, length)
        except torch.OutOfMemoryError:
            raise too_large from None


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    # Unlike the count of free pages, this includes the file cache, which a checkpoint that was just read fills.
    if _MEMINFO.exists() and (available := re.search(r"MemAvailable:\s*(\d+) kB", _MEMINFO.read_text())):
        return int(available[1]) * 1024
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
