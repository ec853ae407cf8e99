"""Packing ragged samples: the same gradients, full and balanced microbatches, and the way back."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch

import parallel_core as pc
from parallel_core import data, models
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.values import gather_values
from parallel_core.data.packing import Packer
from parallel_core.data.ragged import Ragged
from tests.conftest import WORLD
from tests.harness.compare import assert_exact
from tests.harness.configs import BERT, GPT2, LLAMA

DROPPING = {"hidden_dropout": 0.2, "attention_dropout": 0.2, "embedding_dropout": 0.2}
CONFIGS = {
    "bert": dataclasses.replace(BERT, hidden_dropout=0.2, attention_dropout=0.2),
    "gpt2": dataclasses.replace(GPT2, **DROPPING),
    "llama": dataclasses.replace(LLAMA, **DROPPING),
    "moe": dataclasses.replace(LLAMA, **DROPPING, moe=models.MoEConfig(num_experts=4, top_k=2, ffn_hidden=8)),
}
LENGTHS = [5, 1, 13, 7, 2, 9, 3]


def ragged(lengths):
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(37, (length + 1,), generator=generator) for length in lengths]
    return [{"input_ids": row[:-1], "targets": row[1:].where(row[1:] > 5, -100)} for row in rows]


def numbered(lengths):
    """Each sample has its index as its tokens, and values of every kind."""
    return [
        {
            "input_ids": np.full(length, index, np.uint16),
            "expert_ids": torch.full((length, 2, 3), index),
            "weights": torch.arange(length, dtype=torch.bfloat16),
            "reward": index / 2 if index else 0,
            "scores": [index, -index],
            "image": torch.zeros(index + 1, 2),
            "text": f"sample {index}",
        }
        for index, length in enumerate(lengths)
    ]


@pytest.mark.parametrize(
    ("name", "axis", "lengths"),
    [
        ("bert", "dp", LENGTHS),
        pytest.param("gpt2", "dp", LENGTHS, marks=pytest.mark.world(1, 2)),
        *(pytest.param("llama", axis, LENGTHS, marks=pytest.mark.world(2)) for axis in ("tp", "cp", "pp")),
        *(pytest.param("moe", "ep", lengths, marks=pytest.mark.world(2)) for lengths in (LENGTHS, [6])),
    ],
)
def test_packing_changes_no_gradient(make_mesh, name, axis, lengths):
    mesh, samples = make_mesh(**({} if axis == "dp" else {axis: WORLD})), ragged(lengths)
    if name == "bert":
        samples = [sample | {"pair_targets": torch.tensor(len(sample["targets"]) % 2)} for sample in samples]
    alone, model = (models.build(CONFIGS[name], mesh=m, dtype=torch.float64) for m in (None, mesh))
    for index, sample in enumerate(samples):
        out = alone(**{key: row[None] for key, row in sample.items()}, sample_ids=torch.tensor([40 + index]))
        (out.loss_sum + out.aux_loss_sum).backward()
    batch = data.pack(samples, group=mesh.dp, max_tokens=16, first_id=40)
    model.pipeline().step(batch.microbatches)

    assert batch.num_targets == sum(int((sample["targets"] >= 0).sum()) for sample in samples)
    assert (batch.num_tokens, batch.num_samples) == (sum(lengths), len(lengths))
    expected = {box.name: box.view(entry.tensor.grad) for entry, box in boxes(alone)}
    for entry, box in boxes(model):
        grad = box.view(entry.tensor.grad).clone(memory_format=torch.contiguous_format)
        grad = grad if entry.sharding.expert else all_reduce(grad, mesh.dp_cp).wait()
        assert_exact(grad, expected[box.name][box.slices])


def boxes(model):
    held = [entry for entry in pc._weights.logical.held_tensors(model) if entry.tensor.requires_grad]
    return [(entry, box) for entry in held for box in entry.sharding.boxes]


def shares(lengths, ranks, max_tokens, cost=None):
    """The lengths in each microbatch of each rank."""
    samples = Ragged([{"input_ids": np.zeros(length, np.int8)} for length in lengths], ())
    bins = Packer(max_tokens, 1, (), cost)._place(samples, ranks)
    assert sorted(index for rank in bins for indices in rank for index in indices) == [*range(len(lengths))]
    assert len({len(rank) for rank in bins}) == 1
    assert max(sum(lengths[indices]) for rank in bins for indices in rank) <= max_tokens
    return [[lengths[indices] for indices in rank] for rank in bins]


@pytest.mark.parametrize(("ranks", "sigma"), [(1, 1.0), (2, 0.5), (4, 1.5), (8, 1.0)])
def test_microbatches_are_full_and_ranks_balanced(ranks, sigma):
    for seed in range(3):
        lengths = np.random.default_rng(seed).lognormal(6.5, sigma, 1000).clip(1, 4096).astype(int)
        found = shares(lengths, ranks, 4096)
        assert lengths.sum() >= 0.95 * 4096 * ranks * len(found[0])
        costs = [sum((each + each**2 / 24576).sum() for each in rank) for rank in found]
        assert max(costs) <= 1.03 * min(costs)


@pytest.mark.parametrize(
    ("ranks", "median", "sigma", "budget"),
    [(2, 400, 1, 8192), (8, 700, 1, 4096), (8, 400, 0.3, 2048), (8, 400, 1, 8192), (64, 400, 1, 4096)],
)
def test_the_manual_gives_the_worst_fill_and_balance_of_20_seeds(ranks, median, sigma, budget):
    counts, fills, spreads = set(), [], []
    for seed in range(20):
        drawn = np.random.default_rng(seed).lognormal(np.log(median), sigma, 1000)
        lengths = drawn.clip(1, budget).astype(int)
        found = shares(lengths, ranks, budget)
        costs = [sum((each + each**2 / 24576).sum() for each in rank) for rank in found]
        counts.add(len(found[0]))
        fills.append(lengths.sum() / (budget * ranks * len(found[0])))
        spreads.append(max(costs) / min(costs))
    span = " to ".join(map(str, sorted({min(counts), max(counts)})))
    row = f"| {ranks} | {median}, {sigma} | {budget:,} | {span} | {min(fills):.1%} | {max(spreads):.3f} |"
    assert row in (Path(__file__).parents[2] / "docs/packing.md").read_text()


def test_the_cost_decides_the_shares():
    lengths = np.array([8, *[2] * 8])
    by_tokens, by_square = (shares(lengths, 2, 16, cost) for cost in (lambda n: n, lambda n: n * n))
    assert [rank[0].sum() for rank in by_tokens] == [12, 12]
    assert [rank[0].tolist() for rank in by_square] == [[8], [2] * 8]


def test_awkward_lengths_fit_and_spare_room_is_shared():
    assert len(shares(np.full(9, 6), 2, 10)[0]) == 5
    assert [each.sum() for each in shares(np.full(12, 1), 1, 10)[0]] == [6, 6]
    for seed in range(20):
        shares(np.random.default_rng(seed).integers(1, 11, seed + 1), 3, 10)


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("lengths", [LENGTHS, [2], [2, 2]])
def test_values_of_every_kind_go_out_and_come_back(make_mesh, lengths):
    group, samples = make_mesh().dp, numbered(lengths)
    batch = data.pack(samples, group=group, max_tokens=16, min_microbatches=2, per_sample=["scores", "image"])
    assert len(set(gather_values(len(batch.microbatches), group))) == 1
    assert len(batch.microbatches) >= 2
    for microbatch in batch.microbatches:
        held = microbatch["input_ids"].flatten()[microbatch["cu_seqlens"][:-1]].tolist()
        assert microbatch["text"] == [f"sample {index}" for index in held]
        assert [len(image) for image in microbatch["image"]] == [index + 1 for index in held]

    def column(key):
        return [microbatch[key] for microbatch in batch.microbatches]

    for key in ("expert_ids", "weights"):
        assert_exact(batch.unpack_tokens(column(key)), [sample[key] for sample in samples])
    for key in ("reward", "scores"):
        assert batch.unpack_samples(column(key)).tolist() == [sample[key] for sample in samples]
    sums = [data.sum_by_sample(microbatch["expert_ids"], microbatch) for microbatch in batch.microbatches]
    assert_exact(batch.unpack_samples(sums), torch.stack([s["expert_ids"].sum(0) for s in samples]).float())
    with pytest.raises(pc.InputError, match="unpack_tokens takes values for each token"):
        batch.unpack_tokens(column("reward"))


def test_sums_by_sample_have_gradients_and_keep_a_nan_to_its_sample():
    (microbatch,) = data.pack(ragged([2, 3, 1]), group=None, max_tokens=6).microbatches
    values = torch.tensor([[1, torch.nan, 3, 4, 5, 6]], dtype=torch.float64, requires_grad=True)
    sums = data.sum_by_sample(values, microbatch)
    (sums[1:] * torch.tensor([2, 3])).sum().backward()
    assert sums[1:].tolist() == [12, 6]
    assert values.grad.tolist() == [[0, 0, 2, 2, 2, 3]]
    with pytest.raises(pc.InputError, match=r"tokens have \[1, 6\]"):
        data.sum_by_sample(values[:, 1:], microbatch)


@pytest.mark.world(1, 2)
def test_pairs_stay_side_by_side(make_mesh):
    samples = [{"input_ids": [1] * length, "index": index} for index, length in enumerate([*LENGTHS, 4])]
    batch = data.pack(zip(samples[::2], samples[1::2], strict=True), group=make_mesh().dp, max_tokens=20)
    indices = [microbatch["index"] for microbatch in batch.microbatches]
    assert all(a % 2 == 0 and b == a + 1 for each in indices for a, b in each.view(-1, 2).tolist())
    assert batch.unpack_samples(indices).tolist() == [*range(8)]


def test_default_ids_follow_the_batch_and_not_the_budget():
    def ids(samples, max_tokens):
        batch = data.pack(samples, group=None, max_tokens=max_tokens)
        return batch.unpack_samples([each["sample_ids"] for each in batch.microbatches]).tolist()

    assert ids(ragged(LENGTHS), 16) == ids(ragged(LENGTHS), 64)
    assert len({*ids(ragged(LENGTHS), 16), *ids(ragged([*LENGTHS, 1]), 16)}) == 15
    assert ids([{"input_ids": [1], "sample_ids": 9}, {"input_ids": [2], "sample_ids": 4}], 2) == [9, 4]
    assert ids([], 2) == []


def test_embeddings_keep_their_gradient():
    embeds = torch.ones(5, 3, requires_grad=True)
    batch = data.pack([{"inputs_embeds": part} for part in embeds.split([2, 3])], group=None, max_tokens=8)
    batch.microbatches[0]["inputs_embeds"].sum().backward()
    assert_exact(embeds.grad, torch.ones(5, 3))


ONE = {"input_ids": [1, 2]}


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([ONE, {"input_ids": [1] * 5}], {}, "Sample 1 has 5 tokens, but max_tokens is 4"),
        ([ONE, (ONE, ONE, ONE)], {}, "Group 1, whose samples stay together, has 6 tokens"),
        ([(ONE, {"input_ids": []})], {}, r"Sample 1 in group 0 has input_ids of shape \[0\]"),
        ([{"input_ids": [[1, 2]]}], {}, r"needs \[tokens\]"),
        ([{"input_ids": "text"}], {}, "must hold numbers"),
        ([ONE | {"targets": [1]}], {}, r"its targets needs the shape \[2\]"),
        ([ONE, ONE | {"targets": [1, 2]}], {}, "Sample 1 has the keys"),
        ([ONE | {"position_ids": [3, 4]}, ONE | {"position_ids": [0, 0]}], {}, "Sample 1 has position_ids"),
        ([ONE | {"cu_seqlens": [0, 2]}], {}, "single sequence"),
        ([{"text": "a"}], {}, "need input_ids"),
        ([ONE, "text"], {}, "number 1 is 'text'"),
        (ONE, {}, "must be a list of dicts"),
        ([ONE], {"per_sample": ["reward"]}, "per_sample names 'reward'"),
        ([ONE], {"per_sample": "reward"}, "list of keys"),
        ([ONE], {"cost": lambda n: 1.0}, "for each length"),
        ([ONE], {"first_id": -1}, "first_id must be"),
        ([ONE | {"sample_ids": 3}], {"first_id": 0}, "Leave one out"),
    ],
)
def test_bad_input_is_refused(samples, options, message):
    with pytest.raises(pc.ParallelCoreError, match=message):
        data.pack(samples, group=None, max_tokens=4, **options)


@pytest.mark.world(2)
def test_ranks_with_other_samples_all_raise(make_mesh):
    group = make_mesh().dp
    usual = [ONE | {"reward": 1.0, "text": "a"}] * 2
    for other, options, message in [
        (usual[:1], {}, "number of samples"),
        ([usual[0], usual[0] | {"input_ids": [1, 3]}], {}, "samples' input_ids"),
        ([usual[0], usual[0] | {"reward": 2.0}], {}, "samples' reward"),
        ([usual[0], usual[0] | {"text": "b"}], {}, "samples' text"),
        ([usual[0] | {"input_ids": [1]}, usual[0] | {"input_ids": [2, 1, 2]}], {}, "the lengths"),
        ([usual[0] | {"input_ids": [1] * 9}], {}, "Sample 0 has 9 tokens"),
        (usual, {"min_microbatches": 2}, "min_microbatches"),
    ]:
        with pytest.raises(pc.InputError, match=message):
            data.pack(
                other if group.rank else usual, group=group, max_tokens=8, **options if group.rank else {}
            )


def contents(batch):
    keys = ("sample_ids", "reward")
    columns = [batch.unpack_samples([each[key] for each in batch.microbatches]).tolist() for key in keys]
    rows = batch.unpack_tokens([each["input_ids"] for each in batch.microbatches])
    return *columns, [row.tolist() for row in rows], batch.num_targets, batch.num_tokens, batch.step


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("pairs", [False, True])
def test_a_loader_that_packs_resumes_at_another_layout(make_mesh, pairs):
    samples = [sample | {"reward": index, "text": "a"} for index, sample in enumerate(ragged(LENGTHS * 2))]
    dataset = list(zip(samples[::2], samples[1::2], strict=True)) if pairs else samples
    options = {"batch_size": 3, "epochs": 1}
    whole = [contents(batch) for batch in data.Loader(dataset, group=None, max_tokens=64, **options)]
    assert sorted(index for step in whole for index in step[1]) == [*range(14)]
    assert len({sample_id for step in whole for sample_id in step[0]}) == 14
    assert sum(step[4] for step in whole) == 2 * sum(LENGTHS)

    first = data.Loader(dataset, group=None, max_tokens=64, **options)
    next(iter(first))
    workers = int(pairs and WORLD == 1)
    resumed = data.Loader(dataset, group=make_mesh().dp, max_tokens=22, workers=workers, **options)
    resumed.load_state_dict(first.state_dict())
    assert [contents(batch) for batch in resumed] == whole[1:]
    with pytest.raises(pc.CheckpointError, match="same documents"):
        data.Loader(dataset[::-1], group=None, max_tokens=64, **options).load_state_dict(first.state_dict())


@pytest.mark.world(2)
def test_a_loader_that_packs_compares_every_step(make_mesh):
    group = make_mesh().dp
    dataset = [ONE | {"reward": group.rank * (index == 3)} for index in range(4)]
    batches = iter(data.Loader(dataset, group=group, batch_size=2, max_tokens=4, shuffle=False))
    next(batches)
    with pytest.raises(pc.ConfigError, match="samples' reward"):
        next(batches)


def test_a_loader_names_a_long_sample_by_its_place_in_the_dataset():
    with pytest.raises(pc.InputError, match="Sample 2 of the dataset has 13 tokens"):
        list(data.Loader(ragged(LENGTHS), group=None, batch_size=2, max_tokens=12))
    for options in ({"max_tokens": 8, "microbatch_size": 2}, {"min_microbatches": 2}):
        with pytest.raises(pc.ConfigError, match="max_tokens"):
            data.Loader(ragged(LENGTHS), group=None, batch_size=2, **options)


@pytest.mark.world(1, 2)
def test_a_loader_of_rows_passes_other_fields_along(make_mesh):
    group = make_mesh().dp
    dataset = [ONE | {"text": f"sample {index}", "meta": {"span": (index, None)}} for index in range(3)]
    for batch in data.Loader(dataset, group=group, batch_size=2, shuffle=False):
        (microbatch,) = batch.microbatches
        for key in ("text", "meta"):
            assert microbatch[key] == [dataset[index][key] for index in microbatch["sample_ids"]]
