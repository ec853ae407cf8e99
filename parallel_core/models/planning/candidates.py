"""The ways of running a job that `plan` considers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple, get_args

from parallel_core.errors import ConfigError, require_bool, require_choice, require_positive
from parallel_core.models.config import BertConfig, DecoderConfig
from parallel_core.models.planning.probes import Setting
from parallel_core.pipeline_parallel.schedules.named import BUILDERS, FIXED_CHUNKS, placement_of
from parallel_core.transformer.block import Recompute

_FEWEST_CP_TOKENS = 4096
_MOST_TOKENS = 32_768
_WIDE_EXPERT = 4096


class Sizes(NamedTuple):
    tp: int
    cp: int
    dp: int
    pp: int
    ep: int
    expert_tp: int
    world: int


class Candidate(NamedTuple):
    sizes: Sizes
    microbatch_size: int
    microbatches: int
    recompute: str
    fully_shard: bool
    schedule: str
    chunks: int
    placement: tuple[int, ...]

    @property
    def setting(self) -> Setting:
        tp, cp, _, _, ep, expert_tp, _ = self.sizes
        return Setting(tp, cp, ep, expert_tp, self.microbatch_size, self.recompute, self.fully_shard)


def candidates(
    config: DecoderConfig | BertConfig,
    world: int,
    length: int,
    batch_size: int,
    node_size: int,
    given: Mapping[str, Any],
) -> Iterator[Candidate]:
    """`given` has a value, a list of them or `None` for each of the searched arguments of `plan`."""
    fixed = {name: _checked(name, values) for name, values in given.items() if values is not None}
    for sizes in _layouts(config, world, length, node_size, fixed):
        samples, rest = divmod(batch_size, sizes.dp)
        small = [size for size in _divisors(samples) if size == 1 or size * length <= _MOST_TOKENS * sizes.cp]
        can_shard = sizes.pp == 1 and sizes.dp * sizes.cp > 1
        for size, mode, sharded, (schedule, chunks, placement) in product(
            () if rest else fixed.get("microbatch_size", small),
            fixed.get("recompute", get_args(Recompute)),
            fixed.get("fully_shard", (False, True)),
            list(_schedules(sizes, config.layers, fixed)),
        ):
            if samples % size == 0 and (can_shard or not sharded):
                yield Candidate(sizes, size, samples // size, mode, sharded, schedule, chunks, placement)


def _checked(name: str, given: Any) -> list[Any]:
    values = list(given) if isinstance(given, list | tuple | range) else [given]
    if not values:
        raise ConfigError(f"{name} is empty. Give it a value or a list of values, or leave it out.")
    for value in values:
        if name == "fully_shard":
            require_bool(fully_shard=value)
        elif name in ("schedule", "recompute"):
            require_choice(name, value, tuple(BUILDERS) if name == "schedule" else get_args(Recompute))
        else:
            require_positive(**{name: value})
    return values


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _layouts(
    config: DecoderConfig | BertConfig,
    world: int,
    length: int,
    node_size: int,
    fixed: Mapping[str, list[Any]],
) -> Iterator[Sizes]:
    moe, most_cp = getattr(config, "moe", None), max(1, length // _FEWEST_CP_TOKENS)
    wide = moe is not None and (moe.ffn_hidden or config.ffn_hidden) >= _WIDE_EXPERT
    for tp, cp, pp, ep in product(
        fixed.get("tp", _divisors(min(node_size, world))),
        fixed.get("cp", [2**power for power in range(most_cp.bit_length())]),
        fixed.get("pp", [size for size in _divisors(world) if size <= config.layers]),
        fixed.get("ep", _divisors(moe.num_experts) if moe else [1]),
    ):
        for expert_tp in fixed.get("expert_tp", sorted({1, tp}) if wide else [1]):
            if world % (tp * cp * pp) == 0 and world % (ep * expert_tp * pp) == 0:
                yield Sizes(tp, cp, world // (tp * cp * pp), pp, ep, expert_tp, world)


def _schedules(
    sizes: Sizes, layers: int, fixed: Mapping[str, list[Any]]
) -> Iterator[tuple[str, int, tuple[int, ...]]]:
    names: Iterable[str] = [name for name in BUILDERS if name not in ("gpipe", "dual_pipe_v")]
    names = [*(names if sizes.pp > 1 else ["1f1b"]), *["dual_pipe_v"] * (sizes.ep > 1 and sizes.pp > 1)]
    for name in fixed.get("schedule", names):
        usual = [count for count in (1, 2, 4, 8) if count * sizes.pp <= layers + 2]
        if name in FIXED_CHUNKS:
            counts = [FIXED_CHUNKS[name]] if FIXED_CHUNKS[name] in usual or "schedule" in fixed else []
            counts = [count for count in counts if count in fixed.get("chunks", counts)]
        else:
            counts = fixed.get("chunks", usual[1:] if name == "interleaved" else usual)
        for count in counts:
            yield name, count, placement_of(name, sizes.pp, count)
