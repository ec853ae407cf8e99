"""Top-k routing, with the balance loss of each sequence (DeepSeek-AI 2024), the z-loss (Zoph et al. 2022) and
balancing by a bias (Wang et al. 2024)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self, TypeAlias, get_args
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core._devices import host_list
from parallel_core._weights.declared import DeclaredModule
from parallel_core._weights.randomness import Constant, Init, Uniform
from parallel_core._weights.sharding import Sharding
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.differentiable import sum_partials
from parallel_core.comm.group import Group, GroupLike
from parallel_core.comm.mesh import Mesh
from parallel_core.errors import ConfigError, InputError, require_choice, require_positive
from parallel_core.moe.wide_linear import WideLinear
from parallel_kernels.checks import check_floats, check_ids, check_number, check_operand, check_values
from parallel_kernels.routing import route
from parallel_kernels.rows import wide_dtype

Scoring: TypeAlias = Literal["softmax", "sigmoid"]
_routers: WeakValueDictionary[int, Router] = WeakValueDictionary()


class Routing(NamedTuple):
    """A router's choices for this rank's tokens. Read it by name, since fields may be added.

    The last three cover the real tokens of all the tp ranks and are the same on each. They add up over cp and dp.

    Attributes:
        expert_ids: int64 `[T, k]`, the best first, or as they were forced. Of experts that tie, the lowest wins.
        weights: `[T, k]`, in at least fp32, and 0 for padding.
        balance_loss_sum: Already weighted. Before that, an even load gives 1 for each target.
        z_loss_sum: Already weighted: each sequence's mean squared log-sum-exp of logits, times its targets.
        tokens_per_expert: int64 `[num_experts]`: how many tokens chose each.
    """

    expert_ids: Tensor
    weights: Tensor
    balance_loss_sum: Tensor
    z_loss_sum: Tensor
    tokens_per_expert: Tensor


def check_routing(
    num_experts: int, top_k: int, scoring: str, renormalize: bool | None, route_scale: float, **rates: float
) -> None:
    require_positive(num_experts=num_experts, top_k=top_k)
    if top_k > num_experts:
        raise ConfigError(f"top_k={top_k} is more than the {num_experts} experts. Use 1 to {num_experts}.")
    require_choice("scoring", scoring, get_args(Scoring))
    require_choice("renormalize", renormalize, (None, False, True))
    check_number(route_scale, what="route_scale")
    for name, rate in rates.items():
        check_number(rate, what=name, zero=True)


def check_groups(num_experts: int, top_k: int, expert_groups: int, top_groups: int) -> None:
    require_positive(expert_groups=expert_groups, top_groups=top_groups)
    if num_experts % expert_groups:
        raise ConfigError(
            f"{num_experts} experts can't form expert_groups={expert_groups} equal groups. Use a divisor."
        )
    least = -(-top_k * expert_groups // num_experts)
    if not least <= top_groups <= expert_groups:
        raise ConfigError(
            f"top_groups={top_groups} can't serve top_k={top_k} from {expert_groups} group(s) of "
            f"{num_experts // expert_groups} experts. Use {least} to {expert_groups}."
        )


def check_expert_ids(ids: Tensor, num_experts: int) -> None:
    """Each row of `[..., top_k]` names different experts, or is all -1. The host does not wait for a GPU."""
    check_ids(ids, num_experts, what="expert_ids", ignore_index=-1, advice="Take them from this model.")
    ordered = ids.sort(-1).values
    distinct = (ordered.diff() > 0).all(-1) & (ordered[..., 0] >= 0)
    valid = distinct | (ordered[..., -1] < 0)

    def explain() -> str:
        first = (~valid).nonzero()[0].tolist()
        return (
            f"expert_ids holds {ids[tuple(first)].tolist()} at index {first}. A token's experts must all differ, "
            "or all be -1, which leaves the choice to the router. Pad with -1."
        )

    check_values(valid.all(), "A token's expert_ids must all differ, or all be -1.", explain)


def renormalizes(renormalize: bool | None, top_k: int) -> bool:
    """A lone weight that is scaled to 1 is a constant, through which the task's loss could not reach the router."""
    return top_k > 1 if renormalize is None else renormalize


