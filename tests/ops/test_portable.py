"""GPUs without FP8 conversion or overlapping launches take other code. Here it runs on the GPU at hand."""

import pytest
import torch
from ampere import as_on_ampere
from samples import BACKWARD_OPS, KERNEL_OPS, SAMPLES
from tensors import every_code_under_every_scale
from verify import assert_same_bits, run

import torch_blockops

pytestmark = pytest.mark.gpu
pytest.importorskip("cutlass")


def on_ampere(function):
    with as_on_ampere():
        return function()


@pytest.mark.parametrize("name", [*KERNEL_OPS, *BACKWARD_OPS])
def test_every_op_keeps_its_bits(name):
    def results():
        return run(name, *SAMPLES[name][0].make("cuda"))

    assert_same_bits(on_ampere(results), results())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "quantize",
    [
        torch_blockops.quantize_fp8,
        lambda x: torch_blockops.quantize_fp8(x, dtype=torch.float8_e5m2, scale_format="pow2"),
        torch_blockops.quantize_mxfp8,
        torch_blockops.quantize_mxfp4,
        torch_blockops.quantize_block_scaled,
        lambda x: torch_blockops.quantize_nvfp4(x, torch.tensor(0.37, device=x.device)),
    ],
    ids=["e4m3", "e5m2", "mxfp8", "mxfp4", "block_scaled", "nvfp4"],
)
def test_every_value_is_encoded_as_on_the_cpu(quantize, dtype):
    patterns = torch.arange(2**16).to(torch.int16)
    # In order, a block's values are close. With a stride they span several binades, down to the subnormal codes.
    orders = [patterns.view(-1, 128, stride).mT.reshape(-1, 128) for stride in (1, 16, 128)]
    x = torch.cat(orders).view(dtype)
    assert_same_bits([t.cpu() for t in on_ampere(lambda: quantize(x.cuda()))], quantize(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_scale_is_decoded_as_on_the_cpu(dtype):
    args = torch.eye(256, dtype=dtype)[:90], *every_code_under_every_scale(256), torch.tensor(0.5)
    y = on_ampere(lambda: torch_blockops.nvfp4_linear(*(t.cuda() for t in args)))
    torch.testing.assert_close(y.cpu(), torch_blockops.nvfp4_linear(*args), rtol=0, atol=0, equal_nan=True)
