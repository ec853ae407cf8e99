"""The gated delta net token by token, in plain torch."""

import torch
import torch.nn.functional as F


def recurrence(q, k, v, g, beta, state):
    """One sequence, with a key head for each value head. Returns the outputs and the last state."""
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    outputs = []
    for query, key, value, decay, strength in zip(q, k, v, g.exp(), beta, strict=True):
        state = state * decay[:, None, None]
        error = value - (state * key[..., None]).sum(1)
        state = state + key[..., None] * (strength[:, None] * error)[:, None]
        outputs.append((state * query[..., None]).sum(1))
    return torch.stack(outputs) / k.shape[-1] ** 0.5, state


def one_document(weights, x, key_heads):
    heads = len(weights["A_log"])

    def convolved(name, count):
        taps, inputs = weights[f"conv.{name}.weight"][:, 0], x @ weights[f"{name}.weight"].T
        windows = F.pad(inputs, (0, 0, taps.shape[1] - 1, 0)).unfold(0, taps.shape[1], 1)
        return F.silu((windows * taps).sum(-1)).view(len(x), count, -1).repeat_interleave(heads // count, 1)

    q, k, v = convolved("q", key_heads), convolved("k", key_heads), convolved("v", heads)
    g = -weights["A_log"].exp() * (x @ weights["dt.weight"].T + weights["dt_bias"]).exp().log1p()
    empty = x.new_zeros(heads, k.shape[-1], v.shape[-1])
    out, _ = recurrence(q, k, v, g, (x @ weights["beta.weight"].T).sigmoid(), empty)
    normed = F.rms_norm(out, out.shape[-1:], weights["norm.weight"], 1e-6).flatten(1)
    return (normed * F.silu(x @ weights["gate.weight"].T)) @ weights["out.weight"].T


def delta_net(weights, x, key_heads, bounds, real=None):
    """Each document of `[tokens, hidden]` alone, with its masked tokens taken out. Those give zeros."""
    out = torch.zeros_like(x)
    for index in torch.arange(len(x)).tensor_split(bounds[1:])[:-1]:
        index = index if real is None else index[real.flatten()[index]]
        if len(index):
            out = out.index_copy(0, index, one_document(weights, x[index], key_heads))
    return out
