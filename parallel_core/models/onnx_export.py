"""ONNX files with dynamic batch and length, checked against the model before they are kept."""

from __future__ import annotations

import importlib.util
import os
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from parallel_core._storage import refuse_url
from parallel_core._weights.initialization import materialize
from parallel_core._weights.logical import held_tensors
from parallel_core._weights.state import full_state_dict, load_full_state_dict
from parallel_core.comm.values import fail_together
from parallel_core.errors import CheckpointError, ConfigError, require_choice
from parallel_core.models.bert import Bert
from parallel_core.models.building import skeleton
from parallel_core.models.staged import unwrap
from parallel_core.models.stages import Stage
from parallel_core.models.t5 import T5

_OPSET = 18
_TOLERANCE = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_OUTPUTS = ("logits", "hidden_states", "pooled", "pair_logits")


def export_onnx(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    part: Literal["whole", "encoder", "decoder"] = "whole",
    inputs: Sequence[str] | None = None,
    check: bool = True,
) -> None:
    """Collective. Write the model, in eval mode, as one ONNX graph of standard operators.

    The weights are gathered into a copy on the CPU, so the model is left unchanged and may have any layout.
    The first rank writes the file; if it fails, all raise and nothing at `path` is touched. The graph has the
    weights' precision or, when called under `torch.autocast`, autocast's. It needs the `onnx` extra.

    Args:
        model: A model, also wrapped or as its `Pipeline`. Mixtures of experts are refused.
        path: The file. Weights above 1.5 GiB go beside it, in `<path>.data`.
        part: For T5: `"encoder"` gives `encoder_hidden_states`, and `"decoder"` takes them.
        inputs: The graph's inputs, among the model's arguments. By default `input_ids` and `attention_mask`,
            with BERT's `token_type_ids` or T5's `decoder_input_ids`. A decoder can also take `position_ids`.
        check: Run the file in onnxruntime, on new inputs of another shape, and compare it with the model.
    """
    core: Any = unwrap(model, whole=True)
    names = _input_names(core, part, inputs)
    weights = full_state_dict(core)
    device = core._weights_device().type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    with fail_together(core.mesh.world):
        if core.mesh.world.rank == 0:
            refuse_url(path)
            with torch.random.fork_rng([]), torch.no_grad(), torch.autocast("cpu", enabled=False):
                _write(_Graph(_copy(core, weights), part, names, autocast), Path(path), check)


def _input_names(model: Any, part: str, inputs: Sequence[str] | None) -> list[str]:
    require_choice("part", part, ("whole", "encoder", "decoder") if isinstance(model, T5) else ("whole",))
    if getattr(model.config, "moe", None):
        raise ConfigError(
            "A mixture of experts can't be exported: the shapes of its matmuls depend on the data."
        )
    if getattr(model.config, "value_outputs", 0):
        raise ConfigError("The graph would lack the model's value head. Use save_pretrained.")
    if any(spec.mixer == "gated_delta_net" for spec in getattr(model.config, "layer_specs", ())):
        raise ConfigError("A gated delta net can't be exported: its number of steps depends on the length.")
    required, usual, rare = ["input_ids"], ["attention_mask"], ["position_ids"]
    if isinstance(model, Bert):
        usual.append("token_type_ids")
    if isinstance(model, T5):
        required = ["encoder_hidden_states" if part == "decoder" else "input_ids"]
        required, rare = required + ["decoder_input_ids"] * (part != "encoder"), []
    if inputs is None:
        return [required[0], *usual, *required[1:]]
    if not set(required) <= set(inputs) <= {*required, *usual, *rare} or len(set(inputs)) != len(inputs):
        raise ConfigError(f"inputs is {inputs!r}. It needs {required}, and may have {usual + rare}.")
    return list(inputs)


def _copy(model: Any, weights: dict[str, Tensor]) -> Any:
    dtype = next(tensor.dtype for tensor in weights.values() if tensor.is_floating_point())
    copy = skeleton(model.config, None, dtype, {})
    materialize(held_tensors(copy), "cpu")
    try:
        load_full_state_dict(copy, weights)
    except CheckpointError as error:
        raise ConfigError(
            f"The model is no longer what its config describes; merge any adapters. {error}"
        ) from error
    return copy.requires_grad_(False)


