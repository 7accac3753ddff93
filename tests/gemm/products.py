"""A random weight in each quantized format, with its value in fp64 on the same device."""

import torch
from op_inputs import quantized_weight
from tensors import BF16, E8M0, FP16, FP64, randn
from verify import assert_accurate, assert_same_bits

import torch_blockops

FOUR_BITS = ["nvfp4", "mxfp4"]
FP8 = ["fp8-block", "fp8-channel", "fp8-tensor"]
OPS = {"nvfp4": "nvfp4_linear", "mxfp4": "mxfp4_linear"} | dict.fromkeys(FP8, "fp8_weight_linear")
_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def random_weight(format, device, outputs, width):
    format, _, scaled_by = format.partition("-")
    return quantized_weight(format, device, outputs, width, scaled_by=scaled_by)


def decoded(format, data, scales, global_scale=1.0):
    if format in FOUR_BITS:
        table = torch.tensor(_E2M1 + [-value for value in _E2M1], dtype=FP64, device=data.device)
        values = table[torch.stack([data & 15, data >> 4], -1).int()].view(*scales.shape, -1)
        if scales.dtype in (E8M0, torch.uint8):
            powers = torch.tensor([2.0**each for each in range(-127, 128)] + [torch.nan], dtype=FP64)
            factors = powers.to(data.device)[scales.view(torch.uint8).int()]
        else:
            factors = scales.float().double() * global_scale
        return (values * factors[..., None]).flatten(1)
    if format == "fp8-block":
        scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(data), : data.shape[1]]
    return data.float().double() * scales.double()


def most_exact_rows(format, width):
    """With more, a GPU rounds the weight and the bias to x's dtype for cuBLAS."""
    from cute_kernels.runtime import device

    if format in FP8:
        return 32 if width % 8 == 0 else 0
    return torch.inf if device.architecture(0).is_hopper and width % 64 == 0 else 96


class Product:
    def __init__(self, format, device, outputs, width, dtype=BF16, has_bias=True):
        self.format, self.device, self.width, self.dtype = format, device, width, dtype
        self.weight = random_weight(format, device, outputs, width)
        self.bias = randn(outputs, dtype, device) if has_bias else None

    def x(self, rows):
        return torch.randn(rows, self.width, device=self.device).to(self.dtype)

    def __call__(self, x):
        return getattr(torch_blockops, OPS[self.format])(x, *self.weight, self.bias)

    def checked(self, x):
        """The result, once it has come twice and is within one rounding of fp64, but for the error of an fp32 sum."""
        y, weight, rows = self(x), decoded(self.format, *self.weight), x.double()
        bias = torch.zeros((), device=x.device) if self.bias is None else self.bias.double()
        error = 1e-6
        if x.is_cuda and len(x) > most_exact_rows(self.format, self.width):
            error += torch.finfo(x.dtype).eps / 2
        assert y.dtype == x.dtype
        assert_accurate(y, rows @ weight.T + bias, slack=error * (rows.abs() @ weight.abs().T + bias.abs()).cpu())
        assert_same_bits(self(x), y)
        return y


def columns(function, width, rows, dtype, device):
    """The weight as the product sees it."""
    return torch.cat([function(x) for x in torch.eye(width, dtype=dtype, device=device).split(rows)]).T.cpu()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check_every_mxfp4_code(width, rows, dtype, device, most_other_scale=140):
    """Row `16 * scale + code` has that code once, among zeros. The blocks around it have other scales."""
    index = torch.arange(4096)
    places, codes = index * 37 % width, torch.zeros(4096, width, dtype=torch.uint8)
    scales = torch.randint(110, most_other_scale, (4096, width // 32), dtype=torch.uint8)
    codes[index, places], scales[index, places // 32] = (index % 16).byte(), (index // 16).byte()
    weight = codes[:, 0::2] | codes[:, 1::2] << 4, scales
    expected, on_device = decoded("mxfp4", *weight).to(dtype), [each.to(device) for each in weight]
    actual = columns(lambda x: torch_blockops.mxfp4_linear(x, *on_device), width, rows, dtype, device)
    exponents = index // 16 - 127
    in_range = (exponents >= -24) & (exponents <= 15) if dtype == FP16 else exponents < 128
    assert_equal(actual[index, places][in_range], expected[index, places][in_range])
    # Beside a value that overflows, zero times infinity is NaN.
    finite = in_range & expected.isfinite().all(1)
    assert_equal(actual[finite], expected[finite])
    assert actual[exponents == 128].isnan().all()
