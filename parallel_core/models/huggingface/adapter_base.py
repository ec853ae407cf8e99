"""Tells whether a model is still the one that it was loaded as, so that an adapter names no base that it lacks."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from torch import nn

from parallel_core._autograd.adapters import FACTORS
from parallel_core._weights.logical import held_tensors
from parallel_core.comm.coordinator import to_root
from parallel_core.dist_checkpointing import frozen
from parallel_core.models import description
from parallel_core.models.config import Config

_ATTRIBUTE = "_loaded_from"
_NEVER_STORED = ("mtp.", "value_head.")
_HARMLESS = ("max_positions", "capacity", "capacity_factor")


class Base(NamedTuple):
    """The name and revision that open a base again, its stored config, and this rank's part of its weights."""

    origin: tuple[str, str | None]
    config: Config
    weights: frozen.Fingerprints


def remember_base(model: nn.Module, origin: tuple[str, str | None], config: Config) -> None:
    vars(model)[_ATTRIBUTE] = Base(origin, config, _fingerprints(model))


def base_of(model: nn.Module) -> Base | None:
    return vars(model).get(_ATTRIBUTE)


def changes_from(base: Base, model: Any) -> list[str]:
    """Collective. On rank 0, the fields and the weights in which the model differs from its base."""
    before: frozen.Fingerprints = {}
    now: frozen.Fingerprints = {}
    for report in to_root(json.dumps([base.weights, _fingerprints(model)]), model.mesh.world):
        for merged, part in zip((before, now), json.loads(report), strict=True):
            frozen.merge_into(merged, part)
    stored = {name: frozen.finished(part) for name, part in before.items()}
    weights = frozen.differing(stored, {name: now[name] for name in stored if name in now})
    record = description.checkpoint_config(model) | {"config": description.plain(base.config)}
    fields = description.config_changes(model, record, tunable=False)
    grown = ["vocab_size"] * (model.config.vocab_size != base.config.vocab_size)
    return [*grown, *(name for name in fields if not name.endswith(_HARMLESS)), *weights]


def _fingerprints(model: nn.Module) -> frozen.Fingerprints:
    held = [
        each
        for each in held_tensors(model)
        if isinstance(each.tensor, nn.Parameter)
        and not (each.tensor.is_meta or each.name.startswith(_NEVER_STORED) or each.name.endswith(FACTORS))
    ]
    return frozen.fingerprints([(b.name, each, b) for each in held for b in each.sharding.boxes], reuse=False)
