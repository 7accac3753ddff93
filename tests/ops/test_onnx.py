"""ONNX's own node cases, at ONNX's own tolerances."""

import importlib
import pkgutil

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case import node as node_cases

import torch_blockops as ops


def rms_normalization(x, scale, axis=-1, epsilon=1e-5):
    return ops.rms_norm(x.flatten(axis), scale.flatten(), epsilon).view(x.shape)


def rotary_embedding(x, cos, sin, positions=None, interleaved=0, rotary_embedding_dim=0, num_heads=0):
    q = x if x.dim() == 4 else x.unflatten(-1, (num_heads, -1)).transpose(1, 2)
    pairs = (rotary_embedding_dim or q.shape[-1]) // 2
    q, _ = ops.apply_rope_table(q, q[:, :0], cos[..., :pairs], sin[..., :pairs], positions, interleaved=interleaved > 0)
    return q if x.dim() == 4 else q.transpose(1, 2).flatten(2)


# For each ONNX operator: ours, taking its inputs and attributes, and the fewest cases to expect.
OPERATORS = {
    "LpNormalization": (lambda x, axis=-1, p=2: ops.lp_normalize(x, p, axis), 6),
    "GlobalAveragePool": (ops.global_avg_pool, 2),
    "GlobalMaxPool": (ops.global_max_pool, 2),
    "GlobalLpPool": (ops.global_lp_pool, 3),
    "RMSNormalization": (rms_normalization, 19),
    "RotaryEmbedding": (rotary_embedding, 8),
}
SHIPPED = {module.name for module in pkgutil.iter_modules(node_cases.__path__)}


def collect(op_type):
    if op_type.lower() not in SHIPPED:
        return []
    # The import registers the cases. `collect_testcases` would build every operator's, which is slow.
    with np.errstate(invalid="ignore"):  # One case divides by a zero norm.
        importlib.import_module(f"{node_cases.__name__}.{op_type.lower()}")
    return [case for case in node_cases._NodeTestCases if [n.op_type for n in case.model.graph.node] == [op_type]]


CASES = {op_type: collect(op_type) for op_type in OPERATORS}


@pytest.mark.parametrize("op_type", OPERATORS)
def test_the_cases_were_found(op_type):
    if op_type == "GlobalLpPool" and op_type.lower() not in SHIPPED:
        pytest.skip(f"onnx {onnx.__version__} is older than GlobalLpPool's cases")
    assert len(CASES[op_type]) >= OPERATORS[op_type][1]


@pytest.mark.parametrize("case", [case for cases in CASES.values() for case in cases], ids=lambda case: case.name)
def test_node_case(case, device):
    (node,) = case.model.graph.node
    ((inputs, (expected,)),) = case.data_sets
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    got = OPERATORS[node.op_type][0](*(torch.tensor(array, device=device) for array in inputs), **attributes)
    np.testing.assert_allclose(got.cpu().numpy(), expected, rtol=case.rtol, atol=case.atol, strict=True)
