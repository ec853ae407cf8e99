from dataclasses import replace

import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import models
from parallel_core.models.generation.sampling import sample
from parallel_core.models.generation.settings import Settings
from parallel_core.transformer import Rotary
from tests.harness.compare import assert_exact, randomize
from tests.harness.configs import BERT, GPT2, LLAMA, QWEN, T5

CONFIGS = {
    "gpt2": replace(GPT2, hidden_dropout=0.5),
    "qwen": QWEN,
    "t5": replace(T5, cross_attention_bias=True),
}
MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [1, 1, 0, 0, 0]])


def build(config, mesh=None, dtype=torch.float64, **options):
    model = models.build(config, mesh=mesh, dtype=dtype, **options)
    randomize(model)
    return model


@torch.no_grad()
def logits_alone(model, prompt, tokens):
    """The whole forward pass of one row, with no padding and no cache."""
    if isinstance(model, models.T5):
        return model.eval()(prompt[None], decoder_input_ids=tokens[None]).logits[0]
    return model.eval()(tokens[None]).logits[0]


@pytest.mark.world(1, 2, 3)
@pytest.mark.parametrize("axis", ["tp", "pp"])
@pytest.mark.parametrize("name", CONFIGS)
def test_each_greedy_step_equals_the_whole_forward_of_that_row_alone(make_mesh, mesh, name, axis):
    model, alone = build(CONFIGS[name], make_mesh(**{axis: mesh.world.size})), build(CONFIGS[name])
    ids, mask = torch.randint(37, (3, 5)), MASK
    sequences, log_probs = models.generate(model, ids, mask, max_new_tokens=6, log_probs=True)
    assert model.training
    real = torch.cat([torch.ones(3, 1) if name == "t5" else mask, torch.ones(3, 6)], 1).bool()
    assert not log_probs[~real].any()
    for row in range(3):
        tokens = sequences[row, real[row]]
        scores = logits_alone(alone, ids[row, mask[row] == 1], tokens[:-1]).log_softmax(-1)
        assert torch.equal(tokens[-6:], scores.argmax(-1)[-6:])
        assert_exact(log_probs[row, real[row]][1:], scores.gather(1, tokens[1:, None])[:, 0])


def test_a_prefix_is_read_in_both_directions():
    model, ids, prefixes = build(LLAMA).eval(), torch.randint(37, (3, 5)), torch.tensor([4, 2, 2])
    out = models.generate(model, ids, MASK, max_new_tokens=3, prefix_lengths=prefixes, log_probs=True)
    for row in range(3):
        tokens = torch.cat([ids[row, MASK[row] == 1], out.sequences[row, 5:]])
        scores = model(tokens[None, :-1], prefix_lengths=prefixes[row, None]).logits[0, -3:].log_softmax(-1)
        assert_exact(out.log_probs[row, 5:], scores.max(-1).values)


@pytest.mark.world(2, 4)
@pytest.mark.parametrize("name", ["qwen", "t5"])
def test_seeded_sampling_gives_the_same_tokens_at_any_layout_and_batch(make_mesh, mesh, name):
    ids, alone = torch.randint(37, (3, 5)), build(CONFIGS[name])
    options = {"max_new_tokens": 8, "do_sample": True, "temperature": 2.0, "top_k": 20, "top_p": 0.95}
    expected = models.generate(alone, ids, MASK, seed=1, **options)
    assert not torch.equal(models.generate(alone, ids, MASK, seed=2, **options), expected)
    assert torch.equal(
        models.generate(alone, ids[1:], MASK[1:], seed=1, sample_ids=torch.tensor([1, 2]), **options),
        expected[1:],
    )
    for sizes in ({"tp": 2}, {"pp": 2}) if mesh.world.size == 2 else ({"tp": 2, "pp": 2},):
        model = build(CONFIGS[name], make_mesh(**sizes), schedule="interleaved")
        assert torch.equal(models.generate(model, ids, MASK, seed=1, **options), expected)
        torch.manual_seed(mesh.world.rank)
        unseeded = models.generate(model, ids, MASK, **options)
        everyones = pc.comm.values.gather_values(unseeded.tolist(), mesh.world)
        assert everyones == everyones[:1] * mesh.world.size


