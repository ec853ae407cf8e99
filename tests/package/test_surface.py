"""What is public is kept for good."""

import inspect
import pkgutil

import parallel_core
from tests.package.surface import PINNED, documented_packages, public_things, surface


def test_the_public_signatures_are_the_pinned_ones():
    pinned, found = set(PINNED.read_text().splitlines()), set(surface())
    advice = "If every call that worked still does, run `python -m tests.package.surface`."
    assert not pinned - found, f"These have changed or gone. {advice}"
    assert not found - pinned, f"These are new, and will have to be kept. {advice}"


def test_the_api_reference_has_every_package():
    packages = [
        f"parallel_core.{m.name}"
        for m in pkgutil.iter_modules(parallel_core.__path__)
        if m.ispkg and m.name[0] != "_"
    ]
    assert documented_packages() == sorted(["parallel_core", "parallel_kernels", *packages])


def test_every_public_function_class_and_method_has_a_docstring():
    """The API reference leaves out those that have none."""
    named = [
        (name, thing) for name, thing in public_things() if thing is not None and not name.endswith("__")
    ]
    assert [name for name, thing in named if not inspect.getdoc(thing)] == []
