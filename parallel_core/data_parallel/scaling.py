"""The loss scale that keeps fp16 gradients from underflowing (Micikevicius et al. 2018)."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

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


class LossScaler:
    """The current scale, and the counts that move it."""

    def __init__(self, setting: float | DynamicLossScale) -> None:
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

    def stepped(self) -> None:
        self._good_steps += 1
        if self._rule and self._good_steps >= self._rule.growth_interval:
            self.scale, self._good_steps, self._overflows = min(2 * self.scale, _LARGEST), 0, 0

    def skipped(self, steps: int = 1) -> None:
        rule = self._rule
        self.skipped_steps += steps
        self._good_steps, self._overflows = 0, self._overflows + steps
        if rule is None or self.scale <= rule.minimum:
            warnings.warn(
                f"The gradients held an infinity or a NaN, so the step was skipped, and the loss scale "
                f"({self.scale:g}) can't be lowered. Check the loss and the learning rate.",
                RuntimeWarning,
                stacklevel=4 if rule else 6,  # The caller of `step`, past torch's wrapper.
            )
        elif self._overflows >= rule.hysteresis:
            self.scale = max(self.scale / 2, rule.minimum)

    def state(self) -> dict[str, Any]:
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
        if self._rule and scale is not None:
            self.scale = max(float(scale), self._rule.minimum)
            self._good_steps, self._overflows = counts[:2]