@pytest.mark.world(2)
@pytest.mark.parametrize("has_mesh", [True, False])
def test_data_ranks_draw_the_different_samples_of_one_process(make_mesh, has_mesh):
    mesh, ids = make_mesh(), torch.randint(37, (1, 4)).expand(5, 4)
    options = {"max_new_tokens": 8, "do_sample": True, "seed": 1, "temperature": 9.0}
    expected = models.generate(build(LLAMA), ids, **options)
    assert len(expected.unique(dim=0)) == 5
    model = build(LLAMA, mesh) if has_mesh else nn.parallel.DistributedDataParallel(build(LLAMA))
    with pc.comm.trace() as trace:
        found = models.generate(model, ids[mesh.dp.rank :: 2], **options)
    assert torch.equal(found, expected[mesh.dp.rank :: 2])
    assert trace.events == []  # So a rank can generate alone.


@pytest.mark.world(2)
@pytest.mark.parametrize("axis", ["tp", "pp"])
def test_ranks_of_one_model_that_ask_for_different_things_are_refused(make_mesh, mesh, axis):
    model, ids = build(LLAMA, make_mesh(**{axis: 2})), torch.ones(3, 5).long()
    shared = {"input_ids": ids, "max_new_tokens": 2, "do_sample": True}
    for name, value in [
        ("input_ids", ids * 2),
        ("input_ids", ids[:2]),
        ("attention_mask", MASK),
        ("max_new_tokens", 3),
        ("top_k", 3),
        ("seed", 1),
        ("sample_ids", torch.tensor([2, 1, 0])),
        ("eos_token_id", 3),
        ("max_new_tokens", -1),
    ]:
        with pytest.raises(pc.ParallelCoreError, match=name if name != "eos_token_id" else "end tokens"):
            models.generate(model, **shared | ({name: value} if mesh.world.rank else {}))


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ((1.0, None, 1.0), 5),
        ((0.5, 3, 1.0), 3),
        ((1.0, None, 0.6), 2),
        ((1.0, 3, 0.8), 2),
        ((2.0, 50, 1e-9), 1),
        ((1.0, None, 1.0, 0.3), 3),
    ],
)
def test_samples_follow_the_truncated_distribution(options, kept):
    probabilities, order = torch.tensor([0.4, 0.3, 0.15, 0.1, 0.05]), torch.tensor([3, 0, 4, 1, 2])
    logits = torch.empty(5).scatter(0, order, probabilities.log()).expand(40_000, 5)
    counts = sample(logits, Settings(*options), 0, torch.arange(40_000), 0).bincount(minlength=5)[order]
    expected = probabilities ** (1 / options[0]) * (torch.arange(5) < kept)
    assert not counts[kept:].any()
    assert (counts / 40_000 - expected / expected.sum()).abs().max() < 0.01


@pytest.mark.world(1, 2)
def test_rows_end_on_their_own_and_the_call_ends_with_the_last(make_mesh, mesh):
    model, ids = build(LLAMA, make_mesh(pp=mesh.world.size)), torch.randint(37, (2, 4))
    options = {"max_new_tokens": 10, "do_sample": True, "seed": 0, "temperature": 9.0}
    free = models.generate(model, ids, **options)[:, 4:]
    ends = [int(free[0, 1]), int(free[1, 4])]
    stops = [next(i for i, token in enumerate(row) if token in ends) + 1 for row in free.tolist()]
    assert stops[0] != stops[1]
    sequences, log_probs = models.generate(
        model, ids, eos_token_id=ends, pad_token_id=-7, log_probs=True, **options
    )
    for row, stop in enumerate(stops):
        assert sequences[row, 4:].tolist() == free[row, :stop].tolist() + [-7] * (max(stops) - stop)
        assert (log_probs[row, 4:] < 0).tolist() == [i < stop for i in range(max(stops))]


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_no_new_tokens_scores_the_prompt_with_no_cache(make_mesh, mesh, monkeypatch, name):
    monkeypatch.setattr("parallel_core.models.generation.request.Cache", None)
    model, ids = build(CONFIGS[name], make_mesh(pp=mesh.world.size)), torch.randint(37, (1, 9))
    given = {"decoder_input_ids": ids} if name == "t5" else {}
    sequences, log_probs = models.generate(model, ids, max_new_tokens=0, log_probs=True, **given)
    assert torch.equal(sequences, ids)
    scores = logits_alone(build(CONFIGS[name]), ids[0], ids[0]).log_softmax(-1)
    assert_exact(log_probs[0, 1:], scores[:-1].gather(1, ids[0, 1:, None])[:, 0])
    assert torch.equal(models.generate(model, ids, max_new_tokens=0, **given), ids)


