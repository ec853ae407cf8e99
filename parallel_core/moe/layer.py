"""The layer that takes an MLP's place: route, dispatch, apply the experts, combine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import parallel_kernels as kernels
from parallel_core import _torch
from parallel_core._weights.dtensors import under_fsdp
from parallel_core._weights.full_sharding import full_sharding_of
from parallel_core._weights.randomness import Init
from parallel_core.backends.activation import Activation
from parallel_core.backends.matmul import compute_dtype
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.differentiable import gather_tokens, scatter_tokens
from parallel_core.comm.group import Group, GroupLike
from parallel_core.comm.mesh import Mesh
from parallel_core.errors import ConfigError, InputError, LayoutError, require_positive
from parallel_core.moe.dispatcher import TokenDispatcher
from parallel_core.moe.experts import Experts
from parallel_core.moe.router import Router, Routing, Scoring, check_expert_ids
from parallel_core.moe.shared_gate import SharedGate
from parallel_kernels.checks import check_ids, check_operand


class MoEOutput(NamedTuple):
    """The result of an `MoE` call. Read it by name, since fields may be added.

    The loss and the counts cover the real tokens of all the tp ranks and are the same on each. They add up over cp
    and dp.

    Attributes:
        output: Shaped as the input. The routed experts add nothing to padding.
        aux_loss_sum: The balance loss and the z-loss, already weighted. Add it to the summed loss.
        tokens_per_expert: int64 `[num_experts]`: how many tokens chose each, dropped or not.
        dropped: An int64 scalar: how many of those choices found their expert full.
        expert_ids: int64, shaped as the input with `top_k` in place of its features, and -1 at padding. Only on
            request.
    """

    output: Tensor
    aux_loss_sum: Tensor
    tokens_per_expert: Tensor
    dropped: Tensor
    expert_ids: Tensor | None = None


class TokenInfo(NamedTuple):
    """The keyword arguments of `MoE.forward`."""

    padding_mask: Tensor | None
    sequence_ids: Tensor | None
    num_sequences: int | None
    target_mask: Tensor | None
    expert_ids: Tensor | None
    return_expert_ids: bool


class MoE(nn.Module):
    """A `Router`, a `TokenDispatcher` and `Experts`.

    |                  | plain                                  | sequence parallel |
    |------------------|----------------------------------------|-------------------|
    | input and output | `[T, hidden]`, whole on every tp rank  | `[T / n, hidden]` |
    | sends over tp    | one all-gather in each direction       | no tokens         |

    Either way each token is routed by one tp rank alone. So the experts' gradients are summed over
    `mesh.expert_dp`, which takes in any tp ranks that hold the same experts, and the rest over `mesh.dp_cp`.

    Args:
        hidden: The width of input and output.
        ffn_hidden: Each expert's inner width.
        num_experts: The number of experts on all ranks together.
        top_k: How many each token goes to.
        group: The ranks that hold different experts: `mesh.ep`.
        tp_group: `mesh.tp`, whenever that has several ranks.
        cp_group: `mesh.cp`, likewise.
        expert_tp_group: The ranks that split each expert: `mesh.expert_tp`.
        sequence_parallel: The input's dimension 0 is split over `tp_group`.
        batch_first: An input of three dimensions is `[batch, seq, hidden]`, and not `[seq, batch, hidden]`.
        shared: The shared experts: any module that takes and returns tokens laid out as this layer's are, such
            as a `transformer.MLP` as wide as all of them. It runs while the all-to-all is in flight.
        shared_gate: Multiply their output by the sigmoid of a linear of width 1, `shared_gate.weight`.
        score_before_experts: A routing weight multiplies the expert's input and not its output, as in Llama 4.
        activation: As for `Experts`.
        gated: As for `Experts`.
        bias: As for `Experts`.
        swiglu_alpha: As for `Experts`.
        swiglu_limit: As for `Experts`.
        swiglu_offset: As for `Experts`.
        scoring: As for `Router`.
        renormalize: As for `Router`.
        route_scale: As for `Router`.
        expert_groups: As for `Router`.
        top_groups: As for `Router`.
        logit_bias: As for `Router`.
        choice_bias: As for `Router`.
        balance_loss: As for `Router`.
        z_loss: As for `Router`.
        bias_rate: As for `Router`.
        capacity: As for `TokenDispatcher`.
        capacity_factor: As for `TokenDispatcher`.
        chunks: Send each rank's tokens in this many parts, so that some travel while the experts work on others.
            All ranks must give the same number, which the first call checks.
        init: The distribution of the router's and the experts' weights. By default, that of `nn.Linear`.
        device: As for `nn.Linear`.
        dtype: As for `nn.Linear`.

    Attributes:
        router: The `Router`.
        dispatcher: The `TokenDispatcher`.
        experts: The `Experts`.
    """

    def __init__(
        self,
        hidden: int,
        ffn_hidden: int,
        num_experts: int,
        top_k: int,
        *,
        group: GroupLike,
        tp_group: GroupLike = None,
        cp_group: GroupLike = None,
        expert_tp_group: GroupLike = None,
        sequence_parallel: bool = False,
        batch_first: bool = True,
        shared: nn.Module | None = None,
        shared_gate: bool = False,
        score_before_experts: bool = False,
        activation: Activation = "silu",
        gated: bool = True,
        bias: bool = False,
        swiglu_alpha: float = 1.0,
        swiglu_limit: float | None = None,
        swiglu_offset: float = 0.0,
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
        capacity: int | None = None,
        capacity_factor: float | None = None,
        chunks: int = 1,
        init: Init | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.tp_group, self.sequence_parallel, self.batch_first = (
            Group.of(tp_group),
            sequence_parallel,
            batch_first,
        )
        if (
            self.tp_group.size > 1
            and getattr(shared, "sequence_parallel", sequence_parallel) != sequence_parallel
        ):
            raise ConfigError(f"The layer has sequence_parallel={sequence_parallel}. Give `shared` the same.")
        if shared_gate and shared is None:
            raise ConfigError("shared_gate=True needs shared experts. Pass them as `shared`.")
        require_positive(chunks=chunks)
        if chunks > 1 and capacity is not None:
            raise ConfigError(
                f"chunks={chunks} can't divide a fixed capacity={capacity}. Use capacity_factor, or 1 chunk."
            )
        self.chunks = chunks
        groups: dict[str, Any] = {"group": group, "expert_tp_group": expert_tp_group}
        weights: dict[str, Any] = {"init": init, "device": device, "dtype": dtype}
        self.dispatcher = TokenDispatcher(
            num_experts, capacity=capacity, capacity_factor=capacity_factor, **groups
        )
        self.router = Router(
            hidden,
            num_experts,
            top_k,
            tp_group=tp_group,
            cp_group=cp_group,
            scoring=scoring,
            renormalize=renormalize,
            route_scale=route_scale,
            expert_groups=expert_groups,
            top_groups=top_groups,
            logit_bias=logit_bias,
            choice_bias=choice_bias,
            balance_loss=balance_loss,
            z_loss=z_loss,
            bias_rate=bias_rate,
            **weights,
        )
        self.experts = Experts(
            hidden,
            ffn_hidden,
            num_experts,
            activation=activation,
            gated=gated,
            bias=bias,
            swiglu_alpha=swiglu_alpha,
            swiglu_limit=swiglu_limit,
            swiglu_offset=swiglu_offset,
            **groups,
            **weights,
        )
        self.shared, self.score_before_experts = shared, score_before_experts
        self.shared_gate = (
            SharedGate(hidden, self.tp_group, sequence_parallel, **weights) if shared_gate else None
        )
        # Set by `call_with_tokens`, for a layer inside a module that passes on no arguments.
        self._tokens: TokenInfo | None = None
        self._tokens_in_backward: TokenInfo | None = None

    def forward(
        self,
        x: Tensor,
        *,
        padding_mask: Tensor | None = None,
        sequence_ids: Tensor | None = None,
        num_sequences: int | None = None,
        target_mask: Tensor | None = None,
        expert_ids: Tensor | None = None,
        return_expert_ids: bool = False,
    ) -> MoEOutput:
        """Collective. The number of tokens may differ between data ranks, and be 0.

        Args:
            x: `[T, hidden]`, which by default is one sequence, or a batch of sequences in three dimensions.
            padding_mask: Boolean, shaped as `x` less its features, true at real tokens. Only those are routed.
            sequence_ids: Shaped likewise: each token's sequence, numbered alike on all tp and cp ranks.
            num_sequences: A bound on those ids.
            target_mask: Shaped likewise, true where the task's loss has a target; as for `Router`.
            expert_ids: Shaped likewise, and then `top_k`: the experts to force, as for `Router`.
            return_expert_ids: Return each token's experts. Where tp ranks hold whole tokens, it adds an all-gather.
        """
        eager = torch.compiler.is_compiling() and not self._compiles(x)
        run = torch.compiler.disable(self._forward) if eager else self._forward
        given = padding_mask, sequence_ids, num_sequences, target_mask, expert_ids, return_expert_ids
        return run(x, TokenInfo(*given))

    def _compiles(self, x: Tensor) -> bool:
        """Whether no size depends on the data, and a graph would keep all that the other ranks or the bias need."""
        dispatcher, backward = self.dispatcher, x.requires_grad or not torch.is_grad_enabled()
        wrapped = self._tokens is not None or self._tokens_in_backward is not None
        counting = self.router.bias_rate and self.training
        if wrapped or not self._has_own_parts() or (counting and not backward):
            return False
        fixed = dispatcher.capacity is not None and dispatcher.num_experts >= dispatcher.group.size
        return dispatcher._alone or (fixed and backward)

    def _has_own_parts(self) -> bool:
        """A user's experts or dispatcher get the public steps: `dispatch`, `experts(rows, counts)`, `combine`."""
        steps = "dispatch", "combine"
        return _keeps(self.dispatcher, TokenDispatcher, *steps) and _keeps(self.experts, Experts, "forward")

    def _forward(self, x: Tensor, given: TokenInfo) -> MoEOutput:
        self._check_wrappers()
        mask, ids, sequences, targets, forced, return_expert_ids = self._completed(given, x)
        if x.ndim not in (2, 3):
            raise InputError(f"The input has shape {list(x.shape)}. Give it two or three dimensions.")
        check_operand(mask, x.shape[:-1], x, what="padding_mask", dtypes=(torch.bool,))
        check_operand(ids, x.shape[:-1], x, what="sequence_ids", dtypes=(torch.int64, torch.int32))
        check_operand(targets, x.shape[:-1], x, what="target_mask", dtypes=(torch.bool,))
        choices = (*x.shape[:-1], self.router.top_k)
        check_operand(forced, choices, x, what="expert_ids", dtypes=(torch.int64, torch.int32))
        if ids is None and sequences is None and x.ndim == 3:
            ids, sequences = self._rows_as_sequences(x)
        tp, tokens = self.tp_group, x.flatten(0, -2)
        mask, ids, targets = (None if some is None else some.flatten() for some in (mask, ids, targets))
        count, whole = tokens.shape[0], tp.size > 1 and not self.sequence_parallel
        if whole:
            tokens, (mask, ids, targets) = _share(tokens, tp, mask, ids, targets)

        # A router of the user's own need not take these two where they are not used.
        extras = {} if targets is None else {"target_mask": targets}
        if forced is not None:
            extras["expert_ids"] = self._own_choices(forced.flatten(0, -2), whole)
        routing = self.router(tokens, padding_mask=mask, sequence_ids=ids, num_sequences=sequences, **extras)
        if not _keeps(self.router, Router, "forward"):  # The sort would drop a bad id in silence.
            routed = routing.expert_ids if mask is None else routing.expert_ids.where(mask[:, None], 0)
            advice = "Have the router choose among the layer's experts."
            check_ids(routed, self.dispatcher.num_experts, what="The router's expert_ids", advice=advice)
        shared: list[Tensor] = []

        def meanwhile() -> None:
            if self.shared is not None:
                out = self.shared(x)
                shared.append(out if self.shared_gate is None else out * self.shared_gate(x).to(out.dtype))

        output, dropped = self._apply_experts(tokens, routing, mask, meanwhile)
        if whole:
            output = gather_tokens(output, tp)
            output = output if output.shape[0] == count else output[:count]
        output = output.view(x.shape)
        if self.dispatcher.capacity or self.dispatcher.capacity_factor:
            dropped = all_reduce(dropped, tp).wait()
        aux_loss_sum = routing.balance_loss_sum + routing.z_loss_sum
        chosen = None
        if return_expert_ids:
            chosen = routing.expert_ids if mask is None else routing.expert_ids.where(mask[:, None], -1)
            chosen = (gather_tokens(chosen, tp)[:count] if whole else chosen).view(choices)
        return MoEOutput(
            output + shared[0] if shared else output, aux_loss_sum, routing.tokens_per_expert, dropped, chosen
        )

    def _own_choices(self, forced: Tensor, whole: bool) -> Tensor:
        """The forced experts of the tokens that this rank routes."""
        if not whole:
            return forced
        tp = self.tp_group
        check_expert_ids(forced, self.router.num_experts)  # A bad id must stop all the ranks that have it.
        return scatter_tokens(F.pad(forced, (0, 0, 0, -len(forced) % tp.size), value=-1), tp)

    def _apply_experts(
        self, tokens: Tensor, routing: Routing, mask: Tensor | None, meanwhile: Callable[[], None]
    ) -> tuple[Tensor, Tensor]:
        """The routed experts' output for this rank's tokens, and the number of choices that were dropped."""
        dispatcher, ids, weights = self.dispatcher, routing.expert_ids, routing.weights
        dtype = compute_dtype(tokens)
        if self._has_own_parts() and (dispatcher._alone or dispatcher.capacity is None):
            train = any(weight.requires_grad for weight in self.experts.parameters())
            return dispatcher._apply(
                self._run_experts,
                tokens.to(dtype),
                ids,
                weights,
                mask,
                meanwhile,
                chunks=self.chunks,
                experts_train=train,
            )
        if self.score_before_experts:  # Each choice has its own input, and so travels as a token of its own.
            mask = None if mask is None else mask[:, None].expand_as(ids).flatten()
            tokens, ids = (tokens[:, None] * weights[..., None]).flatten(0, 1), ids.reshape(-1, 1)
            weights = weights.new_ones(ids.shape)
        tokens = tokens.to(dtype)
        if _keeps(dispatcher, TokenDispatcher, "dispatch"):
            own = self._has_own_parts()
            rows, counts, route = dispatcher._dispatch(tokens, ids, mask, meanwhile, on_device=own)
        else:
            rows, counts, route = dispatcher.dispatch(tokens, ids, padding_mask=mask, meanwhile=meanwhile)
        output = dispatcher.combine(self.experts(rows, counts), weights, route)
        if self.score_before_experts and self.router.top_k > 1:
            output = output.unflatten(0, routing.expert_ids.shape).sum(1, dtype=output.dtype)
        return output, route.dropped

    def _run_experts(
        self, tokens: Tensor, slots: Tensor, counts: Tensor, weights: Tensor, rows: int
    ) -> Tensor:
        """For each token, the weighted sum over those of its experts that are on this rank."""
        if not self.score_before_experts:
            return self.experts(tokens, counts, weights=weights, slots=slots, num_rows=rows)
        factors = kernels.permute(weights.reshape(-1, 1), slots.reshape(-1, 1), rows)
        inputs = (kernels.permute(tokens, slots, rows) * factors).to(tokens.dtype)
        return kernels.combine(self.experts(inputs, counts), slots)

    def flops(self, length: float) -> float:
        """The FLOPs of the forward matrix products for one sequence of `length` tokens, over all ranks.

        They are the router's and the shared gate's, those of `top_k` experts for each token, and
        `shared.flops(length)` if it exists.
        """
        experts = self.experts
        features = experts.num_experts + self.router.top_k * (2 + experts.gated) * experts.ffn_hidden
        features += self.shared_gate is not None
        shared = getattr(self.shared, "flops", None)
        return 2 * length * experts.hidden * features + (shared(length) if shared else 0)

    def _completed(self, given: TokenInfo, x: Tensor) -> TokenInfo:
        """The call's arguments, with those that it lacks taken from the block around this layer."""
        known = self._tokens
        if known is None and self._tokens_in_backward is not None and _torch.in_backward():
            known = self._tokens_in_backward
        if known is None or known.sequence_ids is None:
            return given
        shape, mine = known.sequence_ids.shape, x.shape[:-1]
        if [size for size in shape if size != 1] != [size for size in mine if size != 1]:
            unforced = known.expert_ids is not None and given.expert_ids is None
            if unforced or (given.padding_mask is None and given.sequence_ids is None):
                raise InputError(
                    f"A block gave its mlp tokens of shape {list(shape)}, but the MoE inside got {list(mine)}, so it "
                    "can't tell which are padding. Have the mlp's forward take padding_mask, sequence_ids, "
                    "num_sequences, target_mask and any expert_ids, and pass them on in the new order."
                )
            return given
        shaped = (v.reshape(*mine, *v.shape[len(shape) :]) if isinstance(v, Tensor) else v for v in known)
        return TokenInfo._make(
            theirs if own is None or own is False else own for own, theirs in zip(given, shaped, strict=True)
        )

    def _check_wrappers(self) -> None:
        """DDP's or FSDP2's one group is `expert_dp` too only if the experts are spread over exactly the tp ranks."""
        spread = self.experts.group.size * self.experts.expert_tp_group.size
        if spread == self.tp_group.size or full_sharding_of(self) is not None:
            return
        ddp = nn.parallel.DistributedDataParallel._active_ddp_module
        under_ddp = ddp is not None and any(each is self.experts.up_weight for each in ddp._module_parameters)
        if under_ddp or under_fsdp(self.experts):
            raise LayoutError(
                f"With ep × expert_tp = {spread} and tp = {self.tp_group.size}, {'DDP' if under_ddp else 'FSDP2'} "
                "treats the wrong ranks' experts as copies. Build the model again without it, and use "
                "data_parallel.DistributedOptimizer or data_parallel.fully_shard."
            )

    def _check_mesh(self, mesh: Mesh) -> None:
        """Called by an optimizer, which is the first to see both the layer and its mesh."""
        for name, given, axis, harm in (
            ("tp", self.tp_group, mesh.tp, "its gradients would be wrong"),
            (
                "cp",
                self.router.cp_group,
                mesh.cp,
                "its auxiliary losses would see only parts of the sequences",
            ),
        ):
            if given.size != axis.size and (name == "tp" or self.router.balance_loss or self.router.z_loss):
                raise LayoutError(
                    f"The mesh has {name}={axis.size}, but an MoE's {name}_group has {given.size} rank(s), so "
                    f"{harm}. Build it with {name}_group=mesh.{name}."
                )

    def _rows_as_sequences(self, x: Tensor) -> tuple[Tensor, int]:
        if not self.batch_first:
            return torch.arange(x.shape[1], device=x.device).expand(x.shape[:2]), x.shape[1]
        ranks = self.tp_group if self.sequence_parallel else Group()
        ids = torch.arange(x.shape[0], device=x.device) + ranks.rank * x.shape[0]
        return ids[:, None].expand(x.shape[:2]), ranks.size * x.shape[0]

    def extra_repr(self) -> str:
        return f"group={self.dispatcher.group}, sequence_parallel={self.sequence_parallel}"


def _keeps(part: object, kind: type, *methods: str) -> bool:
    """Whether neither a subclass nor a patch has replaced these methods of `kind`."""
    return all(
        getattr(type(part), name) is getattr(kind, name) and name not in part.__dict__ for name in methods
    )


def _share(
    tokens: Tensor, tp: Group, mask: Tensor | None, *others: Tensor | None
) -> tuple[Tensor, list[Tensor | None]]:
    """This rank's part of whole tokens and of what describes them, after padding has made their number divide."""
    if padding := -tokens.shape[0] % tp.size:
        mask = tokens.new_ones(tokens.shape[0], dtype=torch.bool) if mask is None else mask
        tokens = F.pad(tokens, (0, 0, 0, padding))
    padded = (F.pad(some, (0, padding)) if padding and some is not None else some for some in (mask, *others))
    mine = [None if some is None else some.tensor_split(tp.size)[tp.rank] for some in padded]
    return scatter_tokens(tokens, tp), mine
