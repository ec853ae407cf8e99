"""One record of what a device can do. Every choice between two routes reads it, and none asks for `is_cuda`.

Tests give CPU and meta tensors a GPU's record with `assume`, and so run the code that a GPU takes.
"""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from parallel_kernels.errors import require_choice

DISABLE = "PARALLEL_KERNELS_DISABLE"
OPTIONAL_ROUTES = (
    "cudnn_attention",
    "flash_attention",
    "efficient_attention",
    "cpu_attention",
    "fp32_accumulation",
    "grouped_matmul",
    "cuda_graphs",
    "fla",
)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# The makers' dense bf16 figures. The first name that is part of the card's name counts.
_PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
    "GB200": 2500e12,
    "B200": 2250e12,
    "MI300X": 1307e12,
    "MI325X": 1307e12,
}


class Capabilities(NamedTuple):
    """What one device can do. The defaults are a CPU's. Fields that are not listed here are private.

    Attributes:
        name: The card's name.
        gpu: It runs behind the host on streams, has a generator of its own, and can run Triton.
        bf16: Whether bf16 is the type to train in.
        peak_flops: Its nominal FLOP/s in bf16, where that is known.
    """

    name: str = "cpu"
    gpu: bool = False
    bf16: bool = False
    peak_flops: float | None = None
    warp_size: int = 32  # The threads of a warp.
    # Its multiprocessors. Triton's interpreter gets two, so that programs still share rows out.
    processors: int = 2
    shared_bytes: int = 0  # The shared memory of each that Triton can prefetch through.
    cpu_attention: bool = True  # torch's fused attention for CPUs.
    # The widest head that torch's flash attention takes in both directions; 0 if it has none.
    flash_attention: int = 0
    flash_bands: bool = False  # Flash attention takes windows, and lines unequal lengths up at their ends.
    flash_key_counts: bool = False  # Flash attention takes the number of keys that each row of a cache holds.
    cudnn_attention: bool = False  # cuDNN's attention is there, and faster than flash attention.
    # The types that torch's memory-efficient attention takes.
    efficient_attention: tuple[torch.dtype, ...] = ()
    efficient_width: int = 256  # The widest head that it takes.
    fp32_accumulation: bool = False  # A 16-bit matmul can add to an fp32 sum, with no rounding or temporary.
    # `F.grouped_mm` is one kernel in bf16. Elsewhere it is a loop that first reads the sizes.
    grouped_matmul: bool = False
    cuda_graphs: bool = False  # `generate` may replay its decoding step as a CUDA graph.
    # The FP8 types of forward factors and of gradients; empty if there is no FP8 matmul.
    fp8: tuple[torch.dtype, ...] = _FP8
    # The types that an FP8 matmul with a scale for each row can write; empty if there is none.
    fp8_row_outputs: tuple[torch.dtype, ...] = _FLOATS
    fp8_grouped_matmul: bool = False  # torch's grouped matmul takes FP8 with a scale for each row.
    fp8_block_scales: bool = True  # An FP8 matmul takes a scale for each block of 128.
    # Matmuls and loads are slow unless the length of a row in memory is a multiple of this.
    alignment: int = 1
    # `flash-linear-attention` is installed, and its delta rule is right on this card with this Triton.
    fla: bool = False


# On tensors with no values, these two attention kernels keep for backward what a GPU's do.
_META = Capabilities("meta", efficient_attention=_FLOATS)
_assumed: Capabilities | None = None


def capabilities(device: torch.device) -> Capabilities:
    """The record of a device, less the routes that `PARALLEL_KERNELS_DISABLE` named when it was first read."""
    return _assumed or _detect(device)


# What `torch.compiler.assume_constant_result` sets. Calling that would import the compiler, which takes a second.
capabilities._dynamo_marked_constant = True  # type: ignore[attr-defined]


@contextlib.contextmanager
def assume(record: Capabilities) -> Iterator[None]:
    """Give every device of the process this record, for the length of a `with` block."""
    global _assumed
    previous, _assumed = _assumed, record
    try:
        yield
    finally:
        _assumed = previous


