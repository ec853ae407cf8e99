"""Redraws the schedules in docs/pictures, all on one time axis."""

from __future__ import annotations

from pathlib import Path

from parallel_core import pipeline_parallel as pp

FOLDER = Path(__file__).parents[1] / "docs" / "pictures"


def pictures() -> dict[Path, str]:
    """Each file's text."""
    names = ("1f1b", "interleaved", "zero_bubble", "zero_bubble_v", "v_half", "dual_pipe_v")
    runs = {name: pp.simulate(pp.build_schedule(name, ranks=4, microbatches=8)) for name in names}
    longest = max(run.makespan for run in runs.values())
    return {FOLDER / f"schedule-{name}.svg": run.svg(until=longest) for name, run in runs.items()}


if __name__ == "__main__":
    for path, text in pictures().items():
        path.write_text(text)
