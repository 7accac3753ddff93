import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from tiny_models import relative_error
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from tuning import saved_by_autograd

from torch_blockops import linear_cross_entropy
from torch_blockops.quantization.formats import FORMATS
from torch_blockops.training import loss_chunks

WIDTH, CLASSES = 64, 333
REDUCTIONS = "mean", "sum", "none"


def stock(x, weight, labels, bias=None, num_items_in_batch=None, logit_scale=1, softcap=None, chunk_size=0, **options):
    logits = F.linear(x, weight, bias) * logit_scale
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).reshape(-1, len(weight))
    if num_items_in_batch is not None:
        return F.cross_entropy(logits, labels.flatten(), reduction="sum", **options) / num_items_in_batch
    loss = F.cross_entropy(logits, labels.flatten(), **options)
    return loss.view(labels.shape) if loss.ndim else loss


def inputs(device="cpu", dtype=torch.float32, shape=(3, 23)):
    x, weight, bias = torch.randn(*shape, WIDTH), torch.randn(CLASSES, WIDTH) / 4, torch.randn(CLASSES)
    labels = torch.randint(CLASSES, shape).masked_fill(torch.rand(shape) < 0.3, -100)
    x, weight, bias = (each.to(device, dtype).requires_grad_() for each in (x, weight, bias))
    return x, weight, labels.to(device), bias


def results(function, *args, factor=0.3, **options):
    """The loss, and the gradient of each argument that learns. Tokens' losses count unequally."""
    loss = function(*args, **options)
    upstream = factor * torch.arange(1, loss.numel() + 1).view(loss.shape).to(loss)
    return loss.detach(), *torch.autograd.grad(loss, [each for each in args if learns(each)], upstream)


def learns(argument):
    return getattr(argument, "requires_grad", False)


def widened(args):
    return [each.detach().double().requires_grad_(learns(each)) if each.is_floating_point() else each for each in args]


def assert_exact(args, function=linear_cross_entropy, **options):
    for ours, exact in zip(results(function, *args, **options), results(stock, *widened(args), **options), strict=True):
        assert ours.shape == exact.shape and relative_error(ours, exact) < 2e-6


