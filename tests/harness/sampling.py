"""How much of each cross of options runs. `make test-all` sets `TESTS=all`."""

import os
import random
from collections import defaultdict

ALL = os.environ.get("TESTS") == "all"


def cover(cases, seed):
    """Few of `cases`, which are tuples, but so many that each value of each place is in one."""
    left = random.Random(seed).sample(list(cases), len(cases))
    unseen, chosen = {pair for case in cases for pair in enumerate(case)}, []
    while unseen:
        chosen.append(max(left, key=lambda case: len(unseen.intersection(enumerate(case)))))
        unseen.difference_update(enumerate(chosen[-1]))
    return chosen


def left_out(items, world):
    """The cases that the `sampled` marks leave to `make test-all`. Each world size gets a sample of its own."""
    tests = defaultdict(dict)
    for item in () if ALL else items:
        if (mark := item.get_closest_marker("sampled")) and hasattr(item, "callspec"):
            tests[f"{item.path.name} {item.originalname} {world}", mark.args][
                tuple(item.callspec._idlist)
            ] = item
    dropped = set()
    for (seed, count), cases in tests.items():
        kept = (
            random.Random(seed).sample(list(cases), min(*count, len(cases))) if count else cover(cases, seed)
        )
        dropped.update(item for case, item in cases.items() if case not in kept)
    return dropped
