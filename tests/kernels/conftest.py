import contextlib

import pytest
import torch

import parallel_kernels as kernels

_PLACES = [
    pytest.param(("cpu", "torch"), id="twin"),
    pytest.param(("cpu", "triton"), id="interpreter"),
    pytest.param(("cuda", "torch"), id="gpu-twin", marks=pytest.mark.gpu),
    pytest.param(("cuda", "triton"), id="gpu-triton", marks=pytest.mark.gpu),
]


@pytest.fixture(params=_PLACES)
def device(request):
    """Runs a test on each back end and device, with that back end forced."""
    device, backend = request.param
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        if request.param == ("cpu", "triton"):
            pytest.importorskip("triton")
            from tests.kernels.interpreter import interpreted

            stack.enter_context(interpreted())
        stack.enter_context(kernels.use_backend(backend))
        yield device
