"""Gives a model the adapters that PEFT's files hold."""

from __future__ import annotations

import math
import os
import re
import warnings
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from torch import Tensor, nn

from parallel_core._autograd.adapters import FACTORS
from parallel_core._weights.gathering import require_values
from parallel_core._weights.logical import held_tensors
from parallel_core._weights.ranges import require_range
from parallel_core._weights.state import summarize
from parallel_core.comm.group import Group
from parallel_core.comm.values import agreeing, fail_together, gather_values
from parallel_core.errors import CheckpointError, ConfigError
from parallel_core.lora.adapters import Spec
from parallel_core.lora.applying import attach, linears_of, specs_of
from parallel_core.models.huggingface.adapter_config import SCORE, VALUE_HEAD, AdapterConfig
from parallel_core.models.huggingface.adapter_layout import AdapterLayout, Part, Weight
from parallel_core.models.huggingface.folder import ADAPTER, CONFIG, Folder
from parallel_core.models.huggingface.hub import open_folder
from parallel_core.models.staged import unwrap
from parallel_core.models.value_head import ValueHead

_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?P<inner>\.base_layer)?\.(?P<factor>lora_[AB])\.weight"
)
_ADVICE = "Use the base model that it was trained on, or merge it with PEFT's merge_and_unload() and load the result."


def load_adapter(
    model: nn.Module, name_or_folder: str | os.PathLike[str], *, revision: str | None = None, seed: int = 0
) -> None:
    """Collective. Give a model a LoRA adapter in PEFT's format, as `lora.apply` would: trainable, with all else frozen.

    A model that has these very adapters, with their ranks and scales, takes the new values. Options and tensors
    that can't be followed, such as DoRA or whole modules other than a value head, are refused before anything changes.

    Args:
        model: One from `build` or `from_pretrained`, also wrapped.
        name_or_folder: A hub name, or a folder with `adapter_config.json` and `adapter_model.safetensors`.
        revision: A branch, tag or commit on the hub.
        seed: Fixes the adapters' dropout masks.
    """
    core = unwrap(model)
    folder = open_folder(name_or_folder, revision, core.mesh.world)
    if (config := read_adapter_config(folder, core.mesh.world)) is None:
        raise CheckpointError(
            f"{folder.source} has no {ADAPTER}. Pass the folder that save_adapter or PEFT wrote."
        )
    fill_adapters(core, folder, config, seed)


def read_adapter_config(folder: Folder, world: Group) -> AdapterConfig | None:
    """Collective. `None` if the folder holds no adapter."""
    with agreeing(world, advice="Give all ranks copies of one folder.", error=CheckpointError) as facts:
        facts[ADAPTER] = values = folder.json(ADAPTER)
        return None if values is None else AdapterConfig(values, os.path.join(folder.source, ADAPTER))


def open_base(folder: Folder, config: AdapterConfig, world: Group) -> Folder:
    """Collective. The adapter's own folder if that has a model, and else the one that its config names."""
    with agreeing(world, advice="Give all ranks copies of one folder.", error=CheckpointError) as facts:
        facts[f"whether there is a {CONFIG}"] = whole = folder.json(CONFIG) is not None
    if whole:
        return folder
    advice = "Load the base with from_pretrained, and then call load_adapter."
    if not config.base:
        raise CheckpointError(
            f"{folder.source} holds only an adapter, whose config names no base model. {advice}"
        )
    try:
        return open_folder(config.base, config.revision, world)
    except CheckpointError as error:
        raise CheckpointError(
            f"The base of the adapter {folder.source} can't be opened. {advice} ({error})"
        ) from error


def head_options(folder: Folder, config: AdapterConfig, world: Group) -> dict[str, Any]:
    """Collective. The fields that make a language model the reward model whose head an adapter has, if it has one."""
    if not config.saves_score:
        return {}
    folder.fetch_adapter()
    with fail_together(world):
        score = folder.adapter_tensors().get(SCORE)
    if score is None or len(score.shape) != 2 or 0 in score.shape:
        return {}
    return {"lm_head": False, "value_outputs": score.shape[0]}


