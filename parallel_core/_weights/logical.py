"""Walks a module and gives each of its tensors the name and record that hold at every layout.

A module can take part through four optional methods:

- `shardings() -> dict[str, Sharding]`. A dotted key speaks for a descendant, and overrides it.
- `logical_names() -> dict[str, str]` renames children in logical names; `""` leaves a child's name out.
- `weight_roles() -> dict[Module | Tensor, Role]` gives roles to parts that can't know theirs, such as a head.
- `spread_over() -> tuple[Group, ...]`: the ranks of these groups hold different layers of this module.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from parallel_core._weights.boxes import Box
from parallel_core._weights.dtensors import local_part, narrow, reshard
from parallel_core._weights.sharding import ROLES, Role, Sharding
from parallel_core._weights.wrappers import child_names
from parallel_core.comm.group import Group
from parallel_core.errors import LayoutError, require_choice

# The children under which torch.compile and the activation checkpoint wrapper keep a module.
WRAPPED = {"_orig_mod": "", "_checkpoint_wrapped_module": ""}


@dataclass(eq=False)
class ShardedTensorInfo:
    """A parameter or buffer, with a record whose box names are complete.

    Attributes:
        name: The tensor's own path, for messages; logical tensors are named by the boxes.
        sharding: The record of `local`. For a `DTensor`, it has the parts of the boxes that lie in this shard.
        declared: The record of `tensor` as its module sees it in forward. It differs only for a `DTensor`.
        places: Every (module, attribute) that holds this tensor. Tied weights have several.
        aliases: The logical names that its later places would have given it, each with the first.
    """

    name: str
    tensor: Tensor
    sharding: Sharding
    persistent: bool
    places: list[tuple[nn.Module, str]]
    declared: Sharding
    aliases: dict[str, str] = field(default_factory=dict)

    @property
    def local(self) -> Tensor:
        """The plain, detached tensor in which the boxes lie, to read or to write."""
        return local_part(self.tensor)


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def logical_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, parents first and with repeats, but under logical names."""
    yield prefix, module
    for name, child in _children(module, child_names(module)).values():
        yield from logical_modules(child, _join(prefix, name))


def _children(module: nn.Module, wrapped: dict[str, str | None]) -> dict[str, tuple[str, nn.Module]]:
    """The logical name of each child, and the child, by its attribute."""
    renames = WRAPPED | wrapped
    if isinstance(module, nn.parallel.DistributedDataParallel):
        renames["module"] = ""
    # Methods are looked up on the class, because wrappers forward attributes to what they wrap.
    if hasattr(type(module), "logical_names"):
        renames |= module.logical_names()  # type: ignore[operator]
    return {
        attribute: (name, child)
        for attribute, child in module._modules.items()
        if child is not None and (name := renames.get(attribute, attribute)) is not None
    }


def without_wrappers(module: nn.Module, prefix: str) -> Callable[[str], str]:
    """From the names that format 1 stored, which include those of the wrappers in `child_names`, to today's."""
    moved: dict[str, str] = {}

    def visit(part: nn.Module, old: str, new: str) -> None:
        former, wrapped = _children(part, {}), child_names(part)
        for attribute, (name, child) in _children(part, wrapped).items():
            paths = _join(old, former[attribute][0]), _join(new, name)
            if attribute in wrapped:
                moved[f"{prefix}{paths[0]}."] = f"{prefix}{paths[1]}." if paths[1] else prefix
            visit(child, *paths)

    visit(module, "", "")
    current = {f"{prefix}{name}." for name, _ in logical_modules(module)} if moved else ()
    olds = sorted(moved.keys() - current, key=len, reverse=True)

    def renamed(name: str) -> str:
        old = next((old for old in olds if name.startswith(old)), None)
        return name if old is None else moved[old] + name[len(old) :]

    return renamed


def spread_groups(module: nn.Module) -> list[Group]:
    """The groups whose ranks hold different layers of `module`."""
    found = [
        group
        for part in module.modules()
        if hasattr(type(part), "spread_over")
        for group in part.spread_over()  # type: ignore[operator]
    ]
    return [group for group in dict.fromkeys(found) if group.size > 1]


