"""Comparisons with a reference, and exact counts of what autograd keeps."""

from contextlib import contextmanager

import torch

import parallel_core as pc

EXACT = {"rtol": 1e-10, "atol": 1e-10}


def assert_exact(actual, expected):
    """Equal to 1e-10, for tensors and for dicts of them."""
    torch.testing.assert_close(actual, expected, **EXACT)


def assert_relative(actual, expected, tolerance):
    """No element is off by more than `tolerance` times the largest expected magnitude."""
    assert actual.shape == expected.shape
    assert (actual.double() - expected.double()).abs().max() <= tolerance * expected.abs().max()


def randomize(module):
    """Give `module` weights with no special values, and return whole copies that collect reference gradients."""
    generator = torch.Generator().manual_seed(1)
    weights = {
        name: 0.4 * torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype)
        for name, tensor in sorted(pc.full_state_dict(module).items())
    }
    pc.load_full_state_dict(module, weights)
    return {name: tensor.requires_grad_() for name, tensor in weights.items()}


def assert_local_grads(module, reference):
    """Every box of every gradient on this rank, copies included, equals the reference's."""
    for entry in pc._weights.logical.held_tensors(module):
        for box in entry.sharding.boxes if entry.tensor.requires_grad else ():
            expected = reference[box.name].grad[box.slices]
            torch.testing.assert_close(
                box.view(entry.tensor.grad),
                expected,
                **EXACT,
                msg=lambda text, name=box.name: f"{name}: {text}",
            )


@contextmanager
def saved_bytes(module):
    """Yields a dict that gets the size of each storage saved for backward, apart from the weights."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in module.parameters()}
    saved = {}

    def pack(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield saved
