"""Gives CPU and meta tensors the record of a real GPU, so that they run the code that the GPU would.

    with pretending("H100") as card:
        model(**batch).loss_sum.backward()
    assert card.calls["flash"] == layers

The records come from the library's own detection, fed with each card's published properties.
"""

import contextlib
import os
import warnings
from importlib import metadata
from types import SimpleNamespace
from unittest import mock

import torch

from parallel_kernels import hardware
from tests.harness.cuda_operators import Operators
from tests.harness.graphs import Graph
from tests.harness.streams import Event, Streams

_NVIDIA = {"warp_size": 32, "minor": 0}
_MI300 = {"name": "AMD Instinct MI300X", "gcnArchName": "gfx942:sramecc+:xnack-", "warp_size": 64}
_PROPERTIES = {
    "A100": _NVIDIA
    | {"name": "NVIDIA A100-SXM4-80GB", "major": 8, "shared_memory_per_multiprocessor": 164 * 1024},
    "H100": _NVIDIA
    | {"name": "NVIDIA H100 80GB HBM3", "major": 9, "shared_memory_per_multiprocessor": 228 * 1024},
    "H100, CUDA 12.8": _NVIDIA
    | {"name": "NVIDIA H100 80GB HBM3", "major": 9, "shared_memory_per_multiprocessor": 228 * 1024},
    "B200": _NVIDIA | {"name": "NVIDIA B200", "major": 10, "shared_memory_per_multiprocessor": 228 * 1024},
    "MI300": _MI300,
    # Its flash attention pads the log-sum-exp to the longest segment.
    "MI300, torch 2.11": _MI300 | {"name": "AMD Instinct MI300X on 2.11"},
}
_PROCESSORS = {"A100": 108, "H100": 132, "B200": 148}


def record_of(card, installed=None):
    """`installed` gives the versions of the optional packages that the card's machine has, by distribution."""

    def version(name):
        if name not in (installed or {}):
            raise metadata.PackageNotFoundError(name)
        return installed[name]

    properties = SimpleNamespace(**_PROPERTIES[card], multi_processor_count=_PROCESSORS.get(card, 304))
    with (
        mock.patch.object(torch.version, "hip", "7.0" if "MI300" in card else None),
        mock.patch.object(torch.version, "cuda", "12.8" if "CUDA 12.8" in card else "13.0"),
        mock.patch.object(torch.cuda, "get_device_properties", return_value=properties),
        mock.patch.object(torch.backends.cuda, "is_flash_attention_available", return_value=True),
        mock.patch.object(torch.backends.cudnn, "version", return_value=91900),
        mock.patch.object(metadata, "version", version),
    ):
        return hardware._detect.__wrapped__(torch.device("cuda", 0))


class OnDevice(torch.Tensor):
    """A CPU tensor that the library takes for one on the device: reading it counts as a host sync."""


def on_device(x):
    return torch.as_tensor(x).as_subclass(OnDevice)


@contextlib.contextmanager
def pretending(card, *, triton=False, **changes):
    """Yields the card's `Operators`. With `triton` its kernels run in the interpreter, and otherwise their twins do."""
    if card == "cpu":
        yield None
        return
    # With few multiprocessors, small tensors still make programs share rows out.
    changes = {"cuda_graphs": False, **changes} if triton else changes  # The stand-in sees no Triton launch.
    record, generator = record_of(card)._replace(processors=2, **changes), torch.Generator()
    operators = Operators(
        record, generator, rocm="MI300" in card, padded_lse="2.11" in card, cublas_scales=card == "H100"
    )
    streams = operators.streams = Streams(operators.calls)
    runtime = {
        "default_generators": (generator,),
        "current_device": lambda: -1,
        "device": lambda device: contextlib.nullcontext(),
        "current_stream": lambda device: streams.current,
        "Stream": streams.new,
        "stream": streams.using,
        "CUDAGraph": Graph,
        "is_current_stream_capturing": lambda: Graph.recording,
        "is_initialized": lambda: Graph.recording,
        "Event": Event,
        "max_memory_allocated": lambda device: 2**30,
    }
    library = torch.library.Library("aten", "IMPL")
    with contextlib.ExitStack() as stack:
        stack.callback(library._destroy)
        with warnings.catch_warnings():  # The FP8 matmul has a CPU form of its own, which this replaces.
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, operator in operators.by_name().items():
                library.impl(name, operator, "CPU")
        stack.enter_context(mock.patch("parallel_core._devices.torch", _WithCuda(runtime)))
        stack.enter_context(mock.patch.object(torch.cuda, "current_device", runtime["current_device"]))
        stack.enter_context(mock.patch.object(torch.Tensor, "pin_memory", lambda x: streams.pin(x)))
        stack.enter_context(mock.patch.object(torch.Tensor, "is_pinned", lambda x: streams.is_pinned(x)))
        stack.enter_context(hardware.assume(record))
        if triton:
            from tests.kernels.interpreter import interpreted

            operators.launches = stack.enter_context(interpreted())
        else:
            stack.enter_context(mock.patch.dict(os.environ, PARALLEL_KERNELS_BACKEND="torch"))
        yield operators


class _WithCuda:
    """`torch` as `parallel_core._devices` sees it. torch's own code must go on knowing that there is no GPU."""

    def __init__(self, runtime):
        self.cuda = SimpleNamespace(**vars(torch.cuda) | runtime)

    def __getattr__(self, name):
        return getattr(torch, name)
