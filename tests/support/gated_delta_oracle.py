"""`decode_gated_delta` in fp64, in the matrix form of the paper "Gated Delta Networks"."""

import torch


def decode_gated_delta(qkv, z, a, b, conv_state, state, conv_weight, a_log, dt_bias, norm_weight, eps=1e-6):
    """Return the output and the state, each with the size of the terms that it is a sum of, and the new history."""
    history = conv_state.roll(-1, -1)
    history[..., -1] = qkv
    z, a, b, state, a_log, dt_bias = (each.double() for each in (z, a, b, state, a_log, dt_bias))
    batch, heads, key_dim, value_dim = state.shape
    mixed = torch.einsum("bcw,cw->bc", history.double(), conv_weight.double())
    mixed = mixed / (1 + (-mixed).exp())
    key_heads = (mixed.shape[1] - heads * value_dim) // (2 * key_dim)
    q_and_k = mixed[:, : 2 * key_heads * key_dim].view(batch, 2, key_heads, key_dim, 1)
    q_and_k = q_and_k / (q_and_k.norm(dim=3, keepdim=True) ** 2 + 1e-6).sqrt()
    q, k = q_and_k[:, :, torch.arange(heads) * key_heads // heads].unbind(1)
    v = mixed[:, 2 * key_heads * key_dim :].view(batch, heads, 1, value_dim)
    alpha = ((1 + (a + dt_bias).exp()) ** -a_log.exp())[..., None, None]
    beta = (1 / (1 + (-b).exp()))[..., None, None]
    new = alpha * (torch.eye(key_dim) - beta * k @ k.mT) @ state + beta * k @ v
    terms = alpha * (torch.eye(key_dim) + beta * (k @ k.mT).abs()) @ state.abs() + beta * (k @ v).abs()
    terms = terms.amax((2, 3), keepdim=True)
    out = q.mT @ new / key_dim**0.5
    rms, gate = (out.square().mean(-1, keepdim=True) + eps).sqrt(), (z / (1 + (-z).exp())).view_as(out)
    y, y_terms = (each / rms * norm_weight.double() * gate for each in (out, terms / key_dim**0.5))
    return (y.flatten(1), y_terms.abs().flatten(1)), (new, terms), history
