"""How a number of things is divided among ranks."""

from __future__ import annotations

from collections.abc import Sequence

from parallel_core.errors import LayoutError, require_positive


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def split_ranges(total: int, ranks: int, *, unit: int = 1) -> tuple[range, ...]:
    """Each rank's share of `total`, in whole units. The first ranks take one unit more; a share may be empty."""
    require_positive(unit=unit)
    if total % unit:
        below = total - total % unit
        sizes = f"{below} or {below + unit}" if below else f"{unit}"
        raise LayoutError(f"{total} features are not a whole number of units of {unit}. Use {sizes}.")
    share, extra = divmod(total // unit, ranks)
    starts = [(rank * share + min(rank, extra)) * unit for rank in range(ranks + 1)]
    return tuple(range(starts[rank], starts[rank + 1]) for rank in range(ranks))


def check_ranges(ranges: Sequence[range], total: int, ranks: int) -> bool:
    """Check that there is one range a rank and that they tile `total`. Returns whether any are copies."""
    end, copies, tiled = 0, False, len(ranges) == ranks
    for index, part in enumerate(ranges):
        if index and len(part) and part == ranges[index - 1]:
            copies = True
        else:
            tiled = tiled and part.step == 1 and end == part.start <= part.stop
            end = part.stop
    if not tiled or end != total:
        raise LayoutError(
            f"ranges must hold one range for each of {ranks} ranks, which cover 0 to {total} in order, each "
            f"starting where the last one ends or repeating it. Got {list(ranges)}."
        )
    return copies
