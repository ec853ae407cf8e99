"""What a window or chunks cost, in exact counts: it follows their size, and not the length."""

import os

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import parallel_core as pc
from parallel_core import comm, models
from parallel_core import context_parallel as cp
from parallel_core.attention import Cache, Sequences, attention
from parallel_core.comm.values import gather_values
from parallel_core.models.generation.request import Request
from parallel_core.transformer import Attention
from tests.harness.cards import on_device, pretending
from tests.harness.operations import Operations

WORLD = int(os.environ.get("WORLD_SIZE", "1"))
both_limits = pytest.mark.parametrize("limit", ["window", "chunk"])


@both_limits
def test_a_layers_flops_for_each_token_do_not_depend_on_the_length(limit):
    narrow, wide = (Attention(32, 4, group=None, device="meta", **{limit: size}) for size in (64, 128))
    assert narrow.flops(10_240) == 10 * narrow.flops(1024)
    assert wide.flops(1024) - narrow.flops(1024) == 4 * 1024 * 64 * 32


@both_limits
@pytest.mark.parametrize(("size", "length"), [(64, 256), (64, 2560), (128, 2560)])
def test_the_scores_that_are_computed_lie_along_the_diagonal(limit, size, length):
    q = torch.zeros(1, length, 2, 8, device="meta", requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        attention(q, q, q, scores="explicit", **{limit: size}).sum().backward()
    # Under a window, each tile of `size` queries but the first also reaches `size - 1` keys back.
    scores = length * size + (length - size) * (size - 1) * (limit == "window")
    assert counter.get_total_flops() == 7 * 2 * scores * 2 * 8  # Two products forward, and five backward.


@pytest.mark.parametrize("move", [torch.as_tensor, on_device], ids=["host", "device"])
def test_flash_attention_takes_chunks_as_documents_in_one_call_with_no_sync(move):
    q = torch.zeros(30, 2, 8, dtype=torch.bfloat16)
    with pretending("H100"):
        sequences = Sequences("thd", cu_seqlens=move([0, 19, 30]))
        with comm.count_host_syncs() as syncs, Operations() as operations:
            attention(q, q, q, sequences, chunk=8)
    calls = [args[3:7] for name, args, _ in operations.seen if name == "_flash_attention_forward"]
    ((queries, keys, *longest),) = calls
    assert sorted({*queries.tolist()}) == sorted({*keys.tolist()}) == [0, 8, 16, 19, 27, 30]
    assert longest == [8, 8]
    assert not syncs


@both_limits
@pytest.mark.parametrize("length", [20, 200])
def test_the_cache_holds_one_window(limit, length):
    specs = [models.LayerSpec(mixer_options={limit: 6}), models.LayerSpec()]
    sizes = {"vocab_size": 11, "hidden": 8, "layers": 2, "heads": 2, "kv_heads": 1, "ffn_hidden": 8}
    model = models.build(models.DecoderConfig(**sizes, layer_specs=specs))
    request = Request(model, torch.ones(3, length, dtype=torch.int64), None, None, None)
    with torch.no_grad():
        model(**request.first_call(length + 1, False))
    held = [sum(x.untyped_storage().nbytes() for x in entry) for entry in request.cache._entries.values()]
    assert held == [3 * slots * 2 * 4 * 4 for slots in (6, 2 * length)]


def test_a_buffer_that_is_shorter_than_the_window_is_refused():
    cache, x = Cache(1, 9, None, 3), torch.zeros(3, 1, 4)
    cache.extend("layer", x, x, last=2)
    cache._advance(1)
    with pytest.raises(pc.InputError, match="pass its size as last="):
        attention(x[:1], *cache.extend("layer", x, x, last=2), Sequences("thd", _cache=cache), window=4)
    cache._advance(2)
    with pytest.raises(pc.InputError, match="one token at a time"):
        cache.extend("layer", x, x, last=2)


@pytest.mark.world(2, 4)
@both_limits
@pytest.mark.parametrize(("size", "length"), [(5, 96), (5, 960), (29, 96)])
def test_the_ring_sends_only_the_keys_that_another_rank_sees(make_mesh, limit, size, length):
    group = make_mesh(cp=WORLD).cp
    split, place = cp.Split([length], group=group), torch.arange(length)
    owner, behind = split.gather(torch.full((split.tokens,), group.rank)), place[:, None] - place
    sees = (behind >= 0) & (behind < size if limit == "window" else place[:, None] // size == place // size)
    others = [rank for rank in range(WORLD) if rank != group.rank]

    def keys(reader, holder):
        return int(sees[owner == reader][:, owner == holder].any(0).sum())

    lent, borrowed = (
        sum(keys(rank, group.rank) for rank in others),
        sum(keys(group.rank, rank) for rank in others),
    )
    q = torch.randn(split.tokens, 1, 8, requires_grad=True)
    cp.ring_attention(q, q, q, split, **{limit: size})
    with comm.trace() as forward, comm.count_host_syncs() as syncs:
        out = cp.ring_attention(q, q, q, split, **{limit: size})
    with comm.trace() as backward:
        out.sum().backward()
    assert [forward.bytes_sent(), backward.bytes_sent()] == [64 * lent, 64 * (lent + borrowed)]
    assert not syncs
    if (limit, size) == ("window", 5):  # Four keys cross each place where the owner changes.
        assert sum(gather_values(lent, group)) == 4 * (2 * WORLD - 2)
