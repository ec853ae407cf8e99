"""One rank's computation during one step: the forward, backward and weight-gradient passes of its stages."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from parallel_core import _torch
from parallel_core._autograd import offload
from parallel_core._autograd.grad_owners import owner_of
from parallel_core._autograd.weight_grads import WeightGradQueue
from parallel_core._devices import capturing, to_device
from parallel_core._weights.full_sharding import ShardedStages
from parallel_core.backends.matmul import no_autocast
from parallel_core.errors import InputError
from parallel_core.pipeline_parallel.runtime import boundary
from parallel_core.pipeline_parallel.runtime.interleaving import Interleaving
from parallel_core.pipeline_parallel.runtime.mailbox import Mailbox
from parallel_core.pipeline_parallel.schedules.actions import Action, Pair
from parallel_core.pipeline_parallel.schedules.schedule import Schedule


class _Graph(NamedTuple):
    """What backward needs. It starts from edges, not outputs, so that an output is freed once it is sent."""

    roots: list[GradientEdge | None]
    input_grads: list[Tensor]


class Passes:
    """Runs actions, taking their inputs from the mailbox and leaving their results in it.

    Args:
        scale: The factor on each loss, or `None` for a run with no backward.
        headers: Whether shapes travel as headers.
        at_once: As for `WeightGradQueue`.
        sharded: Those of the stages that are fully sharded.
    """

    def __init__(
        self,
        stages: Mapping[int, nn.Module],
        schedule: Schedule,
        mailbox: Mailbox,
        microbatches: Sequence[Any],
        *,
        scale: float | Tensor | None,
        headers: bool,
        at_once: Collection[int],
        sharded: ShardedStages,
    ) -> None:
        self.stages, self.mailbox, self.microbatches = stages, mailbox, microbatches
        self.scale, self.headers, self._at_once = scale, headers, at_once
        self._sharded = sharded
        self._deferring = {stage for stage, module in stages.items() if sharded.may_defer(module)}
        self._last_actions = {action.stage: action for action in schedule.actions[mailbox.group.rank]}
        self._parameters = {stage: list(module.parameters()) for stage, module in stages.items()}
        self.last = len(schedule.placement) - 1
        self._sums: dict[str, Tensor] = {}
        self._outputs: dict[int, Any] = {}
        self._detached_losses = 0
        self._split = {(s, index) for s, kind, index in schedule.actions[mailbox.group.rank] if kind == "W"}
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._queues: dict[tuple[int, int], WeightGradQueue] = {}
        self._failed_halves: dict[Pair, Action] = {}
        paired = {(f.stage, b.stage) for f, b in schedule.pairs.items() if f.stage in stages}
        self._separable = {both for both in paired if _are_separable(*(stages[stage] for stage in both))}

    def gather_weights(self) -> None:
        """Collective. Gathered weights are other objects than the shards in whose places they stand."""
        if not self._sharded:
            return
        self._sharded.gather()
        for stage, shards in self._parameters.items():
            self._parameters[stage] = gathered = list(self.stages[stage].parameters())
            pairs = zip(shards, gathered, strict=True)
            self._at_once = {*self._at_once, *(id(new) for old, new in pairs if id(old) in self._at_once)}

    def run(self, work: Action | Pair) -> None:
        if isinstance(work, Action):
            self._run(work)
        elif (work.forward.stage, work.backward.stage) in self._separable and not capturing():
            self._interleave(work)
        else:
            for action in work:
                self._failed_halves = {work: action}
                self._run(action)

    def culprit(self, work: Action | Pair) -> Action:
        """The action in which `run` has raised."""
        return work if isinstance(work, Action) else self._failed_halves.get(work, work.forward)

    def _interleave(self, pair: Pair) -> None:
        # A model's stage runs a model that is not its child.
        model: Any = vars(self.stages[pair.forward.stage]).get("model")
        turns = Interleaving(self.mailbox.device, [model] if _torch.is_fsdp_unit(model) else [])
        try:
            turns.run(
                partial(self._run, pair.forward), partial(self._run, pair.backward, turns.wait_for_forward)
            )
        finally:
            if turns.failure:
                self._failed_halves = {pair: getattr(pair, turns.failure[0])}
                turns.failure = None  # The error's traceback leads back here, and holds the activations.

    def _run(self, action: Action, before_end: Callable[[], None] | None = None) -> None:
        stage, kind, index = action
        if kind == "F":
            with torch.set_grad_enabled(self.scale is not None):
                self._forward(stage, index)
            return
        last = action == self._last_actions[stage]
        if last and kind == "B":  # Each layer's reduction then overlaps the backward of those before it.
            self._sharded.release(stage)
        # The caller's autocast encloses the whole step, but is meant for forward alone.
        with no_autocast(self.mailbox.device):
            if kind != "W":
                with self._collecting(stage, index):
                    self._backward(stage, index, before_end)
            if kind != "I":
                self._queues.pop((stage, index)).run()
            if kind == "W" and stage in self._deferring:
                self._sharded.flush()  # Adds 16-bit gradients to their fp32 sums.
                if last:
                    self._sharded.release(stage)
                    self._sharded.flush()

    def results(self) -> list[Any]:
        """On the last stage's rank: one dict of the scaled loss and the metrics, or every output in order."""
        return [self._sums] if self._sums else [output for _, output in sorted(self._outputs.items())]

    def forget(self) -> None:
        """Free the activations of a step that has failed, which may have run out of memory."""
        self._graphs.clear()
        self._queues.clear()

    def _forward(self, stage: int, index: int) -> None:
        mail, module, training = self.mailbox, self.stages[stage], self.scale is not None
        previous, input_grads = None, list[Tensor]()
        if stage:
            arrived = mail.layouts[stage - 1, index], mail.tensors.pop((True, stage - 1, index))
            previous, input_grads = boundary.enter(*arrived)
        if training:
            offload.begin_pass()
            split = (stage, index) in self._split
            self._queues[stage, index] = WeightGradQueue(module, defer=split, at_once=self._at_once)
        with self._collecting(stage, index):
            output = module(previous, self.microbatches[index])
        if stage < self.last:
            roots = self._pass_on(output, stage, index)
        elif training:
            roots = [self._add_up(output)]
            self._check_graph(roots[0])
            mail.tensors[False, stage, index] = [torch.ones_like(roots[0])]
        else:
            self._outputs[index] = output
        if training:
            edges = [get_gradient_edge(root) if root.requires_grad else None for root in roots]
            self._graphs[stage, index] = _Graph(edges, input_grads)

    def _collecting(self, stage: int, index: int) -> AbstractContextManager[None]:
        queue = self._queues.get((stage, index)) if stage in self._deferring else None
        return nullcontext() if queue is None else queue.collecting()

    def _pass_on(self, output: object, stage: int, index: int) -> list[Tensor]:
        """Leave an output for the next stage, and return the tensors for which gradients will come back."""
        mail, place = self.mailbox, (stage, index)
        layout, tensors = boundary.flatten(output, training=self.scale is not None)
        if place in mail.layouts:
            layout, tensors = mail.layouts[place], boundary.meet_claim(mail.layouts[place], layout, tensors)
        tensors = [to_device(tensor, mail.device) for tensor in tensors]
        if self.headers and stage + 1 not in self.stages:
            mail.headers_to_send[place] = boundary.write_header(layout)
        mail.layouts[place], mail.tensors[True, stage, index] = layout, [t.detach() for t in tensors]
        return [tensor for entry, tensor in zip(layout, tensors, strict=True) if entry.needs_grad]

    def _add_up(self, output: object) -> Tensor:
        """Count a microbatch's loss and metrics, and return the scaled loss."""
        values: dict[str, Any] = dict(output) if isinstance(output, Mapping) else {"loss": output}
        loss = values.get("loss")
        if not isinstance(loss, Tensor) or loss.ndim or not loss.is_floating_point():
            given = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)[:80]
            raise InputError(
                f'The last stage must return a scalar loss, or a dict with one under "loss", but gave {given}. '
                "For outputs with no loss, use evaluate()."
            )
        values["loss"] = loss = _widen(loss) * self.scale  # type: ignore[operator]
        for name, value in values.items():
            if not isinstance(name, str) or not isinstance(value, Tensor | int | float):
                raise InputError(
                    f"A metric is a named tensor or number, but {name!r} is {type(value).__name__}."
                )
            if not isinstance(value, Tensor):
                value = torch.full((), value, device=self.mailbox.device)
            value = to_device(_widen(value.detach()), self.mailbox.device)
            total = self._sums.get(name)
            if total is not None and total.shape != value.shape:
                raise InputError(
                    f"Metrics are summed over microbatches, but {name!r} has the shapes {tuple(total.shape)} "
                    f"and {tuple(value.shape)}. Reduce it to one shape."
                )
            self._sums[name] = value.clone() if total is None else total + value
        return loss

    def _check_graph(self, loss: Tensor) -> None:
        """A microbatch's loss may be a constant. So may all, on a data rank with no samples, and so this only warns."""
        self._detached_losses += not loss.requires_grad
        if self._detached_losses == len(self.microbatches):
            warnings.warn(
                "No loss of this step requires a gradient, so it trains nothing. Unfreeze some weights, compute the "
                "loss without detach() or no_grad(), or use evaluate(). For a microbatch with no targets, return the "
                "empty sum.",
                stacklevel=1,
            )

    def _backward(self, stage: int, index: int, before_end: Callable[[], None] | None) -> None:
        """`before_end` runs ahead of what others leave for the end of backward, where FSDP2 frees all weights."""
        mail, (roots, input_grads) = self.mailbox, self._graphs.pop((stage, index))
        grads = mail.tensors.pop((False, stage, index))
        pairs = [(root, grad) for root, grad in zip(roots, grads, strict=True) if root is not None]
        if pairs:
            pairs += [] if before_end is None else [_calling_at_end(before_end)]
            unset = [p for p in self._parameters[stage] if p.grad is None and p.requires_grad]
            torch.autograd.backward([root for root, _ in pairs], [grad for _, grad in pairs])
            for parameter in unset:
                _unshare_grad(parameter)
        if stage:
            wanted = boundary.gradients_of(mail.layouts[stage - 1, index])
            unused = () if input_grads else wanted
            mail.tensors[False, stage - 1, index] = input_grads + boundary.allocate(
                unused, mail.device, torch.zeros
            )
            input_grads.clear()


