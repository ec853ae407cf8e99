import os
import random
import shutil
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import parallel_core as pc
from parallel_core import data, dist_checkpointing, models
from parallel_core.data import BatchRamp
from parallel_core.data.order import permuted
from tests.data.corpora import END, counting, flat, numbered, rows, stored, vocabulary, write

RAMP = BatchRamp.linear(2, 6, increment=2, samples=12)


@pytest.fixture
def corpus(tmp_path):
    lengths = np.random.default_rng(0).integers(3, 40, 8)
    return write(tmp_path, counting(lengths), sentence=5, end_id=END)


@given(st.integers(1, 600), st.integers(0, 2**64 - 1))
def test_the_shuffle_is_a_permutation(count, seed):
    assert sorted(permuted(index, count, seed, 3) for index in range(count)) == list(range(count))


def test_the_shuffle_favours_no_place():
    places = Counter((index, permuted(index, 5, seed, 0)) for seed in range(2000) for index in range(5))
    assert all(330 < count < 470 for count in places.values())


def test_each_epoch_has_every_sample_in_a_new_order():
    order = flat(data.Loader(numbered(50), group=None, batch_size=8, microbatch_size=3, epochs=2))
    assert sorted(order[:50]) == sorted(order[50:]) == list(range(50))
    assert list(range(50)) != order[:50] != order[50:]
    assert flat(data.Loader(numbered(50), group=None, batch_size=8, seed=1)) != order[:50]


def test_a_validation_loader_starts_over_and_leaves_torchs_generator_alone():
    loader, state = data.Loader(numbered(5), group=None, batch_size=2, shuffle=False), torch.get_rng_state()
    assert flat(loader) == flat(loader) == list(range(5))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("loop", [iter, lambda loader: islice(loader, len(loader))], ids=["for", "islice"])
@pytest.mark.parametrize("length", [{}, {"steps": 3}, {"epochs": 1}], ids=str)
def test_each_loop_is_the_next_epoch(corpus, loop, length):
    dataset = data.MaskedLM(corpus.split([1, 1])[0], vocabulary(), length=48)
    size = len(dataset)
    dataset = data.Blend([dataset] * 3)
    loader = data.Loader(dataset, group=None, batch_size=size, **length)
    loops = [list(loop(loader)) for _ in range(4)]
    assert [len(batches) for batches in loops] == [3] * 4
    unbroken = data.Loader(dataset, group=None, batch_size=size, epochs=4)
    assert [(b.step, rows(b)) for batches in loops for b in batches] == [(b.step, rows(b)) for b in unbroken]


def test_an_objective_or_a_blend_inside_a_users_dataset_goes_on_to_its_next_epoch(corpus):
    class Weighted(data.MaskedLM):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"weight": 2.0}

    def run(dataset):
        batches = list(data.Loader(dataset, group=None, batch_size=len(dataset), epochs=2, shuffle=False))
        return [*map(rows, batches)], batches[0].microbatches[0].keys()

    masked = data.MaskedLM(corpus, vocabulary(), length=48)
    for dataset in (masked, data.Blend([numbered(3), numbered(9, 100)], [2, 1])):
        assert run(torch.utils.data.Subset(dataset, range(len(dataset)))) == run(dataset)
    assert run(Weighted(corpus, vocabulary(), length=48)) == (run(masked)[0], run(masked)[1] | {"weight"})


def test_a_loop_that_is_left_open_at_its_last_batch_has_ended():
    loader = data.Loader(numbered(4), group=None, batch_size=2)
    held = iter(loader)
    assert [next(held).step, next(held).step, *(batch.step for batch in loader)] == [1, 2, 3, 4]
    with pytest.raises(StopIteration):
        next(held)


