"""Calibrates a checkpoint with one block in memory. The fitted layers wait in a folder until their shard is written."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_blockops.calibration.batches import checked_batches
from torch_blockops.calibration.calibrate import calibrate
from torch_blockops.calibration.stages import find_blocks
from torch_blockops.calibration.streaming import StreamedModel
from torch_blockops.checkpoints.shards import Shards
from torch_blockops.checkpoints.source import Source
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.quantization.layer_choice import Choice
from torch_blockops.quantization.layer_quantizer import LayerQuantizer


class FittedLayers:
    def __init__(self, folder: Path, quantizer: LayerQuantizer) -> None:
        self._folder, self._quantizer = folder, quantizer

    def fit(
        self, skeleton: Any, source: Source, shards: Shards, choice: Choice, ids: list[Tensor], device: torch.device
    ) -> dict[str, str]:
        """Return those that had to be rounded plainly, each with the reason."""
        batches, blocks = checked_batches(skeleton, ids), find_blocks(skeleton, choice.modules.values())
        names = [name for name, module in skeleton.named_modules() if module in blocks]
        # Many CPUs are slow in 16 bits.
        is_narrow = device.type != "cpu" and skeleton.config.dtype in (torch.bfloat16, torch.float16)
        streamed = StreamedModel(
            skeleton, source, shards, names, skeleton.config.dtype if is_narrow else torch.float32, device
        )
        modules = {name: streamed.model.get_submodule(name) for name in choice.modules}
        return calibrate(streamed.model, modules, batches, self._quantizer, self._keep, device, streamed.holding)

    def layer(self, name: str, linear: torch.nn.Linear) -> QuantizedLinear:
        from safetensors.torch import load_file

        layer = self._quantizer.format_of(name).layer(linear.in_features, linear.out_features, False, "meta", None)
        layer.load_state_dict(load_file(self._folder / name), assign=True)
        return layer

    def _keep(self, name: str, layer: QuantizedLinear) -> None:
        from safetensors.torch import save

        (self._folder / name).write_bytes(save({key: buffer.cpu() for key, buffer in layer.named_buffers()}))
