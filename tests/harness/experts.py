"""A mixture of experts written token by token and sequence by sequence, in plain torch."""

import torch
import torch.nn.functional as F

_ACTIVATIONS = {"silu": F.silu, "relu": F.relu, "gelu": F.gelu}


def mlp(weights, prefix, x, activation="silu", swiglu_alpha=1.0, swiglu_limit=None, swiglu_offset=0.0):
    def linear(name, x):
        return F.linear(x, weights[f"{prefix}.{name}.weight"], weights.get(f"{prefix}.{name}.bias"))

    if swiglu_limit:
        gate, up = (
            linear("gate", x).clamp(max=swiglu_limit),
            linear("up", x).clamp(-swiglu_limit, swiglu_limit),
        )
        return linear("down", gate * (swiglu_alpha * gate).sigmoid() * (up + swiglu_offset))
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
    route_scale=1.0,
    expert_groups=1,
    top_groups=1,
    score_before_experts=False,
    **others,
):
    """The output, the auxiliary loss and the counts for the real tokens `[n, hidden]` of one sequence."""
    logits = x @ weights["router.weight"].T + weights.get("router.logit_bias", 0)
    experts = logits.shape[1]
    score = logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()
    chosen, size = torch.zeros_like(score), experts // expert_groups
    for token, merits in enumerate((score + weights.get("router.bias", 0)).tolist()):
        groups = [range(first, first + size) for first in range(0, experts, size)]
        groups.sort(key=lambda group: -sum(sorted(merits[e] for e in group)[-2:]))
        allowed = [e for group in groups[:top_groups] for e in group]
        chosen[token, sorted(allowed, key=lambda e: -merits[e])[:top_k]] = 1
    gates = score * chosen
    if renormalize or (renormalize is None and top_k > 1):
        gates = gates / gates.sum(-1, keepdim=True)
    before, after = (gates * route_scale, chosen) if score_before_experts else (chosen, gates * route_scale)
    swiglu = {name: value for name, value in others.items() if name.startswith("swiglu_")}
    out = sum(
        after[:, e, None] * mlp(weights, f"experts.{e}", before[:, e, None] * x, activation, **swiglu)
        for e in range(experts)
    )
    if "shared.up.weight" in weights:
        gate = (x @ weights["shared_gate.weight"].T).sigmoid() if "shared_gate.weight" in weights else 1
        out = out + gate * mlp(weights, "shared", x)
    aux = z_loss * logits.logsumexp(-1).square().sum()
    if len(x):
        share, mean_score = chosen.mean(0) * experts / top_k, (score / score.sum(-1, keepdim=True)).mean(0)
        aux = aux + balance_loss * len(x) * (share * mean_score).sum()
    return out, aux, chosen.sum(0).long()