@pytest.mark.parametrize(
    ("length", "loops", "next_loop"), [({}, 1, [3, 4]), ({"steps": 2}, 1, []), ({"steps": 2}, 2, [5, 6])]
)
def test_a_state_from_a_loops_end_goes_on_unless_that_was_the_whole_run(length, loops, next_loop):
    loader, resumed = (data.Loader(numbered(4), group=None, batch_size=2, **length) for _ in range(2))
    inside = [stored(loader) for _ in range(loops) for _ in loader][-1]
    resumed.load_state_dict(stored(loader))
    assert [batch.step for batch in resumed] == next_loop
    resumed.load_state_dict(inside)
    assert [[batch.step - 2 * loops for batch in resumed] for _ in range(2)] == [[], [1, 2]]


class Drawing(torch.utils.data.Dataset):
    """Draws from every kind of generator. It notes the process that first reads it, as if it opened a file."""

    def __init__(self):
        self.own = self.numpy, self.legacy, self.python, self.torch = (
            np.random.default_rng(),
            np.random.RandomState(),
            random.Random(),
            torch.Generator(),
        )
        self.opened_by = None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.opened_by = self.opened_by or os.getpid()
        assert self.opened_by == os.getpid()
        draws = [source.random() for source in (random, np.random, self.numpy, self.legacy, self.python)]
        draws += [
            torch.rand((), generator=source, dtype=torch.float64).item() for source in (None, self.torch)
        ]
        return {"input_ids": draws}


@pytest.mark.world(2)
def test_a_datasets_draws_follow_the_samples_id_at_any_layout_and_worker_count(make_mesh):
    def draws(dataset, **options):
        batches = data.Loader(dataset, batch_size=4, epochs=2, **options)
        return {sample: row for batch in batches for sample, row in rows(batch).items()}

    alone = draws(Drawing(), group=None)
    assert len({draw for row in alone.values() for draw in row}) == 8 * 7
    assert draws(Drawing(), group=None, seed=1) != alone
    for workers in (0, 1):
        wrapped = torch.utils.data.Subset(Drawing(), range(4))
        mine = draws(wrapped, group=make_mesh().dp, microbatch_size=1, workers=workers)
        assert len(mine) == 4
        assert mine.items() <= alone.items()


def test_a_datasets_draws_leave_the_trainers_generators_alone():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    assert len(flat(data.Loader(Drawing(), group=None, batch_size=2))) == 4
    assert states() == before


def test_each_dataset_of_a_blend_runs_through_its_own_epochs():
    blend = data.Blend([numbered(10), numbered(60, first=100)], [1, 3])
    order = flat(data.Loader(blend, group=None, batch_size=4, samples=80))
    small = [item for item in order if item < 100]
    assert sorted(small[:10]) == sorted(small[10:]) == list(range(10))
    assert sorted(item for item in order if item >= 100) == list(range(100, 160))


