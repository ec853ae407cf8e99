"""Whole models, composed from the library's pieces, and their Hugging Face weights."""

from parallel_core.models.building import build
from parallel_core.models.config import DecoderConfig
from parallel_core.models.decoder import Decoder
from parallel_core.models.huggingface.loading import from_pretrained
from parallel_core.models.output import ModelOutput

__all__ = ["Decoder", "DecoderConfig", "ModelOutput", "build", "from_pretrained"]
