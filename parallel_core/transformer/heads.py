"""Which query and key/value heads each rank holds."""

from __future__ import annotations

from parallel_core._geometry.partition import split_ranges
from parallel_core.errors import ConfigError, LayoutError


def _fits(heads: int, kv_heads: int, ranks: int) -> bool:
    return ranks <= kv_heads or (ranks % kv_heads == 0 and ranks <= heads)


def split_heads(heads: int, kv_heads: int, ranks: int) -> tuple[list[range], list[range]]:
    """Every rank's query heads, and the key/value heads that they read.

    Key/value heads are split when there are enough, and their queries follow them. Otherwise each is copied
    to several ranks, which divide its queries.
    """
    if heads % kv_heads:
        raise ConfigError(f"{heads} query heads can't form equal groups around {kv_heads} key/value heads.")
    if not _fits(heads, kv_heads, ranks):
        *most, last = (str(n) for n in range(1, heads + 1) if _fits(heads, kv_heads, n))
        sizes = f"{', '.join(most)} or {last}" if most else last
        what = f"{heads} heads" if ranks > heads else f"{kv_heads} key/value heads"
        raise LayoutError(f"{what} can't be shared by tp={ranks}. Use tp = {sizes}.")
    per_kv = heads // kv_heads
    if ranks <= kv_heads:
        keys = list(split_ranges(kv_heads, ranks))
        return [scaled(part, per_kv) for part in keys], keys
    within = split_ranges(per_kv, ranks // kv_heads)
    queries = [range(kv * per_kv + q.start, kv * per_kv + q.stop) for kv in range(kv_heads) for q in within]
    return queries, [range(kv, kv + 1) for kv in range(kv_heads) for _ in within]


def scaled(part: range, factor: int) -> range:
    return range(part.start * factor, part.stop * factor)