@pytest.mark.parametrize(
    ("ramp", "sizes"),
    [
        (RAMP, [2, 2, 2, 4, 4, 6, 6, 6]),
        (BatchRamp.linear(4, 4, increment=2, samples=100), [4] * 8),
        (BatchRamp.linear(1, 9, increment=1, samples=4), [1, 3, 9, 9, 9, 9, 9, 9]),
        (BatchRamp.by_steps({0: 3, 2: 5, 3: 1}), [3, 3, 5, 1, 1, 1, 1, 1]),
        (BatchRamp({0: 4, 5: 2, 9: 7}), [4, 4, 2, 7, 7, 7, 7, 7]),
    ],
)
def test_a_ramp_gives_its_sizes_and_says_when_they_change(ramp, sizes):
    loader = data.Loader(numbered(7), group=None, batch_size=ramp, microbatch_size=2, steps=8)
    assert (len(loader), loader.planned_samples) == (8, sum(sizes))
    batches = list(loader)
    assert [(batch.step, batch.num_samples) for batch in batches] == list(enumerate(sizes, 1))
    assert [len(batch.microbatches) for batch in batches] == [-(-size // 2) for size in sizes]
    assert [batch.size_changes for batch in batches] == [
        a != b for a, b in zip(sizes, sizes[1:] + sizes[-1:], strict=True)
    ]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_size_that_will_not_fit_is_announced_before_it_raises(workers):
    options = {"group": None, "batch_size": BatchRamp.by_steps({0: 4, 2: 6}), "steps": 4, "uneven": False}
    loader = data.Loader(numbered(30), microbatch_size=4, workers=workers, **options)
    batches = iter(loader)
    with pytest.warns(UserWarning, match="will stop early"):
        assert [batch.size_changes for batch in islice(batches, 2)] == [False, True]
    with pytest.raises(pc.LayoutError, match="After 8 samples the batch has 6"):
        next(batches)
    resumed = data.Loader(numbered(30), microbatch_size=3, **options)
    resumed.load_state_dict(loader.state_dict())
    assert [min(rows(batch)) for batch in resumed] == [8, 14]


def test_a_short_last_step_that_will_not_fit_is_announced_too():
    batches = iter(data.Loader(numbered(9), group=None, batch_size=4, microbatch_size=2, uneven=False))
    with pytest.warns(UserWarning, match="will stop early. After 8 samples the batch has 1"):
        assert [batch.size_changes for batch in islice(batches, 2)] == [False, True]
    with pytest.raises(pc.LayoutError, match="After 8 samples"):
        next(batches)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda file: data.CausalLM(file, length=8, pad_id=None), "pad_id is None"),
        (lambda file: data.MaskedLM(file, {"a": 0}, length=8), "from_tokenizer"),
        (lambda file: data.UL2(file, {"a": 0}, length=8), "from_tokenizer"),
        (lambda file: data.MaskedLM(file, vocabulary(), length=8, spans=3), "spans is 3"),
        (lambda file: data.UL2(file, vocabulary(), length=8, denoisers=[(3, 0.15)]), "one Denoiser"),
        (lambda _: data.collate([{"input_ids": [1], "targets": "a"}]), "targets is 'a'"),
        (lambda _: data.collate([{"features": torch.ones(1).bfloat16()}]), "features is"),
        (lambda _: data.Sampler(2, group=None, stop=1e9), "counts of samples"),
    ],
)
def test_a_wrong_argument_is_named(corpus, make, message):
    with pytest.raises(pc.ParallelCoreError, match=message):
        make(corpus)


@pytest.mark.world(1, 2, 4)
def test_a_resume_at_any_step_and_another_dp_gives_the_unbroken_runs_samples(tmp_path, make_mesh):
    corpus = write(tmp_path, counting([295]))
    dataset, dp = data.UL2(corpus, vocabulary(), length=32), make_mesh().dp
    assert len(dataset) == 2 + 2 + 2 + 4, "one resume is at an epoch's end"
    alone = data.Loader(dataset, group=None, batch_size=RAMP, samples=41)
    states = [alone.state_dict()]
    whole = [(batch, states.append(stored(alone)))[0] for batch in alone]
    for done, state in enumerate(states):
        loader = data.Loader(dataset, group=dp, batch_size=RAMP, microbatch_size=1 + done % 2, samples=41)
        loader.load_state_dict(state)
        assert len(loader) == len(whole)
        for batch, wanted in zip(loader, whole[done:], strict=True):
            ids = np.array_split(list(rows(wanted)), dp.size)[dp.rank]
            assert rows(batch) == {sample: rows(wanted)[sample] for sample in ids}
            assert batch.num_targets == (wanted.microbatches[0]["targets"] != -100).sum()
            assert (batch.num_tokens, batch.step) == (wanted.num_tokens, wanted.step)
        assert loader.state_dict() == states[-1]


@pytest.mark.world(2)
def test_a_checkpoint_of_two_ranks_resumes_on_one(shared_path, make_mesh):
    mesh = make_mesh()
    loader, alone = (data.Loader(numbered(40), group=group, batch_size=RAMP) for group in (mesh.dp, None))
    unbroken = flat(alone)
    list(islice(loader, 4))
    dist_checkpointing.save(shared_path / "step-4", {"loader": loader}, mesh=mesh)
    dist_checkpointing.load(shared_path / "step-4", {"loader": alone}, mesh=None)
    assert flat(alone) == unbroken[10:]


