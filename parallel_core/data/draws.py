"""Makes the random numbers that a user's dataset draws a function of the seed and the sample's id."""

from __future__ import annotations

import random
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from xxhash import xxh3_64_intdigest

from parallel_core.data.objective import Objective

_KEY = struct.Struct("<QQ")


def seed_draws(dataset: Any, seed: int, sample_id: int) -> None:
    """Seed the global generators, and those among the attributes of the dataset and of the datasets it wraps."""
    shared: list[Callable[[int], object]] = [random.seed, np.random.seed, torch.default_generator.manual_seed]
    for number, seeder in enumerate([*shared, *_seeders(dataset, set())]):
        # Some generators take only 32 bits. Adding the id to a hash, in place of hashing it, rules out collisions.
        seeder((xxh3_64_intdigest(_KEY.pack(number, sample_id >> 32), seed) + sample_id) % 2**32)


def may_draw(dataset: Any) -> bool:
    """False for what is known to leave the global generators alone, so that it need not pay for their seeding."""
    if isinstance(dataset, Objective):
        return not type(dataset).__module__.startswith(f"{__package__}.")
    return type(dataset) not in (list, tuple)


@contextmanager
def global_generators_kept() -> Iterator[None]:
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.default_generator.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.default_generator.set_state(cpu)


def _seeders(dataset: Any, seen: set[int]) -> Iterator[Callable[[int], object]]:
    seen.add(id(dataset))
    for value in getattr(dataset, "__dict__", {}).values():
        if isinstance(value, random.Random | np.random.RandomState):
            yield value.seed
        elif isinstance(value, np.random.Generator):
            yield partial(_seed_bits, value.bit_generator)
        elif isinstance(value, torch.Generator):
            yield value.manual_seed
        elif isinstance(value, Dataset) and id(value) not in seen:
            yield from _seeders(value, seen)


def _seed_bits(bits: Any, seed: int) -> None:
    bits.state = type(bits)(seed).state
