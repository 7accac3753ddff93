import math

import format_oracles as oracles
import pytest
import torch
from op_inputs import BLOCK_SCALED, make_inputs
from tensors import (
    BF16,
    FP16,
    FP32,
    FP64,
    beside,
    dense,
    every_value_in_blocks,
    neighbours,
    random_fp32_blocks,
    sliced,
    uneven,
)
from verify import assert_same_bits, run, verify

import torch_blockops

ENCODINGS = ["e2m1", "int"]


def test_blocks_worked_from_the_definition(device):
    def encode(values, encoding):
        x = torch.tensor(values, device=device)
        return [t.tolist() for t in verify("quantize_block_scaled", (x, 16), dict(encoding=encoding))]

    assert encode([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0], "e2m1") == [[0x20, 0x42, 0x64, 0x76], [1.0]]
    assert encode([-0.0, -1e-3, -12.0], "e2m1") == [[0x88, 0x0F], [2.0]]
    assert encode([-6.0, -2.5, -0.5, -0.0, 0.5, 1.5, 5.5], "int") == [[0, 4, 6, 6, 6, 8, 12], [1.0]]
    assert encode([0.0] * 16 + [3.0], "int") == [[6] * 16 + [12], [torch.tensor(1e-12).item(), 0.5]]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_16_bit_value(dtype, encoding, device):
    verify("quantize_block_scaled", (every_value_in_blocks(dtype, 16).to(device), 16), dict(encoding=encoding))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_fp32_at_every_exponent_and_around_every_tie(encoding, device):
    # Multiplying by the scale's reciprocal lands on the other side of some of these.
    ties = torch.arange(6) + 0.5 if encoding == "int" else torch.tensor(oracles.midpoints(oracles.E2M1_VALUES))
    groups = [random_fp32_blocks(4080, 16)]
    for largest in [torch.finfo(FP32).max, 6e-12, 5e-12, *torch.logspace(-11, 38, 300).tolist()]:
        values = neighbours(ties * (torch.tensor(largest) / torch.tensor(6.0)).clamp(min=1e-12), 1)
        groups.append(beside(torch.cat([values, -values]), largest))
    verify("quantize_block_scaled", (torch.cat(groups).to(device), 16), dict(encoding=encoding))


@pytest.mark.usefixtures("dirty_allocations")
@pytest.mark.parametrize("block_size", [16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 2**16, 2**20, 2**40])
def test_every_block_size_with_a_partial_last_block(block_size, device):
    encoding = ENCODINGS[block_size.bit_length() % 2]
    count = 2**21 + 4099 if block_size == 2**20 else 2**17 + 4099
    for name in BLOCK_SCALED:
        verify(name, *make_inputs(name, device, (count,), block_size=block_size, encoding=encoding))


@pytest.mark.parametrize("block_size", [32, 1024, 2**15])
def test_the_largest_is_found_anywhere_in_a_block(block_size, device):
    places = torch.linspace(0, block_size - 1, 32).long()
    x = torch.rand(32, block_size).scatter(1, places[:, None], -6.0 * torch.arange(1, 33)[:, None])
    _, scales = torch_blockops.quantize_block_scaled(x.to(BF16).to(device), block_size)
    assert scales.tolist() == list(range(1, 33))


@pytest.mark.usefixtures("dirty_allocations")
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("shape", [(), (1,), (2,), (15,), (17,), (3, 11), (2, 3, 5, 7)])
def test_few_elements(shape, encoding, device):
    for name in BLOCK_SCALED:
        verify(name, *make_inputs(name, device, shape, encoding=encoding))


@pytest.mark.parametrize("width", [48, 40, 7])
@pytest.mark.parametrize("block_size", [32, 8192])
def test_blocks_run_across_the_rows_of_a_slice(width, block_size, device):
    verify("quantize_block_scaled", (sliced(uneven((3, 401, width), BF16, device)), block_size), {})


@pytest.mark.parametrize("block_size, encoding", [(32, "e2m1"), (1024, "int"), (8192, "e2m1")])
@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf, -math.inf])
def test_a_nonfinite_value_spoils_only_its_block(block_size, encoding, bad, device):
    x = uneven((3, block_size), BF16, device)
    x[1, -3] = bad
    data, scales = verify("quantize_block_scaled", (x, block_size), dict(encoding=encoding))
    assert (data.view(3, -1)[1] == (6 if encoding == "int" else 0)).all()
    decoded = torch_blockops.dequantize_block_scaled(data, scales, x.shape, block_size, encoding=encoding)
    assert decoded.isnan().sum(1).tolist() == [0, block_size, 0]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, FP64])
def test_decoder_on_every_code_and_exponent(encoding, dtype, device):
    codes = torch.arange(256) if encoding == "e2m1" else torch.arange(512) % 13
    data, scales = codes.to(torch.uint8).repeat(255), random_fp32_blocks(255, 16).flatten().abs()
    verify(
        "dequantize_block_scaled",
        (data.to(device), scales.to(device), [255, 512]),
        dict(encoding=encoding, dtype=dtype),
    )


def test_blocks_follow_the_logical_order(device):
    x = uneven((33, 35), BF16, device).T
    assert_same_bits(run("quantize_block_scaled", (x,), {}), run("quantize_block_scaled", (dense(x).flatten(),), {}))
