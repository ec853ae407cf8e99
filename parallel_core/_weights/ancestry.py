"""Which checkpoints a module's weights descend from. Neither a name nor a clock can say that.

A branch is a line of saves by one process, each made from the weights of the one before. An ancestry gives, for
each branch, how many of its saves lie in the past. Its first branch names the run, and a checkpoint's last is its
own. So a resume, a rollback and a second job from the same checkpoint each begin a branch, and neither of two such
branches descends from the other.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable
from typing import TypeAlias

from torch import nn

Ancestry: TypeAlias = dict[str, int]  # Never changed in place: many modules share one.
# It is kept on each submodule that holds tensors, so that it survives wrappers, pipelines and `deepcopy`.
_ATTRIBUTE = "_checkpoint_ancestry"
_MAX_BRANCHES = 1024  # Checkpoints on a forgotten branch are merely never removed.
_lengths: dict[tuple[int, str], int] = {}  # By process and branch. Only its maker may add to a branch.


def descends(later: Ancestry, earlier: Ancestry) -> bool:
    """Whether a checkpoint's weights were made from those of another."""
    if not earlier or later == earlier:
        return False
    branch, saves = next(reversed(earlier.items()))
    return later.get(branch, 0) >= saves


def common(ancestries: Iterable[Ancestry | None]) -> Ancestry | None:
    """The past that all share. So a new head on a saved backbone is a new run. `None` stands for no module."""
    shared = None
    for one in ancestries:
        if shared is None:
            shared = one
        elif one is not None and one != shared:
            shared = {branch: min(saves, one[branch]) for branch, saves in shared.items() if branch in one}
    return shared


def ancestry_of(modules: Iterable[nn.Module]) -> Ancestry | None:
    return common(vars(module).get(_ATTRIBUTE, {}) for module in modules)


def next_save(past: Ancestry) -> tuple[str, int]:
    """The branch of a new save, and its number on that."""
    branch, saves = next(reversed(past.items()), ("", 0))
    if _lengths.get((os.getpid(), branch)) != saves:
        branch, saves = secrets.token_hex(8), 0
    _lengths[os.getpid(), branch] = saves + 1
    return branch, saves + 1


def extended(past: Ancestry, branch: str, saves: int) -> Ancestry:
    first, *others = (past | {branch: saves}).items()
    return dict([first, *others[1 - _MAX_BRANCHES :]])


def record_save(modules: Iterable[nn.Module], branch: str, saves: int) -> None:
    past, now = None, {}
    for module in modules:
        if (own := vars(module).get(_ATTRIBUTE, {})) != past:
            past, now = own, extended(own, branch, saves)
        vars(module)[_ATTRIBUTE] = now


def set_ancestry(modules: Iterable[nn.Module], ancestry: Ancestry) -> None:
    for module in modules:
        vars(module)[_ATTRIBUTE] = ancestry


def forget_ancestry(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        vars(module).pop(_ATTRIBUTE, None)
