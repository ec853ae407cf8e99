"""The comparison of a kernel's outputs and gradients with those of a float64 reference."""

import torch

from tests.kernels.cases import as_tuple

# Errors as a share of a tensor's largest value: a few roundings for 16 bits, and the sums' order for the rest.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}


def assert_close(actual, expected, *, dtype=None, what=""):
    assert actual.shape == expected.shape, what
    if expected.numel():
        limit = TOLERANCE[dtype or actual.dtype] * max(expected.abs().max().item(), 1e-2)
        torch.testing.assert_close(
            actual.double(), expected.double(), rtol=0, atol=limit, msg=lambda text: f"{what}: {text}"
        )


def output_grads(outputs):
    """Values that every dtype holds exactly."""
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(out.shape, generator=generator).mul(16).round().div(16).to(out) for out in outputs]


def outputs_and_grads(function, inputs):
    outputs = as_tuple(function(*inputs))
    return [*outputs, *torch.autograd.grad(outputs, inputs, output_grads(outputs))]


def assert_matches(kernel, reference, inputs):
    """Held to the tolerance of the narrowest input."""
    dtype = max((x.dtype for x in inputs), key=TOLERANCE.get)
    expected = outputs_and_grads(reference, [x.detach().double().requires_grad_() for x in inputs])
    for i, pair in enumerate(zip(outputs_and_grads(kernel, inputs), expected, strict=True)):
        assert_close(*pair, dtype=dtype, what=f"result {i}")


def randn(*shape, device, dtype=torch.float32):
    return torch.randn(shape).to(device, dtype).requires_grad_()
