"""The state of torch's learning-rate schedulers, which keep lists with one item for each parameter group.

A group's position means nothing at another layout, or in another version of the script. So its items are stored
under the names of its parameters, as its settings are.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from parallel_core._weights.wrappers import unwrap
from parallel_core.dist_checkpointing.contents import Contents, rows_of
from parallel_core.dist_checkpointing.document import LoadPlan, well_formed
from parallel_core.dist_checkpointing.optimizers import OwnedParameter, as_number, assign
from parallel_core.dist_checkpointing.values import Encoder

_PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "max_lrs", "min_lrs", "base_momentums", "max_momentums")
_IN_ORDER = ""  # The row that has rank 0's lists whole, for a load that has no parameters to go by.


def is_scheduler(value: Any) -> bool:
    scheduler = unwrap(value)
    return isinstance(scheduler, LRScheduler) and hasattr(scheduler, "optimizer")


def _places(state: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, dict[str, Any], str]]:
    """The path, dict and key of each list in a `state_dict()`, also in those of chained schedulers."""
    yield from ((prefix + name, state, name) for name in _PER_GROUP if isinstance(state.get(name), list))
    for index, inner in enumerate(state.get("_schedulers", ())):
        yield from _places(inner, f"{prefix}{index}/")


def _copy(state: dict[str, Any]) -> dict[str, Any]:
    """A subclass may give its own `__dict__` as its state."""
    return {name: list(map(_copy, part)) if name == "_schedulers" else part for name, part in state.items()}


def _lists(plan: LoadPlan, entry: Mapping[str, Any]) -> dict[str, list[Any]]:
    rows = dict(rows_of(entry, "fields"))
    return dict(plan.decode(rows[_IN_ORDER])) if _IN_ORDER in rows else {}


def stored_value(plan: LoadPlan, entry: Mapping[str, Any], like: Any = None) -> Any:
    """The value of an entry. That of a scheduler gets rank 0's lists back."""
    value, lists = plan.decode(entry["value"], like), _lists(plan, entry)
    with well_formed(plan.source):
        for path, holder, name in _places(value) if lists else ():
            holder[name] = lists.get(path, holder[name])
    return value


def _names(scheduler: Any, owners: Mapping[int, OwnedParameter]) -> list[list[str]] | None:
    """The logical names in each group, or `None` if the state lacks the module that has them."""
    groups = [group["params"] for group in scheduler.optimizer.param_groups]
    if any(id(parameter) not in owners for group in groups for parameter in group):
        return None
    return [[name for parameter in group for name in owners[id(parameter)].names] for group in groups]


def describe_scheduler(
    contents: Contents, key: str, scheduler: Any, owners: Mapping[int, OwnedParameter]
) -> None:
    scheduler, encoder = unwrap(scheduler), Encoder(contents, key)
    state, groups = _copy(scheduler.state_dict()), _names(scheduler, owners)
    lists = {}
    for path, holder, name in list(_places(state)):
        if len(holder[name]) == len(scheduler.optimizer.param_groups):
            lists[path], holder[name] = list(map(as_number, holder[name])), []
    for index, names in enumerate(groups or ()):
        row = {path: items[index] for path, items in lists.items()}
        contents.note(key, "groups", names, encoder.encode(row, f"{key}/group"))
    if contents.rank == 0 or groups is None:  # With no names, the lists must be equal on all ranks.
        contents.note(key, "fields", [_IN_ORDER], encoder.encode(lists, f"{key}/lists"))
    contents.entries[key] = {"kind": "object", "value": encoder.encode(state, key)}


