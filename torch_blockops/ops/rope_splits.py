"""The parallelism of the ops that rotate q and k: by heads, by sequences or by tokens."""

from collections.abc import Iterator, Sequence

from torch_blockops.ops.parallelism import SUM, Arguments, Parallelism, Split, Units


class HeadsOrTokens(Parallelism):
    """The outputs are like q and k. Any further two are sums over their heads and tokens, as weights' gradients are."""

    def __init__(self, like_q: Sequence[str] = ("q",), like_k: Sequence[str] = ("k",)) -> None:
        self.tensors = {"q": like_q, "k": like_k}

    def splits(self, call: Arguments) -> Iterator[Split]:
        def split(sides: str, dim: int, by_token: dict[str, int], units: Units = ()) -> Split:
            heads = {name: dim for side in sides for name in self.tensors[side]}
            outputs = [cut if side in sides else None for cut in (dim, SUM) for side in "qk"]
            return Split(heads | by_token, tuple(outputs[: call.output_count]), units)

        # With fewer key heads than ranks, the keys stay whole.
        yield from (split(sides, 1, {}) for sides in ("qk", "q", "k"))

        sources = ("positions",) if "positions" in call.tensors else ("cos", "sin")
        tokens = call["positions"].shape if "positions" in call.tensors else call["cos"].shape[:-1]
        if len(call.shape) == 3:
            yield split("qk", 0, dict.fromkeys(sources, 0))
            return
        batch, _, length, _ = call.shape
        if len(tokens) == 1 and tokens[0] != length:
            yield split("qk", 0, {"positions": 0}, ((batch, 1),))
            return
        yield split("qk", 0, dict.fromkeys(sources, 0) if len(tokens) == 2 and tokens[0] == batch else {})
        yield split("qk", 2, dict.fromkeys(sources, len(tokens) - 1))
