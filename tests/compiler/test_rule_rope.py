import pytest
import torch
import torch.nn.functional as F
from rewriting import cases, rewritten
from torch.utils.checkpoint import checkpoint

ROPE = {"apply_rope_table": 1}


def inputs(dtype=torch.float32, device="cpu", batch=4, heads=(4, 4), length=4):
    """q and k as `[B, H, S, D]`, and angles as `[B, S, D/2]`. Sizes are equal, so that a wrong axis fits."""
    q, k = (torch.randn(batch, length, count, 8, dtype=dtype, device=device).transpose(1, 2) for count in heads)
    return q, k, torch.randn(batch, length, 4, device=device)


def rotate_half(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def rotate_neighbours(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)


def twice(angles):
    return torch.cat((angles, angles), -1)


def each_twice(angles):
    return angles.repeat_interleave(2, dim=-1)


def whole(q, k, angles, double=twice, rotate=rotate_half, place=lambda table: table.unsqueeze(1)):
    wide = double(angles)
    cos, sin = (place((table * 1.25).to(q.dtype)) for table in (wide.cos(), wide.sin()))
    return q * cos + rotate(q) * sin, k * cos + rotate(k) * sin


def both(turn):
    def function(q, k, angles):
        cos, sin = angles.cos()[:, None], angles.sin()[:, None]
        return turn(q, cos, sin), turn(k, cos, sin)

    return function


def by_halves(x, cos, sin):
    u, v = x.float().chunk(2, -1)
    return torch.cat((u * cos - v * sin, v * cos + u * sin), -1).to(x.dtype)


def by_neighbours(x, cos, sin):
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    turned = [pairs[..., 0] * cos - pairs[..., 1] * sin, pairs[..., 1] * cos + pairs[..., 0] * sin]
    return torch.stack(turned, -1).flatten(3).type_as(x)


def as_complex(q, k, angles):
    turns = torch.polar(torch.ones_like(angles), angles)[:, :, None]
    pairs = (torch.view_as_complex(x.transpose(1, 2).float().unflatten(-1, (-1, 2))) for x in (q, k))
    return [torch.view_as_real(each * turns).flatten(3).type_as(q) for each in pairs]


def in_a_checkpoint(q, k, angles):
    wide = twice(angles)[:, None].to(q.dtype)
    turn = lambda cos, sin: [x * cos + rotate_half(x) * sin for x in (q, k)]  # noqa: E731
    return checkpoint(turn, wide.cos(), wide.sin(), use_reentrant=False)


FORMS = {
    "rotate_half": whole,
    "interleaved": lambda *args: whole(*args, each_twice, rotate_neighbours),
    "by_halves": both(by_halves),
    "by_neighbours": both(by_neighbours),
    "as_complex": as_complex,
}


@cases(**FORMS)
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)])
def test_each_form_is_found(function, dtype, dynamic, device):
    assert rewritten(function, *inputs(dtype, device, 2, (6, 3), 5), dynamic=dynamic) == ROPE


@cases(
    in_a_checkpoint,
    tokens_second=lambda *args: whole(*args, place=lambda table: table.unsqueeze(2)),
    one_table=lambda *args: whole(*args, place=lambda table: table[0]),
    looked_up=lambda *args: whole(*args, place=lambda table: table[0][torch.arange(4).flip(0)]),
    repeated=lambda *args: whole(*args, double=lambda angles: angles.repeat(1, 1, 2)),
    stacked=lambda *args: whole(*args, lambda a: torch.stack((a, a), -1).flatten(-2), rotate_neighbours),
    packed=lambda q, k, a: whole(q[0], k[0], a[0]),
    packed_heads_first=lambda q, k, a: whole(q[0], k[0], a[0], place=lambda table: table),
    q_alone=lambda *args: whole(*args)[0],
    sliced_head=lambda q, k, a: whole(q[..., :4], k[..., 4:], a[..., :2]),
)
def test_layouts_and_tables(function, device):
    assert rewritten(function, *inputs(device=device)) == ROPE


@pytest.mark.parametrize("heads", [(4, 2), (4, 1), (1, 1)])
@cases(**FORMS)
def test_one_token(function, heads):
    assert rewritten(function, *inputs(batch=1, heads=heads, length=1), learns=False) == ROPE


def turns_twice(q, k, angles):
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    return by_halves(by_halves(q, cos, sin), cos, sin)


def two_tables(q, k, angles):
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    return by_halves(q, cos, sin), by_halves(k, sin, cos)


def two_pairings(q, k, angles):
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    return by_halves(q, cos, sin), by_neighbours(k, cos, sin)


@cases(turns_twice, two_tables, two_pairings, frozen_k=lambda q, k, a: whole(q, k.detach(), a.detach()))
def test_rotations_that_are_no_pair_stay_apart(function):
    assert rewritten(function, *inputs()) == {"apply_rope_table": 2}


def overwrites_half_a_table(angles):
    wide = twice(angles)
    wide[..., :4] = 0
    return wide


def returns_its_rotated_half(q, k, angles):
    wide, rotated = twice(angles)[:, None], rotate_half(q)
    return q * wide.cos() + rotated * wide.sin(), rotated


