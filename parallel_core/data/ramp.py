"""A global batch size that changes as a run goes on."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping

from parallel_core.errors import ConfigError, require_positive


class BatchRamp:
    """The global batch size, as a function of the samples done. It has no state to lose at a resume.

    Args:
        sizes: From how many samples on each size applies, as in `{0: 32, 10_000: 64}`. A step takes the size
            that applies at its first sample.
    """

    def __init__(self, sizes: Mapping[int, int]) -> None:
        _check(sizes, "sample")
        self._starts = sorted(map(int, sizes))
        self._sizes = [int(sizes[start]) for start in self._starts]

    @staticmethod
    def linear(start: int, end: int, *, increment: int, samples: int) -> BatchRamp:
        """From `start` to `end` in equal increments, with `samples` shared equally by the sizes below `end`."""
        require_positive(start=start, end=end, increment=increment, samples=samples)
        rises, rest = divmod(end - start, increment)
        if rises < 0 or rest:
            raise ConfigError(
                f"Increments of {increment} do not lead from {start} to {end}. The end must be the start plus a "
                "whole number of increments."
            )
        return BatchRamp(
            {-(-samples * rise // max(rises, 1)): start + rise * increment for rise in range(rises + 1)}
        )

    @staticmethod
    def by_steps(sizes: Mapping[int, int]) -> BatchRamp:
        """From how many optimizer steps on each size applies, as in `{0: 32, 500: 64}`."""
        _check(sizes, "step")
        by_samples, samples, last = {}, 0, 0
        for step in sorted(sizes):
            samples += (step - last) * sizes[last]
            by_samples[samples], last = sizes[step], step
        return BatchRamp(by_samples)

    def size_at(self, samples: int) -> int:
        """The size of the step that comes after so many samples."""
        return self._sizes[bisect_right(self._starts, samples) - 1]

    def _steps_between(self, start: int, stop: int) -> int:
        """How many steps lead from `start` samples to `stop`. The last may be short."""
        return sum(steps for _, _, steps in self._stages(start, stop))

    def _samples_after(self, steps: int, *, start: int = 0) -> int:
        """The samples done after so many more steps."""
        for first, size, count in self._stages(start, start + (steps + 1) * max(self._sizes)):
            if steps <= count:
                return first + steps * size
            steps -= count
        return start

    def _stages(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The first sample, the size and the number of steps of each stage from `start` samples to `stop`."""
        while start < stop:
            stage = bisect_right(self._starts, start)
            size, end = self._sizes[stage - 1], min([*self._starts[stage : stage + 1], stop])
            steps = -((start - end) // size)
            yield start, size, steps
            start += steps * size

    def __repr__(self) -> str:
        return f"BatchRamp({dict(zip(self._starts, self._sizes, strict=True))})"


def _check(sizes: Mapping[int, int], unit: str) -> None:
    if (
        not isinstance(sizes, Mapping)
        or 0 not in sizes
        or any(not hasattr(k, "__index__") or k < 0 for k in sizes)
    ):
        raise ConfigError(
            f"A ramp maps {unit} counts, from 0 on, to batch sizes, as in {{0: 32, 1000: 64}}, but is {sizes!r}."
        )
    require_positive(**{f"The batch size from {unit} {start} on": size for start, size in sizes.items()})