def fill_adapters(model: Any, folder: Folder, config: AdapterConfig, seed: int) -> None:
    """Collective."""
    world = model.mesh.world
    folder.fetch_adapter()
    stages = gather_values(list(linears_of(model)), model.mesh.pp)
    present = any(gather_values(bool(specs_of(model)), model.mesh.pp))
    with fail_together(world):
        require_values(held_tensors(model))
        layout = AdapterLayout(model.config)
        tensors = folder.adapter_tensors()
        score = tensors.pop(SCORE)[:] if config.saves_score and SCORE in tensors else None
        stored = _find(tensors, folder.source, config, layout)
        dtype = next((p.dtype for p in model.parameters() if p.ndim > 1), None)
        specs, shares = _plan(stored, config, folder.source, dtype)
        _require_each_once(shares, layout, folder.source)
        if score is not None:
            _check_score(model, score, folder.source, dtype)
        if replaced := specs.keys() - {name for names in stages for name in names}:
            raise ConfigError(f"{min(replaced)} was replaced by a module that takes no adapter.")
        mine = {name: specs[name] for name in linears_of(model) if name in specs}
        if present and not _same(specs_of(model), mine):
            raise ConfigError(
                f"The model has adapters with other targets, ranks or scales than {folder.source}. Load it into a "
                "model that has none."
            )
    if not present:
        attach(model, specs, seed=seed)
    with fail_together(world):
        boxes = {box.name: (entry, box) for entry in held_tensors(model) for box in entry.sharding.boxes}
        if score is not None and VALUE_HEAD in boxes:
            entry, box = boxes[VALUE_HEAD]
            box.view(entry.local).copy_(score[box.slices])
        if score is not None and model.value_head is not None:
            model.value_head.requires_grad_()
        for each, parts in zip(stored, shares, strict=True):
            if not any(part.linear in mine for part, _ in parts):
                continue
            a, b = each.read()
            for part, ranks in parts:
                stacks = a[:, ranks], part.rows_of(b)[..., ranks].movedim(1, 0)
                for factor, values in zip(FACTORS, stacks, strict=True):
                    for stem, matrix in zip(part.stems, values, strict=True):
                        if (held := boxes.get(f"{stem}.{factor}")) is not None:
                            held[1].view(held[0].local).copy_(matrix[held[1].slices])


class _Stored(NamedTuple):
    weight: Weight
    spec: Spec
    tensors: list[Any]
    swapped: bool

    def read(self) -> tuple[Tensor, Tensor]:
        return self.weight.from_stored(self.tensors[0][:], self.tensors[1][:], self.swapped)


def _check_score(model: Any, score: Tensor, source: str, dtype: Any) -> None:
    shape = [getattr(model.config, "value_outputs", 0), model.config.hidden]
    if list(score.shape) != shape or not isinstance(model.value_head, ValueHead | None):
        raise CheckpointError(
            f"The adapter {source} has a value head of shape {list(score.shape)}, and the model has none like it. "
            f"Load the model with lm_head=False and value_outputs={sum(score.shape[:1])}."
        )
    _check_values("score", score, source, dtype)


def _check_values(name: str, values: Tensor, source: str, dtype: Any) -> None:
    if not values.isfinite().all():
        raise CheckpointError(f"The adapter {source} has a NaN or an infinity for {name}.")
    require_range(name, values, dtype)