def test_a_resume_far_into_a_run_builds_only_the_next_batch():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    dataset = Counted(numbered(9))
    loader = data.Loader(data.Blend([dataset, dataset]), group=None, batch_size=RAMP, samples=10**16)
    loader.load_state_dict(loader.state_dict() | {"samples": 10**15, "steps": 10**14})
    assert min(rows(next(iter(loader)))) == 10**15
    assert dataset.reads == 6


def test_a_state_of_other_data_is_refused():
    state = data.Loader(numbered(9), group=None, batch_size=2).state_dict()
    others = [numbered(8), numbered(9)[::-1], torch.utils.data.Subset(numbered(10), range(1, 10))]
    options = [{"seed": 1}, {"shuffle": False}]
    for other in [{"dataset": each} for each in others] + [
        {"dataset": numbered(9)} | each for each in options
    ]:
        with pytest.raises(pc.CheckpointError, match="repeated or skipped"):
            data.Loader(group=None, batch_size=2, **other).load_state_dict(state)


@pytest.mark.parametrize("documents", [5, 5000])
def test_a_corpus_is_known_by_its_content_and_not_by_its_path(tmp_path, documents):
    def loader(file):
        return data.Loader(data.CausalLM(file, length=16), group=None, batch_size=2)

    texts = np.random.default_rng(0).integers(1000, size=(documents, 20))
    state = stored(loader(write(tmp_path / "here", texts)))
    shutil.move(tmp_path / "here", tmp_path / "there")
    loader(data.TokenFile(tmp_path / "there" / "corpus")).load_state_dict(state)
    loader(write(tmp_path, texts, dtype="uint16")).load_state_dict(state)
    for other in (texts[::-1], np.split(texts.flatten(), range(19, texts.size - 1, 20))):
        with pytest.raises(pc.CheckpointError, match="Use the same documents, in the same order"):
            loader(write(tmp_path, other)).load_state_dict(state)
    longer = data.CausalLM(write(tmp_path, texts), length=32)
    with pytest.raises(pc.CheckpointError, match="Use the same objective, with the same options"):
        data.Loader(longer, group=None, batch_size=2).load_state_dict(state)


def test_a_dataset_that_never_reads_the_same_is_known_by_its_length():
    class Noisy:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return {"input_ids": [np.random.default_rng().random()]}

    saved, loader = (data.Loader(Noisy(), group=None, batch_size=2) for _ in range(2))
    next(iter(saved))
    loader.load_state_dict(stored(saved))
    assert [batch.step for batch in loader] == [2]


def test_workers_change_neither_the_batches_nor_the_state(corpus):
    dataset = data.MaskedLM(corpus, vocabulary(), length=24)
    plain, ahead = (data.Loader(dataset, group=None, batch_size=3, steps=6, workers=n) for n in (0, 2))
    for ours, theirs in zip(plain, ahead, strict=True):
        torch.testing.assert_close(ours.microbatches, theirs.microbatches)
        assert plain.state_dict() == ahead.state_dict()


@pytest.mark.world(2)
def test_one_ranks_bad_sample_raises_on_all(make_mesh):
    loader = data.Loader([*numbered(1), "text"], group=make_mesh().dp, batch_size=2, shuffle=False)
    with pytest.raises(pc.InputError, match="must be a dict"):
        next(iter(loader))
    assert loader.samples_done == 0


@pytest.mark.world(2)
@pytest.mark.parametrize(
    ("other", "fact"),
    [
        ({"seed": 1}, "seed"),
        ({"steps": 3}, "the samples at which the loop ends"),
        ({"microbatch_size": 1}, "microbatch_size"),
        ({"batch_size": data.BatchRamp({0: 4, 9: 2})}, "batch_size"),
        ({"dataset": data.Blend([numbered(4), numbered(5)], [1, 1])}, "source 1"),
        ({"dataset": data.Blend([numbered(4), numbered(4, 9)], [1, 1])}, "the content of source 1"),
        ({"dataset": data.Blend([numbered(4), numbered(4)], [1, 2])}, "the digest of the blend's weights"),
        ({"state": {"samples": 4, "steps": 1}}, "the samples and steps done"),
        ({"state": {"samples": 8, "steps": 2}}, "the samples and steps done"),
    ],
)
def test_data_ranks_that_differ_are_refused_at_the_first_step(make_mesh, other, fact):
    dp = make_mesh().dp
    options = {"dataset": data.Blend([numbered(4)] * 2), "batch_size": 4, "steps": 2} | (
        other if dp.rank else {}
    )
    state = options.pop("state", {"samples": 0, "steps": 0})
    loader = data.Loader(group=dp, **options)
    loader.load_state_dict(state)
    with pytest.raises(pc.ConfigError, match=f"data ranks disagree on {fact}"):
        next(iter(loader))


