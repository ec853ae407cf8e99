"""Token files, pretraining objectives, packing, and a loader whose order is the same at every layout."""

from parallel_core.data.batch import Batch, sum_by_sample
from parallel_core.data.blend import Blend
from parallel_core.data.causal import CausalLM
from parallel_core.data.collation import collate
from parallel_core.data.denoising import UL2, Denoiser, SpanCorruption
from parallel_core.data.loader import Loader
from parallel_core.data.masked import MaskedLM
from parallel_core.data.packing import pack
from parallel_core.data.ramp import BatchRamp
from parallel_core.data.sampler import Sampler, Step
from parallel_core.data.spans import SpanLengths
from parallel_core.data.token_file import TokenFile
from parallel_core.data.token_writer import TokenWriter
from parallel_core.data.vocabulary import Vocabulary

__all__ = [
    "UL2",
    "Batch",
    "BatchRamp",
    "Blend",
    "CausalLM",
    "Denoiser",
    "Loader",
    "MaskedLM",
    "Sampler",
    "SpanCorruption",
    "SpanLengths",
    "Step",
    "TokenFile",
    "TokenWriter",
    "Vocabulary",
    "collate",
    "pack",
    "sum_by_sample",
]
