"""Models from a config."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, TypeAlias

import torch

from parallel_core import backends
from parallel_core import tensor_parallel as tp
from parallel_core._weights.dropout import seed_dropout
from parallel_core._weights.initialization import initialize
from parallel_core.comm.mesh import Mesh, check_mesh
from parallel_core.errors import ConfigError
from parallel_core.models.bert import Bert
from parallel_core.models.build_options import BuildOptions
from parallel_core.models.config import BertConfig, Config, DecoderConfig, T5Config
from parallel_core.models.decoder import Decoder
from parallel_core.models.families._configs import read_config, special_tokens
from parallel_core.models.families._tokens import source_files
from parallel_core.models.t5 import T5
from parallel_core.transformer import Block
from parallel_kernels.checks import FLOATS

Model: TypeAlias = Decoder | Bert | T5
_CLASSES: dict[type, Any] = {DecoderConfig: Decoder, BertConfig: Bert, T5Config: T5}
OPTIONS = {entry.name: entry.default for entry in fields(BuildOptions) if entry.name not in ("mesh", "dtype")}


def build(
    config: Config | Mapping[str, Any],
    *,
    mesh: Mesh | None = None,
    seed: int = 0,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    **options: Any,
) -> Model:
    """Make a model with fresh weights, in training mode. Each rank allocates and draws only its own share.

    Unless the device is `"meta"`, the tp, cp and pp ranks of a data rank call it together, and compare their arguments.

    Args:
        config: A `DecoderConfig`, `BertConfig` or `T5Config`, or the contents of a Hugging Face `config.json`.
        mesh: The layout, or `None` for one process.
        seed: Fixes the weights and the dropout masks, at every layout.
        dtype: The weights' type; by default torch's.
        device: By default the mesh's, or the CPU with no mesh. With `"meta"`, nothing is allocated.
        **options: These change speed and memory, and not the result.
            `sequence_parallel=True` splits the tokens between layers over tp.
            `recompute="none"` is as for `transformer.Block`, and `recompute_layers=n` limits it to the first n
            layers; `recompute_layers=[4, 1]` does so for each stage of a pipeline.
            `offload=False` is as for `transformer.Block` too, and `offload_layers` limits it in the same way.
            `attention_scores="auto"` is `scores` of `transformer.Attention`.
            `context_parallel="ring"` or `"all_to_all"` is how attention reaches the other tokens at cp > 1.
            `overlap_gather=False` and `overlap_scatter=False` are those of `ColumnParallelLinear`, and
            `backend="native"` is as for `backends.use`; the output layer takes neither. FP8 does round the result.
            `expert_chunks=1` is `chunks` of `moe.MoE`.
            `schedule="1f1b"` and `chunks=None` are as for `pipeline_parallel.build_schedule`, and fix which
            stages a rank builds; a `Schedule` may be given too. `stage_layers=[3, 2]` sets each stage's number
            of layers; by default costs are balanced, counting the embedding and the output layer.
    """
    if isinstance(config, Config):
        model = skeleton(config, mesh, dtype, options)
    else:
        values = config.to_dict() if hasattr(config, "to_dict") else config
        model = skeleton(read_config(values)[0], mesh, dtype, options)
        model.special_tokens, model._source_files = special_tokens(values), source_files(values)
    device = torch.device(device or model.mesh.device)
    if device.type == "meta":
        model._checks.seed = seed
        seed_dropout(model, seed)  # Weights may come from a file that holds no random streams.
    else:
        initialize(model, seed=seed, device=device)
        model._checks.after_build()
    return model


def with_changes(config: Config, options: dict[str, Any]) -> Config:
    """Move the config's fields from `options` into a copy of it. The rest must be options of `build`."""
    names = [entry.name for entry in fields(config)]
    if unknown := sorted(options.keys() - {*OPTIONS, *names}):
        raise ConfigError(
            f"Unknown option {', '.join(unknown)}. The model's options are {', '.join(OPTIONS)}. Its type is dtype, "
            f"and its config changes by these names, not by those of config.json: {', '.join(names)}."
        )
    return replace(config, **{name: options.pop(name) for name in names if name in options})


def skeleton(config: Config, mesh: Mesh | None, dtype: torch.dtype | None, options: dict[str, Any]) -> Model:
    """The model on the meta device."""
    if unknown := sorted(options.keys() - OPTIONS.keys()):
        raise ConfigError(
            f"Unknown option {', '.join(unknown)}. The model's options are {', '.join(OPTIONS)}."
        )
    if dtype is not None and dtype not in FLOATS:
        raise ConfigError(
            f"dtype={dtype!r} is not supported. Use torch.float32, bfloat16, float16 or float64."
        )
    chosen = BuildOptions(check_mesh(mesh), dtype, **options)
    model = next(model for kind, model in _CLASSES.items() if isinstance(config, kind))(config, chosen)
    if isinstance(head := getattr(model, "head", None), tp.ColumnParallelLinear):
        head._stays_native = True  # It is multiplied inside the loss, in the model's own type.
    for layer in chosen.layers_offloaded(model.stage_layers):
        for part in model._modules_at(model._held.intersection(model._units[1 + layer])).values():
            if isinstance(part, Block):
                part.offload = True
    backends.use(model, chosen.backend)
    tp.set_overlap(model, gather=chosen.overlap_gather, scatter=chosen.overlap_scatter)
    return model
