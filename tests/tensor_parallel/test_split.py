import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import parallel_core as pc
from parallel_core import tensor_parallel as tp

FORMS = {
    "side by side": lambda whole, sizes, dim: whole.split(sizes, dim),
    "transposed": lambda whole, sizes, dim: whole.mT.contiguous().mT.split(sizes, dim),
    "separate": lambda whole, sizes, dim: [piece.clone() for piece in whole.split(sizes, dim)],
    "out of order": lambda whole, sizes, dim: whole.split(sizes[::-1], dim)[::-1],
    "overlapping": lambda whole, sizes, dim: [whole.narrow(dim, 0, size) for size in sizes],
    "broadcast": lambda whole, sizes, dim: whole.sum().expand_as(whole).split(sizes, dim),
}


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=60)
@given(sizes=st.lists(st.integers(0, 3), min_size=1, max_size=4).filter(sum), dim=st.integers(-3, 2))
def test_backward_equals_torchs_and_copies_only_when_it_must(form, sizes, dim):
    shape = [2, 1, 3]
    shape[dim] = sum(sizes)
    x = torch.randn(shape, requires_grad=True)
    grads = FORMS[form](torch.randn(shape), sizes, dim)
    pieces = tp.split(x, sizes, dim)
    (grad,) = torch.autograd.grad(pieces, x, grads)
    assert all(map(torch.equal, pieces, x.split(sizes, dim)))
    assert torch.equal(grad, torch.cat(grads, dim))
    if form in ("side by side", "transposed"):
        assert grad.untyped_storage() is grads[0].untyped_storage()


def test_an_unused_piece_gets_zeros():
    x = torch.ones(5, requires_grad=True)
    tp.split(x, 2)[1].sum().backward()
    assert x.grad.tolist() == [0, 0, 1, 1, 0]


def test_sizes_must_add_up():
    with pytest.raises(pc.InputError, match="do not add up"):
        tp.split(torch.ones(5), [2, 2], 0)
