"""A launch that skips Triton's own search must reach the binary that Triton would choose, with its arguments."""

from types import SimpleNamespace

import pytest
import torch

import parallel_kernels as kernels
from tests.kernels.cases import CASES, as_tuple

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it replaces Triton's driver")


@pytest.fixture
def launches(monkeypatch):
    """Triton's real launcher, down to the driver. Yields what each launch passes to that."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    from benchmarks.idle_device import idle_binary
    from parallel_kernels._triton import launch

    seen, searches, run = [], [], JITFunction.run

    def compile_nothing(source, **_):
        def record(*args):
            described = [(x.dtype, x.shape, x.stride()) if torch.is_tensor(x) else x for x in args[9:]]
            seen.append((binary, args[:4], described))

        return (binary := idle_binary(source, record))

    device = object()  # Triton keeps binaries by device, so no other test finds these.
    driver = SimpleNamespace(
        get_current_device=lambda: device,
        get_current_stream=lambda device: 7,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(triton.compiler, "compile", compile_nothing)
    monkeypatch.setattr(type(triton.runtime.driver), "active", driver)
    monkeypatch.setattr(JITFunction, "run", lambda *args, **more: searches.append(1) or run(*args, **more))
    monkeypatch.setattr(kernels.backend, "_interpreting", lambda: True)
    monkeypatch.setattr(launch, "_binaries", {})
    return SimpleNamespace(seen=seen, searches=searches, binaries=launch._binaries, module=launch)


@pytest.mark.parametrize(
    "case", [c for c in CASES if not c.name.endswith(("entropy", "divergence"))], ids=lambda case: case.name
)
def test_a_remembered_launch_is_the_launch_that_triton_makes(case, launches):
    def run(rows, width, dtype, shift):
        launches.seen.clear()
        inputs = [
            x.new_empty(x.numel() + shift)[shift:].view(x.shape).requires_grad_()
            for x in case.inputs(rows, width, dtype)
        ]
        outputs = as_tuple(case.kernel(*inputs))
        torch.autograd.grad(outputs, inputs, [torch.ones_like(x) for x in outputs])
        return list(launches.seen)

    calls = [(4, 256, torch.bfloat16, 0), (4, 256, torch.bfloat16, 1), (1, 256, torch.bfloat16, 0)]
    calls += [(4, 256, torch.float32, 0), (4, 250, torch.bfloat16, 0)]
    searched = []
    for call in calls:
        launches.binaries.clear()
        searched.append(run(*call))
    assert searched[0] != searched[1] != []
    assert [run(*call) for call in calls] == searched
    launches.searches.clear()
    assert [run(*call) for call in calls] == searched
    assert not launches.searches


def test_shapes_that_follow_the_data_do_not_fill_memory(launches, monkeypatch):
    monkeypatch.setattr(launches.module, "_REMEMBERED", 4)
    for rows in range(1, 11):
        kernels.rms_norm(torch.ones(rows, 8), None, 1e-5)
    assert (len(launches.seen), len(launches.binaries)) == (10, 2)


def test_a_kernel_runs_on_the_device_of_its_tensors(launches, monkeypatch):
    current = [0]

    class Device:
        def __init__(self, index):
            self.index = index

        def __enter__(self):
            current.append(self.index)

        def __exit__(self, *_):
            launches.seen.append(current.pop())

    monkeypatch.setattr(torch.cuda, "device", Device)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.Tensor, "get_device", lambda self: 1)
    kernels.rms_norm(torch.ones(2, 8), None, 1e-5)
    assert launches.seen[1:] == [1]
