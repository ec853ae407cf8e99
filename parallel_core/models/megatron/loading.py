"""A model from a checkpoint of megatron-core."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from parallel_core._storage import as_path
from parallel_core.comm.mesh import Mesh, check_mesh
from parallel_core.comm.values import agreeing
from parallel_core.errors import CheckpointError, ConfigError, require_bool
from parallel_core.models.building import Model
from parallel_core.models.config import Config, DecoderConfig
from parallel_core.models.families._configs import read_config, special_tokens
from parallel_core.models.families._tokens import source_files
from parallel_core.models.huggingface.weights import load_model
from parallel_core.models.megatron.arguments import require_agreement
from parallel_core.models.megatron.folder import TorchDist, find_checkpoint
from parallel_core.models.megatron.tensors import MegatronWeights


def from_megatron(
    folder: str | os.PathLike[str],
    config: DecoderConfig | Mapping[str, Any],
    *,
    mesh: Mesh | None = None,
    dtype: torch.dtype | Literal["auto"] | None = None,
    device: torch.device | str | None = None,
    seed: int = 0,
    prepare: Callable[[Model], object] | None = None,
    check_arguments: bool = True,
    **options: Any,
) -> Model:
    """Collective. Load the weights of a `GPTModel` from megatron-core's `torch_dist` format, in eval mode.

    It may have been saved at any layout, and each rank reads only its own slices. megatron-core is not needed, and
    nothing that the files name is imported or run. If any rank fails, all raise.

    Args:
        folder: A checkpoint, or a training folder with `latest_checkpointed_iteration.txt`.
        config: The model as it was trained, with the size of its vocabulary before padding. It is a `DecoderConfig`,
            or the contents of a Hugging Face `config.json`.
        mesh: The layout, or `None` for one process.
        dtype: The weights' type: by default torch's, and with `"auto"` that of the stored embedding.
        device: By default the mesh's, or the CPU with no mesh.
        seed: As for `from_pretrained`.
        prepare: As for `from_pretrained`.
        check_arguments: Compare the config with the `args` that Megatron-LM's trainer stores. With none, it warns.
        **options: As for `from_pretrained`: the options of `build`, and fields of the config to change on purpose.
    """
    mesh = check_mesh(mesh)
    with agreeing(mesh.world, advice="Give all ranks copies of one folder.", error=CheckpointError) as facts:
        require_bool(check_arguments=check_arguments)
        values = config.to_dict() if hasattr(config, "to_dict") else config
        trained = _supported(read_config(values)[0] if isinstance(values, Mapping) else values)
        checkpoint = TorchDist(find_checkpoint(as_path(folder)))
        arguments = checkpoint.arguments() if check_arguments else {}
        require_agreement(checkpoint, arguments, trained)
        facts["the checksum of the metadata"] = checkpoint.identity
    model = load_model(
        lambda: MegatronWeights(checkpoint, trained), mesh, dtype, device, seed, prepare, options
    )
    if check_arguments and not arguments and mesh.world.rank == 0:
        warnings.warn(
            f"{checkpoint.path} stores no training arguments, so only the weights' shapes were compared with the "
            "config. A wrong head count, rotary base, epsilon, activation or routing rule would load all the same. "
            "Compare the loss on one batch, and then pass check_arguments=False.",
            stacklevel=2,
        )
    if isinstance(values, Mapping):
        model.special_tokens, model._source_files = special_tokens(values), source_files(values)
    model._checks.after_build()
    return model.eval()


def _supported(config: Config) -> DecoderConfig:
    if not isinstance(config, DecoderConfig):
        raise ConfigError(
            f"config must be a models.DecoderConfig, or a decoder's config.json as a dict, but is {config!r:.80}."
        )
    if config.mtp_layers or config.value_outputs:
        raise ConfigError(
            "from_megatron reads no weights for mtp_layers or value_outputs. Leave them out of the config, and pass "
            "them as keywords to get fresh ones."
        )
    for spec in config.layer_specs:
        if spec.mixer != "attention" or spec.mixer_options.keys() & {"heads", "kv_heads", "head_dim"}:
            raise ConfigError(
                f"from_megatron reads only plain attention, with the same heads in all layers, and not {spec}."
            )
    return config