def by_halves_with(second):
    def turn(x, cos, sin):
        u, v = x.chunk(2, -1)
        return torch.cat((u * cos - v * sin, second(u, v, cos, sin)), -1)

    return both(turn)


@cases(
    returns_its_rotated_half,
    given_table=lambda q, k, a: whole(q, k, k[:, 0], double=lambda table: table),
    unequal_halves=lambda *args: whole(*args, double=lambda a: torch.cat((a, 2 * a), -1)),
    shifted_halves=lambda q, k, a: whole(q, k, a, double=lambda _: torch.cat((k[:, 0, :, :4], k[:, 0, :, 4:]), -1)),
    overwritten=lambda *args: whole(*args, double=overwrites_half_a_table),
    scaled_by_column=lambda *args: whole(*args, double=lambda a: twice(a) * torch.arange(8)),
    shuffled=lambda *args: whole(*args, double=lambda a: twice(a)[..., torch.arange(8) * 3 // 4]),
    transposed_table=lambda *args: whole(*args, double=lambda a: twice(a.repeat(1, 2, 1)).mT[:, :4]),
    doubled_rows=lambda *args: whole(*args, double=lambda a: a.repeat(1, 2, 1).view(4, 4, 8)),
    table_of_the_other_pairing=lambda *args: whole(*args, double=each_twice),
    rotation_of_the_other_pairing=lambda *args: whole(*args, rotate=rotate_neighbours),
    other_sign=lambda *args: whole(*args, rotate=lambda x: torch.cat((x[..., 4:], -x[..., :4]), -1)),
    unswapped=lambda *args: whole(*args, rotate=lambda x: torch.cat((-x[..., :4], x[..., 4:]), -1)),
    uneven=lambda *args: whole(*args, rotate=lambda x: torch.cat((-x[..., 3:], x[..., :3]), -1)),
    overlapping=lambda *args: whole(*args, rotate=lambda x: torch.cat((-x[..., 3:7], x[..., :4]), -1)),
    transposed_half=lambda *args: whole(*args, rotate=lambda x: torch.cat((-x[..., 4:].mT, x[..., :4]), -1)),
    another_tensor=lambda q, k, a: whole(q, k, a, rotate=lambda x: rotate_half(k if x is q else q)),
    detached=lambda *args: whole(*args, rotate=lambda x: rotate_half(x.detach())),
    table_by_head=lambda *args: whole(*args, place=lambda table: table[None]),
    table_by_batch=lambda *args: whole(*args, place=lambda table: table[:, None, :1]),
    table_larger=lambda q, k, a: whole(q[:1], k[:1], a),
    one_angle=lambda q, k, a: both(by_halves)(q, k, a[..., :1]),
    swapped_tables=by_halves_with(lambda u, v, cos, sin: v * sin + u * cos),
    reflected=by_halves_with(lambda u, v, cos, sin: v * cos - u * sin),
)
def test_a_near_miss_is_left(function):
    assert rewritten(function, *inputs()) == {}


def test_a_table_whose_gradient_the_graph_takes_is_left():
    def gradient(q, k, angles):
        wide = twice(angles)[:, None]
        cos = wide.cos()
        return torch.autograd.grad((q * cos + rotate_half(q) * wide.sin()).sum(), cos)

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        assert rewritten(gradient, *inputs()) == {}


def normalized(q, k, angles, q_weight, k_weight, k_eps=0.1, offset=0):
    q, k = F.rms_norm(q, (8,), q_weight, 0.1), F.rms_norm(k, (8,), k_weight + offset if offset else k_weight, k_eps)
    return whole(q, k, angles)


def normalized_before_the_transpose(q, k, angles, q_weight, k_weight):
    q, k = (F.rms_norm(x.transpose(1, 2), (8,), w, 0.1).transpose(1, 2) for x, w in ((q, q_weight), (k, k_weight)))
    return whole(q, k, angles)


@cases(normalized, normalized_before_the_transpose)
def test_a_qk_norm_is_fused(function, device):
    assert rewritten(function, *inputs(device=device), *torch.randn(2, 8, device=device)) == {"qk_norm_rope": 1}


def returns_its_normalized_k(q, k, angles, q_weight, k_weight):
    q, k = F.rms_norm(q, (8,), q_weight, 0.1), F.rms_norm(k, (8,), k_weight, 0.1)
    return whole(q, k, angles), k


def normalizes_all_heads_together(q, k, angles, q_weight, k_weight):
    rows = (F.rms_norm(x.transpose(1, 2).flatten(2), (32,), q_weight.repeat(4), 0.1) for x in (q, k))
    return whole(*(x.unflatten(2, (4, 8)).transpose(1, 2) for x in rows), angles)


@cases(
    returns_its_normalized_k,
    normalizes_all_heads_together,
    two_eps=lambda *args: normalized(*args, k_eps=0.5),
    one_offset=lambda *args: normalized(*args, offset=1),
    unweighted=lambda q, k, angles, *_: normalized(q, k, angles, None, None),
)
def test_a_near_miss_of_a_qk_norm_stays_unfused(function):
    assert rewritten(function, *inputs(), *torch.randn(2, 8)) == ROPE | {"rms_norm": 2}