def _find(stored: dict[str, Any], source: str, config: AdapterConfig, layout: AdapterLayout) -> list[_Stored]:
    """Match each pair of factors to a weight, by names and shapes."""
    pairs: dict[tuple[str, bool], dict[str, Any]] = defaultdict(dict)
    problems, found = [], []
    for key, tensor in stored.items():
        if not (match := _KEY.fullmatch(key)):
            problems.append(f"{key} is no factor of a linear's adapter")
        elif tensor.dtype not in ("F64", "F32", "BF16", "F16"):
            problems.append(f"{key} is {tensor.dtype}")
        else:
            pairs[match["module"], bool(match["inner"])][match["factor"]] = tensor
    stacks = defaultdict(list)
    for weight in layout.weights.values():
        if weight.stacked:
            stacks[weight.name.rpartition(".")[0]].append(weight)
    # The model has no vision tower, so `rename` leaves that one's adapters out too.
    spelled = layout.table.rename({f"{module}.weight": module for module, _ in pairs})
    names = {module: key.removesuffix(".weight") for key, module in spelled.items()}
    for (module, inner), factors in pairs.items():
        if (name := names.get(module)) is None:
            continue
        theirs, fitting = module, layout.weights.get(name) or layout.older.get(name)
        if name in stacks:
            # PEFT wraps the module once for each adapted parameter, the first innermost.
            options = {module + each.name.removeprefix(name): each for each in stacks[name]}
            both = (module, True) in pairs
            chosen = [each for each in options if both or config.targets_parameter(each)]
            theirs = chosen[0 if inner else -1] if len(chosen) == 1 + both else ""
            fitting = options.get(theirs)
        elif fitting is not None and not config.targets_module(module):
            problems.append(f"{module} has factors, but the config does not target it")
            continue
        if fitting is None or (inner and name not in stacks):
            problems.append(f"{module} is no linear of this model that takes an adapter")
        elif len(factors) < 2:
            problems.append(f"{module} has only a {min(factors)}")
        else:
            spec, tensors = config.spec(theirs), [factors[factor] for factor in FACTORS]
            ways, shapes = (False, True)[: 1 + fitting.stacked], [tensor.shape for tensor in tensors]
            if fits := [way for way in ways if fitting.stored_shapes(spec.rank, way) == shapes]:
                found.append((fitting, spec, tensors, fits))
            else:
                expected = fitting.stored_shapes(spec.rank, fitting.swapped)
                problems.append(f"{theirs} has factors of shapes {shapes}, not {expected}")
    if problems or not found:
        what = summarize(problems) or "it has no factors for it"
        raise CheckpointError(f"The adapter {source} does not fit the model: {what}. {_ADVICE}")
    # Releases of PEFT differ in which side of a stack is its input, and a square one does not show that.
    shown = {fits[0] for weight, _, _, fits in found if weight.stacked and len(fits) == 1}
    if len(shown) != 1 and not config.is_current and any(len(fits) > 1 for *_, fits in found):
        raise CheckpointError(
            f"The adapter {source} is from an older PEFT, and its experts' matrices are square, so it does "
            "not show which factor is which. Merge it with that release, and load the result."
        )
    return [
        _Stored(weight, spec, tensors, fits[0] if len(fits) == 1 else min(shown, default=weight.swapped))
        for weight, spec, tensors, fits in found
    ]


def _plan(
    stored: list[_Stored], config: AdapterConfig, source: str, dtype: Any
) -> tuple[dict[str, Spec], list[list[tuple[Part, slice]]]]:
    """Each linear's spec, and each stored adapter's parts with their shares of its rank. It checks all values."""
    specs: dict[str, Spec] = {}
    shares, undropped = [], False
    for each in stored:
        a, b = each.read()
        for values in (a, b):
            _check_values(each.weight.name, values, source, dtype)
        shares.append(each.weight.ranks_of_parts(b, config.rank))
        for part, ranks in shares[-1]:
            spec = each.spec._replace(rank=ranks.stop - ranks.start)
            if part.stems != [part.linear]:
                spec, undropped = spec._replace(dropout=0.0), spec.dropout > 0
            if specs.setdefault(part.linear, spec) != spec:
                raise CheckpointError(
                    f"In {source}, the experts of {part.linear} differ in rank or alpha. {_ADVICE}"
                )
    if undropped:
        warnings.warn(f"The experts' adapters will train without the lora_dropout of {source}.", stacklevel=4)
    return specs, shares


def _require_each_once(shares: list[list[tuple[Part, slice]]], layout: AdapterLayout, source: str) -> None:
    """A layer's experts have adapters together."""
    counts = Counter(stem for parts in shares for part, _ in parts for stem in part.stems)
    linears = {part.linear for parts in shares for part, _ in parts}
    for part in (
        part for weight in layout.weights.values() for part in weight.parts if part.linear in linears
    ):
        if odd := [stem for stem in part.stems if counts[stem] != 1]:
            fault = "repeats" if counts[odd[0]] else "lacks"
            raise CheckpointError(f"The adapter {source} {fault} the factors of {odd[0]}. {_ADVICE}")


def _same(ours: dict[str, Spec], theirs: dict[str, Spec]) -> bool:
    return ours.keys() == theirs.keys() and all(
        spec.rank == theirs[name].rank and math.isclose(spec.scale, theirs[name].scale, rel_tol=1e-12)
        for name, spec in ours.items()
    )