@pytest.mark.world(2)
@pytest.mark.parametrize("axis", ["tp", "cp", "pp"])
def test_an_axis_that_is_not_the_data_ranks_is_refused(make_mesh, axis):
    mesh, data_only = make_mesh(**{axis: 2}), make_mesh()
    for group in (mesh.world, getattr(mesh, axis), getattr(data_only, axis), *[mesh.dp_cp] * (axis == "cp")):
        with pytest.raises(pc.LayoutError, match=r"Pass group=mesh\.dp"):
            data.Loader(numbered(4), group=group, batch_size=4)
    assert len(flat(data.Loader(numbered(4), group=data_only.world, batch_size=4))) == 2


@settings(max_examples=40)
@given(st.integers(1, 30), st.integers(1, 5), st.integers(1, 5))
def test_all_ranks_get_as_many_microbatches_and_together_the_whole_batch(size, micro, ranks):
    steps = []
    for rank in range(ranks):
        group = pc.Group()
        group.rank, group.size = rank, ranks
        steps.append(next(iter(data.Sampler(size, microbatch_size=micro, group=group, start=7, stop=99))))
    assert len({len(step.microbatches) for step in steps}) == 1
    assert all(len(ids) <= micro for step in steps for ids in step.microbatches)
    assert [at for step in steps for ids in step.microbatches for at in ids] == list(range(7, 7 + size))


SIZES = {"vocab_size": 400, "hidden": 8, "layers": 1, "heads": 2, "ffn_hidden": 16}
TASKS = {
    "causal": (models.DecoderConfig(**SIZES), lambda file, _, **options: data.CausalLM(file, **options)),
    "prefix": (
        models.DecoderConfig(**SIZES),
        lambda *given, **rest: data.UL2(*given, architecture="prefix_lm", **rest),
    ),
    "bert": (
        models.BertConfig(**SIZES),
        lambda *given, **rest: data.MaskedLM(*given, replace=(0.9, 0), **rest),
    ),
    "t5": (models.T5Config(**SIZES, decoder_layers=1, head_dim=4), data.UL2),
}


def alone_and_unpadded(sample):
    """A row's documents, each as a call of its own with no mask and no packing."""
    sides = {"": "input_ids", "decoder_": "decoder_input_ids"}
    bounds = {
        side: [*sample.get(f"{side}cu_seqlens", [0, 0])[:-1], sample[f"{side}attention_mask"].sum()]
        for side, ids in sides.items()
        if ids in sample
    }
    for index in range(len(bounds[""]) - 1):
        call = {
            key: sample[key][index : index + 1] for key in sample.keys() & {"prefix_lengths", "pair_targets"}
        }
        for key in sample.keys() & {*sides.values(), "targets", "token_type_ids"}:
            edges = bounds["" if key == "input_ids" else list(bounds)[-1]]
            call[key] = sample[key][None, edges[index] : edges[index + 1]]
        yield {key: torch.from_numpy(value) for key, value in call.items()}


