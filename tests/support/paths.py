"""Shapes that between them reach every path of the kernels that reduce, as `(shape, dtype, options)`."""

import itertools

import torch
from tensors import (
    BF16,
    FP16,
    FP32,
    channels_last,
    cropped,
    cropped_channels_last,
    every_other,
    gapped,
    misaligned,
    misaligned_channels_last,
    odd_stride,
    permuted,
    sliced,
    sliced_channels_last,
    transposed,
)

POOL_PATHS = {
    "one-value": ((5, 7, 1, 1), FP32, {}),
    "7x7": ((3, 37, 7, 7), BF16, {}),
    "8x8": ((3, 37, 8, 8), FP16, {}),
    "misaligned": ((3, 5, 3, 11, 13), FP32, dict(layout=misaligned)),
    "56x56": ((3, 67, 56, 56), BF16, {}),
    "many-long": ((3, 201, 8191), FP16, {}),
    "few-long": ((1, 3, 701, 503), BF16, {}),
    "one-long": ((1, 1, 2**21 + 3), FP32, dict(layout=misaligned)),
    "many-7x7": ((43, 1001, 7, 7), BF16, {}),
    "many-8x8": ((33, 1001, 8, 8), BF16, {}),
    "many-13x13": ((13, 1001, 13, 13), FP16, {}),
    "many-14x14": ((11, 1001, 14, 14), BF16, {}),
    "many-of-3": ((701, 1001, 3), FP32, {}),
    "many-misaligned": ((43, 1001, 7, 7), BF16, dict(layout=misaligned)),
    "3-channels": ((5, 3, 9, 11), BF16, dict(layout=channels_last)),
    "20-channels": ((5, 20, 3, 4, 5), FP16, dict(layout=channels_last)),
    "2048-channels": ((23, 2048, 7, 7), BF16, dict(layout=channels_last)),
    "odd-channels": ((3, 301, 37), FP32, dict(layout=misaligned_channels_last)),
    "long-channels": ((2, 72, 131, 127), BF16, dict(layout=channels_last)),
    "folded-channels": ((2, 3, 640, 576), BF16, dict(layout=channels_last)),
    "folded-ragged": ((3, 3, 701, 503), FP32, dict(layout=channels_last)),
    "folded-many": ((524, 1001, 2, 2), BF16, dict(layout=channels_last)),
    "wide-strips": ((67, 1000, 14, 14), BF16, dict(layout=channels_last)),
    "tall-strips": ((129, 68, 47, 45), FP32, dict(layout=channels_last)),
    "tall-narrow": ((257, 24, 47, 45), BF16, dict(layout=channels_last)),
    "cropped": ((3, 5, 9, 11), BF16, dict(layout=cropped)),
    "cropped-long": ((1, 2, 301, 520), FP32, dict(layout=sliced)),
    "gapped": ((3, 5, 136), FP16, dict(layout=gapped)),
    "cropped-channels": ((3, 20, 9, 11), FP32, dict(layout=cropped_channels_last)),
    "sliced-channels": ((2, 24, 131, 127), BF16, dict(layout=sliced_channels_last)),
    "one-channel": ((3, 1, 9, 1, 11), BF16, dict(layout=channels_last)),
    "one-strided-channel": ((3, 1, 301), FP16, dict(layout=every_other)),
    "copied": ((3, 37, 7, 7), BF16, dict(layout=every_other)),
    "transposed": ((3, 5, 9, 11), BF16, dict(layout=transposed)),
    "permuted": ((3, 5, 2, 3, 7), BF16, dict(layout=permuted)),
}

NORMALIZE_PATHS = {
    "width-1": ((301, 1), FP32, {}),
    "narrow": ((301, 127), BF16, dict(layout=misaligned)),
    "many-narrow": ((16411, 128), BF16, {}),
    "width-257": ((37, 257), FP32, dict(layout=odd_stride)),
    "width-776": ((3, 5, 776), FP16, dict(layout=gapped)),
    "width-4096": ((515, 4096), BF16, {}),
    "width-4104": ((3, 4104), FP32, {}),
    "wide": ((2, 20001), FP16, dict(layout=misaligned)),
    "inner-3": ((5, 3, 9, 11), FP32, dict(dim=1)),
    "inner-512": ((3, 512, 37, 40), BF16, dict(dim=1)),
    "inner-1001": ((2, 1001, 7), FP32, dict(dim=-2, layout=misaligned)),
    "inner-sliced": ((3, 5, 301, 24), FP16, dict(dim=2, layout=sliced)),
    "inner-cropped": ((3, 37, 5, 9), BF16, dict(dim=1, layout=cropped)),
    "inner-looped": ((257, 2051, 8), BF16, dict(dim=1)),
    "inner-split-wide": ((2, 2051, 136), FP16, dict(dim=1)),
    "inner-split": ((20001, 13), FP32, dict(dim=0)),
    "inner-of-1": ((5, 72, 1, 1), BF16, dict(dim=1)),
    "inner-channels-last": ((3, 72, 5, 7), BF16, dict(dim=1, layout=channels_last)),
}

