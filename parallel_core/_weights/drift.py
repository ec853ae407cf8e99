"""Finds ranks that drift apart: in their set-up, their inputs, or their copies of the weights."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import xxhash
from torch import Tensor, nn

from parallel_core import _devices as devices
from parallel_core import _torch
from parallel_core._autograd.grad_owners import owner_of
from parallel_core._weights.dtensors import local_part
from parallel_core._weights.fingerprints import STAGE_AXES, copy_reports, may_drift
from parallel_core._weights.logical import held_tensors
from parallel_core._weights.shard_samples import ShardSamples
from parallel_core._weights.step_counter import StepCounter
from parallel_core.comm.checks import Checks, Report, facts, is_due, unobserved
from parallel_core.comm.mesh import Mesh
from parallel_core.comm.pending import as_bytes, payload

M = TypeVar("M", bound=nn.Module)

# Seconds to wait for ranks that have to come, and for data ranks, which may have no batch.
IN_STEP, _ON_THEIR_OWN = 30.0, 5.0
_REPLICA = "The tp, cp and pp ranks of one model"
_SAME_SAMPLES = (
    "They must take the same samples: divide the data over mesh.dp alone, and shuffle it from one seed. "
    "DistributedSampler, fabric.setup_dataloaders and accelerator.prepare divide it over all ranks."
)


def allow_drift(module: M) -> M:
    """Let the ranks' copies of this module's weights differ, as in local SGD. It returns `module`.

    Otherwise training, saving and exporting raise `CommError` when they find copies that differ. Call it on all
    ranks. A checkpoint then holds the first data rank's copy.
    """
    for part in module.modules():
        vars(part)["_may_drift"] = True
    return module


def require_equal_copies(module: nn.Module, mesh: Mesh, *, frozen: bool = True) -> None:
    """Collective. Raise `CommError` on every rank if copies of a weight differ by more than rounding."""
    if (checks := Checks(mesh.world)).enabled:
        name = f"copies/{checks.number('copies')}"  # First, so that a rank that fails below stays in step.
        with unobserved():
            reports = copy_reports(module, mesh, steps=10_000, frozen=frozen)
        checks.compare(name, reports, ranks=mesh.world.size, patience=IN_STEP)


class ModelChecks:
    """What a model compares with other ranks.

    The tp, cp and pp ranks of a data rank make every call together, so their checks go by the count of calls. Data
    ranks make any number, so theirs go by the count of steps, unless a `DistributedOptimizer` checks for them.

    Attributes:
        setup: Facts on how the model was built.
        seed: What its weights were drawn from, if they were. Data ranks may differ in that.
    """

    def __init__(self, mesh: Mesh, setup: Mapping[str, Any]) -> None:
        self.setup, self._mesh, self._lineage = setup, mesh, ""
        self.seed: int | None = None
        self._checks = Checks(mesh.world)
        self.enabled = self._checks.enabled
        self._built = self._checks.number("built") if self.enabled else 0
        self._calls, self._training_calls, self._name, self._steps = 0, 0, "", StepCounter()
        self._grad: tuple[Tensor, Tensor] | None = None
        self._shards: ShardSamples | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> ModelChecks:
        """A copy, such as an average of the weights, may exist on some ranks only."""
        twin = copy.copy(self)
        twin._checks, twin._lineage = copy.copy(self._checks), f"{self._lineage}+"
        twin._calls, twin._training_calls, twin._name, twin._steps = 0, 0, "", StepCounter()
        twin._shards = None
        return twin

    def after_build(self) -> None:
        """Collective over tp, cp and pp."""
        if self.enabled:
            self._compare_replica("build", {"setup": self._setup()})

    def before_call(
        self, model: nn.Module, inputs: Callable[[], Mapping[str, Any]], *, training: bool
    ) -> None:
        """Collective over tp, cp and pp. `inputs` gives the call's arguments by name, and is rarely called."""
        if devices.capturing() or _torch.in_backward() or _torch.exporting():
            return
        due = self._next_is_due(training=training)
        self._calls += 1
        self._training_calls += training
        if due:
            with unobserved():
                given = {name: _describe(value) for name, value in inputs().items() if value is not None}
            if training and self._training_calls == 1:
                self._compare_samples(given)
            self._compare_call(model, given, training)
        if training and self._steps.advanced(model, look_again=due):
            self._after_step(model)

    def after_backward(self, model: nn.Module) -> None:
        """For a pipeline, whose stages may share no weight that would show them scaling their gradients apart."""
        self._grad = None
        due = self.enabled and self._next_is_due(training=True)
        if due and self._mesh.pp.size > 1 and not devices.capturing():
            with unobserved():
                vectors = (each for each in model.parameters() if each.ndim == 1 and not owner_of(each))
                if (grad := next((each.grad for each in vectors if each.grad is not None), None)) is not None:
                    self._grad = local_part(grad), local_part(grad).to(devices.HOST, torch.float64, copy=True)

    def _next_is_due(self, *, training: bool) -> bool:
        """A validation before the first step must not use up the checks that training needs."""
        return is_due(self._calls + 1) or (training and self._training_calls < 3)

    def _rescaling(self) -> Report:
        """By what the user has scaled the last step's gradients down, if that is all that was done to them."""

        def judge(ranks: dict[int, Mapping[str, Any]]) -> str | None:
            (first, ours), (second, theirs) = sorted((rank, each["factor"]) for rank, each in ranks.items())
            if math.isclose(ours, theirs, rel_tol=0.01):
                return None
            return (
                f"Rank {first} has scaled its gradients by {ours:.3g}, and rank {second} by {theirs:.3g}. torch's "
                "clip_grad_norm_ and GradScaler see only a rank's own layers: use data_parallel.clip_grad_norm_, or "
                "DistributedOptimizer."
            )

        kept, self._grad = self._grad, None
        if kept is not None:
            now, then = kept[0].to(devices.HOST, torch.float64), kept[1]
            factor = float(now.norm() / then.norm())
            if 0 < factor < 1.01 and float((now - factor * then).norm()) <= 0.01 * float(now.norm()):
                return Report({"factor": factor}, judge)
        return Report({}, judge)

    def _compare_samples(self, given: Mapping[str, str]) -> None:
        """Sample ids never repeat, so two data ranks with the same ones count each sample twice."""

        def judge(ranks: dict[int, Mapping[str, Any]]) -> str:
            return (
                f"The data ranks {min(ranks)} and {max(ranks)} train on the same samples, with the same sample_ids. "
                "Give each its share, as data.Loader does with group=mesh.dp."
            )

        mesh = self._mesh
        ids = [text for name, text in given.items() if name.startswith("sample_ids")]
        if ids and mesh.dp.size > 1 and mesh.tp.rank == mesh.cp.rank == mesh.pp.rank == 0:
            digest = xxhash.xxh64_hexdigest(repr(given).encode())
            reports = {} if all("[0]" in text for text in ids) else {digest: Report({}, judge)}
            name = f"samples/{self._built}{self._lineage}"
            self._checks.compare(name, reports, ranks=mesh.dp.size, patience=_ON_THEIR_OWN)

    def _compare_call(self, model: nn.Module, given: Mapping[str, str], training: bool) -> None:
        mesh, first = self._mesh, self._calls == 1
        modes = {"model.training": model.training, "whether gradients are on": training}
        reports = {"setup": self._setup()} if first else {}
        reports["inputs"] = facts({**given, "the arguments": sorted(given)}, _REPLICA, _SAME_SAMPLES)
        reports["modes"] = facts(modes, _REPLICA, "Give all ranks the same.")
        with unobserved():
            if (rescaling := self._rescaling()).values:
                reports["rescaling"] = rescaling
            axes = ("tp", "pp", *(["cp"] if first else []))
            reports |= copy_reports(model, mesh, axes, when=f" by call {self._calls}", steps=self._calls)
            reports |= ShardSamples(model, mesh, ["tp"]).reports()
        self._compare_replica("call", reports)

    def _compare_replica(self, kind: str, reports: Mapping[str, Report]) -> None:
        mesh = self._mesh
        if (ranks := mesh.world.size // mesh.dp.size) > 1:
            name = f"{kind}/{mesh.dp.rank}/{self._checks.number(kind)}"
            self._checks.compare(name, reports, ranks=ranks, patience=IN_STEP, era=self._calls)

    def _after_step(self, model: nn.Module) -> None:
        mesh, steps = self._mesh, self._steps.count
        if not self._name:  # The first of the models with these tensors to train, or the second, and so on.
            names = xxhash.xxh64_hexdigest(" ".join(held.name for held in held_tensors(model)).encode())
            kind = f"trained/{mesh.pp.rank}/{names}{self._lineage}"
            self._name = f"{kind}/{self._checks.number(kind)}"
        ranks = mesh.world.size // mesh.pp.size
        if (steps and not is_due(steps)) or ranks == 1 or may_drift(model) or self._steps.taken_together():
            return
        with unobserved():
            if not steps:
                self._shards = ShardSamples(model, mesh)
                return
            reports = {"setup": facts(self.setup, "Ranks", "Give all ranks the same.")}
            reports |= copy_reports(model, mesh, STAGE_AXES, when=f" after step {steps}", steps=steps)
            if self._shards is not None:
                reports |= self._shards.reports(ShardSamples(model, mesh))
                self._shards = None
        # A rank that has missed a batch may count too few steps. Only the version shows which step it is at.
        era = [self._built, self._steps.version if self._steps.writes else f"rank {mesh.world.rank}"]
        self._checks.compare(
            f"{self._name}/step/{steps}", reports, ranks=ranks, patience=_ON_THEIR_OWN, era=era
        )

    def _setup(self) -> Report:
        seed = {} if self.seed is None else {"the seed": self.seed}
        return facts(
            {**self.setup, **seed}, _REPLICA, "Give them the same, or each builds a part of another model."
        )


def _describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        text = repr(value)
        return (
            text if len(text) < 60 else f"a {type(value).__name__} #{xxhash.xxh32_hexdigest(text.encode())}"
        )
    if value.is_meta:
        return payload(value)
    data = _torch.uncounted_numpy(as_bytes(value.detach().cpu().contiguous()))
    return f"{payload(value)} with checksum {xxhash.xxh32_hexdigest(data.data)}"