@pytest.mark.world(1, 2)
@pytest.mark.parametrize(("packed", "trim"), [(False, None), (True, None), (True, 1), (False, 4)])
@pytest.mark.parametrize("task", TASKS)
def test_the_training_loop_gives_the_gradients_of_each_document_alone(corpus, make_mesh, task, packed, trim):
    (config, objective), mesh = TASKS[task], make_mesh()
    dataset = objective(corpus, vocabulary(), length=48, packed=packed)
    model, reference = (models.build(config, mesh=layout, dtype=torch.float64) for layout in (mesh, None))
    # Three samples in microbatches of one leave the second of two ranks an empty microbatch.
    options = {"batch_size": 3, "microbatch_size": 3 - mesh.dp.size, "shuffle": False, "trim": trim}
    batch = next(iter(data.Loader(dataset, group=mesh.dp, **options)))
    model.pipeline().step(batch.microbatches, scale=1 / batch.num_targets)

    calls = [call for index in range(3) for call in alone_and_unpadded(dataset[index])]
    loss = sum((output := reference(**call)).loss_sum + output.aux_loss_sum for call in calls)
    (loss / sum((call["targets"] != -100).sum() for call in calls)).backward()
    torch.testing.assert_close(
        pc.full_grads(model, mesh=mesh), pc.full_grads(reference), rtol=1e-9, atol=1e-12
    )
    assert batch.num_tokens == sum(
        call[key].numel() for call in calls for key in call if key.endswith("input_ids")
    )


IDS = np.arange(5)
THREE = np.where(IDS < 3, IDS, -100)
BATCHINGS = [{"microbatch_size": 1, "trim": 1}, {"max_tokens": 8}]


def one_batch(keys, sizes, group=None):
    """Its one sample leaves the second of two ranks none."""
    sample = {"input_ids": IDS, "attention_mask": IDS < 4, **keys}
    return next(iter(data.Loader([sample], group=group, batch_size=1, **sizes)))


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("sizes", BATCHINGS)
def test_targets_are_not_counted_where_other_keys_define_them(make_mesh, sizes):
    dp = make_mesh().dp
    for keys in (
        {"labels": IDS},
        {"shift_labels": IDS.tolist()},
        {"targets": THREE, "loss_mask": torch.tensor([0.0, 1, 1, 1, 1])},
        {"targets": THREE, "completion_mask": IDS > 0},
        *([{"labels": IDS[:3]}] if "trim" in sizes else []),
    ):
        refused = one_batch(keys, sizes, dp)
        assert (refused.num_samples, refused.num_tokens) == (1, 4)
        with pytest.raises(pc.InputError, match="give them targets with -100"):
            _ = refused.num_targets
    assert one_batch({"labels": IDS, "targets": THREE, "loss_mask": IDS < 3}, sizes, dp).num_targets == 3
    for labels in (3, np.ones(5), "a name"):
        assert one_batch({"labels": labels}, sizes, dp).num_targets == 1


@pytest.mark.parametrize("sizes", BATCHINGS)
def test_a_loss_mask_is_not_ignored_in_validation_nor_own_ids_overwritten(sizes):
    model = models.build(models.DecoderConfig(vocab_size=5, hidden=4, layers=1, heads=1, ffn_hidden=4))
    plain, agreeing, hiding = (
        [one_batch({"targets": THREE, **keys}, sizes)]
        for keys in ({}, {"loss_mask": IDS < 3}, {"loss_mask": IDS > 0})
    )
    assert models.validation_loss(model, agreeing) == models.validation_loss(model, plain)
    with pytest.raises(pc.InputError, match="hides some targets"):
        models.validation_loss(model, hiding)
    with pytest.raises(pc.InputError, match="your own ids another key"):
        one_batch({"sample_ids": 7}, sizes)


def test_trimming_cuts_off_no_target_whichever_rows_are_together():
    config = models.DecoderConfig(vocab_size=5, hidden=4, layers=1, heads=1, ffn_hidden=4)
    targets = np.where(IDS < 4, IDS[::-1], -100)
    samples = [{"input_ids": IDS, "attention_mask": real > IDS, "targets": targets} for real in (1, 2, 3, 4)]
    grads = []
    for size, trim in ((4, None), (4, 1), (2, 1), (1, 1)):
        batch = next(iter(data.Loader(samples, group=None, batch_size=4, microbatch_size=size, trim=trim)))
        assert batch.num_targets == 16
        model = models.build(config, dtype=torch.float64)
        model.pipeline().step(batch.microbatches)
        grads.append(pc.full_grads(model))
    torch.testing.assert_close(grads[1:], grads[:1] * 3, rtol=1e-10, atol=1e-12)
