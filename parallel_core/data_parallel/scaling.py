"""The loss scale that keeps fp16 gradients from underflowing (Micikevicius et al. 2018)."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from parallel_core.errors import CheckpointError, ConfigError, require_positive

_LARGEST = 2.0**64


def _is_scale(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


@dataclass(frozen=True, kw_only=True)
class DynamicLossScale:
    """Settings for a loss scale that halves when gradients overflow, and doubles when they have not for a while.

    Attributes:
        initial: The first step's scale.
        growth_interval: How many good steps in a row double the scale.
        hysteresis: The scale halves at this overflow, counted since it last doubled, and at each later one.
        minimum: The scale never falls below this.
    """

    initial: float = 2.0**16
    growth_interval: int = 2000
    hysteresis: int = 1
    minimum: float = 1.0

    def __post_init__(self) -> None:
        require_positive(growth_interval=self.growth_interval, hysteresis=self.hysteresis)
        if not (_is_scale(self.minimum) and _is_scale(self.initial) and self.minimum <= self.initial):
            raise ConfigError(
                f"A loss scale needs finite numbers with 0 < minimum <= initial, but minimum={self.minimum!r} "
                f"and initial={self.initial!r}."
            )


class ScaleUse(NamedTuple):
    """How one rank used the scale in a step. Joined over the ranks, each field says whether any of them did.

    Attributes:
        fp16: It trained under fp16 autocast.
        external: A `GradScaler` took the step.
        trained: It has a gradient.
        read: It has been told the dynamic scale as that is now.
        unread: It has a gradient, and has not.
        outdated: It made a gradient with the 1 that it was told before the autocast showed.
    """

    fp16: bool
    external: bool
    trained: bool
    read: bool
    unread: bool
    outdated: bool


class LossScaler:
    """The current scale, and the counts that move it.

    With no setting, the scale is dynamic for fp16 weights or under fp16 autocast, unless a `GradScaler` is in use.
    Only the first step shows which, so until then the choice is open.

    Attributes:
        undecided: The choice is still open.
        changed: The dynamic scale has moved since the ranks last checked that it is used.
        external: A `GradScaler` answers the overflows.
    """

    def __init__(self, setting: float | DynamicLossScale | None, *, fp16_weights: bool = False) -> None:
        self._default = self.undecided = setting is None
        self.changed = self.external = self._outdated = False
        self._told: float | None = None
        self._stored: tuple[float, int, int] | None = None
        if setting is None:
            setting = DynamicLossScale() if fp16_weights else 1.0
        if not isinstance(setting, DynamicLossScale) and not _is_scale(setting):
            raise ConfigError(
                f"loss_scale must be a positive, finite number, a DynamicLossScale or None, but is {setting!r}."
            )
        self._rule = setting if isinstance(setting, DynamicLossScale) else None
        self.scale = float(setting.initial if isinstance(setting, DynamicLossScale) else setting)
        self.skipped_steps = self._good_steps = self._overflows = 0

    @property
    def dynamic(self) -> bool:
        return self._rule is not None

    def describe(self) -> str:
        """What the ranks must agree on."""
        return f"{self.scale} ({'the default' if self._default else self._rule or 'constant'})"

    def tell(self, *, fp16: bool, has_gradients: Callable[[], bool]) -> float:
        """The scale, for a caller who will multiply the loss by it."""
        if self.undecided and fp16 and not self.dynamic:
            self._outdated = self._told is not None and has_gradients()
            self._become_dynamic()
        self._told = self.scale
        return self.scale

    def use(self, *, fp16: bool, trained: bool) -> ScaleUse:
        read = self.dynamic and self._told == self.scale
        outdated = self._outdated or (trained and not self.dynamic and self._told is not None)
        return ScaleUse(fp16, self.external, trained, read, trained and not read, outdated)

    def settle(self, use: ScaleUse, *, pipelined: bool) -> bool:
        """Given all ranks' use, close the choice and refuse a scale that was not applied. False means skip."""
        if use.external:
            if use.read or (self.dynamic and not self.undecided):
                raise ConfigError(
                    "A GradScaler scales this step, and so does the optimizer's dynamic loss_scale. Use only one: "
                    "leave the GradScaler out, or pass loss_scale=1."
                )
            if self.undecided:
                self._rule, self.scale = None, 1.0
        elif use.fp16 and self._default and not self.dynamic:
            self._become_dynamic()
        outdated = self.dynamic and use.outdated
        # Of a pipeline's ranks, only the one that computes the loss needs the scale.
        if self.dynamic and not outdated and use.unread and not (pipelined and use.read):
            raise ConfigError(
                f"Training in fp16 needs a loss scale, and step() would divide the gradients by {self.scale:g}, "
                "but that value was never read. Multiply the loss by optimizer.loss_scale anew in every step, as "
                "in pipeline.step(batch, scale=optimizer.loss_scale / targets). To train with no scale, pass "
                "loss_scale=1."
            )
        self.undecided = self.undecided and not use.trained
        self.changed = self._outdated = False
        return not outdated

    def _become_dynamic(self) -> None:
        self._rule = DynamicLossScale()
        self.scale, self._good_steps, self._overflows = self._stored or (self._rule.initial, 0, 0)

    def stepped(self) -> None:
        self._good_steps += 1
        if self._rule and self._good_steps >= self._rule.growth_interval:
            self.scale, self._good_steps, self._overflows = min(2 * self.scale, _LARGEST), 0, 0
            self.changed = True

    def skipped(self, steps: int = 1) -> None:
        rule = self._rule
        self.skipped_steps += steps
        self._good_steps, self._overflows = 0, self._overflows + steps
        if self.external:
            return
        if rule is None or self.scale <= rule.minimum:
            warnings.warn(
                f"The gradients held an infinity or a NaN, or a rank discarded its own after last_backward() had sent "
                f"them. So the step was skipped, and the loss scale ({self.scale:g}) can't be lowered. Check the loss "
                "and the learning rate.",
                RuntimeWarning,
                stacklevel=5 if rule else 7,  # The caller of `step`, past torch's wrapper.
            )
        elif self._overflows >= rule.hysteresis:
            self.scale, self.changed = max(self.scale / 2, rule.minimum), True

    def state(self) -> dict[str, Any]:
        if self.undecided and self._stored and not self._rule:
            names = ("loss_scale", "good_steps", "overflows", "skipped_steps")
            return dict(zip(names, (*self._stored, self.skipped_steps), strict=True))
        return {
            "loss_scale": self.scale if self._rule else None,
            # Only a dynamic scale reads these back, and a resumed run must save what an unbroken one does.
            "good_steps": self._good_steps if self._rule else 0,
            "overflows": self._overflows if self._rule else 0,
            "skipped_steps": self.skipped_steps,
        }

    def load(self, state: Mapping[str, Any]) -> None:
        """Only a dynamic scale is restored, and only into a dynamic one, so a run can change its precision."""
        counts = [state.get(name, 0) for name in ("good_steps", "overflows", "skipped_steps")]
        scale = state.get("loss_scale")
        if not (scale is None or _is_scale(scale)) or not all(type(n) is int and n >= 0 for n in counts):
            raise CheckpointError(f"The stored loss-scale state is damaged: {dict(state)!r}.")
        self.skipped_steps = counts[2]
        self._stored = None if scale is None else (max(float(scale), 1.0), counts[0], counts[1])
        if self._rule and scale is not None:
            self.scale = max(float(scale), self._rule.minimum)
            self._good_steps, self._overflows = counts[:2]
