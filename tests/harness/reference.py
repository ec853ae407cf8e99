"""A transformer in plain torch, from a dict of whole weights. It shares no code with the library."""

import torch
import torch.nn.functional as F


def under(weights, prefix):
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def linear(weights, name, x):
    return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def norm(weights, name, x, eps):
    if f"{name}.bias" in weights:
        return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"], eps)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weights[f"{name}.weight"]


def rotate(x, positions, theta):
    """x: [batch, heads, seq, width]."""
    half = x.shape[-1] // 2
    angles = positions[..., None, :, None] * theta ** (-torch.arange(half, dtype=torch.float64) / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def attention(weights, x, *, heads, allowed=None, bias=0, theta=None, positions=None, eps=1e-6):
    """x: [batch, seq, hidden]. `allowed` is the whole mask, and is causal by default."""
    length, width = x.shape[1], weights["q.weight"].shape[0] // heads
    q, k, v = (linear(weights, name, x).unflatten(-1, (-1, width)).transpose(1, 2) for name in "qkv")
    if "q_norm.weight" in weights:
        q, k = norm(weights, "q_norm", q, eps), norm(weights, "k_norm", k, eps)
    if theta:
        positions = torch.arange(length) if positions is None else positions
        q, k = rotate(q, positions, theta), rotate(k, positions, theta)
    k, v = (t.repeat_interleave(heads // t.shape[1], 1) for t in (k, v))
    allowed = torch.ones(length, length).tril().bool() if allowed is None else allowed
    scores = (q @ k.mT / width**0.5 + bias).masked_fill(~allowed, -1e300)
    return linear(weights, "out", ((scores.softmax(-1) * allowed) @ v).transpose(1, 2).flatten(2))


ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
}


def mlp(weights, x, activation):
    act, up = ACTIVATIONS[activation], linear(weights, "up", x)
    return linear(
        weights, "down", act(linear(weights, "gate", x)) * up if "gate.weight" in weights else act(up)
    )


def block(weights, x, *, activation, eps, **options):
    x = x + attention(
        under(weights, "attention."), norm(weights, "attention_norm", x, eps), eps=eps, **options
    )
    return x + mlp(under(weights, "mlp."), norm(weights, "mlp_norm", x, eps), activation)


def decoder(weights, config, ids, *, positions=None, allowed=None):
    """The logits."""
    positions = torch.arange(ids.shape[1]) if positions is None else positions
    x = weights["embedding.weight"][ids]
    if config.rotary is None:
        x = x + weights["positions.weight"][positions]
    options = {
        "heads": config.heads,
        "activation": config.activation,
        "eps": config.norm_eps,
        "allowed": allowed,
    }
    for index in range(config.layers):
        theta = config.rotary and config.rotary.theta
        x = block(under(weights, f"layers.{index}."), x, theta=theta, positions=positions, **options)
    return (
        norm(weights, "norm", x, config.norm_eps) @ weights.get("head.weight", weights["embedding.weight"]).T
    )
