"""Every option with every kernel, on one rank, under both kinds of context parallelism and in generation."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from parallel_core.attention import Sequences, attention, kernels
from parallel_core.attention.cache import Cache
from parallel_core.attention.kernels import cudnn, reference
from parallel_core.comm.collectives import all_reduce
from parallel_core.transformer import SplitSequences
from parallel_kernels import capabilities
from tests.attention.cases import EXTRAS, Case, assert_close, every_case
from tests.harness.cards import on_device, pretending
from tests.harness.sampling import ALL

WORLD = int(os.environ.get("WORLD_SIZE", "1"))
FLASH, EFFICIENT = "flash_attention", "efficient_attention"
# The card, the type, and the kernels that must get some of the cases.
PLACES = {
    "cpu": ("cpu", torch.float64, {"cpu_attention", "reference"}),
    "reference": ("cpu", torch.float64, {"reference"}),
    "H100": ("H100", torch.bfloat16, {"cudnn_attention", FLASH, "reference"}),
    "H100 fp32": ("H100", torch.float32, {EFFICIENT, "reference"}),
    "A100 fp16, lengths on the device": ("A100", torch.float16, {FLASH, "reference"}),
    "MI300": ("MI300", torch.bfloat16, {FLASH, "reference"}),
    "MI300, torch 2.11": ("MI300, torch 2.11", torch.float16, {FLASH, "reference"}),
}
REAL = {"gpu": torch.bfloat16, "gpu fp32": torch.float32}
# Every mask meets every kernel. Of each other option, one mask in so many does.
STEP = 1 if ALL else 7


def cases(extras, every=1):
    return [
        *list(every_case(["none"]))[:: min(every, STEP)],
        *list(every_case(extras))[:: STEP if every == 1 or STEP == 1 else 23],
    ]


@contextmanager
def standing(place):
    """Yields the type, the device, and the names of the kernels chosen so far."""
    card, dtype, _ = PLACES.get(place) or ("cpu", REAL[place], None)
    chosen, choose = set(), kernels.choose

    def spy(*arguments):
        chosen.add((kernel := choose(*arguments)).name)
        return kernel

    with (
        pretending(card),
        mock.patch.object(kernels, "choose", spy),
        mock.patch.object(reference, "TILE_SCORES", 6 * 100),
        mock.patch.object(cudnn, "shape_repeats", cudnn.shape_repeats if place in REAL else one_batch),
    ):
        yield dtype, "cuda" if place in REAL else "cpu", chosen


def one_batch(block):
    """These cases are too short for cuDNN's own rule."""
    runs = block.runs if block.on_host and not block.generating else []
    return len(runs) == 1 and min(runs[0].queries.length, runs[0].keys.length) > 1


def options_at(place, case, sinks):
    return case.options(sinks) | {"scores": "explicit" if place == "reference" else "auto"}


def alone(case, place, dtype, device):
    operands = case.operands(dtype)
    q, k, v, upstream, sinks, bias = (x if x is None else x.to(device, copy=True) for x in operands)
    inputs = [x.requires_grad_() for x in (q, k, v, sinks, bias) if x is not None]

    def attend(*qkv):
        sequences = case.sequences(bias, on_device) if "device" in place else case.sequences(bias)
        return attention(*(x.to(device) for x in qkv), sequences, **options_at(place, case, sinks))

    case.find_dropout_mask(attend, dtype)
    out = attend(q, k, v)
    assert_close([out, *torch.autograd.grad(out, inputs, upstream)], case.expected(*operands), dtype, case)


def split_by(method, group, case, place, dtype, device):
    operands = case.operands(dtype)
    whole = case.sequences(None, on_device) if "device" in place else case.sequences()
    sequences = SplitSequences(whole, group=group, method=method, multiple=2)
    split, sinks = (
        sequences.split,
        None if case.sinks is None else operands[4].to(device, copy=True).requires_grad_(),
    )

    def attend(*qkv):
        mine = [split.shard(x.to(device), fill=torch.nan).requires_grad_() for x in qkv]
        return attention(*mine, sequences, **options_at(place, case, sinks)), mine

    case.find_dropout_mask(lambda *qkv: split.gather(attend(*qkv)[0].detach()), dtype)
    out, mine = attend(*operands[:3])
    out.backward(split.shard(operands[3].to(device)))
    found = [split.gather(x.detach()) for x in (out, *(x.grad for x in mine))]
    found += [] if sinks is None else [all_reduce(sinks.grad, group).wait()]
    assert_close(found, case.expected(*operands), dtype, case)