class Router(DeclaredModule):
    """Chooses `top_k` experts for each token, in at least fp32 whatever the model's dtype or autocast.

    The balance loss of a sequence with n targets is n × Σ f P over the experts, where P is an expert's mean
    share of the real tokens' scores and f is its share of the choices times `num_experts`. So it is a sum
    over sequences, which no layout, microbatch size or packing changes. Over tp it sends two small all-reduces
    forward, and that of the weight's gradient backward; over cp, one forward.

    Args:
        hidden: The tokens' width.
        num_experts: How many experts there are.
        top_k: How many each token goes to.
        tp_group: Ranks that route different tokens of one microbatch, and return the same losses.
        cp_group: Ranks that hold different parts of the same sequences, and each return a part of the losses.
        scoring: `"softmax"` or `"sigmoid"`.
        renormalize: Scale each token's weights to add up to 1. By default, only if `top_k` is above 1: a lone
            weight would be a constant, and give the router no gradient. With `"softmax"` this is a softmax after top-k.
        route_scale: A factor on the weights, after that.
        expert_groups: The experts form this many equal runs, which each token ranks by the sum of their two best
            scores, with `bias`.
        top_groups: A token chooses within this many of its best groups.
        logit_bias: The linear has a trained bias, the parameter `logit_bias`.
        choice_bias: A `bias` is added to the scores for the choice alone. It is a saved buffer that starts at 0, and
            stays in fp32 when the model is cast to 16 bits.
        balance_loss: The balance loss's weight.
        z_loss: The z-loss's weight.
        bias_rate: Each `update_biases` moves `bias` by this much. A positive rate implies `choice_bias`.
        init: The weight's distribution. By default, that of `nn.Linear`. Biases start at 0.
        device: As for `nn.Linear`.
        dtype: As for `nn.Linear`.
    """

    weight: nn.Parameter
    logit_bias: nn.Parameter | None
    bias: Tensor | None

    def __init__(
        self,
        hidden: int,
        num_experts: int,
        top_k: int,
        *,
        tp_group: GroupLike = None,
        cp_group: GroupLike = None,
        scoring: Scoring = "softmax",
        renormalize: bool | None = None,
        route_scale: float = 1.0,
        expert_groups: int = 1,
        top_groups: int = 1,
        logit_bias: bool = False,
        choice_bias: bool = False,
        balance_loss: float = 0.01,
        z_loss: float = 0.0,
        bias_rate: float = 0.0,
        init: Init | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        require_positive(hidden=hidden)
        rates = {"balance_loss": balance_loss, "z_loss": z_loss, "bias_rate": bias_rate}
        check_routing(num_experts, top_k, scoring, renormalize, route_scale, **rates)
        check_groups(num_experts, top_k, expert_groups, top_groups)
        tp = Group.of(tp_group)
        record = Sharding.replicated(
            (num_experts, hidden), partial_over=tp, init=init or Uniform(hidden**-0.5), role="router"
        )
        offsets = (
            Sharding.replicated((num_experts,), partial_over=tp, init=Constant(0), role="router")
            if logit_bias
            else None
        )
        super().__init__({"weight": record, "logit_bias": offsets}, copies=tp, device=device, dtype=dtype)
        self.hidden, self.num_experts, self.top_k = hidden, num_experts, top_k
        self.tp_group, self.cp_group = tp, Group.of(cp_group)
        self.scoring, self.renormalize = scoring, renormalize
        self.route_scale, self.expert_groups, self.top_groups = route_scale, expert_groups, top_groups
        self.balance_loss, self.z_loss, self.bias_rate = balance_loss, z_loss, bias_rate
        biased = choice_bias or bias_rate
        bias = self.weight.new_zeros(num_experts, dtype=wide_dtype(self.weight)) if biased else None
        self.register_buffer("bias", bias)
        if biased:
            self._records["bias"] = Sharding.replicated((num_experts,), init=Constant(0))
        # No buffer: it differs between data ranks, and DDP would overwrite it with the first one's.
        self._load: Tensor | None = None
        self._register()

    def _register(self) -> None:
        """A compiled graph serves all layers, and finds its router by the value of this tensor."""
        self._token = torch.tensor([id(self)], device="cpu")
        _routers[id(self)] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.bias
        super()._apply(fn, recurse)
        # In bf16 a step of 0.001 would be lost on any bias above 0.5.
        if before is not None and self.bias is not None and self.bias.itemsize < 4:
            self.bias = before.to(self.bias.device, torch.float32)
        return self

    def forward(
        self,
        tokens: Tensor,
        *,
        padding_mask: Tensor | None = None,
        sequence_ids: Tensor | None = None,
        num_sequences: int | None = None,
        target_mask: Tensor | None = None,
        expert_ids: Tensor | None = None,
    ) -> Routing:
        """Route `[T, hidden]`.

        Args:
            tokens: This rank's tokens.
            padding_mask: Boolean `[T]`, true at real tokens. The others enter no loss and no count.
            sequence_ids: `[T]`: the sequence of each token. By default all tokens, on all tp and cp ranks, are one.
            num_sequences: A bound on those ids, which is the same on all tp and cp ranks.
            target_mask: Boolean `[T]`, true where the task's loss has a target. Both losses of a sequence are
                multiplied by their number, to keep their strength beside it. By default every real token has one.
            expert_ids: `[T, top_k]`: the experts to take in place of the best, or all -1 for a token that chooses
                its own. Their weights still come from this call's scores.
        """
        self._check(tokens, padding_mask, sequence_ids, num_sequences)
        check_operand(target_mask, tokens.shape[:1], tokens, what="target_mask", dtypes=(torch.bool,))
        logits = WideLinear.apply(tokens, self._with_grad_reduction("weight"), padding_mask)
        if self.logit_bias is not None:
            logits = logits + self._with_grad_reduction("logit_bias")
        if padding_mask is not None:
            logits = logits.where(padding_mask[:, None], 0)
        shape = tokens.shape[0], self.top_k
        check_operand(expert_ids, shape, tokens, what="expert_ids", dtypes=(torch.int64, torch.int32))
        if expert_ids is not None:
            check_expert_ids(expert_ids, self.num_experts)
        weights, expert_ids = route(
            logits,
            self.top_k,
            sigmoid=self.scoring == "sigmoid",
            renormalize=renormalizes(self.renormalize, self.top_k),
            scale=self.route_scale,
            groups=self.expert_groups,
            top_groups=self.top_groups,
            bias=self.bias,
            padding_mask=padding_mask,
            forced=expert_ids,
        )
        real = (
            expert_ids.new_ones(tokens.shape[0], 1) if padding_mask is None else padding_mask[:, None].long()
        )

        by_sequence = self.balance_loss or (self.z_loss and target_mask is not None)
        if sequence_ids is None or not by_sequence:
            sequence_ids, num_sequences = expert_ids.new_zeros(tokens.shape[0]), 1
        sequences = num_sequences or 1
        sequence_ids = sequence_ids.clamp(0, sequences - 1).long()
        cells = (expert_ids + sequence_ids[:, None] * self.num_experts).flatten()
        counts = cells.new_zeros(sequences * self.num_experts).scatter_add_(
            0, cells, real.expand_as(expert_ids).flatten()
        )
        counts = counts.view(sequences, self.num_experts)
        if by_sequence and target_mask is not None:  # One more column, so that no collective is added.
            targets = cells.new_zeros(sequences).scatter_add_(0, sequence_ids, target_mask.long())
            counts = torch.cat([counts, targets[:, None]], 1)
        counts = all_reduce(counts, self.tp_group).wait()
        load = counts[:, : self.num_experts].sum(0)
        if self.bias_rate and self.training and torch.is_grad_enabled():
            if torch.compiler.is_compiling() and logits.requires_grad:
                weights = _CountInBackward.apply(weights, load, self._token)
            else:
                self._count(load, logits)

        balance = z = logits.new_zeros(())
        strength = real
        if by_sequence:
            counts = all_reduce(counts, self.cp_group).wait().to(logits.dtype)
            choices = counts[:, : self.num_experts].sum(-1, keepdim=True).clamp(min=1)
            if target_mask is not None:
                strength = real * (counts[:, -1:] * self.top_k / choices)[sequence_ids]
        if self.balance_loss:
            shares = counts[:, : self.num_experts] / choices
            log_scores = logits if self.scoring == "softmax" else F.logsigmoid(logits)
            balance = (log_scores.softmax(-1) * (shares[sequence_ids] * strength)).sum()
            balance = balance * (self.balance_loss * self.num_experts)
            if self.top_k == self.num_experts:
                # The loss is then constant. Its rounding would decide which tokens count for the QK clip.
                balance = balance.detach() + 0 * balance
        if self.z_loss:
            z = (logits.logsumexp(-1, keepdim=True).square() * strength).sum() * self.z_loss
        if self.balance_loss or self.z_loss:
            balance, z = sum_partials(torch.stack([balance, z]), self.tp_group).unbind()
        return Routing(expert_ids, weights, balance, z, load)

    def _count(self, load: Tensor, logits: Tensor) -> None:
        """Add a training pass to the load that `update_biases` goes by, once however it is recomputed."""
        load = load.clone()
        if torch.compiler.is_compiling() or not _torch.in_backward():
            self._add_load(load)
        elif logits.requires_grad:
            # Only a reentrant checkpoint sends a gradient through its second pass. Its first had none, and
            # was not counted.
            logits.register_hook(lambda _: self._add_load(load))

    def _add_load(self, load: Tensor) -> None:
        # In place, so that each replay of a CUDA graph counts too.
        self._load = torch.zeros_like(load) if self._load is None else self._load.to(load.device)
        self._load.add_(load)

    def _check(self, tokens: Tensor, mask: Tensor | None, ids: Tensor | None, count: int | None) -> None:
        check_floats(tokens, what="tokens")
        self._check_width(tokens, self.hidden)
        if tokens.ndim != 2:
            raise InputError(f"tokens has shape {list(tokens.shape)}. Flatten it to [T, hidden].")
        check_operand(mask, tokens.shape[:1], tokens, what="padding_mask", dtypes=(torch.bool,))
        if (ids is None) != (count is None) or (count is not None and count < 0):
            raise InputError(
                f"num_sequences is {count}. Pass it, from 0 up, together with sequence_ids: finding it would "
                "stall the device."
            )
        if ids is not None and count is not None:
            check_operand(
                ids, tokens.shape[:1], tokens, what="sequence_ids", dtypes=(torch.int64, torch.int32)
            )
            real = ids if mask is None else ids.where(mask, 0)
            check_ids(real, max(count, 1), what="sequence_ids", advice="Raise num_sequences.")

    def extra_repr(self) -> str:
        return f"{self.hidden}, {self.num_experts}, top_k={self.top_k}, scoring={self.scoring!r}"


def update_biases(module: nn.Module, *, mesh: Mesh | None) -> None:
    """Collective. Raise the bias of each expert that got fewer tokens than the mean, and lower the others'.

    Call it once a step, after the last backward pass. It serves every router in `module` that has a `bias_rate`,
    from all the tokens that they saw since the last call in training mode with gradients on, with one all-reduce
    over `mesh.dp_cp`. The counts are integers, so the biases are the same at every layout.
    """
    biases = {
        part: part.bias
        for part in module.modules()
        if isinstance(part, Router) and part.bias is not None and part.bias_rate
    }
    if not biases:
        return
    loads = [
        torch.zeros_like(bias, dtype=torch.int64) if router._load is None else router._load.to(bias.device)
        for router, bias in biases.items()
    ]
    totals = all_reduce(torch.cat(loads), Group() if mesh is None else mesh.dp_cp).wait()
    for (router, bias), load in zip(biases.items(), totals.split([len(load) for load in loads]), strict=True):
        bias.add_((load.sum() - load * router.num_experts).sign(), alpha=router.bias_rate)
        if router._load is not None:
            router._load.zero_()


@torch.library.custom_op("parallel_core::count_load", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _count_load(grad: Tensor, load: Tensor, token: Tensor) -> Tensor:
    """The gradient passes through, which keeps the compiler from dropping the call."""
    _routers[host_list(token)[0]]._add_load(load)
    return grad.clone()


@_count_load.register_fake
def _(grad: Tensor, *_: object) -> Tensor:
    return torch.empty_like(grad)


class _CountInBackward(torch.autograd.Function):
    """Compiled code can't tell a recomputation from a first pass, but its backward runs once."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, load: Tensor, token: Tensor) -> Tensor:
        ctx.save_for_backward(load, token)
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _count_load(grad, *ctx.saved_tensors), None, None
