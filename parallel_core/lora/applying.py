"""Puts adapters on a model's layers, takes them off, and folds them into the weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import nn

from parallel_core._autograd.adapters import adapters_set_to, factor_names
from parallel_core._weights.gathering import require_values
from parallel_core._weights.initialization import fill
from parallel_core._weights.logical import held_tensors, logical_modules, spread_groups
from parallel_core._weights.randomness import derive_key
from parallel_core._weights.state import summarize
from parallel_core.comm.group import Group
from parallel_core.comm.turns import let_other_pass_finish
from parallel_core.comm.values import agreeing, gather_values
from parallel_core.data_parallel.takeover import close_earlier
from parallel_core.errors import ConfigError, require_positive
from parallel_core.lora.adapters import (
    Adapter,
    ExpertsAdapter,
    LinearAdapter,
    Spec,
    part_of,
    parts_of,
    require_plain,
)
from parallel_core.moe import Experts
from parallel_core.transformer import Block
from parallel_kernels.checks import check_number
from parallel_kernels.rows import wide_dtype

M = TypeVar("M", bound=nn.Module)


def apply(
    model: M,
    *,
    rank: int,
    alpha: float | None = None,
    targets: str | Sequence[str] | None = None,
    dropout: float = 0.0,
    seed: int = 0,
) -> M:
    """Collective over tp and pp. Give linears trainable adapters, and return `model`.

    All else is frozen, but for a `value_head`.

    An adapted linear computes `W x + alpha / rank * B A dropout(x)`. Each logical linear, such as `q` in a fused
    layer or one expert's `gate`, gets an A and a B of its own, named `lora_A` and `lora_B` beside its `weight`.
    B starts at 0, so the model's results do not change. On a 16-bit base, A and B are fp32, which keeps an
    optimizer's small steps, and multiply in 16 bits. Call it after any cast, and before an optimizer, DDP or FSDP2
    gets the model: a `DistributedOptimizer` of the weights that it freezes is closed.

    Args:
        model: A model, or any module that has parallel linears or experts. It may be on the meta device.
        rank: The inner width of each adapter.
        alpha: By default `rank`, for a scale of 1.
        targets: Ends of logical names, with `*` for any text: `["q", "v"]`, `"attention.*"`, `"layers.0.mlp.down"`
            or `"experts.up"`. By default every linear in the model's blocks; with no blocks, every linear.
        dropout: The probability of dropping an input of A. The parts of a fused layer share a mask. Experts take none.
        seed: Fixes A and the masks, at every layout.
    """
    with _agreeing(model) as facts:
        require_positive(rank=rank)
        alpha = int(rank) if alpha is None else alpha
        check_number(alpha, what="alpha")
        if isinstance(dropout, bool) or not isinstance(dropout, Real) or not 0 <= dropout < 1:
            raise ConfigError(f"dropout must be at least 0 and less than 1, but is {dropout!r}.")
        if isinstance(seed, bool) or not hasattr(seed, "__index__"):
            raise ConfigError(f"seed must be an integer, but is {seed!r}.")
        patterns = [targets] if isinstance(targets, str) else targets
        if patterns is not None:
            listed = isinstance(patterns, list | tuple | set | frozenset)
            if not (listed and patterns and all(isinstance(each, str) for each in patterns)):
                raise ConfigError(f"targets must be names such as ['q', 'v'], but is {targets!r:.80}.")
            patterns = sorted(patterns)
        spec = Spec(int(rank), float(alpha) / int(rank), float(dropout))
        facts |= {"rank, scale and dropout": spec, "targets": patterns, "the seed": int(seed)}
    attach(model, dict.fromkeys(_select(model, patterns), spec), seed=int(seed))
    return model


def merge(model: M) -> M:
    """Add each adapter to its weight, remove it, and return `model`, whose weights stay frozen. Nothing is sent.

    The sum is rounded to the weights' type once. In 16 bits that loses the smallest of the changes.
    """
    found, held = _all_adapters(model), held_tensors(model)
    tied = {place for entry in held if len(set(entry.places)) > 1 for place in entry.places}
    require_values(held)
    for layer, adapter in found.items():
        if layer._adapter is None:
            raise ConfigError("The adapters are switched off. Call lora.merge outside of lora.disabled.")
        for weight in adapter.terms:
            require_plain(layer, weight)
            if (layer, weight) in tied:
                raise ConfigError(
                    f"An adapted {type(layer).__name__} shares its weight with another layer, which merging would "
                    "change too. Give it a copy of the weight first."
                )
    close_earlier(_factors(found))
    for layer, adapter in found.items():
        for weight in adapter.terms:
            for index, box in enumerate(layer._records[weight].boxes):
                if (values := adapter.merged(layer, weight, index)) is not None:
                    box.view(layer._parameters[weight].detach()).copy_(values)
            for name in factor_names(weight):
                del layer._parameters[name], layer._records[name]
        del layer._modules[_child_name(layer)], layer._adapter
        layer._declared_count -= 1 + 2 * len(adapter.terms)
    for part in model.modules():
        vars(part).pop("_in_adapted_model", None)
    return model


@contextmanager
def disabled(model: nn.Module) -> Iterator[None]:
    """A context in which `model` computes what it did without its adapters, as for a reference pass.

    All its ranks enter it. A block that recomputes does so as its forward pass ran, inside the context or outside.
    """
    let_other_pass_finish()
    with adapters_set_to(dict.fromkeys(_all_adapters(model))):
        yield


def adapters(model: nn.Module) -> dict[Any, Adapter]:
    """This rank's adapted layers, each with its adapter, whether that is switched on or off."""
    return {
        layer: child for layer in model.modules() for child in layer.children() if isinstance(child, Adapter)
    }