@torch.no_grad()
def generating(case, place, dtype, device, steps=(15, 1, 1, 4), last=None):
    """A prompt, and then more tokens, up to 21."""
    operands = case.operands(dtype)
    q, k, v = (x.to(device).unflatten(0, (3, 21)) for x in operands[:3])
    real, sinks = None if case.real is None else case.real.view(3, 21), operands[4]
    prefixes = None if case.prefix_lengths is None else case.prefix_lengths.clamp_(max=15)
    cache, outputs = Cache(3, 25, None if real is None else F.pad(real, (0, 4), value=True), 15, q.device), []
    for new in steps:
        if outputs:
            cache._advance(new)
        sequences = Sequences(
            "thd", shape=(3, new), prefix_lengths=None if cache.length else prefixes, _cache=cache
        )
        queries, keys, values = (x[:, cache.length :][:, :new].flatten(0, 1) for x in (q, k, v))
        options = options_at(place, case, sinks if sinks is None else sinks.to(device))
        outputs.append(
            attention(
                queries, *cache.extend("layer", keys, values, last=last), sequences, **options
            ).unflatten(0, (3, new))
        )
    expected = case.reference(*(x if x is None else x.double() for x in (*operands[:3], sinks, None)))
    assert_close([torch.cat(outputs, 1).flatten(0, 1)], [expected], dtype, case)


@pytest.mark.parametrize("place", [*PLACES, *(pytest.param(name, marks=pytest.mark.gpu) for name in REAL)])
@pytest.mark.parametrize(
    "way",
    [
        "alone",
        "generating",
        pytest.param("ring", marks=pytest.mark.world(2)),
        pytest.param("ring", marks=[pytest.mark.world(3), pytest.mark.sampled(3)], id="ring of three"),
        pytest.param("all_to_all", marks=pytest.mark.world(2)),
    ],
)
def test_every_option_equals_float64(make_mesh, way, place):
    takes_dense = {"alone": ["dense", "bias"], "all_to_all": ["dense"]}.get(way, [])
    extras = [extra for extra in EXTRAS[1:] if extra not in ("dense", "bias")] + takes_dense
    group = make_mesh(cp=WORLD, **({"device": "cuda"} if place in REAL else {})).cp
    with standing(place) as (dtype, device, chosen):
        for case in cases(
            extras, {"ring": 1 if WORLD == 2 and place in ("cpu", "H100") else 5, "all_to_all": 5}.get(way, 1)
        ):
            if way == "alone":
                alone(case, place, dtype, device)
            elif way != "generating":
                split_by(way, group, case, place, dtype, device)
            elif case.causal and case.packing == "rows" and case.dropout is None:
                generating(case, place, dtype, device)
                if (last := case.window or case.chunk) and case.padding in ("none", "left"):
                    # Every prompt has a real token, as in generate.
                    case.real = None if case.real is None else case.real | (case.place >= 14)
                    generating(case, place, dtype, device, (15, 1, 1, 1, 1, 1, 1), last)
    if place in REAL:
        assert (FLASH if dtype == torch.bfloat16 else EFFICIENT) in chosen
    else:
        assert chosen >= PLACES[place][2] - ({"cudnn_attention"} if way == "generating" else set())
        assert way != "generating" or "cudnn_attention" not in chosen


@pytest.mark.parametrize("place", PLACES)
def test_sequences_with_no_tokens_or_one(place):
    with standing(place) as (dtype, device, _):
        for lengths in ([1], [1, 1, 1], [0, 1, 0, 1]):
            for causal in (False, True):
                alone(Case("packed", causal, lengths=lengths), place, dtype, device)


@pytest.mark.world(2)
@pytest.mark.parametrize("place", ["H100", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_ring_on_cudnn_equals_float64(make_mesh, place):
    group = make_mesh(cp=2, **({"device": "cuda"} if place in REAL else {})).cp
    with standing(place) as (dtype, device, chosen):
        length = 2048 if place in REAL else 64
        split_by("ring", group, Case(lengths=[length], extra="sinks"), place, dtype, device)
        assert ("cudnn_attention" in chosen) == capabilities(torch.device(device)).cudnn_attention
