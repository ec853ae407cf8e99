"""Runs every fast route that a device selects beside its plain twin."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from parallel_core._devices import default_device, seeded
from parallel_core.backends.matmul import no_autocast
from parallel_core.comm.mesh import Mesh, check_mesh
from parallel_core.comm.values import gather_values
from parallel_core.testing.routes import Check, selected_checks
from parallel_kernels import capabilities


class RouteResult(NamedTuple):
    """One row of `check_device`'s table.

    Attributes:
        route: The fast route, such as `"flash_attention"`.
        case: What it was given.
        error: The largest difference from the twin on any rank, over the twin's largest value.
        tolerance: The error that rounding can explain.
        failure: What went wrong, on which rank, and how to turn the route off; or `None`.
    """

    route: str
    case: str
    error: float
    tolerance: float
    failure: str | None


def check_device(mesh: Mesh | None = None) -> list[RouteResult]:
    """Collective. Run each route that this hardware selects against its twin, in both directions.

    Call it once on a new card, driver or version of torch. The first rank prints a table. The state of torch's
    generators is left as it was.

    Args:
        mesh: Its device is checked on every rank, and so are the collectives between all its ranks. By default,
            this process's GPU or else its CPU.

    Returns:
        The table's rows, on every rank.

    Raises:
        AssertionError: On every rank, naming each route that failed and how to turn it off.
    """
    mesh = check_mesh(mesh or Mesh.single(default_device()))
    with seeded([mesh.device], 0), torch.enable_grad(), no_autocast(mesh.device):
        mine = [_run(check, mesh.world.ranks[mesh.world.rank]) for check in selected_checks(mesh)]
    worst: dict[tuple[str, str], RouteResult] = {}
    for row in (RouteResult(*row) for theirs in gather_values(mine, mesh.world) for row in theirs):
        worst[row[:2]] = max(worst.get(row[:2], row), row, key=lambda each: (bool(each.failure), each.error))
    rows = list(worst.values())
    if mesh.world.rank == 0:
        print(f"{capabilities(mesh.device).name}, torch {torch.__version__}\n{_table(rows)}", flush=True)
    if failures := [f"{row.route} ({row.case}) {row.failure}" for row in rows if row.failure]:
        raise AssertionError("\n".join(failures))
    return rows


def _run(check: Check, rank: int) -> RouteResult:
    try:
        errors = [_error(ours, theirs) for ours, theirs in zip(*check.run(), strict=True)]
        error = max(errors)
        problem = None if error <= check.tolerance else f"is off by {error:.3g} of its twin's largest value"
    except Exception as raised:  # Whatever a broken route raises belongs in its row.
        error, problem = torch.inf, f"raised {type(raised).__name__}: {str(raised)[:300]}"
    failure = problem and f"on rank {rank} {problem}. {check.advice}"
    return RouteResult(check.route, check.case, error, check.tolerance, failure)


def _error(ours: Tensor, theirs: Tensor) -> float:
    ours, theirs = (x.detach().double() for x in (ours, theirs))
    return float(((ours - theirs).abs().max() / theirs.abs().max()).nan_to_num(torch.inf, torch.inf))


def _table(rows: list[RouteResult]) -> str:
    cells = [("route", "case", "error", "allowed", "")]
    cells += [
        (r.route, r.case, f"{r.error:.1e}", f"{r.tolerance:.0e}", "FAILED" if r.failure else "ok")
        for r in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