OPTIONS = [
    *({"reduction": each} for each in REDUCTIONS),
    {"num_items_in_batch": 7},
    {"num_items_in_batch": torch.tensor(7)},
    {"softcap": 2.0},
    {"logit_scale": 0.7},
    {"softcap": 3.0, "logit_scale": 1.5, "reduction": "none"},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("chunk_size", [None, 16, 1])
def test_against_fp64(options, chunk_size, device):
    assert_exact(inputs(device), chunk_size=chunk_size, **options)


@pytest.mark.parametrize("frozen", [(0,), (1,), (1, 3), (0, 1)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_frozen_arguments(frozen, reduction, device):
    args = [each.detach() if place in frozen else each for place, each in enumerate(inputs(device))]
    assert_exact(args, reduction=reduction, chunk_size=16)


def test_another_ignore_index_views_and_a_single_token(device):
    x, weight, labels, _ = inputs(device)
    assert_exact((x.transpose(0, 1), weight.T.contiguous().T, labels.clamp(5).T), ignore_index=5)
    assert_exact((x[0, 0], weight, labels.max()), reduction="none")


def test_a_tied_weight(device):
    _, weight, labels, _ = inputs(device)
    ours, exact = (
        results(lambda weight, f=f: f(weight[labels.clamp(0).flip(1)], weight, labels), each)
        for f, each in ((linear_cross_entropy, weight), (stock, *widened([weight])))
    )
    assert relative_error(ours[1], exact[1]) < 2e-6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("chunk_size", [96, 2])
def test_16_bits_are_about_as_accurate_as_the_stock_loss(dtype, autocast, chunk_size, device):
    """With chunks of 2, a gradient that was summed in 16 bits would be several times further off."""
    args = inputs(device, torch.float32 if autocast else dtype, (4, 256))
    exact = results(stock, *widened(args), factor=1000)
    with torch.autocast(device, dtype, enabled=autocast):
        ours, theirs = (results(f, *args, factor=1000, chunk_size=chunk_size) for f in (linear_cross_entropy, stock))
    assert [each.dtype for each in ours] == [each.dtype for each in theirs]
    assert relative_error(ours[0], theirs[0]) < 1e-5
    for mine, other, expected in zip(ours[1:], theirs[1:], exact[1:], strict=True):
        assert relative_error(mine, expected) < 1.5 * relative_error(other, expected)


def test_a_loss_scale_saves_fp16_gradients_from_underflow(device):
    args, options = inputs(device, torch.float16), {"factor": 2.0**24, "num_items_in_batch": 2**24}
    ours, exact = results(linear_cross_entropy, *args, **options), results(stock, *widened(args), **options)
    assert max(map(relative_error, ours, exact)) < 2e-3


@pytest.mark.parametrize("options", OPTIONS[:4], ids=str)
@pytest.mark.parametrize("shape", [(3, 5), (2, 0)])
def test_no_counted_token(options, shape, device):
    x, weight, labels, bias = inputs(device, shape=shape)
    ours, theirs = (results(f, x, weight, labels.fill_(-100), bias, **options) for f in (linear_cross_entropy, stock))
    torch.testing.assert_close(ours, theirs, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("capturing", [False, True])
def test_ignored_tokens_may_hold_anything(capturing, monkeypatch):
    monkeypatch.setattr(loss_chunks, "is_capturing", lambda _: capturing)

    def with_nan(x, weight, labels, bias, **options):
        return linear_cross_entropy(x.masked_fill(labels[..., None] == -100, math.nan), weight, labels, bias, **options)

    for reduction in REDUCTIONS:
        assert_exact(inputs(), with_nan, reduction=reduction, chunk_size=16)


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_labels():
    args = inputs("cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        torch.autograd.grad(linear_cross_entropy(*args), args[:2])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        ours = (loss := linear_cross_entropy(*args)), *torch.autograd.grad(loss, args[:2])
    args[2].copy_(args[2].flip(1))
    graph.replay()
    assert max(map(relative_error, ours, results(stock, *widened(args), factor=1))) < 2e-6


@pytest.mark.parametrize(
    ("reduction", "frozen", "products"), [("mean", False, 3), ("sum", True, 2), ("none", False, 4)]
)
def test_only_counted_tokens_are_multiplied(reduction, frozen, products):
    x, weight, labels, _ = inputs()
    one = 2 * int((labels != -100).sum()) * WIDTH * CLASSES
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * math.prod(a) * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        results(linear_cross_entropy, x, weight.requires_grad_(not frozen), labels, reduction=reduction)
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=in_place) as forward:
        linear_cross_entropy(x, weight, labels, reduction=reduction)
    assert (counter.get_total_flops(), forward.get_total_flops()) == (products * one, one)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_chunk_of_logits_is_alive_at_most(reduction):
    made, peaks = {}, []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[1:] == (CLASSES,) and len(result) != WIDTH:
                made[id(result)] = weakref.ref(result)
            peaks.append(sum(len(tensor) for each in made.values() if (tensor := each()) is not None))
            return result

    args = inputs()
    with Watching():
        results(linear_cross_entropy, *args, reduction=reduction, chunk_size=8)
    assert max(peaks) == 8


def test_a_retained_graph_gives_the_gradients_again():
    x, weight, labels, bias = inputs()
    loss = 3 * linear_cross_entropy(x, weight, labels, bias)
    first, second = (torch.autograd.grad(loss, (x, weight, bias), retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, x, create_graph=True)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_quantized_head(format, reduction, device):
    x, _, labels, _ = inputs(device)
    head = FORMATS[format].layer.from_linear(torch.nn.Linear(WIDTH, CLASSES, device=device))
    ours = results(lambda x, _: linear_cross_entropy(x, head, labels, reduction=reduction), x, head.bias)
    exact = results(stock, *widened([x, head._decoded_weight(torch.float32), labels, head.bias]), reduction=reduction)
    assert max(map(relative_error, ours, exact)) < 2e-6
    saved = saved_by_autograd(lambda: linear_cross_entropy(x, head, labels, reduction=reduction))
    assert saved and (CLASSES, WIDTH) not in [each.shape for each in saved]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
@pytest.mark.parametrize("format", FORMATS)
def test_a_compiled_call_keeps_no_decoded_head(format, backend, device):
    torch._dynamo.reset()
    x, _, labels, _ = inputs(device)
    head = FORMATS[format].layer.from_linear(torch.nn.Linear(WIDTH, CLASSES, device=device))
    compiled = torch.compile(
        lambda x, _: linear_cross_entropy(x, head, labels, reduction="none"), backend=backend, fullgraph=True
    )
    exact = results(stock, *widened([x, head._decoded_weight(torch.float32), labels, head.bias]), reduction="none")
    assert max(map(relative_error, results(compiled, x, head.bias), exact)) < 2e-6
    saved = saved_by_autograd(lambda: compiled(x, head.bias))
    assert saved and all(each.itemsize == 1 for each in saved if each.shape == (CLASSES, WIDTH))


def test_a_quantized_head_exports():
    class Scorer(torch.nn.Module):
        def forward(self, x, labels):
            return linear_cross_entropy(x, self.head, labels, reduction="none")

    x, _, labels, _ = (each.detach() for each in inputs())
    scorer = Scorer()
    scorer.head = head = FORMATS["nvfp4"].layer.from_linear(torch.nn.Linear(WIDTH, CLASSES))
    exported = torch.export.export(scorer, (x, labels), strict=True).module()
    exact = stock(x, head._decoded_weight(torch.float32), labels, head.bias, reduction="none")
    assert relative_error(exported(x, labels), exact) < 2e-6


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
@pytest.mark.parametrize("options", [{"num_items_in_batch": 7}, {"reduction": "none", "softcap": 2.0}], ids=str)
def test_compiled_once_for_any_number_of_tokens(backend, options, device):
    torch._dynamo.reset()
    compiled = torch.compile(linear_cross_entropy, backend=backend, fullgraph=True, dynamic=True)
    assert_exact(inputs(device), compiled, chunk_size=16, **options)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_exact(inputs(device, shape=(5, 31)), compiled, chunk_size=16, **options)


@pytest.mark.parametrize("wanted", [[False] * 3, [True] * 3])
def test_opcheck_of_the_compiler_s_op(wanted, device):
    x, weight, labels, bias = (each.detach() for each in inputs(device, shape=(40,)))
    shares = torch.rand(40, device=device) if any(wanted) else None
    args = x, weight, bias, labels, shares, wanted, -100, 1.0, None, 16
    assert set(torch.library.opcheck(loss_chunks.run_as_op, args).values()) == {"SUCCESS"}


def test_torch_func_is_refused_by_name():
    x, weight, labels, _ = inputs()
    with pytest.raises(RuntimeError, match=r"linear_cross_entropy does not work under torch\.func"):
        torch.func.grad(linear_cross_entropy)(x, weight, labels)


BAD = {
    "a label is 333, but must be from 0 to 332": {"labels": torch.full((3, 23), CLASSES)},
    "a label is -1": {"labels": torch.full((3, 23), -1)},
    "labels has dtype torch.int32": {"labels": torch.zeros(3, 23, dtype=torch.int32)},
    "the shape of labels": {"labels": torch.zeros(23, 3, dtype=torch.int64)},
    "the device of labels": {"labels": torch.zeros(3, 23, dtype=torch.int64, device="meta")},
    "the shape of weight": {"weight": torch.zeros(WIDTH, CLASSES)},
    "weight has dtype torch.bfloat16": {"weight": torch.zeros(CLASSES, WIDTH, dtype=torch.bfloat16)},
    "weight is a Linear": {"weight": torch.nn.Linear(WIDTH, CLASSES)},
    "has its own": {"weight": FORMATS["nvfp4"].layer(WIDTH, CLASSES)},
    "the shape of bias": {"bias": torch.zeros(1)},
    "reduction is 'avg'": {"reduction": "avg"},
    "if num_items_in_batch is given": {"reduction": "sum", "num_items_in_batch": 3},
    "the shape of num_items_in_batch": {"num_items_in_batch": torch.ones(2)},
    "softcap is 0": {"softcap": 0},
    "logit_scale is nan": {"logit_scale": math.nan},
    "chunk_size is 0": {"chunk_size": 0},
    "chunk_size is 4.0": {"chunk_size": 4.0},
    "labels is a list": {"labels": [[0] * 23] * 3},
    "labels is a NoneType": {"labels": None},
    **{
        f"{name} is a tensor that requires a gradient": {name: torch.tensor(2.0, requires_grad=True)}
        for name in ("logit_scale", "softcap", "num_items_in_batch")
    },
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments(message):
    arguments = dict(zip(("x", "weight", "labels", "bias"), inputs(), strict=True))
    with pytest.raises((ValueError, TypeError), match=f"linear_cross_entropy: .*{message}"):
        linear_cross_entropy(**arguments | BAD[message])