@functools.cache
def _detect(device: torch.device) -> Capabilities:
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        record = _amd(properties) if torch.version.hip else _nvidia(properties)
    else:
        record = (
            _META if device.type == "meta" else Capabilities(device.type, cpu_attention=device.type == "cpu")
        )
    for route in os.environ.get(DISABLE, "").replace(",", " ").split():
        require_choice(DISABLE, route, OPTIONAL_ROUTES)
        record = record._replace(**{route: type(getattr(record, route))()})
    return record


def _any_gpu(properties: Any) -> Capabilities:
    return Capabilities(
        properties.name,
        gpu=True,
        peak_flops=next((peak for name, peak in _PEAK_FLOPS.items() if name in properties.name), None),
        warp_size=properties.warp_size,
        processors=properties.multi_processor_count,
        cpu_attention=False,
        alignment=64,
    )


def _nvidia(properties: Any) -> Capabilities:
    version = (properties.major, properties.minor)
    ampere, hopper = version >= (8, 0), properties.major in (9, 10)
    # Cards with less shared memory have a forward kernel for wider heads, and no backward.
    widest = 256 if hopper or version == (8, 0) else 192
    # Only here does cuBLAS take the finer FP8 scales. Elsewhere rows go to a kernel that is right only in bf16.
    cublas_scales = properties.major == 9 and _cuda_version() >= (12, 9)
    return _any_gpu(properties)._replace(
        bf16=ampere,
        shared_bytes=properties.shared_memory_per_multiprocessor if ampere else 0,
        flash_attention=widest if ampere and torch.backends.cuda.is_flash_attention_available() else 0,
        flash_bands=True,
        flash_key_counts=True,
        cudnn_attention=hopper and _cudnn_version() > 91500,
        efficient_attention=(torch.float32, torch.float16, *[torch.bfloat16] * ampere),
        efficient_width=65_536,
        fp32_accumulation=ampere,
        grouped_matmul=hopper,
        cuda_graphs=True,
        fla=ampere and _fla_is_right(properties),
        fp8=_FP8 if version >= (8, 9) else (),
        fp8_row_outputs=_FLOATS if cublas_scales else (torch.bfloat16,) * (version >= (8, 9)),
        fp8_grouped_matmul=properties.major == 9,
        fp8_block_scales=cublas_scales,
    )


def _fla_is_right(properties: Any) -> bool:
    # Older releases ignore keywords that they do not know.
    if _installed_version("fla-core") < (0, 6, 2):
        return False
    # Triton 3.4 to 3.7.0 miscompile the gated backward on Hopper. The package also goes by the card's name.
    hopper = properties.major == 9 or "NVIDIA H" in properties.name
    return _installed_version("triton") >= ((3, 7, 1) if hopper else (3, 6))


def _installed_version(distribution: str) -> tuple[int, ...]:
    from importlib import metadata  # It is slow to import.

    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version(distribution))[:3]))
    except metadata.PackageNotFoundError:
        return ()


def _cuda_version() -> tuple[int, ...]:
    return tuple(map(int, (torch.version.cuda or "0").split(".")[:2]))


def _cudnn_version() -> int:
    try:
        return torch.backends.cudnn.version() or 0
    except RuntimeError:  # The library on the path is not the one that torch was built with.
        return 0


def _amd(properties: Any) -> Capabilities:
    # torch's ROCm builds have changed how flash attention reads a window and lines up unequal lengths, with no
    # error either way. So it gets neither.
    chip = properties.gcnArchName.partition(":")[0]
    fused = chip in ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
    fp8 = _FP8 if chip.startswith(("gfx95", "gfx12")) else ()
    return _any_gpu(properties)._replace(
        bf16=True,
        flash_attention=256 if fused else 0,
        efficient_attention=(torch.float32, torch.float16, torch.bfloat16) if fused else (),
        fp8=(torch.float8_e4m3fnuz, torch.float8_e5m2fnuz) if chip == "gfx942" else fp8,
        fp8_row_outputs=(torch.bfloat16,) * (chip in ("gfx942", "gfx950")),
        fp8_block_scales=False,
    )