def declared_shardings(module: nn.Module) -> dict[tuple[nn.Module, str], Sharding]:
    """Every record declared in or under `module`, keyed by the owning module and attribute."""
    records: dict[tuple[nn.Module, str], Sharding] = {}
    for part in module.modules():
        if not hasattr(type(part), "shardings"):
            continue
        for key, sharding in part.shardings().items():  # type: ignore[operator]
            path, _, attribute = key.rpartition(".")
            owner = dict(part.named_modules(remove_duplicate=False)).get(path) if path else part
            if owner is None or (attribute not in owner._parameters and attribute not in owner._buffers):
                raise LayoutError(
                    f"{type(part).__name__}.shardings() names {key!r}, which is no parameter or buffer of it."
                )
            if not isinstance(sharding, Sharding):
                raise LayoutError(
                    f"{type(part).__name__}.shardings()[{key!r}] is {sharding!r}, not a Sharding."
                )
            records.setdefault((owner, attribute), sharding)
    return records


def _roles(module: nn.Module, records: dict[tuple[nn.Module, str], Sharding]) -> dict[int, Role]:
    """By the id of a tensor, the role that all its uses add up to."""
    uses: list[tuple[nn.Module | Tensor | None, Role]] = [
        (owner._parameters.get(attribute), record.role) for (owner, attribute), record in records.items()
    ]
    for part in module.modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag):
            uses.append((part, "embedding"))
        if hasattr(type(part), "weight_roles"):
            for user, role in part.weight_roles().items():  # type: ignore[operator]
                require_choice(f"A role in {type(part).__name__}.weight_roles()", role, ROLES)
                if not isinstance(user, nn.Module | Tensor | None):
                    raise LayoutError(
                        f"{type(part).__name__}.weight_roles() has the key {user!r}. Use the module or the "
                        "parameter itself."
                    )
                uses.append((user, role))
    roles: dict[int, Role] = {}
    for user, role in uses:
        if role != "weight":
            for tensor in user.parameters() if isinstance(user, nn.Module) else (user,):
                roles[id(tensor)] = max(role, roles.get(id(tensor), role), key=ROLES.index)
    return roles


def held_tensors(module: nn.Module) -> list[ShardedTensorInfo]:
    """Every parameter and buffer once, in module order. A tied one goes by its first name."""
    reshard(module)
    records = declared_shardings(module)
    roles = _roles(module, records)
    found: dict[int, ShardedTensorInfo] = {}
    for prefix, owner in logical_modules(module):
        for attribute, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is None:
                continue
            record = records.get((owner, attribute)) or Sharding.replicated(tensor.shape)
            boxes = tuple(replace(box, name=_join(prefix, box.name or attribute)) for box in record.boxes)
            if id(tensor) in found:
                first = found[id(tensor)]
                _check_tie(first, boxes)
                first.places.append((owner, attribute))
                first.aliases |= {b.name: a.name for b, a in zip(boxes, first.declared.boxes, strict=True)}
                continue
            name = _join(prefix, attribute)
            _check_fit(name, tensor, record)
            persistent = attribute not in owner._non_persistent_buffers_set
            record = replace(record, boxes=boxes, role=roles.get(id(tensor), record.role))
            found[id(tensor)] = ShardedTensorInfo(
                name, tensor, narrow(name, tensor, record), persistent, [(owner, attribute)], record
            )
    _check_names(list(found.values()))
    return list(found.values())


def _check_fit(name: str, tensor: Tensor, record: Sharding) -> None:
    needed = record.local_shape
    if record.boxes and (
        len(needed) != tensor.ndim
        or any(need > size for need, size in zip(needed, tensor.shape, strict=True))
    ):
        raise LayoutError(
            f"{name} has shape {tuple(tensor.shape)}, but its Sharding describes a local shape of {needed}. "
            "Allocate it with the record's local_shape."
        )


def _check_tie(first: ShardedTensorInfo, boxes: tuple[Box, ...]) -> None:
    if [(b.shape, b.start, b.size) for b in boxes] != [
        (b.shape, b.start, b.size) for b in first.declared.boxes
    ]:
        raise LayoutError(
            f"{first.name} is tied to {boxes[0].name}, but the two modules shard it differently. Tie a "
            "vocabulary-parallel embedding to a column-parallel linear on the same group."
        )


def _check_names(held: list[ShardedTensorInfo]) -> None:
    owners: dict[str, ShardedTensorInfo] = {}
    for entry in held:
        for box in entry.declared.boxes:
            if owners.setdefault(box.name, entry) is not entry:
                raise LayoutError(
                    f"Two different tensors both have the logical name {box.name!r}. Rename one in "
                    "logical_names() or in its Box, or make them one Parameter if they are tied."
                )
