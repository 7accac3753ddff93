import copy
import warnings

import pytest
import torch
from stored_models import decoded_parameters, names_of, same_bytes
from tiny_families import CAUSAL_FAMILIES, tiny_family
from tiny_models import relative_error, tiny, token_ids

import torch_blockops as ops
from torch_blockops.calibration.batches import checked_batches, joined_batches
from torch_blockops.calibration.fit import Fit
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.quantization.report import plain_rounding_warnings

TEXT, OTHER_TEXT = token_ids("cpu", 40, 64).split(32)
BATCHES = list(TEXT.split(16))


def calibrated(model, format="nvfp4", batches=BATCHES, **options):
    return ops.quantize(copy.deepcopy(model), format, calibration=batches, **options)


def error(model, original, ids=OTHER_TEXT):
    return relative_error(*(each(ids.to(model.device), use_cache=False).logits for each in (model, original)))


def same_state(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(same_bytes(a[key], b[key]) for key in a)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_it_beats_plain_rounding_on_other_tokens_and_repeats(format, device):
    original = tiny("qwen2", device=device)
    state, model = torch.get_rng_state(), calibrated(original, format)
    assert torch.equal(torch.get_rng_state(), state)
    assert error(model, original) < 0.75 * error(ops.quantize(copy.deepcopy(original), format), original)
    assert same_state(model, calibrated(original, format, iter(BATCHES)))


@pytest.mark.parametrize("head", ["fp8", "nvfp4"])
def test_a_tied_head_is_calibrated_and_its_embedding_stays(head, device):
    original = tiny("llama", device=device, tie_word_embeddings=True)
    model = calibrated(original, head=head)
    assert torch.equal(model.model.embed_tokens.weight, original.model.embed_tokens.weight)
    assert error(model, original) < error(ops.quantize(calibrated(original), "nvfp4", head=head), original)


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
@pytest.mark.filterwarnings("error:.*without calibration")
def test_experts(family, device):
    original = tiny_family(family).to(device)
    skip = names_of(original, torch.nn.Linear)
    model, plain = calibrated(original, skip=skip), ops.quantize(copy.deepcopy(original), "nvfp4", skip=skip)
    assert error(model, original) < 0.85 * error(plain, original)


def test_experts_in_mxfp4():
    original = tiny_family("gpt_oss")
    options = {"format": "mxfp4", "skip": names_of(original, torch.nn.Linear)}
    model, plain = (ops.quantize(copy.deepcopy(original), **options, calibration=each) for each in (BATCHES, None))
    assert error(model, original) < 0.85 * error(plain, original)


def test_several_experts_that_fall_back_are_each_named():
    names = [f"layers.{layer}.experts.{expert}.up_proj" for layer, expert in ((0, 2), (5, 7), (9, 1))]
    assert plain_rounding_warnings(dict.fromkeys(names, "few tokens"))[0].endswith(", ".join(names))


def test_an_expert_that_no_token_reaches_is_rounded_plainly_and_named():
    original = tiny_family("gpt_oss")
    original.model.layers[1].mlp.router.bias.data[2] = -1e4
    with pytest.warns(
        UserWarning, match=r"fewer than 64 tokens reach it: model\.layers\.1\.mlp\.experts\.2\.gate_proj"
    ):
        model = calibrated(original)
    key = "model.layers.1.mlp.experts.down_proj"
    assert relative_error(decoded_parameters(model, original)[key][2], original.get_parameter(key)[2]) < 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2", "gpt_oss"])
def test_a_model_on_the_cpu_goes_to_the_batches_gpu_a_block_at_a_time(family, monkeypatch):
    original, batches = tiny_family(family), [each.cuda() for each in BATCHES]
    expected, model = calibrated(copy.deepcopy(original).cuda(), batches=batches, head="nvfp4"), copy.deepcopy(original)
    counts, add = set(), Fit.add

    def counting(*args):
        counts.add(sum(any(each.is_cuda for each in block.parameters()) for block in model.model.layers))
        add(*args)

    monkeypatch.setattr(Fit, "add", counting)
    ops.quantize(model, "nvfp4", calibration=batches, head="nvfp4")
    assert counts == {0, 1} and not any(each.is_cuda for each in (*model.parameters(), *model.buffers()))
    assert same_state(model, expected.cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sums_on_the_tensor_cores_do_as_well_as_the_cpu(dtype):
    original = tiny("qwen2").to(dtype).float()
    model = calibrated(copy.deepcopy(original).to("cuda", dtype)).to("cpu", torch.float32)
    assert error(model, original) < 1.1 * error(calibrated(original), original)


def test_only_batches_of_one_form_are_joined():
    masked = {"input_ids": TEXT[:2], "attention_mask": (TEXT[:2] > 9).long()}
    placed = {"input_ids": TEXT[:1], "position_ids": torch.arange(64)}
    batches = checked_batches(tiny("llama"), [*TEXT[:5], TEXT[5, :9], masked, masked, placed, placed])
    joined = joined_batches(batches, 256)
    assert [len(each.is_token) for each in joined] == [4, 1, 1, 4, 1, 1]
    assert torch.equal(joined[0].args[0], TEXT[:4]) and joined[3].kwargs["use_cache"] is False
    assert torch.equal(joined[3].is_token, joined[3].kwargs["input_ids"] > 9)


def test_padding_does_not_count():
    mask = (torch.arange(64) < torch.arange(30, 62)[:, None]).long()
    models = [
        calibrated(tiny("llama"), batches=[{"input_ids": TEXT.where(mask == 1, pad), "attention_mask": mask}])
        for pad in (0, 17)
    ]
    assert same_state(*models)


@pytest.mark.parametrize("ids", [torch.full((1, 200), 5), TEXT[:1]], ids=["one token repeated", "64 tokens"])
def test_a_singular_hessian_and_dead_channels_give_a_sound_model(ids):
    original = tiny("llama")
    for layer in original.model.layers:
        layer.input_layernorm.weight.data[:20] = 0
    plain = ops.quantize(copy.deepcopy(original), "nvfp4")
    assert error(calibrated(original, batches=[ids]), original) < 1.25 * error(plain, original)


def test_a_model_of_ones_own():
    original = torch.nn.Sequential(
        torch.nn.Embedding(96, 32), torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 8)
    )
    models = calibrated(original), ops.quantize(copy.deepcopy(original), "nvfp4")
    ours, plain = (relative_error(each(OTHER_TEXT), original(OTHER_TEXT)) for each in models)
    assert ours < 0.9 * plain and all(module.training for module in models[0].modules())


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "holds 0 tokens"),
        ([TEXT[0, :9]], "holds 9 tokens, but must hold at least 64"),
        (TEXT, "must be an iterable of batches"),
        (["some text"], "batch 0 is a str"),
        ([TEXT, TEXT.float()], "batch 1 is torch.float32"),
        ([TEXT + 1000], "but the model has 96 tokens"),
        ([{"tokens": TEXT}], "neither input_ids nor inputs_embeds"),
        ([{"input_ids": TEXT, "attention_mask": TEXT[:1]}], "attention_mask of calibration batch 0"),
    ],
)
def test_bad_batches_are_refused(batches, message):
    with pytest.raises((TypeError, ValueError), match=message):
        calibrated(tiny("llama"), batches=batches)


