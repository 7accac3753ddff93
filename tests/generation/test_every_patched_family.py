"""Each family gives the stock logits, gradients and steps under `patch`, or is refused.

Run as a program, this prints the manual's table of families.
"""

import collections
import copy
import warnings

import pytest
import torch
from looping import as_cache, cache_of
from tiny_families import CAUSAL_FAMILIES, tiny_family
from tiny_models import VOCABULARY, counted_ops, relative_error, tiny, token_ids, transformers

import torch_blockops as ops
from torch_blockops.generation import entry, refusal
from torch_blockops.generation.choice import Chooser

FAST, PATCHED, REFUSED = "Patched, with the fast `generate`", "Patched, with the stock loop", "Refused"
MUST_BE_FAST = (
    *("llama", "llama4_text", "mistral", "ministral3", "qwen2", "qwen3", "qwen3_5_text", "qwen3_5_moe_text"),
    *("gemma2", "gemma3_text", "gemma4_text", "phi3", "olmo2", "olmo3", "granite", "smollm3", "glm4"),
    *("qwen3_moe", "mixtral", "gpt_oss", "glm4_moe", "gemma4_unified"),
)
SAMPLE = "llama4_text", "qwen3_5_text", "gemma4_text", "phi3", "olmo3", "glm4", "gpt_oss", "deepseek_v3", "gpt2"
FAMILIES = [each if each in SAMPLE else pytest.param(each, marks=pytest.mark.full) for each in CAUSAL_FAMILIES]
STEPS = 9


@torch.no_grad()
def randomized(model):
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model


