"""`fused_linear` against fp64: each value within a bound, and all together as near as the unfused ops come."""

import math
from dataclasses import dataclass, replace

import oracles
import pytest
import torch
import torch.nn.functional as F
from ampere import as_on_ampere
from pairwise import as_params, pairwise
from paths import SPREAD_PATHS
from products import FP8, decoded, most_exact_rows, random_weight
from tensors import BF16, E4M3, FP16, FP32, every_other, misaligned, odd_stride, sliced
from verify import assert_same_bits

from torch_blockops import fused_linear

STEEPEST_ACTIVATION = 1.13
# Two ways to round equally often differ by chance. One more rounding of a plain product would cost 1.41.
CHANCE = 1.2


@pytest.fixture(autouse=True)
def cublas_sums_in_fp32():
    matmul = torch.backends.cuda.matmul
    before = matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction
    matmul.allow_bf16_reduced_precision_reduction = matmul.allow_fp16_reduced_precision_reduction = False
    yield
    matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction = before


@dataclass(frozen=True)
class Wiring:
    width: int
    outputs: tuple[int, ...]
    weights: str = "nvfp4"
    dtype: torch.dtype = BF16
    activation: str | None = None
    norm: str | None = None
    bias: str | None = None
    residual: bool = False


# Tests share these so that they share kernels.
QKV = Wiring(1024, (256, 72, 41), norm="norm", bias="bias", residual=True)
GATED = Wiring(576, (200, 200), "plain", FP16, "swiglu", "offset_fp32_norm")


