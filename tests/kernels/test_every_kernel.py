"""What every kernel must do, on both back ends."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import parallel_kernels as kernels
from parallel_kernels.errors import ConfigError
from tests.kernels.cases import CASES, as_tuple
from tests.kernels.compare import assert_close, assert_matches, output_grads, outputs_and_grads

pytestmark = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def assert_all_equal(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0)


@settings(max_examples=6, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(rows=st.integers(1, 12), width=st.integers(8, 700), dtype=st.sampled_from(DTYPES))
def test_matches_float64_at_any_size(case, device, rows, width, dtype):
    assert_matches(case.kernel, case.reference, case.inputs(rows, width, dtype, device))


@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [
        (3, 1, torch.float64),
        (1, 16, torch.float16),
        (6, 768, torch.bfloat16),
        (43, 513, torch.float32),
        (2, 8320, torch.float32),
        (2, 16_512, torch.float32),
    ],
)
def test_matches_float64_on_every_path(case, device, rows, width, dtype):
    assert_matches(case.kernel, case.reference, case.inputs(rows, width, dtype, device))


def test_one_column(case, device):
    inputs = case.inputs(3, 1, device=device)
    assert_close(as_tuple(case.kernel(*inputs))[0], as_tuple(case.reference(*inputs))[0])


@pytest.mark.gpu
@pytest.mark.parametrize("width", [768, 4096, 5120, 8192, 16_384])
def test_a_full_gpu_matches_the_twin_and_repeats_exactly(case, width):
    inputs = case.inputs(600 if case.name.startswith("linear_") else 4099, width, torch.bfloat16, "cuda")
    with kernels.use_backend("torch"):
        expected = outputs_and_grads(case.kernel, inputs)
    with kernels.use_backend("triton"):
        first, second = (outputs_and_grads(case.kernel, inputs) for _ in range(2))
    assert_all_equal(first, second)
    for actual, wanted in zip(first, expected, strict=True):
        assert_close(actual, wanted, dtype=torch.bfloat16)


def test_the_twin_matches_float64_across_its_blocks(case, monkeypatch):
    monkeypatch.setattr("parallel_kernels.blocks._ELEMENTS_PER_THREAD", 50 // torch.get_num_threads())
    for dtype in (torch.float64, torch.bfloat16):
        assert_matches(case.kernel, case.reference, case.inputs(11, 14, dtype))


@pytest.mark.parametrize(("rows", "width"), [(0, 8), (3, 0)])
def test_empty_inputs_get_gradients(case, device, rows, width):
    assert_matches(case.kernel, case.reference, case.inputs(rows, width, device=device))


def transposed(x):
    return x.transpose(0, -1).contiguous().transpose(0, -1) if x.ndim > 1 else every_other(x)


def every_other(x):
    return torch.stack([x, x + 1], -1)[..., 0]


def sliced(x):
    return torch.cat([x + 1, x, x[..., :1]], -1)[..., x.shape[-1] : -1] if x.ndim else x


def broadcast(x):
    return x[:1].expand(x.shape) if x.ndim else x


@pytest.mark.parametrize("layout", [transposed, every_other, sliced, broadcast])
def test_strides_change_nothing(case, device, layout):
    def run(arrange):
        inputs = [arrange(x.detach()).requires_grad_() for x in case.inputs(5, 12, device=device)]
        outputs = as_tuple(case.kernel(*inputs))
        return *outputs, *torch.autograd.grad(outputs, inputs, [arrange(g) for g in output_grads(outputs)])

    for actual, expected in zip(run(layout), run(lambda x: layout(x).contiguous()), strict=True):
        assert_close(actual, expected)


def test_offsets_past_32_bits(case, device):
    """The third row starts at element 2**31. On CPU the pages between the rows are never touched."""
    if case.name.startswith("linear_"):
        pytest.skip("Its kernels read logits that it makes itself.")
    memory, used = torch.empty(2**31 + 4096, dtype=torch.bfloat16, device=device), [0]

    def spread(x):
        if x.shape[:1] != (3,):
            return x
        used[0] += 256
        return memory.as_strided(x.shape, (2**30, *x.stride()[1:]), used[0]).data.copy_(x.detach())

    inputs = case.inputs(3, 16, torch.bfloat16, device)
    far = [spread(x).requires_grad_() for x in inputs]
    outputs = as_tuple(case.kernel(*far))
    grads = torch.autograd.grad(outputs, far, [spread(grad) for grad in output_grads(outputs)])
    for actual, expected in zip([*outputs, *grads], outputs_and_grads(case.kernel, inputs), strict=True):
        assert_close(actual, expected)


def test_backward_changes_nothing_and_can_run_twice(case, device):
    inputs = case.inputs(5, 12, device=device)
    outputs = as_tuple(case.kernel(*inputs))
    grads = output_grads(outputs)
    before = [x.clone() for x in (*inputs, *outputs, *grads)]
    first = torch.autograd.grad(outputs, inputs, grads, retain_graph=True)
    before += [x.clone() for x in first]
    second = torch.autograd.grad(outputs, inputs, grads)
    assert_all_equal([*inputs, *outputs, *grads, *first], before)
    for again, once in zip(second, first, strict=True):
        assert_close(again, once)


def test_each_input_may_be_the_only_one_that_trains(case, device):
    inputs = case.inputs(5, 12, device=device)
    expected = outputs_and_grads(case.kernel, inputs)[-len(inputs) :]
    for x, wanted in zip(inputs, expected, strict=True):
        result = outputs_and_grads(lambda x: case.kernel(*[y if y is x else y.detach() for y in inputs]), [x])
        assert_close(result[-1], wanted)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(case, device, reentrant):
    inputs = case.inputs(5, 12, device=device)
    outputs = as_tuple(checkpoint(case.kernel, *inputs, use_reentrant=reentrant))
    torch.autograd.backward(outputs, output_grads(outputs))
    actual = [*outputs, *(x.grad for x in inputs)]
    for pair in zip(actual, outputs_and_grads(case.kernel, inputs), strict=True):
        assert_close(*pair)


def test_autocast_changes_nothing_on_16_bit_inputs(case, device):
    inputs = case.inputs(5, 12, torch.bfloat16, device)
    with torch.autocast(device, torch.bfloat16):
        actual = outputs_and_grads(case.kernel, inputs)
    assert_all_equal(actual, outputs_and_grads(case.kernel, inputs))


def test_backward_keeps_only_what_it_needs(case, device):
    rows, width = 4, 256
    inputs, saved = case.inputs(rows, width, torch.bfloat16, device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes) or x.clone(), lambda x: x):
        outputs = as_tuple(case.kernel(*inputs))
    needed = sum((outputs[0] if i == "out" else inputs[i]).nbytes for i in case.saves)
    # Row statistics, keys and targets; for rope, 64 cosines and sines.
    per_row = 512 if case.name.endswith("rope") else 16 if case.name in ("entropy", "route") else 12
    if case.name == "linear_kl_divergence":
        needed += (rows + width) * 3 * 2  # The teacher's hidden states and weight.
    assert needed <= sum(saved) <= needed + rows * per_row
    grads = torch.autograd.grad(outputs, inputs, output_grads(outputs))
    assert_all_equal([*outputs, *grads], outputs_and_grads(case.kernel, inputs))


def test_a_second_derivative_is_refused(case):
    inputs = case.inputs(3, 4)
    with pytest.raises(ConfigError, match="create_graph"):
        torch.autograd.grad(as_tuple(case.kernel(*inputs))[0].sum(), inputs[0], create_graph=True)