@torch.no_grad()
def nudged(model):
    """What a last bit of each weight changes is what rounding may change."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.mul_(1 + 2**-23 * torch.randn_like(parameter).sign())
    return model


def logits_and_gradients(model, ids):
    # A few families draw random numbers even in eval mode.
    torch.manual_seed(0)
    logits, learning = model(ids, use_cache=False).logits, [each for each in model.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(logits.sin().sum(), learning, materialize_grads=True)
    return logits, torch.cat([each.flatten() for each in gradients])


@torch.no_grad()
def assert_the_fused_loss_is_right_or_refused(stock, ids):
    try:
        ours = ops.patch(copy.deepcopy(stock), fused_loss=True)
        torch.manual_seed(0)
        loss = ours(ids, labels=ids, use_cache=False).loss
    except (ValueError, NotImplementedError, AttributeError) as error:
        assert "fused_loss" in str(error)
    else:
        torch.manual_seed(0)
        assert relative_error(loss, stock(ids, labels=ids, use_cache=False).loss) < 1e-5


def takes_the_fast_loop(ours, stock, device, **inputs):
    """Assert that the tokens are the stock ones, and so are each fast step's logits."""
    options = {"max_new_tokens": STEPS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0} | inputs
    seen, choose = [], Chooser.choose
    torch.manual_seed(0)
    expected = stock.generate(**options, return_dict_in_generate=True, output_logits=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(entry, "EVERYWHERE", True)
        patch.setattr(Chooser, "choose", lambda self, logits: seen.append(logits.clone()) or choose(self, logits))
        torch.manual_seed(0)
        assert torch.equal(ours.generate(**options), expected.sequences)
    # On a GPU the later steps are replays, which run no Python.
    if seen and device == "cpu":
        assert relative_error(torch.stack(seen), torch.stack(expected.logits)) < 1e-4
    return bool(seen)


def padded(device):
    ids = token_ids(device, 2, 8)
    ids[1, :3] = 0
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def checked_verdict(family, device="cpu"):
    torch.manual_seed(0)
    if (stock := tiny_family(family, sliding_window=6, attention_chunk_size=6) or tiny_family(family)) is None:
        return None
    stock, ids = randomized(stock).to(device), token_ids(device, 2, 8)
    try:
        ours = ops.patch(copy.deepcopy(stock))
    except ValueError as error:
        assert "has no RMSNorm, gated activation or RoPE" in str(error)
        return REFUSED
    assert_the_fused_loss_is_right_or_refused(stock, ids)
    with counted_ops() as counts:
        actual = logits_and_gradients(ours, ids)
    assert counts
    results = actual, logits_and_gradients(nudged(stock), ids), logits_and_gradients(stock, ids)
    for mine, near, expected in zip(*results, strict=True):
        assert relative_error(mine, expected) < max(1e-5, 10 * relative_error(near, expected))
    try:
        stock.generate(**padded(device), max_new_tokens=STEPS)
    # At these sizes, a few stock models cannot generate.
    except Exception:
        return PATCHED
    return FAST if takes_the_fast_loop(ours, stock, device, **padded(device)) else PATCHED


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_right_or_refused(family):
    verdict = checked_verdict(family)
    assert verdict == FAST or family not in MUST_BE_FAST
    if verdict is None:
        pytest.skip("no tiny configuration")


@pytest.mark.gpu
@pytest.mark.parametrize("family", MUST_BE_FAST)
def test_a_family_on_the_gpu(family):
    assert checked_verdict(family, "cuda") == FAST


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text", "phi3", "qwen3_5_text"])
def test_a_quantized_family(family, device):
    stock = ops.quantize(randomized(tiny_family(family)).to(device), "nvfp4")
    assert takes_the_fast_loop(ops.patch(copy.deepcopy(stock)), stock, device, **padded(device))


_SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_LONG = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 64.0, "original_max_position_embeddings": 4}
# What a default configuration shows only after thousands of tokens, or not at all.
VARIANTS = {
    "a soft cap": ("Gemma2", {"attn_logit_softcapping": 0.5, "attn_implementation": "eager", "sliding_window": 5}),
    "shared keys and wide heads": ("Gemma4", _SHARING | {"global_head_dim": 512, "vocab_size_per_layer_input": 96}),
    "a temperature by position": ("Llama4", {"floor_scale": 3, "attn_scale": 1.0, "no_rope_layers": [1, 0]}),
    "a scale by position": ("Ministral3", {"rope_parameters": _LONG | {"llama_4_scaling_beta": 1.0}}),
    "partial RoPE": ("Phi3", {"partial_rotary_factor": 0.5}),
    "multipliers": ("Granite", {"residual_multiplier": 0.3, "attention_multiplier": 0.5, "logits_scaling": 4.0}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant(variant, device):
    family, settings = VARIANTS[variant]
    stock = tiny(family, device=device, intermediate_size_mlp=64, **settings)
    assert takes_the_fast_loop(ops.patch(copy.deepcopy(stock)), stock, device, **padded(device))


def test_a_chat_continues_from_a_recurrent_state(device, monkeypatch):
    monkeypatch.setattr(entry, "EVERYWHERE", True)
    monkeypatch.setattr(refusal, "report", pytest.fail)
    stock, results = randomized(tiny_family("qwen3_5_text")).to(device), []
    for model in (ops.patch(copy.deepcopy(stock)), stock):
        first = model.generate(**padded(device), max_new_tokens=5, return_dict_in_generate=True)
        with torch.no_grad():
            mask = (first.sequences > 0).long()
            results.append(model(first.sequences[:, -1:], mask, **as_cache(cache_of(first), model)).logits)
    assert relative_error(*results) < 1e-4


@pytest.mark.parametrize("family", ["Qwen3VL", "Qwen3_5", "Qwen3_5Moe"])
def test_an_image_and_its_positions(family, device):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6], "partial_rotary_factor": 1.0}
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    text = sizes | {"vocab_size": VOCABULARY + 3, "head_dim": 32, "num_hidden_layers": 2, "rope_parameters": rope}
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "out_hidden_size": 64}
    vision |= {"patch_size": 2, "temporal_patch_size": 1, "num_position_embeddings": 16}
    if family == "Qwen3VL":
        vision["deepstack_visual_indexes"] = [0]
    else:
        text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
    if family == "Qwen3_5Moe":
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    config = getattr(transformers, f"{family}Config")(
        text_config=text | {"initializer_range": 0.2},
        vision_config=vision,
        image_token_id=VOCABULARY,
        video_token_id=VOCABULARY + 1,
        vision_start_token_id=VOCABULARY + 2,
    )
    stock = randomized(getattr(transformers, f"{family}ForConditionalGeneration")(config)).to(device).eval()
    ours, inputs = ops.patch(copy.deepcopy(stock)), padded(device)
    assert takes_the_fast_loop(ours, stock, device, **inputs)
    inputs["input_ids"][:, 3:7] = VOCABULARY
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == VOCABULARY).int()
    image = {"pixel_values": torch.randn(32, 12), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
    assert takes_the_fast_loop(ours, stock, device, **inputs, **{key: each.to(device) for key, each in image.items()})


_VISION = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 1}
_SQUARE = _VISION | {"image_size": 16, "patch_size": 4}
_MIXED_LAYERS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
# The text model and its settings, and the other settings. Each makes four tokens of an image.
WITH_VISION = {
    "Gemma3": ("gemma3", {}, {"vision_config": _SQUARE, "mm_tokens_per_image": 4}),
    "Gemma4": (
        "Gemma4",
        _MIXED_LAYERS | {"vocab_size_per_layer_input": 96, "use_bidirectional_attention": "vision"},
        {"vision_config": _VISION | {"num_key_value_heads": 1, "patch_size": 2, "pooling_kernel_size": 2}},
    ),
    "Gemma4Unified": (
        "Gemma4Unified",
        _MIXED_LAYERS | {"use_bidirectional_attention": "vision"},
        {"vision_config": {"patch_size": 2, "pooling_kernel_size": 1, "mm_embed_dim": 32, "output_proj_dims": 32}},
    ),
    "Llama4": (
        "Llama4",
        {"intermediate_size_mlp": 64, "attention_chunk_size": 6, "num_local_experts": 4, "no_rope_layers": [1, 0]},
        {"vision_config": _SQUARE | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}},
    ),
    "Mistral3": ("Ministral3", {}, {"vision_config": _SQUARE | {"model_type": "pixtral", "head_dim": 32}}),
}


