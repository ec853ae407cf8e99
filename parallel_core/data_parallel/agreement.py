"""Compares the settings with which the ranks step: at construction, and then in the rare steps that are checked."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core._devices import capturing
from parallel_core._weights.drift import IN_STEP
from parallel_core._weights.fingerprints import copy_reports
from parallel_core._weights.shard_samples import ShardSamples
from parallel_core.comm import checks
from parallel_core.comm.mesh import Mesh
from parallel_core.comm.values import fail_together, vote
from parallel_core.data_parallel.scaling import LossScaler
from parallel_core.data_parallel.shards import ShardedState

FACTOR = "the factor that scaled"
_FACTOR_ADVICE = (
    "Each rank has only a part of the gradient, so all must scale by the same number. To clip, give "
    "DistributedOptimizer max_grad_norm=."
)
_ADVICE = "Give all ranks the same settings, and step a scheduler or a GradScaler on every rank."
_STAGE_ADVICE = f"{_ADVICE} For pipeline stages to differ, give them different values in param_groups."
_PATIENCE = 60.0  # Seconds. All ranks have just left a collective, so none is far behind.


def advice_on(fact: str, values: Mapping[int, Any]) -> str:
    return _FACTOR_ADVICE if fact.startswith(FACTOR) else _ADVICE


def _plain(value: Any) -> Any:
    """As JSON. An object's `repr` may hold its address, so only its name is compared."""
    if isinstance(value, Tensor):
        return None if value.is_meta or capturing() else _torch.uncounted_tolist(value.detach())
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int | float):
        return float(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


class Settings(NamedTuple):
    """All that decides what a rank does with the summed gradients.

    Attributes:
        unscale: The factor of a `GradScaler`'s `unscale_`, if it is left to the step.
        grad_scale: The scale of a `GradScaler` that leaves all to the step.
    """

    sharded: ShardedState
    max_grad_norm: float | None
    skip_grad_norm: float | None
    scaler: LossScaler
    unscale: Tensor | None
    grad_scale: Tensor | None

    def digest(self) -> int:
        """Stands for what is likely to change and is known to the host. It is cheap enough for every step."""
        rates = (group.get("lr") for group in self.sharded.inner.param_groups)
        numbers = [rate for rate in rates if isinstance(rate, float | int)]
        return hash((*numbers, self.max_grad_norm or 0, self.skip_grad_norm or 0, self.unscale is None))

    def shared(self) -> dict[str, Any]:
        """What is the same on all ranks."""
        return {
            "max_grad_norm": _plain(self.max_grad_norm),
            "skip_grad_norm": _plain(self.skip_grad_norm),
            "the GradScaler's scale": _plain(self.grad_scale),
        }

    def of_groups(self) -> list[dict[str, Any]]:
        """Only the options: schedulers and users keep notes of their own in the groups."""
        inner = self.sharded.inner
        return [{key: _plain(group.get(key)) for key in inner.defaults} for group in inner.param_groups]

    def by_parameter(self) -> dict[str, Any]:
        """Ranks may hold different parameters, and list their groups in different orders."""
        names = {view.shard: view.name for view in self.sharded.views.values()}
        return {
            f"{key} of {names[master]}": value
            for group, options in zip(self.sharded.inner.param_groups, self.of_groups(), strict=True)
            for master in group["params"]
            for key, value in options.items()
        }

    def facts_of_data_ranks(self) -> dict[str, Any]:
        late = {"the factor of a GradScaler's unscale_() after last_backward()": _plain(self.unscale)}
        return self.shared() | late | self.by_parameter()


class Agreement:
    """One optimizer's comparisons with those of the other ranks."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._checks, self._steps = mesh, checks.Checks(mesh.world), 0
        self._initial: list[str] = []

    @property
    def checks_next_step(self) -> bool:
        return self._checks.enabled and checks.is_due(self._steps + 1)

    def start(self, settings: Settings, options: Mapping[str, Any]) -> None:
        """Collective. Compare a new optimizer, or one that has a new group."""
        if not self._checks.enabled:
            return
        inner, mesh = settings.sharded.inner, self._mesh
        stated = {
            "optimizer_class": type(inner).__name__,
            "loss_scale": settings.scaler.describe(),
            **options,
        }
        stated |= {key: _plain(value) for key, value in inner.defaults.items()} | settings.shared()
        reports = {
            "all": checks.facts(stated, "Ranks", _STAGE_ADVICE if mesh.pp.size > 1 else _ADVICE),
            f"stage {mesh.pp.rank}": checks.facts(settings.by_parameter(), "Ranks", _ADVICE),
        }
        name = f"optimizer/{self._checks.number('optimizer')}"
        self._checks.compare(name, reports, ranks=mesh.world.size, patience=_PATIENCE)
        self._initial += [json.dumps(each) for each in settings.of_groups()[len(self._initial) :]]

    def before_step(self, model: nn.Module, settings: Settings) -> bool:
        """Collective. Count a step, and say whether it is checked. If so, compare the settings and the weights."""
        self._steps += 1
        due, mesh = checks.is_due(self._steps), self._mesh
        if due and self._checks.enabled and not capturing():
            with checks.unobserved():
                report = checks.facts(self._facts(settings), "Ranks", _ADVICE)
                reports = {"settings": report, f"settings/{mesh.pp.rank}": report}
                reports |= copy_reports(model, mesh, steps=self._steps, when=f" before step {self._steps}")
                reports |= ShardSamples(model, mesh).reports()
            name = f"step/{self._checks.number('step')}"
            self._checks.compare(name, reports, ranks=mesh.world.size, patience=IN_STEP, era=self._steps)
        return due

    def _facts(self, settings: Settings) -> dict[str, Any]:
        pp, stated = self._mesh.pp, settings.shared()
        if not settings.scaler.undecided:  # Until then, only the ranks that have a batch know of an autocast.
            stated["loss_scale"] = settings.scaler.describe()
        stage = f" on pipeline rank {pp.rank}" if pp.size > 1 else ""
        stated |= {fact + stage: value for fact, value in settings.by_parameter().items()}
        # A stage's groups are as it pleases. But those that began alike are taken to follow one schedule.
        for initial, now in zip(self._initial, settings.of_groups(), strict=True):
            if pp.size > 1 and self._initial.count(initial) == 1:
                stated |= {
                    f"{key} of the groups that began as {initial}": value for key, value in now.items()
                }
        views = settings.sharded.views.values()
        factors = {view.edits.factor for view in views if view.parameter.grad is not None}
        if len(factors) == 1:  # Else some were scaled on purpose, and another stage has other parameters.
            stated[f"{FACTOR} the .grad of all parameters (to clip, pass max_grad_norm=)"] = factors.pop()
        return stated

    def share(self, error: Exception | None, flags: Sequence[bool]) -> list[bool]:
        """Collective. Raise any rank's error on all. Otherwise say for each flag whether it is set on any rank."""
        failed, *anywhere = error is not None, *flags
        if self._checks.enabled:
            with checks.unobserved():
                failed, *anywhere = map(bool, vote([failed, *flags], self._mesh.world, torch.uint8).wait())
        if failed:
            with fail_together(self._mesh.world):
                if error is not None:
                    raise error
        return anywhere
