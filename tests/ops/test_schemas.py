# ruff: noqa: E501
import inspect

import pytest
from expecttest import assert_expected_inline
from op_inputs import MUTATED
from samples import OPS, SAMPLES, SMALL_SAMPLES, sample_id
from verify import as_tuple, assert_same_bits, op

import torch_blockops


def test_schemas():
    assert_expected_inline(
        "\n".join(str(op(name)._schema) for name in SAMPLES),
        """\
blockops::rms_norm(Tensor x, Tensor? weight=None, float eps=9.9999999999999995e-07, *, float weight_offset=0.) -> Tensor
blockops::fused_add_rms_norm(Tensor x, Tensor residual, Tensor? weight=None, float eps=9.9999999999999995e-07, *, float weight_offset=0.) -> (Tensor, Tensor)
blockops::rms_norm_add(Tensor x, Tensor residual, Tensor? weight=None, float eps=9.9999999999999995e-07, *, float weight_offset=0.) -> Tensor
blockops::fused_add_rms_norm_inplace(Tensor x, Tensor(a!) residual, Tensor? weight=None, float eps=9.9999999999999995e-07, *, float weight_offset=0.) -> Tensor
blockops::swiglu(Tensor gate, Tensor up) -> Tensor
blockops::geglu(Tensor gate, Tensor up) -> Tensor
blockops::apply_rope(Tensor q, Tensor k, Tensor positions, float base=10000., Tensor? inv_freq=None, *, bool interleaved=True, int? rotary_dim=None, float scale=1.) -> (Tensor, Tensor)
blockops::apply_rope_inplace(Tensor(a!) q, Tensor(b!) k, Tensor positions, float base=10000., Tensor? inv_freq=None, *, bool interleaved=True, int? rotary_dim=None, float scale=1.) -> ()
blockops::apply_rope_table(Tensor q, Tensor k, Tensor cos, Tensor sin, Tensor? positions=None, *, bool interleaved) -> (Tensor, Tensor)
blockops::apply_rope_table_inplace(Tensor(a!) q, Tensor(b!) k, Tensor cos, Tensor sin, Tensor? positions=None, *, bool interleaved) -> ()
blockops::nvfp4_global_scale(Tensor x) -> Tensor
blockops::quantize_nvfp4(Tensor x, Tensor global_scale, *, str scale_layout="row", str scale_rule="max") -> (Tensor, Tensor)
blockops::dequantize_nvfp4(Tensor data, Tensor scales, Tensor global_scale, *, str scale_layout="row", ScalarType? dtype=None, bool inverse_global_scale=False) -> Tensor
blockops::rms_norm_nvfp4(Tensor x, Tensor? weight, Tensor global_scale, float eps=9.9999999999999995e-07, *, float weight_offset=0., str scale_layout="row", str scale_rule="max") -> (Tensor, Tensor)
blockops::fused_add_rms_norm_nvfp4(Tensor x, Tensor residual, Tensor? weight, Tensor global_scale, float eps=9.9999999999999995e-07, *, float weight_offset=0., str scale_layout="row", str scale_rule="max") -> (Tensor, Tensor, Tensor)
blockops::swiglu_nvfp4(Tensor gate, Tensor up, Tensor global_scale, *, str scale_layout="row", str scale_rule="max") -> (Tensor, Tensor)
blockops::quantize_mxfp4(Tensor x, *, str scale_layout="row", str scale_rule="floor") -> (Tensor, Tensor)
blockops::quantize_mxfp8(Tensor x, *, str scale_layout="row", str scale_rule="floor") -> (Tensor, Tensor)
blockops::dequantize_mxfp4(Tensor data, Tensor scales, *, str scale_layout="row", ScalarType? dtype=None) -> Tensor
blockops::dequantize_mxfp8(Tensor data, Tensor scales, *, str scale_layout="row", ScalarType? dtype=None) -> Tensor
blockops::quantize_fp8(Tensor x, *, str block="1x128", str scale_layout="row", str scale_format="fp32", float eps=0., ScalarType? dtype=None) -> (Tensor, Tensor)
blockops::quantize_fp8_transposed(Tensor x, *, str block="1x128", str scale_layout="row", str scale_format="fp32", float eps=0., ScalarType? dtype=None) -> (Tensor, Tensor)
blockops::quantize_fp8_dual(Tensor x, *, str block="1x128", str scale_layout="row", str scale_format="fp32", float eps=0., ScalarType? dtype=None) -> (Tensor, Tensor, Tensor, Tensor)
blockops::dequantize_fp8(Tensor data, Tensor scales, *, str block="1x128", str scale_layout="row", str scale_format="fp32", ScalarType? dtype=None) -> Tensor
blockops::quantize_block_scaled(Tensor x, int block_size=32, *, str encoding="e2m1") -> (Tensor, Tensor)
blockops::dequantize_block_scaled(Tensor data, Tensor scales, SymInt[] shape, int block_size=32, *, str encoding="e2m1", ScalarType? dtype=None) -> Tensor
blockops::rms_norm_mxfp4(Tensor x, Tensor? weight, float eps=9.9999999999999995e-07, *, float weight_offset=0., str scale_layout="row", str scale_rule="floor") -> (Tensor, Tensor)
blockops::fused_add_rms_norm_mxfp4(Tensor x, Tensor residual, Tensor? weight, float eps=9.9999999999999995e-07, *, float weight_offset=0., str scale_layout="row", str scale_rule="floor") -> (Tensor, Tensor, Tensor)
blockops::swiglu_mxfp4(Tensor gate, Tensor up, *, str scale_layout="row", str scale_rule="floor") -> (Tensor, Tensor)
blockops::rms_norm_mxfp8(Tensor x, Tensor? weight, float eps=9.9999999999999995e-07, *, float weight_offset=0., str scale_layout="row", str scale_rule="floor") -> (Tensor, Tensor)
blockops::fused_add_rms_norm_mxfp8(Tensor x, Tensor residual, Tensor? weight, float eps=9.9999999999999995e-07, *, float weight_offset=0., str scale_layout="row", str scale_rule="floor") -> (Tensor, Tensor, Tensor)
blockops::swiglu_mxfp8(Tensor gate, Tensor up, *, str scale_layout="row", str scale_rule="floor") -> (Tensor, Tensor)
blockops::rms_norm_fp8(Tensor x, Tensor? weight, float eps=9.9999999999999995e-07, *, float weight_offset=0., str scale_layout="row", str scale_format="fp32", float amax_eps=0., ScalarType? dtype=None, str block="1x128") -> (Tensor, Tensor)
blockops::fused_add_rms_norm_fp8(Tensor x, Tensor residual, Tensor? weight, float eps=9.9999999999999995e-07, *, float weight_offset=0., str scale_layout="row", str scale_format="fp32", float amax_eps=0., ScalarType? dtype=None, str block="1x128") -> (Tensor, Tensor, Tensor)
blockops::swiglu_fp8(Tensor gate, Tensor up, *, str scale_layout="row", str scale_format="fp32", float amax_eps=0., ScalarType? dtype=None, str block="1x128") -> (Tensor, Tensor)
blockops::rms_norm_fp8_dual(Tensor x, Tensor? weight, float eps=9.9999999999999995e-07, *, float weight_offset=0., str scale_layout="row", str scale_format="fp32", float amax_eps=0., ScalarType? dtype=None) -> (Tensor, Tensor, Tensor, Tensor)
blockops::fused_add_rms_norm_fp8_dual(Tensor x, Tensor residual, Tensor? weight, float eps=9.9999999999999995e-07, *, float weight_offset=0., str scale_layout="row", str scale_format="fp32", float amax_eps=0., ScalarType? dtype=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)
blockops::swiglu_fp8_dual(Tensor gate, Tensor up, *, str scale_layout="row", str scale_format="fp32", float amax_eps=0., ScalarType? dtype=None) -> (Tensor, Tensor, Tensor, Tensor)
blockops::lp_normalize(Tensor x, int p=2, int dim=-1, *, float eps=0.) -> Tensor
blockops::l2_normalize_faithful(Tensor x, int dim=-1) -> Tensor
blockops::global_avg_pool(Tensor x) -> Tensor
blockops::global_max_pool(Tensor x) -> Tensor
blockops::global_lp_pool(Tensor x, int p=2) -> Tensor
blockops::qk_norm_rope(Tensor q, Tensor k, Tensor q_weight, Tensor k_weight, Tensor cos, Tensor sin, Tensor? positions=None, float eps=9.9999999999999995e-07, *, bool interleaved, float weight_offset=0.) -> (Tensor, Tensor)
blockops::fp8_linear(Tensor x, Tensor x_scales, Tensor weight, Tensor weight_scales, *, ScalarType? dtype=None, str weight_block="128x128") -> Tensor
blockops::nvfp4_linear(Tensor x, Tensor data, Tensor scales, Tensor global_scale, Tensor? bias=None, *, bool inverse_global_scale=False) -> Tensor
blockops::mxfp4_linear(Tensor x, Tensor data, Tensor scales, Tensor? bias=None) -> Tensor
blockops::fp8_weight_linear(Tensor x, Tensor weight, Tensor scales, Tensor? bias=None) -> Tensor
blockops::w4a8_linear(Tensor x, Tensor x_scales, Tensor data, Tensor scales, Tensor? global_scale=None, Tensor? bias=None, *, bool inverse_global_scale=False, ScalarType? dtype=None) -> Tensor
blockops::fused_linear(Tensor x, Tensor[] weights, Tensor[] scales, Tensor[] global_scales, Tensor[] biases, Tensor? norm_weight=None, Tensor? residual=None, float eps=9.9999999999999995e-07, *, float weight_offset=0., str? activation=None, bool inverse_global_scale=False) -> Tensor
blockops::decode_attention(Tensor q, Tensor k, Tensor v, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor lengths, Tensor? starts=None, Tensor? cos=None, Tensor? sin=None, Tensor? q_weight=None, Tensor? k_weight=None, Tensor? sinks=None, *, float? scale=None, int? window=None, float? softcap=None, bool? interleaved=None, float eps=9.9999999999999995e-07, float weight_offset=0.) -> Tensor
blockops::decode_gated_delta(Tensor qkv, Tensor z, Tensor a, Tensor b, Tensor(a!) conv_state, Tensor(b!) state, Tensor conv_weight, Tensor a_log, Tensor dt_bias, Tensor norm_weight, float eps=9.9999999999999995e-07) -> Tensor
blockops::sample_tokens(Tensor logits, Tensor? noise=None, *, float temperature=1., int top_k=0, float top_p=1., float min_p=0.) -> Tensor
blockops::route_tokens(Tensor logits, int top_k, Tensor? bias=None, *, str score="softmax", bool renormalize=True, int groups=1, int top_groups=1, float scale=1., ScalarType? dtype=None) -> (Tensor, Tensor)
blockops::experts_mlp(Tensor x, Tensor indices, Tensor routing_weights, Tensor[] weights, Tensor[] scales, Tensor[] global_scales, Tensor[] biases, *, str activation="swiglu", float alpha=1.702, float limit=7., bool inverse_global_scale=False, bool fp8_activations=False) -> Tensor
blockops::sweep_fp4(Tensor weight, Tensor factor, *, str format="nvfp4") -> (Tensor, Tensor)
blockops::_rms_norm_backward(Tensor grad_y, Tensor x, Tensor? weight, Tensor? grad_h, float eps, float weight_offset, bool weight_needs_grad) -> (Tensor, Tensor)
blockops::_swiglu_backward(Tensor grad_y, Tensor gate, Tensor up) -> (Tensor, Tensor)
blockops::_geglu_backward(Tensor grad_y, Tensor gate, Tensor up) -> (Tensor, Tensor)
blockops::_lp_normalize_backward(Tensor grad_y, Tensor x, int p, int dim, float eps) -> Tensor
blockops::_apply_rope_backward(Tensor q, Tensor k, Tensor positions, float base=10000., Tensor? inv_freq=None, *, bool interleaved=True, int? rotary_dim=None, float scale=1.) -> (Tensor, Tensor)
blockops::_apply_rope_table_backward(Tensor q, Tensor k, Tensor cos, Tensor sin, Tensor? positions=None, *, bool interleaved) -> (Tensor, Tensor)
blockops::_qk_norm_rope_backward(Tensor grad_q, Tensor grad_k, Tensor q, Tensor k, Tensor q_weight, Tensor k_weight, Tensor cos, Tensor sin, Tensor? positions, float eps, *, bool interleaved, float weight_offset) -> (Tensor, Tensor, Tensor, Tensor)
blockops::_softmax_statistics(Tensor x) -> (Tensor, Tensor)
blockops::_cross_entropy_backward(Tensor x, Tensor grad, Tensor labels, Tensor maxima, Tensor sums) -> Tensor
blockops::_cross_entropy_backward_inplace(Tensor(a!) x, Tensor grad, Tensor labels, Tensor maxima, Tensor sums) -> ()""",
    )


@pytest.mark.parametrize("name", OPS)
def test_typed_function_has_the_signature_of_the_schema(name):
    function = getattr(torch_blockops, name)
    signature = inspect.signature(function)
    parameters = signature.parameters.values()
    # A schema cannot give a list of tensors a default.
    defaults = [signature.empty if p.default == () else p.default for p in parameters]
    assert [(p.name, p.kind == p.KEYWORD_ONLY, default) for p, default in zip(parameters, defaults, strict=True)] == [
        (a.name, a.kwarg_only, a.default_value if a.has_default_value() else signature.empty)
        for a in op(name)._schema.arguments
    ]
    assert signature.empty not in [signature.return_annotation, *(p.annotation for p in parameters)]
    assert function.__doc__
    assert name in torch_blockops.__all__


@pytest.mark.parametrize("sample", SMALL_SAMPLES, ids=sample_id)
def test_typed_function_forwards_its_arguments(sample):
    def results(function):
        args, kwargs = sample.make("cpu")
        return (*as_tuple(function(*args, **kwargs)), *(args[i] for i in MUTATED.get(sample.op, ())))

    assert_same_bits(results(getattr(torch_blockops, sample.op)), results(op(sample.op)))
