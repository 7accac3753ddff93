"""An op that writes to a view whose offset depends on dynamic sizes."""

import copy

import pytest
import torch

import torch_blockops as ops

CASES = {
    "attention": (
        lambda q, k, keys, values: ops.decode_attention(q, k, -k, keys[1], values[1], q.new_ones(1, dtype=torch.int64)),
        [(3, 4, 1, 32), (3, 2, 1, 32), (7, 3, 2, 8, 32), (7, 3, 2, 8, 32)],
    ),
    "rope": (
        lambda qk, cos, sin: ops.apply_rope_table_inplace(qk[0], qk[1], cos, sin, interleaved=False),
        [(2, 3, 4, 6, 32), (6, 16), (6, 16)],
    ),
    "norm": (lambda x, weight: ops.fused_add_rms_norm_inplace(x[1], x[2], weight), [(7, 3, 32), (32,)]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_write_lands_in_the_view(case, device):
    function, shapes = CASES[case]
    expected = [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes]
    actual = copy.deepcopy(expected)
    function(*expected)
    torch.compile(function, dynamic=True, fullgraph=True)(*actual)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
