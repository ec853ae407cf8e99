"""Lists the public surface, a line for each name. `python -m tests.package.surface` rewrites `surface.txt`."""

import dataclasses
import importlib
import inspect
import re
from functools import cached_property
from pathlib import Path

from parallel_core.models import building

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).with_suffix(".txt")
# The library makes these, so their constructors are private.
RETURNED = {"Mesh", "Decoder", "Bert", "T5", "Event", "Trace", "Loaded", "Recording", "TokenRoute"}
RETURNED |= {"ModelOutput", "MoEOutput", "Routing", "StepResult", "Generation", "Simulation", "DryRun"}
RETURNED |= {"Batch", "Step", "ShardedBatch", "Timing", "TensorInfo", "RouteResult", "Capabilities"}
# Users make these only to hand them over, and the reference shows no member.
OPAQUE = {"TransformerEngine"}
PROTOCOLS = {"__call__", "__enter__", "__getitem__", "__iter__", "__len__"}


def documented_packages():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    return sorted(re.findall(r"^::: (\S+)", pages, re.MULTILINE))


def _ours(thing):
    return getattr(thing, "__module__", "").startswith(("parallel_core", "parallel_kernels"))


def _signature(function):
    """What a caller depends on: the names, kinds, order and defaults of the public parameters."""
    public = [p for p in inspect.signature(function).parameters.values() if not p.name.startswith("_")]
    plain = [p.replace(annotation=p.empty) for p in public if p.name not in ("self", "cls")]
    return str(inspect.Signature(plain))


def _members(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    fields += getattr(kind, "_fields", ())
    # These have more fields than they document.
    hidden = set(fields) if kind.__name__ in ("Event", "Capabilities") else set()
    hidden.add("extra_repr")
    members = dict.fromkeys(fields)
    for base in filter(_ours, reversed(kind.__mro__)):
        members |= {
            name: value for name, value in vars(base).items() if name not in members or callable(value)
        }
        # Attributes that a constructor sets are public where the docstring lists them.
        listed = re.search(
            r"^Attributes:\n((?: +.*\n?)+)", inspect.cleandoc(base.__doc__ or ""), re.MULTILINE
        )
        attributes = re.findall(r"^ {4}(\w+):", listed[1], re.MULTILINE) if listed else ()
        members |= dict.fromkeys(attributes)
        hidden -= set(attributes)
    public = [name for name in sorted(members) if name in PROTOCOLS or not name.startswith("_")]
    return {name: members[name] for name in public if name not in hidden}


def public_things():
    """Yields each public name with the thing itself, or None for an attribute."""
    for package in documented_packages():
        module = importlib.import_module(package)
        for name in sorted(module.__all__):
            thing = getattr(module, name)
            yield f"{package}.{name}", thing if callable(thing) else None
            for member, value in (
                _members(thing).items() if inspect.isclass(thing) and name not in OPAQUE else ()
            ):
                method = inspect.isroutine(value) and not isinstance(value, cached_property)
                yield f"{package}.{name}.{member}", getattr(thing, member) if method else None


def surface():
    def line(name, thing):
        if inspect.isclass(thing) and issubclass(thing, Exception):
            return f"{name} < {', '.join(base.__name__ for base in thing.__bases__)}"
        return name if thing is None or name.rpartition(".")[2] in RETURNED else name + _signature(thing)

    options = [
        f"parallel_core.models.build(**{name}={default!r})" for name, default in building.OPTIONS.items()
    ]
    return [line(*pair) for pair in public_things()] + options


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
