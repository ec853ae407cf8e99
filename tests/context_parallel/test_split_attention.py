import os
from collections import Counter

import pytest
import torch

import parallel_core as pc
from parallel_core import comm
from parallel_core import context_parallel as cp
from parallel_core.attention.kernels.cpu import Cpu
from parallel_core.comm.tracing import Event, record
from parallel_core.comm.values import gather_values
from tests.harness.compare import assert_exact, assert_relative, saved_bytes

WORLD = int(os.environ.get("WORLD_SIZE", "1"))
both_forms = pytest.mark.parametrize("form", [cp.ring_attention, cp.all_to_all_attention])


@pytest.fixture
def group(make_mesh):
    return make_mesh(cp=WORLD).cp


def reference(q, k, v, lengths, *, causal=True, scale=None, padding_mask=None, prefix_lengths=None):
    """Attention over all the tokens at once, under one dense mask."""
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    position = torch.cat([torch.arange(length) for length in lengths])
    allowed = document[:, None] == document
    if causal:
        prefix = 0 if prefix_lengths is None else prefix_lengths[document]
        allowed &= (position <= position[:, None]) | (position < prefix)
    if padding_mask is not None:
        allowed &= padding_mask
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~allowed, -1e300).softmax(-1) * allowed, v)


def compare(
    form,
    group,
    lengths,
    *,
    heads=(6, 2),
    width=8,
    dtype=torch.float64,
    device="cpu",
    gain=1,
    check=assert_exact,
    **options,
):
    split = cp.Split(lengths, group=group, multiple=2)
    q, k, v, upstream = (torch.randn(split.total, n, width).to(dtype) for n in (*heads, *heads[::-1]))
    whole = [x.double().requires_grad_() for x in (q * gain, k, v)]
    expected = reference(*whole, lengths, **options)
    expected.backward(upstream.double())

    # Alignment padding holds NaN, which would spread to anything that read it.
    mine = [split.shard(x.detach().to(device, dtype), fill=torch.nan).requires_grad_() for x in whole]
    out = form(*mine, split, **options)
    out.backward(split.shard(upstream.to(device), fill=torch.nan))
    unused = split.shard(torch.zeros(split.total, dtype=torch.bool, device=device), fill=True)
    assert out.dtype == dtype
    for actual, wanted in zip(
        [out, *(x.grad for x in mine)], [expected, *(x.grad for x in whole)], strict=True
    ):
        check(split.gather(actual.detach()).cpu(), wanted)
        assert not actual[unused].any()