def test_a_scale_rule_is_refused():
    with pytest.raises(ValueError, match="calibration chooses the scales"):
        calibrated(tiny("llama"), scale_rule="max")


def test_an_error_in_the_last_block_leaves_the_model_as_it_was():
    model = tiny("llama").train()
    model.model.layers[1].post_attention_layernorm.weight.data[0] = torch.inf
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.gate_proj inputs that are not finite"):
        ops.quantize(model, "nvfp4", calibration=BATCHES)
    assert same_state(model, before) and all(each.requires_grad for each in model.parameters())
    assert all(each.training and "forward" not in vars(each) and not each._forward_hooks for each in model.modules())


@pytest.mark.full
@pytest.mark.parametrize("family", CAUSAL_FAMILIES)
@torch.no_grad()
def test_no_family_is_worse_for_it(family):
    if (original := tiny_family(family)) is None:
        pytest.skip("no tiny configuration")
    if max(getattr(module, "in_features", 0) for module in original.modules()) > 4096:
        pytest.skip("a layer has its full width, whose Hessian takes gigabytes")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            model = calibrated(original, batches=[TEXT[:12]])
        except ValueError as refusal:
            assert "cannot be calibrated" in str(refusal) or "has no torch.nn.Linear" in str(refusal)
            pytest.skip(str(refusal))
        plain = ops.quantize(copy.deepcopy(original), "nvfp4")
    assert names_of(model, QuantizedLinear) == names_of(plain, QuantizedLinear)
    assert error(model, original) < 1.1 * error(plain, original)
