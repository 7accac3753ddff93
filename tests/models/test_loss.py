import math

import pytest
import torch
import torch.nn.functional as F
from tensors import every_other, misaligned, sliced
from tiny_models import FAMILIES, counted_ops, relative_error, tiny, token_ids
from transformers.loss.loss_utils import ForCausalLMLoss

from torch_blockops import patch
from torch_blockops.models.loss import causal_lm_loss


def with_gradient(loss, logits, *args, **kwargs):
    logits = logits.detach().requires_grad_()
    result = loss(logits, *args, **kwargs)
    return result, torch.autograd.grad(result, logits, torch.full_like(result, 3.0))[0]


def exact_loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def assert_matches_fp64(logits):
    width = logits.shape[-1]
    labels = torch.randint(width, logits.shape[:2], device=logits.device)
    labels[0, 1:4] = torch.tensor([0, width - 1, -100])
    loss, grad = with_gradient(causal_lm_loss, logits, labels, width)
    expected_loss, expected = with_gradient(exact_loss, logits.double(), labels)
    assert (loss.dtype, grad.dtype) == (torch.float32, logits.dtype)
    torch.testing.assert_close(loss.double(), expected_loss, rtol=1e-6, atol=1e-7)
    # One rounding, or a few millionths in fp32. At the label, terms of the size of the incoming gradient cancel.
    limits = torch.finfo(logits.dtype)
    at_label = F.one_hot(labels.roll(-1, 1).clamp(0), width) * 2e-7
    allowed = max(limits.eps, 5e-6) * expected.abs() + limits.eps * limits.tiny + at_label
    assert ((grad - expected).abs() <= allowed).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("width", [1, 96, 1001, 32001, 128256])
def test_the_loss_and_its_gradient(width, dtype, device):
    # Far below zero, so that padding which counted as zero would show.
    assert_matches_fp64((torch.randn(2, 11, width, device=device) * 3 - 50).to(dtype))


@pytest.mark.parametrize("layout", [every_other, misaligned, sliced])
def test_layouts(layout, device):
    assert_matches_fp64(layout(torch.randn(1, 5, 136, device=device, dtype=torch.bfloat16)))


def test_masked_and_broken_logits(device):
    logits, labels = torch.randn(4, 1, 20000, device=device), torch.full((4, 1), 19999, device=device)
    logits[0, 0, :19990], logits[1], logits[2, 0, 5], logits[3, 0, 5] = -math.inf, -math.inf, math.inf, math.nan
    for row, label in zip(logits, labels, strict=True):
        ours, stock = (
            with_gradient(f, row, None, 20000, shift_labels=label) for f in (causal_lm_loss, ForCausalLMLoss)
        )
        torch.testing.assert_close(ours, stock, equal_nan=True)


@pytest.mark.parametrize(
    "options", [{"num_items_in_batch": 7}, {"num_items_in_batch": torch.tensor(7)}, {"ignore_index": 1}]
)
@pytest.mark.parametrize("ignored", [False, True])
def test_options_are_the_stock_ones(options, ignored, device):
    logits, labels = torch.randn(3, 9, 4, device=device), torch.randint(4, (3, 9))
    if ignored:
        labels.fill_(options.get("ignore_index", -100))
    ours, stock = (with_gradient(loss, logits, labels, 4, **options) for loss in (causal_lm_loss, ForCausalLMLoss))
    torch.testing.assert_close(ours, stock, equal_nan=True)


def test_a_second_derivative():
    def curvature(loss):
        (grad,) = torch.autograd.grad(loss(logits, labels, 8), logits, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), logits)

    logits, labels = torch.randn(2, 5, 8, requires_grad=True), torch.randint(8, (2, 5))
    torch.testing.assert_close(curvature(causal_lm_loss), curvature(ForCausalLMLoss))


@pytest.mark.parametrize("label", [-1, 8])
def test_a_label_outside_the_vocabulary_is_refused(label):
    with pytest.raises(RuntimeError, match="out of bounds"):
        causal_lm_loss(torch.randn(1, 2, 8), torch.full((1, 2), label), 8)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_patched_model_uses_it(family, device):
    ours, stock, ids = patch(tiny(family, device=device)), tiny(family, device=device), token_ids(device)
    with counted_ops() as counts:
        losses = [model(ids, labels=ids).loss for model in (ours, stock)]
        sum(losses).backward()
    assert counts["_softmax_statistics"] == counts["_cross_entropy_backward"] == 1
    assert relative_error(*losses) < 1e-6
    assert relative_error(ours.lm_head.weight.grad, stock.lm_head.weight.grad) < 1e-5


def test_another_loss_is_left_and_a_compiled_model_takes_the_stock_one():
    model, ids = tiny("llama"), token_ids("cpu")
    model.loss_function = lambda **_: torch.tensor(5.0)
    assert patch(model)(ids, labels=ids).loss == 5
    torch._dynamo.reset()
    compiled = torch.compile(patch(tiny("llama")), backend="eager", fullgraph=True)
    assert relative_error(compiled(ids, labels=ids).loss, tiny("llama")(ids, labels=ids).loss) < 1e-6