def masks(lengths):
    """Padding that leaves queries, blocks and a whole sequence with no key."""
    real = torch.rand(sum(lengths)) < 0.7
    real[: lengths[0] * 2 // 3] = real[-lengths[-1] :] = False
    prefixes = torch.tensor([(3 * index + 5) % (length + 1) for index, length in enumerate(lengths)])
    return [
        {},
        {"causal": False, "scale": 0.7},
        {"padding_mask": real},
        {"padding_mask": real, "causal": False},
        {"prefix_lengths": prefixes},
        {"prefix_lengths": prefixes, "padding_mask": real},
    ]


@pytest.mark.world(1, 2, 3, 4)
@both_forms
@pytest.mark.parametrize("lengths", [[24, 24], [19, 1, 0, 7, 7, 2, 30, 5]], ids=["even", "packed"])
def test_outputs_and_gradients_equal_one_process(group, form, lengths):
    for options in masks(lengths):
        compare(form, group, lengths, **options)


@pytest.mark.world(2, 3, 4)
@both_forms
def test_any_grouping_of_heads(group, form):
    for heads in [(4, 4), (5, 1), (10, 5), (9, 3)]:
        compare(form, group, [13], heads=heads, width=3)


@pytest.mark.world(1, 3)
@both_forms
def test_ranks_with_no_token_take_part(group, form):
    for lengths in ([1], [2], [0]):
        compare(form, group, lengths)


@pytest.mark.world(2)
def test_scores_far_apart_merge_without_overflow(group):
    compare(cp.ring_attention, group, [21], gain=512)


@pytest.mark.world(4)
@both_forms
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_error_stays_within_two_roundings(group, form, dtype):
    def check(actual, expected):
        assert_relative(actual, expected, 2 * torch.finfo(dtype).eps)

    for options in masks([150, 9])[::2]:
        compare(form, group, [150, 9], width=16, dtype=dtype, check=check, **options)


def operands(split, heads=12, kv_heads=12, dtype=torch.float32):
    return [
        torch.randn(split.tokens, n, 8, dtype=dtype, requires_grad=True) for n in (heads, kv_heads, kv_heads)
    ]


@pytest.mark.world(2)
@both_forms
def test_autocast_gives_the_result_of_cast_operands(group, form):
    split = cp.Split([11], group=group)
    qkv = operands(split)
    with torch.autocast("cpu", torch.bfloat16):
        out = form(*qkv, split)
    assert torch.equal(out, form(*(x.bfloat16() for x in qkv), split))


@pytest.mark.world(2, 3, 4)
@both_forms
def test_bytes_kept_fall_as_one_over_cp(group, form):
    kept = []
    for ranks in (None, group):
        split = cp.Split([48, 48], group=ranks)
        with saved_bytes(torch.nn.Identity()) as saved:
            out = form(*operands(split), split)
        kept.append(sum(saved.values()))
    assert kept[1] >= 4 * out.nbytes
    assert kept[1] * group.size == kept[0]


@pytest.mark.world(2, 3, 4)
@both_forms
@pytest.mark.parametrize("kv_heads", [12, 1])
def test_bytes_sent_match_the_formula_and_nothing_stalls(group, form, kv_heads):
    n, split = group.size, cp.Split([25, 6], group=group)
    qkv = operands(split, kv_heads=kv_heads, dtype=torch.bfloat16)
    form(*qkv, split)
    with comm.trace() as forward, comm.count_host_syncs() as syncs:
        out = form(*qkv, cp.Split([25, 6], group=group))
    with comm.trace() as backward:
        out.backward(torch.ones_like(out))
    head = (-(-25 // n) + -(-6 // n)) * 8 * 2
    if form is cp.ring_attention:
        expected = [2 * (n - 1) * kv_heads * head, 4 * (n - 1) * kv_heads * head]
    else:
        expected = [2 * (n - 1) * (12 // n + max(kv_heads // n, 1)) * head] * 2
    assert [forward.bytes_sent(), backward.bytes_sent()] == expected
    assert not syncs


@pytest.fixture
def work(monkeypatch):
    """Counts the scores that the kernel is asked for, and marks its calls in any open trace."""
    scores = Counter()

    def spy(name, original):
        def call(kernel, *args):
            (q, k), mask = args[0][1:3] if name == "differentiate" else args[:2], args[-2]
            scores[name] += len(q) * q.shape[2] * ((k.shape[2] + 1) / 2 if mask.causal else k.shape[2])
            record(Event("kernel", -1))
            return original(kernel, *args)

        return call

    for name in ("attend", "differentiate"):
        monkeypatch.setattr(Cpu, name, spy(name, getattr(Cpu, name)))
    return scores


@pytest.mark.world(2, 3, 4)
@pytest.mark.parametrize("lengths", [[251], [301, 97, 97, 18]], ids=str)
def test_causal_work_is_balanced_and_none_is_wasted(group, work, lengths):
    split = cp.Split(lengths, group=group)
    cp.ring_attention(*operands(split, 1, 1), split).sum().backward()
    assert len(work) == 2
    for mine in work.values():
        shares = gather_values(mine, group)
        assert sum(shares) == sum(length * (length + 1) / 2 for length in lengths)
        assert max(shares) <= 1.05 * min(shares)


@pytest.mark.world(2, 3, 4)
def test_every_transfer_of_the_ring_is_in_flight_during_a_kernel(group, work):
    split = cp.Split([32], group=group)
    with comm.trace() as trace:
        cp.ring_attention(*operands(split), split).sum().backward()
    kinds = [event.kind for event in trace.events]
    assert trace.count("exchange") == (group.size - 1) + (group.size + (group.size > 2))
    assert all(kinds[index + 1] == "kernel" for index, kind in enumerate(kinds) if kind == "exchange")


@both_forms
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(5, 4, 8)}, "each rank holds 6"),
        ({"q": torch.zeros(6, 3, 8)}, "divides the number of query heads"),
        ({"v": torch.zeros(6, 2, 8).double()}, "one floating type"),
        ({"padding_mask": torch.ones(3).bool()}, "do not shard it"),
        ({"padding_mask": torch.zeros(6)}, "boolean or an integer"),
        ({"prefix_lengths": torch.tensor([1])}, "there are 2 sequences"),
        ({"prefix_lengths": torch.tensor([1, 1]), "causal": False}, "not causal"),
    ],
)
def test_bad_operands_are_refused(form, change, message):
    split = cp.Split([4, 2], group=None)
    with pytest.raises(pc.InputError, match=message):
        form(split=split, **dict(zip("qkv", operands(split, 4, 2), strict=True)) | change)


@pytest.mark.world(2)
def test_all_to_all_needs_a_head_for_each_rank(group):
    split = cp.Split([4], group=group)
    with pytest.raises(pc.LayoutError, match="Use the ring"):
        cp.all_to_all_attention(*operands(split, 1, 1), split)


@pytest.mark.gpu
@pytest.mark.world(1, 2)
@both_forms
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2), (torch.float64, 1e-10)]
)
def test_gpu_kernels_equal_float64_on_the_cpu(make_mesh, form, dtype, tolerance):
    def check(actual, expected):
        assert_relative(actual, expected, tolerance)

    group, lengths = make_mesh(cp=WORLD, device="cuda").cp, [301, 67, 67, 1, 18]
    for options in masks(lengths):
        compare(form, group, lengths, width=64, dtype=dtype, device="cuda", check=check, **options)
