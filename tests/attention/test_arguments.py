import pytest
import torch

import parallel_core as pc
from parallel_core.attention import Memory, Sequences, attention
from parallel_core.transformer import MLP, Attention, Block, GatedDeltaNet, LatentAttention, SplitSequences
from tests.attention.cases import Case
from tests.harness.cards import on_device, pretending
from tests.harness.compare import assert_exact, assert_relative

Q = torch.zeros(2, 3, 4, 8)
MEMORY = Memory(Q, Sequences())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"window": 0}, "positive integer"),
        ({"softcap": 0.0}, "positive, finite number"),
        ({"scale": float("nan")}, "finite"),
        ({"scores": "flex"}, "not supported"),
        ({"sinks": torch.zeros(2)}, "each of this rank's 4 heads"),
        ({"memory": MEMORY, "sequences": SplitSequences(Sequences("thd", shape=(2, 3)), group=None)}, "cp=1"),
        ({"sinks": True}, "a tensor with a logit"),
        ({"scale": torch.ones((), requires_grad=True)}, "multiply q by it"),
        ({"sequences": torch.ones(3, 3).bool()}, r"Sequences\(mask=mask\)"),
        ({"dropout": 0.1}, "pc.Dropout"),
        ({"memory": MEMORY, "window": 2}, "Cross attention"),
        ({"memory": MEMORY, "causal": True}, "Cross attention"),
        ({"k": Q[:, :2], "v": Q[:, :2]}, "pass a memory"),
        ({"k": Q[:1], "v": Q[:1], "memory": MEMORY}, "there are 2 and, in the memory, 1"),
        ({"sequences": Sequences(position_bias=torch.zeros(4, 3, 2))}, "at least 3 queries and 3 keys"),
        ({"sequences": Sequences(position_bias=torch.zeros(2, 3, 3))}, "this rank's 4 heads"),
        ({"dropout": pc.Dropout(0.1), "dropout_keys": torch.zeros(3, 2).long()}, "dropout_keys has shape"),
    ],
)
def test_an_option_that_no_kernel_can_serve_is_refused(arguments, message):
    with pytest.raises(pc.ParallelCoreError, match=message):
        attention(**{"q": Q, "k": Q, "v": Q} | arguments)


def test_the_ring_refuses_what_it_can_not_apply():
    for dense in ({"mask": torch.ones(3, 3).bool()}, {"position_bias": torch.zeros(4, 3, 3)}):
        with pytest.raises(pc.InputError, match=r"no (dense mask|position bias)"):
            SplitSequences(Sequences("thd", shape=(2, 3), **dense), group=None)


@pytest.mark.parametrize("bounds", [[1, 3, 6], [0, 4, 3, 6], [0, 2, 6], [0, 3, 7]])
def test_bad_lengths_on_the_device_trip_an_assertion(bounds):
    with pytest.raises(pc.InputError, match="cu_seqlens must start at 0"):
        Sequences("thd", shape=(2, 3), cu_seqlens=on_device(bounds))


def test_lengths_on_the_device_must_end_at_the_last_token():
    with pytest.raises(pc.InputError, match="must end at the number of tokens"):
        attention(*[Q.flatten(0, 1)] * 3, Sequences("thd", cu_seqlens=on_device([0, 5])))


@pytest.mark.parametrize(
    ("card", "dtype"), [("cpu", torch.float64), ("H100", torch.float16), ("MI300", torch.float16)]
)
@pytest.mark.parametrize("move", [torch.tensor, on_device])
def test_packed_cross_attention_pairs_the_documents(card, dtype, move):
    ours, theirs, real = [0, 1, 1, 9, 12], [0, 20, 23, 23, 30], torch.arange(30) % 23 < 15
    inputs = [torch.randn(n, heads, 8).to(dtype) for n, heads in [(12, 4), (30, 2), (30, 2)]]
    q, k, v = wide = [x.double().clone().requires_grad_() for x in inputs]
    paired = torch.bucketize(torch.arange(12), torch.tensor(ours), right=True)[:, None] == torch.bucketize(
        torch.arange(30), torch.tensor(theirs), right=True
    )
    weights = (torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) / 8**0.5).exp() * (paired & real)
    expected = torch.einsum(
        "hqk,khd->qhd", weights / weights.sum(-1, True).clamp(min=1e-30), v.repeat_interleave(2, 1)
    )
    memory = Memory(inputs[1], Sequences("thd", cu_seqlens=move(theirs), padding_mask=real))
    with pretending(card):
        out = attention(
            *(x.requires_grad_() for x in inputs), Sequences("thd", cu_seqlens=move(ours)), memory=memory
        )
        found = [out, *torch.autograd.grad(out.sum(), inputs)]
    for actual, wanted in zip(found, [expected, *torch.autograd.grad(expected.sum(), wide)], strict=True):
        assert_relative(actual, wanted, 1e-10 if card == "cpu" else 4e-3)


