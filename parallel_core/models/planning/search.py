"""The search for the fastest ways to run a job."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from parallel_core.errors import ConfigError, LayoutError, ParallelCoreError, require_positive
from parallel_core.models.config import Config, T5Config
from parallel_core.models.families._configs import read_config
from parallel_core.models.planning.candidates import Candidate, candidates
from parallel_core.models.planning.forecast import Job, Weights, activation_peaks, sharded_peak, step_seconds
from parallel_core.models.planning.hardware import Hardware, hardware_of
from parallel_core.models.planning.plans import Plan, Plans, table
from parallel_core.models.planning.probes import Probe, Prober, Setting
from parallel_core.models.planning.profiles import Pass, Profile, joined
from parallel_core.models.planning.step import require_native
from parallel_core.pipeline_parallel import Schedule, build_schedule
from parallel_core.pipeline_parallel.runtime.recomputed import deferral_of
from parallel_core.pipeline_parallel.schedules.memory import Footprint
from parallel_core.pipeline_parallel.schedules.named import SPLIT

_MOST_TOKENS = 2**29  # Far more than a step of any published run.
_NOT_SEARCHED = ("recompute_layers", "offload", "offload_layers", "stage_layers")
_MARGIN = 0.98  # On a bound for the time, whose pipeline is simpler than the simulated one.
_LEAST_KEPT = {"none": 0.9, "selective": 0.4, "full": 0.0}  # Shares of what a layer keeps with no recompute.


def plan(
    config: Config | Mapping[str, Any],
    *,
    world_size: int,
    length: int,
    batch_size: int,
    hardware: str | Hardware = "h100",
    dtype: torch.dtype = torch.bfloat16,
    memory_fraction: float = 0.9,
    top: int | None = 10,
    tp: int | Sequence[int] | None = None,
    pp: int | Sequence[int] | None = None,
    cp: int | Sequence[int] | None = None,
    ep: int | Sequence[int] | None = None,
    expert_tp: int | Sequence[int] | None = None,
    microbatch_size: int | Sequence[int] | None = None,
    schedule: str | Sequence[str] | None = None,
    chunks: int | Sequence[int] | None = None,
    recompute: str | Sequence[str] | None = None,
    fully_shard: bool | None = None,
    **options: Any,
) -> Plans:
    """Estimate which layouts of a training job fit in memory, and return them, fastest first.

    Each layout comes once, with the schedule, microbatch size, recompute and sharding that suit it best. The
    optimizer is AdamW. It needs no GPU and no launcher. If nothing fits, a `LayoutError` shows what comes closest.

    Each argument from `tp` to `fully_shard` is searched, unless you give its value or a list of values to try.

    Args:
        config: As for `build`: a decoder or a BERT.
        world_size: The number of GPUs.
        length: The tokens in each sequence.
        batch_size: The sequences in a step, over all data ranks.
        hardware: A name that `Hardware.named` takes, or a `Hardware`.
        dtype: As for `build`.
        memory_fraction: The share of a GPU's memory that a plan may fill.
        top: The most layouts to return, or `None` for all.
        tp: By default the divisors of the node's size, or of `world_size` if that is less.
        pp: By default all sizes up to the number of layers.
        cp: By default the powers of two that leave a rank at least 4,096 tokens of a sequence.
        ep: By default the divisors of the number of experts.
        expert_tp: By default 1, and for experts of width 4,096 or more also `tp`.
        microbatch_size: By default those that give a rank at most 32,768 tokens.
        schedule: By default all but `gpipe`, and `dual_pipe_v` only with ep.
        chunks: For the schedules that take any number. By default 2, 4 and 8, and for `zero_bubble` 1 too.
        recompute: By default all three modes, each for all layers.
        fully_shard: Whether to use `data_parallel.fully_shard`. It is tried only at pp = 1.
        **options: Other options of `build`, such as `overlap_gather`, for every plan.
    """
    require_positive(world_size=world_size, length=length, batch_size=batch_size)
    if batch_size * length > _MOST_TOKENS:
        raise ConfigError(
            f"batch_size={batch_size} counts sequences, so a step would have {batch_size * length:,} tokens, where "
            f"plan takes at most {_MOST_TOKENS:,}. If you meant tokens, divide it by length."
        )
    require_positive(top=1 if top is None else top)
    if not isinstance(memory_fraction, int | float) or not 0 < memory_fraction <= 1:
        raise ConfigError(f"memory_fraction must be above 0 and at most 1, but is {memory_fraction!r}.")
    if refused := sorted(options.keys() & _NOT_SEARCHED):
        raise ConfigError(f"plan can't estimate {refused[0]}. Leave it out, and try it with dry_run.")
    require_native(options)
    if not isinstance(config, Config):
        config = read_config(config.to_dict() if hasattr(config, "to_dict") else config)[0]
    if isinstance(config, T5Config):
        raise ConfigError("plan takes decoders and BERTs. For an encoder-decoder, compare dry runs.")
    card = hardware_of(hardware)
    dtype = dtype or torch.get_default_dtype()
    search = _Search(Prober(config, length, dtype, card, options), card, dtype, length, batch_size, options)
    given = {
        "tp": tp,
        "pp": pp,
        "cp": cp,
        "ep": ep,
        "expert_tp": expert_tp,
        "microbatch_size": microbatch_size,
    }
    chosen = {"schedule": schedule, "chunks": chunks, "recompute": recompute, "fully_shard": fully_shard}
    tried = list(candidates(config, world_size, length, batch_size, card.node_size, given | chosen))
    if not tried:
        fixed = {name: values for name, values in (given | chosen).items() if values is not None}
        if not any(
            candidates(config, world_size, length, world_size, card.node_size, fixed | {"microbatch_size": 1})
        ):
            raise LayoutError(
                f"No batch size gives a layout of {world_size} GPUs with {fixed}. tp * cp * pp and ep * expert_tp * pp "
                "must divide world_size, chunks must suit the schedule and pp, and fully_shard needs pp = 1 and "
                "dp * cp > 1."
            )
        raise LayoutError(
            f"No layout gives each data rank of {world_size} GPUs the same number of whole microbatches, from "
            f"{batch_size} sequences. Change batch_size or world_size, or allow other values of tp, cp and pp."
        )
    limit = memory_fraction * card.memory_bytes
    if found := list(islice(search.in_order(tried, lambda cost: cost.seconds, limit), top)):
        return Plans(sorted(found, key=lambda each: each.step_seconds), card, limit)
    # Only the smallest microbatch of a layout can be its leanest.
    least = {
        each.sizes: each.microbatch_size for each in sorted(tried, key=lambda each: -each.microbatch_size)
    }
    lean = [each for each in tried if each.microbatch_size == least[each.sizes]]
    if not (closest := list(islice(search.in_order(lean, lambda cost: cost.peak, np.inf), 3))):
        raise search.refusals[0]
    raise LayoutError(
        f"No layout is estimated to fit in {limit / 2**30:.2f} GiB, which is {memory_fraction:.0%} of one "
        f"{card.name}. The closest needs {closest[0].peak_bytes / limit:.2f} times that. Use more GPUs or shorter "
        f"sequences.\n{table(closest)}"
    )


class _Cost(NamedTuple):
    seconds: float
    peak: float


class _Search:
    """Most candidates are never run: bounds from one microbatch size show that others are better."""

    def __init__(
        self,
        prober: Prober,
        hardware: Hardware,
        dtype: torch.dtype,
        length: int,
        batch_size: int,
        options: Mapping[str, Any],
    ) -> None:
        self._prober, self._hardware, self._dtype, self._options = prober, hardware, dtype, options
        self._tokens = length * batch_size
        self._flops = prober.model.flops(batch_size, length)
        self._build = lru_cache(256)(_schedule)
        self._refused: set[Setting] = set()
        self.refusals: list[ParallelCoreError] = []

    def in_order(
        self, tried: Sequence[Candidate], key: Callable[[_Cost], float], limit: float
    ) -> Iterator[Plan]:
        """The best plan of each layout that has one within `limit`, the best first."""
        largest: dict[tuple[int, ...], int] = {}
        for each in tried:
            largest[each.setting[:4]] = max(largest.get(each.setting[:4], 0), each.microbatch_size)
        queue: list[tuple[float, int, int, Plan | None]] = []

        # More recompute is never faster, so where time counts, a mode waits until the one before it has not fitted.
        chains: dict[Candidate, list[int]] = {}
        for index in sorted(range(len(tried)), key=lambda index: -_LEAST_KEPT[tried[index].recompute]):
            chains.setdefault(
                tried[index]._replace(recompute="") if limit < np.inf else tried[index], []
            ).append(index)
        fallback = dict(pair for chain in chains.values() for pair in pairwise(chain))

        def refine(index: int, level: int) -> None:
            each = tried[index]
            found = self._estimate(each, level, largest[each.setting[:4]], limit)
            cost = _Cost(found.step_seconds, found.peak_bytes) if isinstance(found, Plan) else found
            if cost is not None and cost.peak <= limit:
                heapq.heappush(queue, (key(cost), index, level, found if isinstance(found, Plan) else None))
            elif index in fallback:
                refine(fallback[index], 0)

        for first, *_ in chains.values():
            refine(first, 0)
        done = set()
        while queue:
            _, index, level, result = heapq.heappop(queue)
            if tried[index].sizes in done:
                continue
            if result is None:
                refine(index, level + 1)
            else:
                done.add(tried[index].sizes)
                yield result

    def _estimate(self, each: Candidate, level: int, largest: int, limit: float) -> Plan | _Cost | None:
        """A bound from its layout's `largest` microbatch; at level 1, one from its own; at level 2, its plan."""
        if level == 0 and self._least_state(each) > limit:
            return None
        setting = each.setting if level else Setting(*each.setting[:4], largest, "none", False)
        if (probe := self._probe(setting, level > 0 and each.schedule in SPLIT)) is None:
            return None
        return self._bound(each, probe, setting) if level < 2 else self._plan(each, probe, limit)

    def _probe(self, setting: Setting, split: bool) -> Probe | None:
        if setting not in self._refused:
            try:
                return self._prober.probe(setting, split)
            except ParallelCoreError as error:  # The job would refuse it too.
                self._refused.add(setting)
                self.refusals.append(error)
        return None

    def _job(self, each: Candidate) -> Job:
        sizes = each.sizes._asdict()
        return Job(self._hardware, sizes, each.microbatches, self._dtype.itemsize, each.fully_shard)

    def _least_state(self, each: Candidate) -> float:
        """A bound that needs no probe: the mean rank's weights and optimizer."""
        sizes, (dense, experts, _) = each.sizes, self._prober.weights
        mean = Weights(dense / sizes.tp / sizes.pp, experts / sizes.ep / sizes.expert_tp / sizes.pp)
        job = self._job(each)
        return 12 * job.shard(mean) if each.fully_shard else job.state_bytes(mean)

    def _bound(self, each: Candidate, probe: Probe, probed: Setting) -> _Cost:
        """Less than the candidate takes, from a probe with its own microbatches or larger ones."""
        cut, job, pp = self._prober.cut(each.placement), self._job(each), each.sizes.pp
        scale = each.microbatch_size / probed.microbatch_size
        hidden = each.schedule == "dual_pipe_v"
        units = [
            [
                *(sum(each.seconds.values()) for each in unit[:2]),
                unit.forward.seconds.get("ep", 0),
                unit.forward.left,
            ]
            for unit in probe.profiles
        ]
        forward, backward, swaps, kept = (scale * cut.units @ units).T
        launches = cut.units @ [[each.host_seconds for each in unit[:2]] for unit in probe.profiles]
        forward, backward = np.maximum([forward, backward], launches.T * (scale == 1))
        if probed.recompute != each.recompute:
            kept = kept * _LEAST_KEPT[each.recompute]
            backward = backward + 0.7 * forward.min() * (each.recompute == "full")
        busy = forward + backward - 2 * swaps * hidden
        # A rank starts after the ranks before it. Unless backward is split, they also end after it.
        delays = (forward - swaps if each.schedule in SPLIT else busy) / each.chunks
        passes = (each.microbatches * busy + delays.cumsum() - delays).max()
        weights = cut.modules @ probe.weights
        slack = (
            1 if each.fully_shard else 1.1
        )  # The longer backward takes, the more of the reduction it hides.
        end = job.data_seconds(Weights(*weights[0]), forward[0], backward[0] * slack)
        seconds = passes + sum(end.values())
        in_flight = np.minimum(each.microbatches, pp - np.arange(pp)) / (
            3 if each.schedule == "v_half" else 1
        )
        whole = Weights(*weights.T)
        state = 12 * job.shard(whole) if each.fully_shard else job.state_bytes(whole)
        return _Cost(_MARGIN * seconds, (state + 0.8 * in_flight * kept).max())

    def _plan(self, each: Candidate, probe: Probe, limit: float) -> Plan | None:
        cut, job, pp = self._prober.cut(each.placement), self._job(each), each.sizes.pp
        footprint, stages = self._stages(each, probe)
        # A long step repeats itself, and two short ones show at what pace.
        short = each.microbatches > 7 * pp and each.microbatches % pp == 0
        counts = (3 * pp, 4 * pp) if short else (each.microbatches,)
        schedules = [self._build(each.schedule, pp, each.chunks, count, footprint) for count in counts]
        weights = [Weights(*row) for row in cut.modules @ probe.weights]
        if each.fully_shard:
            units = [probe.profiles[kind] for kind in self._prober.kinds]
            peaks = [sharded_peak(job, units, self._prober.unit_weights(probe)) + probe.setup.forward.left]
        else:
            # At the end of a step, a rank takes in the other copies of a tied weight's gradient.
            copies = max(4, job.itemsize) * cut.tied @ probe.weights[:, 0]
            rises = np.maximum(activation_peaks(schedules[-1], stages), copies)
            peaks = [job.state_bytes(held) + rise for held, rise in zip(weights, rises, strict=True)]
        if max(peaks) > limit:
            return None
        parts = {part: float(time) for part, time in step_seconds(job, schedules, stages, weights).items()}
        seconds, worst = sum(parts.values()), int(np.argmax(peaks))
        chosen = {"schedule": each.schedule, "chunks": each.chunks, "recompute": each.recompute}
        return Plan(
            sizes=job.sizes,
            microbatches=each.microbatches,
            microbatch_size=each.microbatch_size,
            fully_shard=each.fully_shard,
            build_options={"dtype": self._dtype, **chosen, **self._options},
            rank=worst * each.sizes.world // pp,
            peak_bytes=round(peaks[worst]),
            seconds=parts,
            tokens_per_second=self._tokens / seconds,
            mfu=self._flops / (seconds * each.sizes.world * self._hardware.flops),
            _length=self._tokens // (each.sizes.dp * each.microbatches * each.microbatch_size),
            _hardware=self._hardware,
        )

    def _stages(self, each: Candidate, probe: Probe) -> tuple[Footprint, list[Profile]]:
        """What the pipeline would bound its schedule by, and each stage's profile."""
        kinds, head = self._prober.cut(each.placement).stages, len(probe.profiles) - 1
        layers = [sum(0 < kind < head for kind in stage) for stage in kinds]
        layers[-1] += getattr(self._prober.model.config, "mtp_layers", 0)
        modes = [{each.recompute: count} for count in layers]
        footprint, room = deferral_of(modes, each.sizes.pp, each.microbatches, limit=True)
        stages: list[Profile] = []
        for stage in kinds:
            deferring = room + (0 in stage) if each.recompute == "full" else len(stage)
            deferring *= each.schedule in SPLIT
            units = [probe.profiles[kind] for kind in stage]
            units[deferring:] = [unit.unsplit() for unit in units[deferring:]]
            stages.append(joined([probe.setup, *units]) if units else _handed_on(stages[-1].output_bytes))
        return footprint, stages


def _handed_on(size: int) -> Profile:
    """A stage with no layers."""
    nothing = Pass(size, 0, 0, {})
    return Profile(nothing, nothing, nothing, nothing, size)


def _schedule(name: str, ranks: int, chunks: int, microbatches: int, footprint: Footprint) -> Schedule:
    kept, waiting = footprint
    return build_schedule(
        name, ranks=ranks, microbatches=microbatches, chunks=chunks, kept=kept, waiting=waiting
    )