def specs_of(model: nn.Module) -> dict[str, Spec]:
    """This rank's adapters, by the names that `attach` takes."""
    found = adapters(model)
    return {
        name: found[layer].specs[part]
        for name, (layer, part) in linears_of(model).items()
        if layer in found and part in found[layer].specs
    }


def linears_of(model: nn.Module) -> dict[str, tuple[Any, str]]:
    """This rank's logical linears that can take an adapter, each with its layer and its name there."""
    found: dict[tuple[Any, str], str] = {}
    for prefix, layer in logical_modules(model):
        if hasattr(type(layer), "_adapter"):
            for parts in parts_of(layer).values():
                for part in parts:
                    found.setdefault((layer, part), ".".join(filter(None, (prefix, part))))
    return {name: place for place, name in found.items()}


def logical_weights(model: nn.Module) -> dict[str, tuple[str, tuple[int, ...]]]:
    """For each `stem.weight` that can take an adapter: its linear, which has no expert's index, and its shape."""
    found = {}
    for linear, (layer, part) in linears_of(model).items():
        prefix = linear.removesuffix(part)
        for box in (box for weight in parts_of(layer) for box in layer._records[weight].boxes):
            if part_of(box) == part:
                found[prefix + box.name.removesuffix(".weight")] = linear, box.shape
    return found


def attach(model: nn.Module, specs: Mapping[str, Spec], *, seed: int) -> None:
    """Collective over tp and pp. Adapt those of these linears that this rank holds, or change nothing and raise."""
    chosen: dict[Any, dict[str, Spec]] = {}
    with _agreeing(model):
        if adapters(model):
            raise ConfigError(
                "The model has adapters already. Call lora.merge first, or load the base again."
            )
        for name, (layer, part) in linears_of(model).items():
            if name not in specs:
                continue
            chosen.setdefault(layer, {})[part] = specs[name]
            for weight in parts_of(layer):
                require_plain(layer, weight)
            if specs[name].dropout and isinstance(layer, Experts):
                raise ConfigError(
                    f"dropout is {specs[name].dropout}, but the adapters of experts, such as {name}, take none. "
                    "Pass dropout=0.0, or targets that leave the experts out."
                )
    frozen = set(model.parameters()) - _value_head_parameters(model, chosen)
    close_earlier(frozen)  # Such an optimizer would go on stepping, and train nothing.
    for parameter in frozen:
        parameter.requires_grad_(False).grad = None
    for layer, _ in linears_of(model).values():
        vars(layer)["_in_adapted_model"] = True
    with torch.random.fork_rng([]):
        for layer, parts in chosen.items():
            _install(layer, (ExpertsAdapter if isinstance(layer, Experts) else LinearAdapter)(layer, parts))
    factors = set(_factors(adapters(model)))
    for entry in held_tensors(model):
        if entry.tensor in factors and not entry.tensor.is_meta:
            fill(entry.local, entry.sharding, seed)
    for name, adapter in logical_modules(model):
        if isinstance(adapter, LinearAdapter) and adapter.dropout is not None:
            adapter.dropout._reseed(derive_key(seed, f"{name}.dropout/dropout"))  # As `initialize` would.


