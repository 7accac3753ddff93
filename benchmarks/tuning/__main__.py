"""Search for the fastest tunings on a Hopper GPU, and print them.

layer:nvfp4:1:640    a layer's five launches in a row: the weights, the batch and the keys
products:nvfp4:64    each of a layer's unfused products by itself: the weights and the rows
head:bf16:1          the head, with the final norm
attention:16:2048    attention by itself: the batch and the keys
"""

import argparse

import torch
from torch import Tensor

from benchmarks.timing import set_count
from benchmarks.tuning.launches import HEAD_DIM, HIDDEN, KV_HEADS, VOCABULARY, Attention, Product, products
from benchmarks.tuning.search import Search

# With fewer, the KV cache stays in L2, and the search favours whatever keeps it there.
_LAYERS = 32
# Enough of the smallest NVFP4 weight to overflow L2 several times.
_COPIES = 16


def _rows(count: int, width: int) -> Tensor:
    return torch.randn(count, width, dtype=torch.bfloat16, device="cuda")


def _alone(search: Search, title: str, launch: Product | Attention, rows: int, copies: int) -> None:
    x = _rows(rows, launch.width)
    search(title, {title: launch}, lambda: [launch(copy, x, x) for copy in range(copies)][-1], copies)


def _layer(search: Search, title: str, weights: str, batch: int, keys: int) -> None:
    launches, first = products(weights, _LAYERS, fused=True), _rows(batch, HIDDEN)
    (qkv, out, gate_up, down), attend = launches.values(), Attention(_LAYERS, batch, keys)

    def work() -> Tensor:
        x = first
        for copy in range(_LAYERS):
            x = out(copy, attend(copy, qkv(copy, x, x), x), x)
            x = down(copy, gate_up(copy, x, x), x)
        return x

    search(title, {**launches, "attention": attend}, work, _LAYERS)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.tuning", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+")
    kinds = ["tile", "pacing", "tile", "pacing"]
    parser.add_argument("--steps", nargs="+", default=kinds, choices=set(kinds), help="what to vary, in order")
    options = parser.parse_args()
    search = Search(options.steps)
    for case in options.cases:
        match case.split(":"):
            case ["layer", weights, batch, keys]:
                _layer(search, case, weights, int(batch), int(keys))
            case ["products", weights, rows]:
                for name, product in products(weights, _COPIES, fused=False).items():
                    _alone(search, f"{case} {name}", product, int(rows), _COPIES)
            case ["head", weights, rows]:
                _alone(search, case, Product(weights, 2, HIDDEN, [VOCABULARY], "norm"), int(rows), 2)
            case ["attention", batch, keys]:
                copies = set_count(int(batch) * int(keys) * KV_HEADS * HEAD_DIM * 4)
                _alone(search, case, Attention(copies, int(batch), int(keys)), int(batch), copies)
            case _:
                parser.error(f"{case} is none of the kinds of case that --help lists")


if __name__ == "__main__":
    main()