# With `residual`, x has that dtype and there is a gradient of h.
NORM_BACKWARD_PATHS = {
    "width-1": ((301, 1), FP32, {}),
    "narrow": ((301, 127), BF16, dict(layout=misaligned)),
    "many-narrow": ((70001, 72), FP16, dict(weight=FP32, residual=None)),
    "one-row": ((2880,), BF16, dict(weight=FP16, weight_offset=1.0)),
    "gapped": ((3, 87, 776), BF16, dict(residual=FP32, layout=gapped)),
    "many-rows": ((2503, 4096), BF16, dict(weight=FP32, residual=None)),
    "many-odd-rows": ((2503, 1001), FP32, dict(weight=BF16, eps=0.5)),
    "no-weight": ((2503, 1032), FP16, dict(weight=None, residual=FP32)),
    "frozen-weight": ((37, 4099), BF16, dict(weight_needs_grad=False, layout=odd_stride)),
    "width-14336": ((141, 14336), BF16, {}),
    "width-16384": ((141, 16384), BF16, dict(residual=FP32)),
    "two-passes": ((141, 16392), BF16, dict(weight=FP32, weight_offset=1.0)),
    "two-ragged-passes": ((141, 20001), FP32, dict(residual=None, layout=misaligned)),
}

QK_NORM_ROPE_PATHS = {
    "64": ((3, 5, 7, 64), FP16, dict(k_heads=3, positions=None, table=FP16)),
    "128": ((301, 7, 128), BF16, dict(k_heads=1, layout=sliced)),
    "256": ((3, 3, 7, 256), BF16, dict(weight=FP32, weight_offset=1.0, eps=1e-3)),
    "128-fp32": ((3, 5, 7, 128), FP32, dict(k_weight=BF16, layout=permuted)),
    "128-misaligned": ((3, 5, 7, 128), BF16, dict(layout=misaligned)),
    "128-interleaved": ((3, 5, 7, 128), BF16, dict(interleaved=True, positions=torch.int32)),
    "128-partial": ((3, 5, 7, 128), BF16, dict(pairs=32, layout=gapped)),
    "80-partial": ((3, 5, 7, 80), FP32, dict(k_heads=1, pairs=10)),
    "96": ((301, 3, 96), BF16, dict(k_heads=0)),
    "odd": ((3, 5, 7, 35), FP16, dict(pairs=9, layout=misaligned)),
    "odd-interleaved": ((3, 5, 7, 35), FP32, dict(pairs=17, interleaved=True)),
    "2": ((301, 3, 2), BF16, {}),
    "1024": ((7, 3, 1024), FP32, {}),
    "unfused": ((2, 3, 5, 1032), BF16, dict(layout=permuted)),
    "many-128": ((3, 7, 1391, 128), BF16, dict(k_heads=3, weight=FP32, layout=permuted)),
    "many-heads": ((521, 32, 128), BF16, dict(k_heads=8)),
    "many-96": ((547, 32, 96), BF16, dict(k_heads=8)),
    "many-768": ((347, 4, 768), FP32, dict(k_heads=4)),
    "many-80": ((5501, 5, 80), FP16, dict(pairs=20, weight=FP32)),
}


def _in_turns(formats, paths):
    return [(format, *path) for format, path in zip(itertools.cycle(formats), paths)]


def _by_width_and_rows(table):
    return [(rows, width, each) for width, choices in table.items() for rows, all_ in choices.items() for each in all_]


def _with_rows(outputs):
    return zip(outputs, itertools.cycle((1, 3, 7, 13)))


# On 132 multiprocessors these take every tile of the products, as `(format, rows, K, N)`. Formats of one size share
# tiles, and take turns. K is long enough for every stage to be used again. If it is no multiple of 64, threads copy.
_FOUR_BITS, _FP8 = ("nvfp4", "mxfp4"), ("fp8-block", "fp8-channel", "fp8-block", "fp8-tensor")
_FOUR_BIT_SIZES = {
    5376: {
        1: (22404, 37),
        3: (22401, 36),
        7: (22404, 6401, 4804, 3201, 20),
        13: (22401, 6404, 4801, 3204, 21),
        29: (25604, 12801, 6404, 4801, 3204, 21),
        61: (3204,),
        125: (6404,),
        381: (4301,),
    },
    12544: {7: (3201,), 13: (3204,)},
    2848: {1: (6401, 20), 13: (12804, 37), 93: (4301, 36)},
}
_FP8_SIZES = {
    5376: {1: (6404,), 3: (37,), 7: (22404, 4801, 3204, 21), 13: (22401, 4804, 3201, 20), 29: (22404, 4801, 3204, 21)},
    2848: {1: (6401,), 13: (36,), 29: (4301,)},
}
PRODUCT_PATHS = [
    *_in_turns(_FOUR_BITS, _by_width_and_rows(_FOUR_BIT_SIZES)),
    *_in_turns(_FP8, _by_width_and_rows(_FP8_SIZES)),
]
# These take every shape of a spread tile, as `(format, N, rows)`.
SPREAD_PATHS = [
    *_in_turns(
        _FOUR_BITS, _with_rows((2008, 4104, 6152, 8200, 12296, 14344, 18952, 28680, 16392, 37896, 57352, 30728))
    ),
    *_in_turns(_FP8, _with_rows((2008, 4104, 6152, 8200, 12296, 14344, 18952, 28680, 30728))),
    *_in_turns(["plain"], _with_rows((2008, 4104, 6152, 8200, 20008))),
]
