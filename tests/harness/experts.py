"""A mixture of experts written token by token and sequence by sequence, in plain torch."""

import torch
import torch.nn.functional as F

_ACTIVATIONS = {"silu": F.silu, "relu": F.relu, "gelu": F.gelu}


def mlp(weights, prefix, x, activation="silu"):
    def linear(name, x):
        return F.linear(x, weights[f"{prefix}.{name}.weight"], weights.get(f"{prefix}.{name}.bias"))

    act = _ACTIVATIONS[activation]
    gated = f"{prefix}.gate.weight" in weights
    return linear("down", act(linear("gate", x)) * linear("up", x) if gated else act(linear("up", x)))


def mixture(
    weights,
    x,
    top_k,
    *,
    activation="silu",
    scoring="softmax",
    renormalize=None,
    balance_loss=0.01,
    z_loss=0.0,
    **_,
):
    """The output, the auxiliary loss and the counts for the real tokens `[n, hidden]` of one sequence."""
    logits = x @ weights["router.weight"].T
    experts = logits.shape[1]
    score = logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()
    choices = (score + weights.get("router.bias", 0)).argsort(-1, descending=True)[:, :top_k]
    chosen = torch.zeros_like(score).scatter(1, choices, 1)
    gates = score * chosen
    if renormalize or (renormalize is None and top_k > 1):
        gates = gates / gates.sum(-1, keepdim=True)
    out = sum(gates[:, e, None] * mlp(weights, f"experts.{e}", x, activation) for e in range(experts))
    if "shared.up.weight" in weights:
        out = out + mlp(weights, "shared", x)
    aux = z_loss * logits.logsumexp(-1).square().sum()
    if len(x):
        share, mean_score = chosen.mean(0) * experts / top_k, (score / score.sum(-1, keepdim=True)).mean(0)
        aux = aux + balance_loss * len(x) * (share * mean_score).sum()
    return out, aux, chosen.sum(0).long()
