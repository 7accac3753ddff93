"""A tiny model of any causal-LM family of the installed `transformers`, made by shrinking its default configuration."""

import contextlib
import inspect

import torch
from tiny_models import token_ids, transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

CAUSAL_FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)

_LAYERS = 2
_MOST_PARAMETERS = 20_000_000
# Each value, with the names that families give its setting. Widths are whole FP8 blocks, which every reader takes.
_SIZES = {
    128: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "attention_hidden_size q_lora_rank o_lora_rank moe_intermediate_size expert_ffn_hidden_size "
    "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size pooler_hidden_size "
    "expert_intermediate_size max_position_embeddings n_positions max_seq_len hidden_size_per_layer_input "
    "out_hidden_size output_dim",
    256: "intermediate_size ffn_dim n_inner d_ff dff d_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size mamba_d_ssm",
    160: "vocab_size vocab_size_per_layer_input",
    _LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth num_decoder_layers "
    "num_encoder_layers",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num mamba_n_heads mamba_num_heads",
    64: "head_dim d_head v_head_dim kv_channels global_head_dim swa_head_dim linear_key_head_dim linear_value_head_dim "
    "mamba_d_head mamba_head_dim kv_lora_rank index_head_dim linear_head_dim",
    32: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    16: "state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size time_step_rank mamba_dt_rank",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
_PAIRS = (
    "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "attention_heads linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads num_experts_per_tok "
    "moe_topk moe_k top_k_experts o_groups eos_token_id"
)
_SETTINGS = {name: size for size, names in _SIZES.items() for name in names.split()} | dict.fromkeys(_PAIRS.split(), 2)
_INKLING = {"unpadded_vocab_size": 160, "swa_num_attention_heads": 2, "swa_num_key_value_heads": 2}
_OWN_SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "bailing_hybrid": {
        **{"num_experts": 4, "num_experts_per_token": 2, "num_expert_group": 1, "layer_group_size": 2},
        **{"linear_head_dim": 64, "linear_num_heads": 2, "qk_head_dim": 64},
    },
    "codegen": {"n_head": 4},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "inkling2_loop_text": {
        **_INKLING,
        "num_hidden_layers": 3,
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
    },
    "inkling2_text": _INKLING,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1": {"num_experts": 4},
    "kolibri1_1": {
        **{"num_experts": 4, "mlp_only_layers": [0], "layer_types": ["sliding_attention", "indexed_attention"]},
        **{"num_attention_heads": 4, "num_key_value_heads": 1, "index_num_heads": 1, "index_layers": [1]},
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 32, "qk_head_dim": 64},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["hybrid"] * 2, "attention_head_dim": 128, "attention_hidden_size": 256},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(config, keeps_lists):
    """The arguments for a tiny configuration of the same class."""
    accepted, settings = inspect.signature(type(config)).parameters, {}
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrunk(value, keeps_lists) | {"model_type": value.model_type}
        elif name not in accepted:
            continue
        elif name in _SETTINGS and (type(value) is int or (value is None and keeps_lists)):
            settings[name] = _SETTINGS[name]
        elif keeps_lists and isinstance(value, list) and len(value) == depth:
            # One layer of each of the first two kinds.
            settings[name] = [value[0], next((each for each in value if each != value[0]), value[0])]
    return settings


def tiny_family(family, **overrides):
    """A model in eval mode that runs, or None if shrinking the family's settings makes none.

    Each override applies only where the family has a number for that setting.
    """
    model_class = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family])
    config_class = transformers.CONFIG_MAPPING[family]
    for keeps_lists in (True, False):
        with contextlib.suppress(Exception), torch.no_grad():
            settings = _shrunk(default := config_class(), keeps_lists) | _OWN_SETTINGS.get(family, {})
            settings |= {name: value for name, value in overrides.items() if type(vars(default).get(name)) is int}
            config = config_class(**settings)
            with torch.device("meta"):
                if model_class(config).num_parameters() > _MOST_PARAMETERS:
                    continue
            model = model_class(config).eval()
            for parameter in model.parameters():
                # Some families start their routers, experts or projections at zero.
                if parameter.ndim > 1:
                    parameter.normal_(std=0.05)
            if model(token_ids("cpu"), use_cache=False).logits.isfinite().all():
                return model
    return None