@pytest.mark.parametrize("name", ["qwen", "t5"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_each_step_in_half_precision_equals_the_whole_forward(name, dtype, autocast):
    model, ids = build(CONFIGS[name], dtype=torch.float32 if autocast else dtype), torch.randint(37, (1, 5))
    with torch.autocast("cpu", dtype, enabled=autocast):
        (tokens,), (log_probs,) = models.generate(model, ids, max_new_tokens=8, log_probs=True)
        logits = logits_alone(model, ids[0], tokens[:-1])[-8:].float()
    rounding = 4 * torch.finfo(dtype).eps * logits.abs().max()
    scores = logits.log_softmax(-1)
    assert (log_probs[-8:] - scores.gather(1, tokens[-8:, None])[:, 0]).abs().max() <= rounding
    assert (log_probs[-8:] - scores.max(-1).values).abs().max() <= rounding


@pytest.mark.world(2)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "compile", "pipeline"])
def test_through_wrappers_with_data_ranks_that_end_at_different_steps(make_mesh, wrapper):
    from torch.distributed.fsdp import fully_shard

    mesh = make_mesh()
    model, ids = build(LLAMA, mesh), torch.randint(37, (2, 4))[mesh.dp.rank][None]
    free = models.generate(model, ids, max_new_tokens=5)
    ends = int(free[0, 4]) if mesh.dp.rank else 99
    if wrapper == "fsdp":
        for part in (*model.layers.values(), model):
            fully_shard(part)
    if wrapper == "compile":
        model.layers["0"].compile(backend=lambda graph, inputs: pytest.fail("compiled"))
    wrap = {
        "ddp": nn.parallel.DistributedDataParallel,
        "compile": torch.compile,
        "pipeline": models.Decoder.pipeline,
    }
    out = models.generate(wrap.get(wrapper, lambda m: m)(model), ids, max_new_tokens=5, eos_token_id=ends)
    assert torch.equal(out, free[:, :5] if mesh.dp.rank else free)


@pytest.mark.world(2)
def test_data_ranks_that_share_weights_and_ask_for_different_lengths_are_refused(make_mesh):
    from torch.distributed.fsdp import fully_shard

    mesh = make_mesh()
    model = fully_shard(models.build(LLAMA, mesh=mesh))
    with pytest.raises(pc.InputError, match="max_new_tokens: rank 0 has 2, and rank 1 has 3"):
        models.generate(model, torch.ones(1, 2).long(), max_new_tokens=2 + mesh.dp.rank)


@pytest.mark.parametrize("change", ["hook", "adapter", "forward", "steering"])
def test_a_changed_layer_takes_part_in_generation(change):
    model, ids = build(LLAMA), torch.randint(37, (1, 4))
    before = models.generate(model, ids, max_new_tokens=4, log_probs=True).log_probs
    mlp = model.layers["1"].mlp
    if change == "hook":
        mlp.down.register_forward_hook(lambda _, args, out: out.tanh())
    elif change == "steering":
        model.layers["0"].register_forward_hook(lambda _, args, out: out.add_(1))
    elif change == "adapter":
        mlp.down = nn.Sequential(mlp.down, nn.Tanh())
    else:
        mlp.down.forward = lambda x, forward=mlp.down.forward: forward(x).tanh()
    (tokens,), log_probs = models.generate(model, ids, max_new_tokens=4, log_probs=True)
    assert not torch.allclose(log_probs, before)
    scores = logits_alone(model, ids[0], tokens[:-1]).log_softmax(-1)
    assert_exact(log_probs[0, 1:], scores.gather(1, tokens[1:, None])[:, 0])


