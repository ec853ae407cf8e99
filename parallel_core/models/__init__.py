"""Whole models, composed from the library's pieces, and their Hugging Face weights."""

from parallel_core.models.bert import Bert
from parallel_core.models.building import build
from parallel_core.models.checkpoints import from_checkpoint
from parallel_core.models.config import BertConfig, DecoderConfig, LayerSpec, MoEConfig, T5Config
from parallel_core.models.decoder import Decoder
from parallel_core.models.decoder_layers import register_mixer
from parallel_core.models.families import (
    ConfigKey,
    Converter,
    Family,
    Settings,
    Stored,
    get_family,
    layer_options,
    layer_pattern,
    read_layer_rotary,
    read_layer_types,
    read_rotary,
    read_windows,
    register_family,
    write_layer_rotary,
    write_rotary,
    write_windows,
)
from parallel_core.models.generation.loop import Generation, generate
from parallel_core.models.huggingface.adapter_loading import load_adapter
from parallel_core.models.huggingface.adapter_saving import save_adapter
from parallel_core.models.huggingface.export import pretrained_weights
from parallel_core.models.huggingface.loading import from_pretrained
from parallel_core.models.huggingface.saving import save_pretrained
from parallel_core.models.megatron.loading import from_megatron
from parallel_core.models.onnx_export import export_onnx
from parallel_core.models.output import ModelOutput
from parallel_core.models.planning.hardware import Hardware
from parallel_core.models.planning.plans import Plan, Plans
from parallel_core.models.planning.report import DryRun
from parallel_core.models.planning.search import plan
from parallel_core.models.planning.step import dry_run
from parallel_core.models.t5 import T5
from parallel_core.models.teacher import Teacher
from parallel_core.models.validation import validation_loss

__all__ = [
    "T5",
    "Bert",
    "BertConfig",
    "ConfigKey",
    "Converter",
    "Decoder",
    "DecoderConfig",
    "DryRun",
    "Family",
    "Generation",
    "Hardware",
    "LayerSpec",
    "MoEConfig",
    "ModelOutput",
    "Plan",
    "Plans",
    "Settings",
    "Stored",
    "T5Config",
    "Teacher",
    "build",
    "dry_run",
    "export_onnx",
    "from_checkpoint",
    "from_megatron",
    "from_pretrained",
    "generate",
    "get_family",
    "layer_options",
    "layer_pattern",
    "load_adapter",
    "plan",
    "pretrained_weights",
    "read_layer_rotary",
    "read_layer_types",
    "read_rotary",
    "read_windows",
    "register_family",
    "register_mixer",
    "save_adapter",
    "save_pretrained",
    "validation_loss",
    "write_layer_rotary",
    "write_rotary",
    "write_windows",
]
