"""Compares every call into Transformer Engine with its published source, which `make test` fetches.

The source is parsed and never imported. This shows that names and arguments exist, not what they do.
"""

import ast
import inspect
from functools import cache
from pathlib import Path

import pytest

from parallel_core.backends.vendor import delayed_scaling, te_kernels, transformer_engine

SOURCES = Path(__file__).parents[2] / ".venv" / "sources"
ROOT = SOURCES / "transformer_engine"
pytestmark = pytest.mark.skipif(not SOURCES.exists(), reason="needs `make .venv/sources/.ready`")

# The objects that the package hands us, by the names that the adapter gives them.
METHODS = {
    "attend": "pytorch.DotProductAttention.forward",
    "quantizer.set_usage": "pytorch.Quantizer.set_usage",
    "quantizer.quantize": "pytorch.Quantizer.quantize",
    "forward.make_quantizers": "pytorch.quantization.RecipeState.make_quantizers",
    "backward.make_quantizers": "pytorch.quantization.RecipeState.make_quantizers",
    "recipe.delayed": "common.recipe.Recipe.delayed",
    "recipe.float8_current_scaling": "common.recipe.Recipe.float8_current_scaling",
    "recipe.mxfp8": "common.recipe.Recipe.mxfp8",
}
# These are compiled, so the package's own calls of them stand for their signatures.
COMPILED = {"layernorm": "layer_norm.py", "rmsnorm": "rmsnorm.py"}


@cache
def parsed(path):
    return ast.parse(Path(path).read_text())


def module_at(path):
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.exists()), None)


def member(owner, name):
    """A module's file, or a definition, found through any relative imports."""
    is_module = isinstance(owner, Path)
    for node in reversed((parsed(owner) if is_module else owner).body):
        targets = [*getattr(node, "targets", ()), getattr(node, "target", None)]
        if name in (getattr(node, "name", None), *(getattr(target, "id", None) for target in targets)):
            return node
        if isinstance(node, ast.ImportFrom) and any(alias.name in (name, "*") for alias in node.names):
            base = owner.parents[node.level - 1] if node.level else SOURCES
            source = module_at(base.joinpath(*(node.module or "").split(".")))
            if source not in (None, owner) and (found := member(source, name)):
                return found
    return module_at(owner.parent / name) if is_module and owner.name == "__init__.py" else None


def find(dotted):
    found = ROOT / "__init__.py"
    for name in dotted.split("."):
        found = member(found, name)
        assert found, f"{dotted} has no {name}"
    return found


def calls(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]


def check_call(call, dotted):
    function = find(dotted)
    function = member(function, "__init__") if isinstance(function, ast.ClassDef) else function
    given = function.args
    positional = [arg.arg for arg in given.args if arg.arg not in ("self", "cls")]
    keywords = {*positional, *(arg.arg for arg in given.kwonlyargs)}
    if given.kwarg:
        pops = [each for each in calls(function) if ast.unparse(each.func) == f"{given.kwarg.arg}.pop"]
        keywords |= {each.args[0].value for each in pops}
    required = set(positional[: len(positional) - len(given.defaults)])
    required |= {arg.arg for arg, value in zip(given.kwonlyargs, given.kw_defaults, strict=True) if not value}
    by_place, by_name = set(positional[: len(call.args)]), {keyword.arg for keyword in call.keywords}
    assert given.vararg or len(call.args) <= len(positional), f"{dotted}: too many arguments"
    assert by_name <= keywords - by_place, f"{dotted}: unknown or repeated {by_name - (keywords - by_place)}"
    assert required <= by_place | by_name, f"{dotted}: missing {required - by_place - by_name}"


def test_every_call_fits_its_signature():
    checked = set()
    for call in calls(parsed(transformer_engine.__file__)) + calls(parsed(te_kernels.__file__)):
        name = ast.unparse(call.func)
        last = name.rpartition(".")[2]
        if name.startswith("te.") and (file := COMPILED.get(last.partition("_")[0])):
            theirs = calls(parsed(ROOT / "pytorch/ops/basic" / file))
            assert {len(each.args) for each in theirs if ast.unparse(each.func) == last} == {len(call.args)}
            assert "from transformer_engine_torch import *" in find("pytorch.cpp_extensions").read_text()
        elif name.startswith("te.") or name in METHODS:
            check_call(call, METHODS.get(name) or name.replace("te", "pytorch", 1))
        else:
            continue
        checked.add(name)
    assert checked >= METHODS.keys()
    assert len(checked) == len(METHODS) + 11


def test_the_constants_and_the_recipes_fields_exist():
    find("pytorch.constants.TE_DType")
    for recipe in transformer_engine._RECIPES:
        find(f"common.recipe.{recipe}")
    history = ast.walk(ast.parse(inspect.getsource(delayed_scaling)))
    read = {
        n.attr for n in history if isinstance(n, ast.Attribute) and ast.unparse(n.value).endswith("recipe")
    }
    assert len(read) == 4
    for field in (*read, *transformer_engine._UNSUPPORTED):
        find(f"common.recipe.{'MXFP8BlockScaling' if '2d' in field else 'DelayedScaling'}.{field}")
    for field in te_kernels.GEMM_OPTIONS.values():
        find(f"common.recipe.Float8CurrentScaling.{field}")
    linear = (ROOT / "pytorch/module/linear.py").read_text()
    for field in te_kernels.CAST_OPTIONS:
        assert f".force_pow_2_scales = recipe.{field}.power_2_scale" in linear
        assert f".amax_epsilon = recipe.{field}.amax_epsilon" in linear
    find("common.recipe.MMParams.use_split_accumulator")
    for field in ("max_fwd", "max_bwd"):
        find(f"common.recipe._FormatHelper.{field}")
    for constant, values in {
        "AttnMaskTypes": {"causal", "no_mask", "padding", "padding_causal"},
        "AttnTypes": {"self", "cross"},
    }.items():
        assert values <= set(ast.literal_eval(find(f"pytorch.constants.{constant}").value))


@pytest.mark.parametrize("wrong", ["f(a, b, workspace=w)", "f(a)", "f(a, b, A=a)"])
def test_the_check_refuses_a_wrong_call(wrong):
    with pytest.raises(AssertionError, match=r"unknown|missing"):
        check_call(calls(ast.parse(wrong))[0], "pytorch.cpp_extensions.general_gemm")