def look_back(hidden):
    return hidden + hidden.cumsum(0).sin()


class Around(nn.Module):
    """Mixes the tokens that go into a module, and knows no cache."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, *args, **keywords):
        return self.inner(look_back(x), *args, **keywords)


class Oblivious(nn.Module):
    def forward(self, x, *args, **keywords):
        return look_back(x)


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("name", ["qwen", "t5"])
@pytest.mark.parametrize("change", ["block", "wrapped attention", "mlp", "hook", "attention"])
def test_a_module_that_knows_no_cache_gives_the_tokens_of_whole_passes(make_mesh, mesh, name, change):
    model, alone = build(CONFIGS[name], make_mesh(pp=mesh.world.size)), build(CONFIGS[name])
    for layers in (each.decoder if name == "t5" else each.layers for each in (model, alone)):
        if "1" not in layers:
            continue
        if change == "block":
            layers["1"] = Oblivious()
        elif change == "hook":
            layers["1"].mlp.register_forward_hook(lambda _, args, out: look_back(out))
        elif change == "wrapped attention":
            layers["1"].attention = Around(layers["1"].attention)
        else:
            setattr(layers["1"], change, Oblivious())
    ids, options = torch.randint(37, (1, 4)), {"max_new_tokens": 4, "log_probs": True}
    if change == "attention":
        with pytest.raises(pc.ParallelCoreError, match="Oblivious can't generate"):
            models.generate(model, ids, **options)
        (tokens,), log_probs = models.generate(model, ids, use_cache=False, **options)
    else:
        with pytest.warns(UserWarning, match="whole pass"):
            (tokens,), log_probs = models.generate(model, ids, **options)
    best = logits_alone(alone, ids[0], tokens[:-1]).log_softmax(-1)[-4:].max(-1)
    assert torch.equal(tokens[-4:], best.indices)
    assert_exact(log_probs[0, -4:], best.values)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_harmless_hook_costs_one_pass_and_whole_passes_give_the_same(name, dtype):
    model, ids, passes = build(CONFIGS[name], dtype=dtype), torch.randint(37, (3, 5)), []
    model.register_forward_hook(lambda *_: passes.append(1))
    options = {"max_new_tokens": 4} | ({} if name == "t5" else {"prefix_lengths": torch.tensor([4, 2, 2])})
    found = [models.generate(model, ids, MASK, use_cache=use, **options) for use in (None, True, False)]
    assert len(passes) == 5 + 4 + 4
    assert dtype == torch.bfloat16 or torch.equal(found[0], found[2])


@pytest.mark.parametrize(
    ("rotary", "most"),
    [
        (Rotary(scaling="linear", factor=4), 64),
        (Rotary(scaling="llama3", factor=4, original_length=8), 32),
        (Rotary(scaling="yarn", factor=4, original_length=16), 64),
        (Rotary(scaling="yarn", factor=2, original_length=4), 16),
        (Rotary(dynamic_ntk=True, original_length=16), None),
    ],
)
def test_a_prompt_may_reach_the_stretched_length(rotary, most):
    model, ids = build(replace(LLAMA, rotary=rotary)), torch.randint(37, (1, (most or 60) - 2))
    (tokens,) = models.generate(model, ids, max_new_tokens=2)
    assert torch.equal(tokens[-2:], logits_alone(model, ids[0], tokens[:-1])[-2:].argmax(-1))
    if most:
        with pytest.raises(pc.InputError, match=f"length, {most}"):
            models.generate(model, ids, max_new_tokens=3)


@pytest.mark.parametrize("name", CONFIGS)
def test_every_pass_goes_through_the_layers_that_train(monkeypatch, name):
    model, calls, attend = build(CONFIGS[name]), [], pc.transformer.attention.attention
    monkeypatch.setattr(
        pc.transformer.attention, "attention", lambda *a, **k: calls.append(1) or attend(*a, **k)
    )
    models.generate(model, torch.randint(37, (3, 5)), MASK, max_new_tokens=3, eos_token_id=torch.tensor(99))
    config = model.config
    assert len(calls) == (
        config.layers + 3 * 2 * config.decoder_layers if name == "t5" else 3 * config.layers
    )


@pytest.mark.world(1, 2)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": 12}, "pass the model's length, 16"),
        ({"token_budget": 17}, "takes 18 tokens"),
        ({"max_new_tokens": -1}, "at least 0"),
        ({"temperature": 0.5}, "do_sample=True"),
        ({"do_sample": True, "temperature": 0}, "above 0"),
        ({"do_sample": True, "top_k": 0}, "top_k"),
        ({"attention_mask": torch.zeros(3, 5)}, "all padding"),
        ({"attention_mask": torch.ones(3, 4)}, "has shape"),
        ({"input_ids": torch.full((3, 5), 37)}, "holds 37"),
        ({"input_ids": torch.ones(3, 0).long()}, "at least one token"),
        ({"decoder_input_ids": torch.ones(3, 1).long()}, "for encoder-decoders"),
        ({"prefix_lengths": torch.tensor([1, 2, 6])}, "length of its prompt"),
        ({"eos_token_id": "</s>"}, "a token's id"),
        ({"repetition_penality": 2.0}, "no option repetition_penality"),
        ({"repetition_penalty": "2"}, "above 0"),
        ({"bad_words_ids": [1, 2]}, "a list of words"),
        ({"forced_eos_token_id": 37}, "vocabulary has 37"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(make_mesh, mesh, options, message):
    model = models.build(LLAMA, mesh=make_mesh(pp=mesh.world.size))
    with pc.comm.trace() as trace, pytest.raises(pc.ParallelCoreError, match=message):
        models.generate(model, **{"input_ids": torch.ones(3, 5).long(), "max_new_tokens": 1, **options})
    assert {event.kind for event in trace.events} <= {"all_gather", "wait"}  # No stage has sent anything.


def test_an_encoder_can_not_generate():
    with pytest.raises(pc.ConfigError, match="this is a Bert"):
        models.generate(models.build(BERT), torch.ones(1, 2).long(), max_new_tokens=1)


def test_a_wrapper_of_two_models_is_refused():
    pair = nn.ModuleList([models.build(LLAMA), models.build(LLAMA)])
    with pytest.raises(pc.ConfigError, match="holds 2 models"):
        models.generate(pair, torch.ones(1, 2).long(), max_new_tokens=1)


def test_building_a_model_leaves_torchs_generator_alone():
    # Pipeline ranks that were seeded alike must go on to draw the same prompts.
    state = torch.get_rng_state()
    models.build(GPT2)
    assert torch.equal(torch.get_rng_state(), state)


def test_each_step_equals_a_whole_pass_while_rows_outgrow_longropes_short_factors():
    rotary = Rotary(scaling="longrope", original_length=7, short_factors=[1.0, 1.5], long_factors=[2.0, 7.0])
    sizes = {"vocab_size": 11, "hidden": 8, "layers": 2, "heads": 2, "ffn_hidden": 8, "init_std": 0.5}
    specs = [models.LayerSpec(mixer_options={"window": 4}), models.LayerSpec()]
    model = models.build(models.DecoderConfig(**sizes, rotary=rotary, layer_specs=specs), dtype=torch.float64)
    prompts, padding = torch.randint(11, (4, 8)), torch.tensor([[0], [1], [3], [7]])
    out = models.generate(model, prompts, torch.arange(8) >= padding, max_new_tokens=6, log_probs=True)
    for tokens, found, (skipped,) in zip(*out, padding.tolist(), strict=True):
        for column in range(8, 14):
            whole = model(tokens[None, skipped:column]).logits[0, -1].detach().log_softmax(-1)
            assert_exact(found[column], whole[tokens[column]])