class SchedulerLoad:
    """Plans the load of one scheduler. Its `choices` are as an `OptimizerLoad`'s."""

    def __init__(self, plan: LoadPlan, key: str, stored_key: str, scheduler: Any) -> None:
        self._plan, self._key, self._scheduler = plan, key, unwrap(scheduler)
        self._stored = plan.entries[stored_key]
        self.choices: list[int | None] = []

    @staticmethod
    def serves(entry: Mapping[str, Any], target: Any) -> bool:
        """A stored scheduler may also come back inside an object of the user's, which passes its state on."""
        return is_scheduler(target) or "fields" in entry

    def add_to_plan(
        self,
        owners: Mapping[int, OwnedParameter],
        stored_names: Mapping[str, str],
        *,
        keep_hyperparameters: bool,
    ) -> None:
        plan, scheduler, stored = self._plan, self._scheduler, self._stored
        state = stored_value(plan, stored, scheduler.state_dict())
        if keep_hyperparameters:
            self._plan_replay(_steps(state))
            return
        rows = [dict(plan.decode(node)) for node, _ in stored.get("groups", ())]
        groups = _names(scheduler, owners) if rows and is_scheduler(scheduler) else None
        if groups is not None:
            self._choose(groups, stored_names)
        elif not {_text(row) for row in rows} <= {_text(row) for row in _transposed(_lists(plan, stored))}:
            plan.problems.append(
                f"{self._key} had other parameter groups on each rank (load it together with its module)"
            )
        plan.finish.append(partial(self._load, state, None if groups is None else rows))

    def _choose(self, groups: list[list[str]], stored_names: Mapping[str, str]) -> None:
        row_of = {name: i for i, (_, names) in enumerate(self._stored["groups"]) for name in names}
        for names in groups:
            chosen = {row_of[s]: name for name in names if (s := stored_names.get(name, "")) in row_of}
            if len(chosen) > 1:
                self._plan.problems.append(
                    f"{' and '.join(list(chosen.values())[:2])} are in one group of {self._key}, but were saved "
                    "with different schedules"
                )
            self.choices.append(next(iter(chosen), None))

    def _load(self, state: dict[str, Any], rows: list[dict[str, Any]] | None) -> None:
        scheduler = self._scheduler
        own = {path: holder[name] for path, holder, name in _places(scheduler.state_dict())}
        places = list(_places(state))
        for path, holder, name in places:
            if rows is None or path not in rows[0]:
                continue
            # A group that the checkpoint does not know keeps what it was built with.
            built = own.get(path) or [None] * len(self.choices)
            pairs = zip(built, self.choices, strict=True)
            holder[name] = [old if at is None else assign(old, rows[at][path]) for old, at in pairs]
        if rows is None and is_scheduler(scheduler):
            _reorder(places, scheduler.optimizer.param_groups)
        scheduler.load_state_dict(state)

    def _plan_replay(self, steps: int) -> None:
        """Most schedulers derive each rate from the last, so the new rates are found by taking the steps again."""
        scheduler = self._scheduler
        if not is_scheduler(scheduler) or isinstance(scheduler, ReduceLROnPlateau):
            fault = "can't be brought to the saved step with new settings (leave it out of the state)"
        elif (taken := _steps(scheduler.state_dict())) > steps:
            fault = f"is past the saved step, {steps} (build it anew)"
        else:
            self._plan.finish.append(partial(_replay, scheduler, steps - taken))
            return
        self._plan.problems.append(f"{self._key} {fault}")


def _steps(state: Mapping[str, Any]) -> int:
    """A `ChainedScheduler` leaves the counting to its parts."""
    return state["last_epoch"] if "last_epoch" in state else _steps(state["_schedulers"][0])


def _replay(scheduler: LRScheduler, steps: int) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
        for _ in range(steps):
            scheduler.step()


def _transposed(lists: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(lists, items, strict=True)) for items in zip(*lists.values(), strict=True)]


def _text(row: Mapping[str, Any]) -> str:
    return repr(sorted(row.items()))


def _reorder(places: list[tuple[str, dict[str, Any], str]], groups: list[dict[str, Any]]) -> None:
    """With no names to go by, know each group by its rates, which the optimizer has got back already."""
    stored = {name: holder[name] for _, holder, name in reversed(places)}
    settings = {"base_lrs": "initial_lr", "_last_lr": "lr"}
    known = [
        n for n, setting in settings.items() if n in stored and all(setting in group for group in groups)
    ]
    saved = [tuple(map(float, rates)) for rates in zip(*(stored[name] for name in known), strict=False)]
    now = [tuple(float(group[settings[name]]) for name in known) for group in groups]
    if not known or saved == now or set(saved) != set(now):
        return
    order: list[int] = []
    for rates in now:
        fits = [at for at, candidate in enumerate(saved) if candidate == rates]
        order.append(next((at for at in fits if at not in order), fits[0]))
    for _, holder, name in places:
        if len(holder[name]) == len(saved):
            holder[name] = [holder[name][at] for at in order]