@pytest.mark.parametrize("family", WITH_VISION)
def test_an_image_among_plain_positions(family, device):
    text, text_settings, settings = copy.deepcopy(WITH_VISION[family])
    model_class, inputs = getattr(transformers, f"{family}ForConditionalGeneration"), padded("cpu")
    config = model_class.config_class(text_config=tiny(text, **text_settings).config.to_dict(), **settings)
    inputs["input_ids"][:, 3:7] = config.image_token_id = 1
    inputs["pixel_values"], is_image = torch.rand(2, 3, 16, 16), (inputs["input_ids"] == 1).long()
    places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).expand(2, 16, 2)
    places = places[:, :4] if family == "Gemma4Unified" else places
    patches = {"pixel_values": torch.rand(2, places.shape[1], 12), "image_position_ids": places}
    inputs |= {
        "Gemma3": {"token_type_ids": is_image},
        "Gemma4": {"mm_token_type_ids": is_image} | patches,
        "Mistral3": {"image_sizes": torch.full((2, 2), 16)},
    }.get(family.removesuffix("Unified"), {})
    stock, inputs = randomized(model_class(config)).to(device).eval(), {k: v.to(device) for k, v in inputs.items()}
    assert takes_the_fast_loop(ops.patch(copy.deepcopy(stock)), stock, device, **inputs)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    table = collections.defaultdict(list)
    for name in CAUSAL_FAMILIES:
        table[checked_verdict(name)].append(name)
    print("| Result | Count | Families |\n|---|---|---|")
    for result in (FAST, PATCHED, REFUSED):
        print(f"| {result} | {len(table[result])} | {', '.join(table[result])} |")