class _Graph(nn.Module):
    """What is exported: tensors in, a dict of tensors out."""

    def __init__(self, model: Any, part: str, names: list[str], autocast: torch.dtype | None) -> None:
        super().__init__()
        self.model, self.part, self.names, self.autocast = model, part, names, autocast
        self.eval()

    def forward(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        arguments = dict(zip(self.names, tensors, strict=True))
        if self.autocast is None:
            return self._run(arguments)
        with torch.autocast("cpu", self.autocast):
            return self._run(arguments)

    def _run(self, arguments: dict[str, Tensor]) -> dict[str, Tensor]:
        model, ids = self.model, arguments.get("input_ids")
        if self.part == "whole":
            output = model(**arguments)
            return {name: getattr(output, name) for name in _OUTPUTS if getattr(output, name) is not None}
        middle, end = model.config.layers, model.config.layers + model.config.decoder_layers
        if ids is not None:
            state = model(**arguments, decoder_input_ids=ids, _stage=Stage(range(middle), True, False, {}))
            return {"encoder_hidden_states": state["memory"].unflatten(0, ids.shape)}
        memory = arguments.pop("encoder_hidden_states")
        shaped = torch.zeros_like(memory[..., 0], dtype=torch.int64)  # Only the shape of input_ids is read.
        stage = Stage(range(middle, end), False, True, {"memory": memory.flatten(0, 1)})
        return {"logits": model(shaped, **arguments, _stage=stage).logits}

    def example(self, rows: int, length: int, decoder_length: int) -> list[Tensor]:
        """Random inputs, with one row padded."""
        config = self.model.config
        length = min(length, getattr(config, "max_positions", length))
        mask = torch.ones(rows, length, dtype=torch.int64)
        mask[0, length // 2 + 1 :] = 0
        made = {
            "input_ids": torch.randint(config.vocab_size, (rows, length)),
            "attention_mask": mask,
            "token_type_ids": torch.randint(getattr(config, "token_types", 1), (rows, length)),
            "position_ids": torch.randint(length, (rows, length)),
            "decoder_input_ids": torch.randint(config.vocab_size, (rows, decoder_length)),
            "encoder_hidden_states": torch.randn(rows, length, config.hidden).to(
                self.model.embedding.weight.dtype
            ),
        }
        return [made[name] for name in self.names]


def _write(graph: _Graph, path: Path, check: bool) -> None:
    for package in ("onnx", "onnxscript", *["onnxruntime"] * check):
        if importlib.util.find_spec(package) is None:
            raise ConfigError(f"ONNX export needs {package}. Install this library's 'onnx' extra.")
    if path.is_dir():
        raise ConfigError(f"{path} is a folder. Name the file, as in {path / 'model.onnx'}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    example = graph.example(2, 5, 3)
    axes = [
        {0: "batch", 1: "decoder_length" if name == "decoder_input_ids" else "length"} for name in graph.names
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "# The axis name")  # Inputs are meant to share their axes.
        program = torch.onnx.export(
            graph,
            (example,),
            input_names=graph.names,
            output_names=list(graph(example)),
            dynamic_shapes=(axes,),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    _forget_the_source(program.model)  # type: ignore[union-attr]
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        program.save(draft)  # type: ignore[union-attr]
        if check:
            _compare(graph, draft)
        for file in sorted(Path(scratch).iterdir(), reverse=True):  # Any weights first, and the graph last.
            file.replace(path.parent / file.name)


def _forget_the_source(model: Any) -> None:
    """torch notes on each node the stack that made it, with this machine's paths."""
    for graph in (model.graph, *model.functions.values()):
        for node in graph.all_nodes():
            node.metadata_props.clear()


def _compare(graph: _Graph, file: Path) -> None:
    import onnxruntime

    inputs = graph.example(3, 11, 7)
    try:
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        results = session.run(
            None, {name: tensor.numpy() for name, tensor in zip(graph.names, inputs, strict=True)}
        )
    except Exception as error:  # onnxruntime's errors have no common base.
        raise CheckpointError(
            f"onnxruntime can't run the export on a CPU, where it lacks some operators in bf16 and float64. "
            f"Export in fp32 or fp16, or pass check=False. It said: {error}"
        ) from error
    tolerance = _TOLERANCE[graph.autocast or graph.model.embedding.weight.dtype]
    for (name, expected), result in zip(graph(inputs).items(), results, strict=True):
        got, wanted = torch.from_numpy(result).double(), expected.double()
        error_share = (
            (got - wanted).abs().max() / wanted.abs().max() if got.shape == wanted.shape else torch.inf
        )
        if not error_share <= tolerance:
            raise CheckpointError(
                f"The export's {name} differs from the model's by {error_share:.3g} of its largest value, where "
                f"{tolerance} is allowed. Nothing was written."
            )