def test_a_description_that_is_kept_across_steps_follows_its_learned_mask():
    layer, x = Attention(8, 2, group=None, dtype=torch.float64), torch.randn(1, 5, 8).double()
    mask = torch.zeros(5, 5, dtype=torch.float64, requires_grad=True)
    kept = Sequences(mask=mask)
    with torch.no_grad():
        layer(x, kept)
        mask.normal_()
        assert_exact(layer(x, kept), layer(x, Sequences(mask=mask)))


@pytest.mark.parametrize(
    ("packing", "extra", "chunk"),
    [
        ("rows", "none", None),
        ("rows", "dense", None),
        ("rows", "all", None),
        ("packed", "none", None),
        ("packed", "bias", None),
        ("packed", "sinks", None),
        ("rows", "bias", 4),
        ("packed", "odd width", 4),
    ],
)
def test_an_exported_call_keeps_every_option(packing, extra, chunk):
    case = Case(
        packing, padding="holes", prefixes=not chunk, window=None if chunk else 4, chunk=chunk, extra=extra
    )
    q, k, v, _, sinks, bias = case.operands(torch.float64)
    sequences = case.sequences(bias)

    class Call(torch.nn.Module):
        def forward(self, q, k, v):
            return attention(q, k, v, sequences, **case.options(sinks))

    program = torch.export.export(Call(), (q, k, v), strict=extra == "none")
    assert_exact(program.module()(q, k, v), case.reference(q, k, v, sinks, bias))
    assert "parallel_core.attention" not in str(program.graph)


@pytest.mark.parametrize("scores", ["auto", "explicit"])
@pytest.mark.parametrize("blocked", [torch.finfo().min, -1e9])
def test_a_huge_negative_mask_is_a_boolean_one_also_where_it_hides_a_whole_row(scores, blocked):
    inputs, allowed = (
        [torch.randn(1, 64, 2, 8, requires_grad=True) for _ in "qkv"],
        torch.arange(64)[None] >= 16,
    )
    results = []
    for mask in (allowed, torch.zeros(1, 64).masked_fill(~allowed, blocked)):
        out = attention(*inputs, Sequences(mask=mask), scores=scores)
        results.append([out, *torch.autograd.grad(out.sum(), inputs)])
    torch.testing.assert_close(*results)


def test_a_masks_buffer_may_be_filled_again_before_backward():
    q, mask = torch.randn(1, 6, 2, 8, requires_grad=True), torch.rand(6, 6) < 0.5
    expected, out = (attention(q, q, q, Sequences(mask=m), scores="explicit") for m in (mask.clone(), mask))
    mask.fill_(True)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), q) for x in (out, expected)))


def test_lengths_on_the_device_are_checked_for_their_form_and_may_describe_no_rows():
    with pytest.raises(pc.InputError, match="must be integers"):
        Sequences("thd", cu_seqlens=on_device([0.0, 6.0]))
    empty = Q.flatten(0, 1)[:0]
    assert (
        attention(empty, empty, empty, Sequences("thd", shape=(0, 3), cu_seqlens=on_device([0]))).shape
        == empty.shape
    )


def test_sequences_can_be_made_inside_a_compiled_function():
    def attend(x, cu_seqlens):
        return attention(x, x, x, Sequences("thd", cu_seqlens=cu_seqlens))

    x = torch.randn(6, 2, 8)
    for bounds in ([0, 2, 6], torch.tensor([0, 1, 4, 6])):
        assert torch.equal(torch.compile(attend, backend="aot_eager")(x, bounds), attend(x, bounds))


def test_a_layer_that_gets_a_mask_in_the_place_of_sequences_says_what_to_pass():
    mixer = Attention(8, 2, group=None)
    latent = LatentAttention(8, 2, group=None, kv_rank=2, head_dim=4, rotary_dim=2, value_dim=2)
    for layer in (mixer, latent, GatedDeltaNet(8, 2, group=None), Block(mixer, MLP(8, 8, group=None))):
        with pytest.raises(pc.InputError, match=r"Sequences\(padding_mask=mask\)"):
            layer(torch.ones(2, 3, 8), torch.ones(2, 3))