def recorded_specs(configs: Mapping[str, Any]) -> dict[str, Spec]:
    """What `attach` takes, from the `checkpoint_config()` of a model's modules by their logical names."""
    specs = {}
    for name, config in configs.items():
        prefix, _, child = name.rpartition(".")
        if child.startswith("lora") and isinstance(config, dict) and "adapted" in config:
            for part, rank, scale in zip(config["adapted"], config["ranks"], config["scales"], strict=True):
                require_positive(rank=rank)
                specs[".".join(filter(None, (prefix, part)))] = Spec(
                    rank, float(scale), float(config["dropout"])
                )
    return specs


def _value_head_parameters(model: nn.Module, adapted: Iterable[nn.Module]) -> set[nn.Parameter]:
    """A value head is usually fresh. Frozen, it would leave the adapters to train under random weights."""
    heads = [part for name, part in logical_modules(model) if name.rpartition(".")[2] == "value_head"]
    return set(nn.ModuleList(heads).parameters()) - set(nn.ModuleList(adapted).parameters())


def _factors(found: Mapping[Any, Adapter]) -> list[nn.Parameter]:
    return [
        layer._parameters[name]
        for layer, adapter in found.items()
        for weight in adapter.terms
        for name in factor_names(weight)
    ]


def _install(layer: Any, adapter: Adapter) -> None:
    for weight in adapter.terms:
        base = layer._parameters[weight]
        for name, (record, shape) in adapter.declare(layer, weight).items():
            layer.register_parameter(name, nn.Parameter(base.new_zeros(shape, dtype=wide_dtype(base))))
            layer._records[name] = record
    layer.add_module(_child_name(layer), adapter.train(layer.training))
    layer._declared_count += 1 + 2 * len(adapter.terms)
    vars(layer)["_adapter"] = adapter
    if layer._copies is None and (groups := layer._records[next(iter(adapter.terms))].split_over):
        layer._copies = groups[0]  # `reset_parameters` must now draw one A for all its ranks.


def _child_name(layer: Any) -> str:
    """Fused layers go by their parent's logical name, which two of them may share."""
    return "_".join(filter(None, ("lora", next(iter(parts_of(layer).values()))[0])))


def _select(model: nn.Module, patterns: Sequence[str] | None) -> list[str]:
    """Collective over pp. The names of the linears to adapt, on all stages."""
    blocks = [part for part in model.modules() if isinstance(part, Block)]
    inside = {part for block in blocks for part in block.modules()}
    in_block = {name: layer in inside for name, (layer, _) in linears_of(model).items()}
    for group in spread_groups(model):
        in_block = {name: flag for theirs in gather_values(in_block, group) for name, flag in theirs.items()}
    if not in_block:
        raise ConfigError(
            f"{type(model).__name__} has no layer that takes an adapter. Those are ColumnParallelLinear, "
            "RowParallelLinear and Experts, which may have group=None."
        )
    if patterns is None:
        return [name for name, flag in in_block.items() if flag] or list(in_block)
    chosen = []
    for pattern in patterns:
        found = [name for name in in_block if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")]
        if not found:
            known = list(dict.fromkeys(".".join(name.split(".")[-2:]) for name in in_block))
            raise ConfigError(
                f"The target {pattern!r} names no linear that takes an adapter. Their logical names end in: "
                f"{summarize(known, 24)}."
            )
        chosen += found
    return chosen


def _checked(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"The model must be a torch.nn.Module, but is a {type(model).__name__}.")
    return model


def _all_adapters(model: nn.Module) -> dict[Any, Adapter]:
    """A stage may have none. A whole model that has none would silently be its own reference."""
    found = adapters(_checked(model))
    staged = not found and spread_groups(model)
    if staged and all("_in_adapted_model" in vars(layer) for layer, _ in linears_of(model).values()):
        return found
    if not found:
        raise ConfigError(
            f"{type(model).__name__} has no adapters. Call lora.apply or models.load_adapter first."
        )
    return found


def _agreeing(model: nn.Module) -> AbstractContextManager[dict[str, Any]]:
    layers = [layer for layer, _ in linears_of(_checked(model)).values() if not isinstance(layer, Experts)]
    groups: list[Group] = [group for layer in layers for group in layer._records["weight"].split_over]
    shared = [group for group in groups if group.size > 1][:1]
    return agreeing(*shared, *spread_groups(model), advice="Give all ranks the same.", error=ConfigError)