def _calling_at_end(function: Callable[[], None]) -> tuple[GradientEdge, Tensor]:
    """One more root, and its gradient. Autograd runs a leaf before any other node, so its callback is the first."""
    leaf = torch.empty(0, device="cpu", requires_grad=True)
    leaf.register_hook(lambda _: _torch.after_backward(function))
    return get_gradient_edge(leaf), leaf.detach()


def _are_separable(one: nn.Module, other: nn.Module) -> bool:
    """Whether one stage may run while the other is half done.

    A module that both hold could be in two calls at once, and blocks and FSDP2 keep notes on the call that they
    are in. A module with no children, such as a tied embedding, is never left halfway.
    """
    shared = set(one.modules()) & set(other.modules())
    return not any(_torch.is_fsdp_unit(part) or any(True for _ in part.children()) for part in shared)


def _unshare_grad(parameter: Tensor) -> None:
    """Autograd may keep a view of an activation's gradient as a first `.grad`, as for `x + bias[None]`.

    The next microbatch would then add to memory that is still to be sent, or that a weight gradient waits for.
    """
    grad = parameter.grad
    if type(grad) is not Tensor or grad.layout != torch.strided or owner_of(parameter) is not None:
        return
    if _torch.storage_is_shared(grad):
        parameter.grad = grad.clone()


def _widen(value: Tensor) -> Tensor:
    return value.to(
        torch.promote_types(value.dtype, torch.float32 if value.is_floating_point() else torch.int64)
    )
