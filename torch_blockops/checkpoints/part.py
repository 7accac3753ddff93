"""The part of a quantized module that one process holds."""

from dataclasses import dataclass

from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.quantization.formats import Format
from torch_blockops.reference.blocks import ceil_div


@dataclass(frozen=True)
class Part:
    """Chunk `index` of `count`, along the outputs (0) or inputs (1) of a layer, or along the experts (0)."""

    dim: int = 0
    index: int = 0
    count: int = 1

    def of(self, size: int) -> range:
        """As DTensor splits, so the last chunk may be shorter."""
        step = ceil_div(size, self.count)
        return range(size)[self.index * step : (self.index + 1) * step]

    def check(self, name: str, format: Format, shape: tuple[int, ...]) -> None:
        """The answer is the same in every process, so that none goes on alone."""
        size, block = shape[self.dim], format.block[self.dim] or 1
        step = ceil_div(size, self.count)
        if self.count > 1 and (step % block or step * (self.count - 1) >= size):
            raise ValueError(
                f"blockops.load: {name} cannot be split {self.count} ways, since its {size} "
                f"{('outputs', 'inputs')[self.dim]} would not give each process whole {format.name} blocks of {block}"
            )

    def cut(self, layer: QuantizedLinear, format: Format) -> None:
        """Leave views of this part in the layer's buffers. Its `in_features` and `out_features` stay the whole's."""
        kept = self.of((layer.out_features, layer.in_features)[self.dim])
        codes, scales = layer._weight_buffers[:2]
        values_per_code = 2 if self.dim == 1 and codes == "weight_packed" else 1
        for name, step in ((codes, values_per_code), (scales, format.block[self.dim])):
            if step:
                start, stop = kept.start // step, ceil_div(kept.stop, step)
                layer.register_buffer(name, layer.get_buffer(name).narrow(self.dim, start, stop - start))


WHOLE = Part()
