"""Profiles a model of any depth by running its embedding, one layer of each kind and its head."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from parallel_core.comm.mesh import Mesh, rank_grid
from parallel_core.data_parallel import DistributedOptimizer
from parallel_core.models.building import skeleton
from parallel_core.models.config import BertConfig, DecoderConfig
from parallel_core.models.cutting import cut
from parallel_core.models.decoder import Decoder
from parallel_core.models.feed_forward import experts_at
from parallel_core.models.planning.clock import Clock
from parallel_core.models.planning.device import Meter
from parallel_core.models.planning.forecast import Weights
from parallel_core.models.planning.hardware import Hardware
from parallel_core.models.planning.peers import RankThreads, fake_mesh
from parallel_core.models.planning.profiles import Profile, difference, joined, measure
from parallel_core.models.planning.shapes import ShapeCache
from parallel_core.models.planning.step import blank_microbatch, run_ranks


class Setting(NamedTuple):
    """All that a layer's profile depends on."""

    tp: int
    cp: int
    ep: int
    expert_tp: int
    microbatch_size: int
    recompute: str
    fully_shard: bool


class Probe(NamedTuple):
    """What the short model costs.

    Attributes:
        profiles: One for each kind of unit.
        setup: What a stage does once for all its units, such as making positions and masks.
        weights: `[modules, 3]`: the `Weights` of each module of those units.
    """

    profiles: list[Profile]
    setup: Profile
    weights: np.ndarray


class Cut(NamedTuple):
    """A model's stages.

    Attributes:
        stages: The kinds of each stage's units.
        units: `[ranks, kinds]`: how many each rank runs.
        modules: `[ranks, modules]`: how many each rank holds. Its stages share a tied one.
        tied: `[ranks, modules]`: how many other ranks hold a copy of each that it holds.
    """

    stages: list[list[int]]
    units: np.ndarray
    modules: np.ndarray
    tied: np.ndarray


class Prober:
    """Remembers what it has measured.

    Attributes:
        model: The whole model, on the meta device.
        weights: All of its own.
        kinds: For each of its units, the unit of the short model that stands for it.
    """

    def __init__(
        self,
        config: DecoderConfig | BertConfig,
        length: int,
        dtype: torch.dtype,
        hardware: Hardware,
        options: Mapping[str, Any],
    ) -> None:
        self._short, kinds = _one_of_each(config)
        self._length, self._dtype, self._hardware, self._options = length, dtype, hardware, dict(options)
        self.model = skeleton(config, None, dtype, self._options)
        self.kinds = [0, *(1 + kind for kind in kinds), self._short.layers + 1]
        self._costs = self.model._costs(list(self.model.layers.values()))
        self._units = skeleton(self._short, None, dtype, self._options)._units
        self._paths = list(dict.fromkeys(path for unit in self._units for path in unit))
        self.weights = Weights.of(self.model)
        self._shapes = ShapeCache()
        self._probes: dict[Setting, tuple[bool, Probe]] = {}
        self.cut = lru_cache(None)(self._cut)

    def probe(self, setting: Setting, split: bool) -> Probe:
        """Its backward may be split even if that is not asked for."""
        if setting not in self._probes or split > self._probes[setting][0]:
            self._probes[setting] = split, self._probe(setting, split)
        return self._probes[setting][1]

    def unit_weights(self, probe: Probe) -> list[Weights]:
        """As `sharded_peak` takes them."""
        rows = [probe.weights[self._paths.index(self._units[kind][0])] for kind in self.kinds[1:-1]]
        outer = probe.weights[:, 2].sum()
        rows.append(probe.weights[[path.startswith("mtp.") for path in self._paths]].sum(0))
        return [*(Weights(*row) for row in rows), Weights(outer, 0, outer)]

    def _cut(self, placement: tuple[int, ...]) -> Cut:
        stages = [[self.kinds[unit] for unit in span] for span in cut(self._costs, placement, None)]
        units = np.zeros((max(placement) + 1, len(self._units)))
        for rank, kinds in zip(placement, stages, strict=True):
            np.add.at(units[rank], kinds, 1)
        modules = units @ [[path in unit for path in self._paths] for unit in self._units]
        outer = np.array([not path.startswith("layers.") for path in self._paths])
        modules = np.where(outer, modules > 0, modules)
        return Cut(stages, units, modules, outer * modules * (modules.sum(0) - 1))

    def _probe(self, setting: Setting, split: bool) -> Probe:
        tp, cp, ep, expert_tp = setting[:4]
        grid = rank_grid(math.lcm(tp * cp, ep * expert_tp), tp, 1, cp, ep, expert_tp)

        def run_rank() -> Probe:
            with (
                fake_mesh(grid, ep, expert_tp, 0, threads, self._hardware.node_size) as mesh,
                Meter(self._shapes) as meter,
            ):
                return self._measure(setting, split, mesh, meter)

        threads = RankThreads()
        return run_ranks(threads, [run_rank], self._shapes)[0]

    def _measure(self, setting: Setting, split: bool, mesh: Mesh, meter: Meter) -> Probe:
        layers = self._short.layers
        apart = {"schedule": "gpipe", "chunks": layers + 2, "stage_layers": [0, *[1] * layers, 0]}
        model = skeleton(
            self._short, mesh, self._dtype, self._options | apart | {"recompute": setting.recompute}
        )
        pipeline, clock = model.pipeline(), Clock(self._hardware, 0)
        microbatch = blank_microbatch(model.config, setting.microbatch_size, self._length, None)
        optimizer = (
            None if setting.fully_shard else DistributedOptimizer(pipeline, torch.optim.AdamW, mesh=mesh)
        )

        def run(stages: Iterable[nn.Module], split: bool) -> Iterator[Profile]:
            previous = None
            for stage in stages:
                previous, profile = measure(stage, previous, microbatch, meter, clock, split=split)
                yield profile

        # The units share one description of the tokens, as those of a stage do. Their first run fills it in.
        if isinstance(model, Decoder):
            vars(model)["_prepare"] = _once(model._prepare)
        try:
            stages = list(pipeline.stages.values())
            cold, profiles = list(run(stages[:-1], False)), list(run(stages, split))
        finally:
            if optimizer is not None:
                optimizer.close()
        weights = np.array([Weights.of(module) for module in model._modules_at(self._paths).values()])
        outer = [not path.startswith(("layers.", "mtp.")) for path in self._paths]
        weights[outer, 2] = weights[outer, 0]
        return Probe(profiles, difference(joined(cold).forward, joined(profiles[:-1]).forward), weights)


def _once(function: Callable[..., Any]) -> Callable[..., Any]:
    results: list[Any] = []

    def call(*args: Any, **kwargs: Any) -> Any:
        if not results:
            results.append(function(*args, **kwargs))
        return results[0]

    return call


def _one_of_each(config: DecoderConfig | BertConfig) -> tuple[DecoderConfig | BertConfig, Sequence[int]]:
    """A model with one layer of each kind, and each of the whole model's layers as an index into it."""
    if isinstance(config, BertConfig):
        return replace(config, layers=1), [0] * config.layers
    layers = [(config.layer(index), experts_at(config, index) is not None) for index in range(config.layers)]
    kinds = list(dict.fromkeys(reversed(layers)))[::-1]  # Multi-token prediction copies the last layer.
    moe = config.moe and replace(config.moe, layer_ids=tuple(i for i, kind in enumerate(kinds) if kind[1]))
    short = replace(config, layers=len(kinds), layer_specs=tuple(spec for spec, _ in kinds), moe=moe)
    return short, [kinds.index(layer) for layer in layers]