class Layer:
    """Random weights whose products have a deviation near 1, where the activations bend."""

    def __init__(self, wiring, device):
        self.wiring, self.device, self.is_nvfp4 = wiring, device, wiring.weights.endswith("nvfp4")
        self.weights, self.exact_weights = [], []
        self.options = {"scales": [], "global_scales": [], "activation": wiring.activation}
        add = self._add_plain if wiring.weights == "plain" else self._add_nvfp4 if self.is_nvfp4 else self._add_scaled
        for outputs, size in zip(wiring.outputs, (1.3, 0.7, 2.1), strict=False):
            add(outputs, size / math.sqrt(wiring.width))
        if wiring.bias:
            dtype = FP32 if wiring.bias == "fp32_bias" else wiring.dtype
            self.options["biases"] = [self._randn(outputs).to(dtype) for outputs in wiring.outputs]
        if wiring.norm:
            offset, dtype = (1.0, FP32) if wiring.norm == "offset_fp32_norm" else (0.0, wiring.dtype)
            weight = (1 + self._randn(wiring.width) / 4 - offset).to(dtype)
            self.options |= {"norm_weight": weight, "eps": 0.01, "weight_offset": offset}

    def _randn(self, *shape):
        return torch.randn(shape, device=self.device)

    def _add_plain(self, outputs, size):
        self.weights.append((self._randn(outputs, self.wiring.width) * size).to(self.wiring.dtype))
        self.exact_weights.append(self.weights[-1].double())

    def _add_nvfp4(self, outputs, size):
        width, inverse = self.wiring.width, self.wiring.weights == "inverse_nvfp4"
        data = torch.randint(0, 256, (outputs, width // 2), dtype=torch.uint8, device=self.device)
        scales = torch.randint(0x60, 0x7F, (outputs, width // 16), dtype=torch.uint8, device=self.device).view(E4M3)
        stored = torch.tensor(600 / size if inverse else size / 600, device=self.device)
        self.exact_weights.append(decoded("nvfp4", data, scales, 1 / stored.double() if inverse else stored.double()))
        self.weights.append(data)
        self.options["scales"].append(scales)
        self.options["global_scales"].append(stored)
        self.options["inverse_global_scale"] = inverse

    def _add_scaled(self, outputs, size):
        format = self.wiring.weights
        data, scales = random_weight(format, self.device, outputs, self.wiring.width)
        factor = size / decoded(format, data, scales).std().item()
        scales = scales * factor if format in FP8 else (scales.view(torch.uint8) + round(math.log2(factor)) % 256)
        self.exact_weights.append(decoded(format, data, scales))
        self.weights.append(data)
        self.options["scales"].append(scales)

    def inputs(self, rows):
        """x and the residual. Rows differ in size, so that a norm by another row's statistic shows."""
        wiring = self.wiring
        sizes = (torch.rand(rows, 1, device=self.device) * 2 - 1).mul(4 if wiring.norm else 1).exp2()
        outputs = wiring.outputs[0] if wiring.activation else sum(wiring.outputs)
        residual = self._randn(rows, outputs).to(wiring.dtype) if wiring.residual else None
        return (self._randn(rows, wiring.width) * sizes).to(wiring.dtype), residual

    def __call__(self, x, residual):
        return fused_linear(x, self.weights, residual=residual, **self.options)

    def _normalized(self, x):
        options = self.options
        if not self.wiring.norm:
            return x.double()
        return oracles.rms_norm(x, options["norm_weight"], options["eps"], weight_offset=options["weight_offset"])

    def _biases(self):
        return [bias.double() for bias in self.options.get("biases", [])] or [torch.zeros(())] * len(self.weights)

    def in_fp64(self, x, residual, stored=lambda t: t, converted=lambda t: t):
        """`stored` meets what each unfused op returns, and `converted` the weights and biases."""
        x, activation = stored(self._normalized(x)), self.wiring.activation
        matrices = zip(self.exact_weights, self._biases(), strict=True)
        products = [stored(x @ converted(weight).T + converted(bias)) for weight, bias in matrices]
        y = stored(getattr(oracles, activation)(*products)) if activation else torch.cat(products, -1)
        return y if residual is None else stored(y + residual)

    def rounded_like_the_unfused_ops(self, x, residual, rows):
        """The best that they could return. It compiles none of their kernels."""

        def rounded(t):
            return t.to(x.dtype).double()

        format = self.wiring.weights
        if format == "plain" or (x.is_cuda and rows > most_exact_rows(format, self.wiring.width)):
            return self.in_fp64(x, residual, rounded, rounded)
        return self.in_fp64(x, residual, rounded)

    def allowed_error(self, x, residual):
        info, activation = torch.finfo(x.dtype), self.wiring.activation
        ulp, x = max(info.eps, 1e-6), self._normalized(x)
        products, errors = [], []
        for weight, bias in zip(self.exact_weights, self._biases(), strict=True):
            products.append(x @ weight.T + bias)
            # The terms' roundings are independent, and 2.5 ulps of their root sum of squares is over 6 deviations.
            terms = 2.5 * (x.square() @ weight.square().T).sqrt()
            errors.append(ulp * (terms + products[-1].abs() + bias.abs()) + 1e-6 * (x.abs() @ weight.abs().T))
        y, error = torch.cat(products, -1), torch.cat(errors, -1)
        if activation:
            (gate, up), (gate_error, up_error) = products, errors
            activated = getattr(oracles, activation)(gate, torch.ones_like(up))
            y = activated * up
            error = (
                STEEPEST_ACTIVATION * gate_error * (up.abs() + up_error) + activated.abs() * up_error + ulp * y.abs()
            )
        return error + info.tiny * info.eps + (0 if residual is None else ulp * (y + residual).abs())

    def check(self, y, x, residual, peer=None):
        exact, allowed = self.in_fp64(x, residual), self.allowed_error(x, residual)
        assert (y.dtype, y.shape) == (x.dtype, exact.shape) and y.is_contiguous()
        errors = (y - exact) / allowed
        wrong = ~(errors.abs() <= 1)
        assert not wrong.any(), (
            f"off in {int(wrong.sum())} of {wrong.numel()} places, first {wrong.nonzero()[0].tolist()}"
        )
        if peer is not None:
            assert errors.norm() <= CHANCE * ((peer - exact) / allowed).norm(), "further from fp64 than the unfused ops"


def in_calls_of(rows, function, x, residual):
    residuals = [None] * len(x) if residual is None else residual.split(rows)
    return torch.cat([function(*inputs) for inputs in zip(x.split(rows), residuals, strict=False)])


def enough_for_a_mean(rows):
    return rows * math.ceil(32 / rows)


PRODUCTS = {
    "one": ((203,), None),
    "two": ((8, 136), None),
    "three": ((128, 41, 70), None),
    "swiglu": ((136, 136), "swiglu"),
    "geglu": ((77, 77), "geglu"),
}
OPTIONS = pairwise(
    width=[16, 576, 1001, 2880, 4096, 14336],
    rows=[(1,), (2, 4), (9, 16), (17, 32), (33, 64), (200, 500, 1100)],
    products=list(PRODUCTS),
    weights=["plain", "nvfp4", "inverse_nvfp4", "mxfp4", "fp8-block", "fp8-channel"],
    norm=[None, "norm", "offset_fp32_norm"],
    bias=[None, "bias", "fp32_bias"],
    dtype=[BF16, FP16],
    residual=[False, True],
)


@pytest.mark.parametrize("options", as_params(OPTIONS, quick_every=4))
def test_every_pair_of_options(options, device):
    options = dict(options)
    (outputs, activation), row_counts = PRODUCTS[options.pop("products")], options.pop("rows")
    block = {"plain": 1, "mxfp4": 32}.get(options["weights"], 16)
    options["width"] = block * (math.ceil(options["width"] / block) | options["width"] % 2)  # odd stays odd, in blocks
    layer = Layer(Wiring(outputs=outputs, activation=activation, **options), device)
    for rows in row_counts:
        inputs = layer.inputs(enough_for_a_mean(rows))
        layer.check(in_calls_of(rows, layer, *inputs), *inputs, layer.rounded_like_the_unfused_ops(*inputs, rows))


@pytest.mark.parametrize("width", [1, 7, 4099])
def test_plain_weights_of_odd_width(width, device):
    layer = Layer(Wiring(width, (33, 5), "plain", residual=True), device)
    inputs = layer.inputs(3)
    layer.check(layer(*inputs), *inputs)


@pytest.mark.parametrize("wiring", [QKV, GATED])
def test_fp32(wiring, device):
    layer = Layer(replace(wiring, dtype=FP32), device)
    inputs = layer.inputs(3)
    layer.check(layer(*inputs), *inputs)


LLAMA_3_8B = {
    "qkv": Wiring(4096, (4096, 1024, 1024), norm="norm"),
    "o": Wiring(4096, (4096,), residual=True),
    "gate_up": Wiring(4096, (14336, 14336), activation="swiglu", norm="norm"),
    "down": Wiring(14336, (4096,), residual=True),
}


@pytest.mark.gpu
@pytest.mark.parametrize("weights, rows", [("nvfp4", 1), ("nvfp4", 300), ("mxfp4", 16), ("fp8-block", 1), ("plain", 1)])
@pytest.mark.parametrize("launch", LLAMA_3_8B)
def test_a_llama_layer_is_as_near_to_fp64_as_the_unfused_ops(launch, weights, rows):
    layer = Layer(replace(LLAMA_3_8B[launch], weights=weights), "cuda")
    inputs = layer.inputs(max(rows, 16))
    y = in_calls_of(rows, layer, *inputs)
    layer.check(y, *inputs, layer.rounded_like_the_unfused_ops(*inputs, rows))
    for _ in range(5):
        assert_same_bits(in_calls_of(rows, layer, *inputs), y)


@pytest.mark.gpu
@pytest.mark.parametrize("weights, outputs, rows", SPREAD_PATHS)
def test_every_spread_tile(weights, outputs, rows):
    """The width wraps the stages of most tiles, and ends within one."""
    gated = Wiring(4352, (outputs // 2,) * 2, weights, activation="swiglu", norm="norm")
    layer = Layer(gated if rows in (1, 7) else Wiring(4352, (outputs,), weights, residual=True), "cuda")
    inputs = layer.inputs(rows)
    layer.check(layer(*inputs), *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "wiring, rows",
    [
        (QKV, 3),
        (GATED, 3),
        (replace(QKV, weights="fp8-block"), 1),
        (replace(QKV, weights="mxfp4"), 125),
        (replace(GATED, weights="fp8-tensor"), 13),
        (replace(GATED, weights="nvfp4", residual=True), 300),
    ],
)
def test_sanitized_fused_product(wiring, rows):
    layer = Layer(wiring, "cuda")
    inputs = layer.inputs(rows)
    layer.check(layer(*inputs), *inputs)


def test_fp8_weights_may_be_scaled_each_in_its_own_way(device):
    layer, other = (Layer(replace(QKV, weights=weights), device) for weights in ("fp8-block", "fp8-channel"))
    layer.weights[1], layer.exact_weights[1] = other.weights[1], other.exact_weights[1]
    layer.options["scales"][1] = other.options["scales"][1]
    inputs = layer.inputs(3)
    layer.check(layer(*inputs), *inputs)


@pytest.mark.parametrize("wiring", [QKV, GATED, Wiring(14336, (64,))])
def test_the_check_catches_one_missing_term(wiring):
    layer = Layer(wiring, "cpu")
    x, residual = layer.inputs(32)
    peer = layer.rounded_like_the_unfused_ops(x, residual, 1)
    layer.check(peer.to(x.dtype), x, residual, peer)
    without_last = F.pad(x[:, :-1], (0, 1))
    with pytest.raises(AssertionError, match=r"off in|further from"):
        layer.check(layer.in_fp64(without_last, residual).to(x.dtype), x, residual, peer)


@pytest.mark.parametrize("wiring", [QKV, GATED])
@pytest.mark.parametrize("rows", [3, 13])
def test_a_nan_row_changes_no_other(rows, wiring, device):
    layer = Layer(wiring, device)
    x, residual = layer.inputs(rows)
    expected = layer(x, residual)
    layer.check(expected, x, residual)
    x[1, -1] = expected[1] = math.nan
    assert_same_bits(layer(x, residual), expected)


@pytest.mark.parametrize("wiring", [QKV, GATED])
def test_the_norm_takes_rows_of_any_size(wiring, device):
    """A kernel that divides by the norm after the product must not overflow before it."""
    layer = Layer(wiring, device)
    x, residual = layer.inputs(3)
    largest = 60_000 if wiring.dtype == FP16 else 1e15
    x[0], x[1], x[2] = 0, x[1].float() * (largest / x[1].abs().max().item()), x[2].sign() * largest
    layer.check(layer(x, residual), x, residual)


@pytest.mark.parametrize("wiring", [QKV, GATED])
@pytest.mark.parametrize("layout", [sliced, misaligned, odd_stride, every_other])
def test_any_layout_of_any_argument(layout, wiring, device):
    layer = Layer(wiring, device)
    x, residual = layer.inputs(3)
    expected = layer(x, residual)
    assert_same_bits(layer(layout(x), residual if residual is None else layout(residual)), expected)
    layer.options["norm_weight"] = layout(layer.options["norm_weight"])
    for name in {"scales", "biases"} & layer.options.keys():
        layer.options[name] = [layout(t) for t in layer.options[name]]
    assert_same_bits(layer(x, residual), expected)
    layer.weights = [layout(weight) for weight in layer.weights]
    layer.check(layer(x, residual), x, residual)


@pytest.mark.parametrize("leading", [(), (3, 1), (2, 1, 2), (0,), (2, 0)])
def test_any_rank(leading, device):
    layer = Layer(QKV, device)
    x, residual = layer.inputs(math.prod(leading))
    y = layer(x.view(*leading, QKV.width), residual.view(*leading, sum(QKV.outputs)))
    assert y.shape == (*leading, sum(QKV.outputs))
    layer.check(y.view(residual.shape), x, residual)


@pytest.mark.parametrize("wiring", [QKV, GATED])
@pytest.mark.parametrize("rows", [3, 13])
def test_the_same_bits_every_time_and_no_input_changes(rows, wiring, device):
    layer = Layer(wiring, device)
    inputs = layer.inputs(rows)
    tensors = [t for t in (*inputs, *layer.weights, layer.options["norm_weight"]) if t is not None]
    before, first = [t.clone() for t in tensors], layer(*inputs)
    for _ in range(20 if device == "cuda" else 1):
        assert_same_bits(layer(*inputs), first)
    assert_same_bits(tensors, before)


@pytest.mark.parametrize("wiring", [QKV, GATED])
def test_a_repeated_call_reads_the_new_weights(wiring, device):
    for _ in range(3):
        layer = Layer(wiring, device)
        inputs = layer.inputs(3)
        layer.check(layer(*inputs), *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["nvfp4", "plain"])
def test_a_graph_of_launches_that_each_read_the_one_before(weights):
    """A launch may start before the last one ends, and must wait for it before it reads x or the residual."""
    layer = Layer(replace(LLAMA_3_8B["o"], weights=weights), "cuda")
    x, graph = layer.inputs(1)[0], torch.cuda.CUDAGraph()

    def chain(wait):
        y = x
        for _ in range(8):
            y = layer(y, y)
            wait()
        return y

    chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert result.isfinite().all()
        assert_same_bits(result, chain(torch.cuda.synchronize))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "wiring, rows",
    [
        (QKV, 1),
        (GATED, 1),
        (GATED, 13),
        (replace(GATED, weights="nvfp4", width=4096), 40),
        (replace(QKV, weights="mxfp4"), 13),
        (replace(GATED, weights="fp8-block"), 3),
    ],
)
def test_the_code_for_gpus_without_tma(wiring, rows):
    layer = Layer(wiring, "cuda")
    inputs = layer.inputs(rows)
    with as_on_ampere():
        layer.check(layer(*inputs), *inputs)
