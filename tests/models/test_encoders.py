"""BERT and T5 against `transformers`, and against themselves in one process."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import parallel_core as pc
from parallel_core import comm, models, testing
from parallel_core.comm.values import gather_values
from parallel_core.models.families._tensors import TensorTable
from parallel_core.transformer import Sequences
from tests.harness.compare import assert_exact, assert_relative, randomize, saved_bytes
from tests.harness.configs import BERT, T5
from tests.models.test_pretrained import edit_weights

_BERT = {"vocab_size": 37, "hidden_size": 15, "num_hidden_layers": 3, "num_attention_heads": 3}
_BERT |= {"intermediate_size": 23, "max_position_embeddings": 16}
_T5 = {
    "vocab_size": 37,
    "d_model": 14,
    "d_kv": 4,
    "d_ff": 23,
    "num_layers": 2,
    "num_decoder_layers": 3,
    "num_heads": 3,
}
_T5 |= {
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 6,
    "decoder_start_token_id": 0,
}
SMALL = {
    "bert": ("BertForPreTraining", _BERT),
    "untied bert": ("BertForPreTraining", _BERT | {"tie_word_embeddings": False, "hidden_act": "relu"}),
    "pre-norm bert": ("MegatronBertForPreTraining", _BERT),
    "t5": ("T5ForConditionalGeneration", _T5),
    "flan": (
        "T5ForConditionalGeneration",
        _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    ),
}


def save_small(name, folder, group=None, kind=None):
    import transformers

    kind = getattr(transformers, kind or SMALL[name][0])
    theirs = kind(kind.config_class(**SMALL[name][1])).eval()
    if name == "flan":
        theirs.lm_head.weight = torch.nn.Parameter(theirs.lm_head.weight.clone())
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    group = pc.Group.of(group)
    theirs.save_pretrained(folder if group.rank == 0 else folder / f"unused-{group.rank}")
    gather_values(None, group)
    return theirs


def inputs(name, rows=3, vocab=37):
    mask = (torch.arange(9) < torch.tensor([9, 4, 7, 2])[:rows, None]).long()
    batch = {"input_ids": torch.randint(vocab, (rows, 9)) * mask, "attention_mask": mask}
    if "bert" in name:
        return batch | {"token_type_ids": torch.randint(2, (rows, 9))}
    return batch | {"decoder_input_ids": torch.randint(vocab, (rows, 7))}


def with_targets(batch):
    like = batch.get("decoder_input_ids", batch["input_ids"])
    batch = batch | {"targets": torch.randint_like(like, 37).masked_fill(torch.rand(like.shape) < 0.4, -100)}
    return batch | ({"pair_targets": torch.randint(2, like.shape[:1])} if "token_type_ids" in batch else {})


def their_backward(theirs, batch):
    """The summed loss, after its backward."""
    out = theirs(**{key: value for key, value in batch.items() if "targets" not in key})
    logits = out.prediction_logits if "pair_targets" in batch else out.logits
    loss = F.cross_entropy(logits.mT, batch["targets"], reduction="sum")
    if "pair_targets" in batch:
        pairs = F.cross_entropy(out.seq_relationship_logits, batch["pair_targets"], reduction="none")
        loss = loss + (pairs * (batch["targets"] >= 0).sum(1)).sum()
    loss.backward()
    return logits, loss


def assert_their_gradients(model, theirs):
    grads, table = pc.full_grads(model), TensorTable(models.get_family(model.config.family), model.config)
    wanted = table.rename({key: p.grad for key, p in theirs.named_parameters(remove_duplicate=False)})
    assert len(grads) == sum(p.grad is not None for p in theirs.parameters())
    scale = max(grad.abs().max() for grad in grads.values())
    for name, grad in grads.items():
        expected = wanted[table.key(name)]
        # A key's bias has no gradient but for rounding.
        assert (grad - expected).abs().max() <= 1e-4 * max(expected.abs().max(), 0.01 * scale), name


@pytest.mark.world(1, 2, 3)
@pytest.mark.filterwarnings("error:.*(no effect here|not loaded)")
@pytest.mark.parametrize("name", SMALL)
def test_small_models_give_the_logits_and_gradients_of_transformers(mesh, shared_path, name):
    theirs, batch = save_small(name, shared_path, mesh.world), inputs(name)
    training = with_targets(batch)
    logits, loss = their_backward(theirs, training)
    for sequence_parallel in (False, True):
        ours = models.from_pretrained(shared_path, mesh=mesh, sequence_parallel=sequence_parallel)
        assert_relative(ours(**batch).logits, logits, 1e-4)
        with comm.count_host_syncs() as syncs:
            out = ours(**training)
            (out.loss_sum + out.aux_loss_sum).backward()
        assert syncs == []
        assert_relative(out.loss_sum + out.aux_loss_sum, loss, 1e-4)
        assert_their_gradients(ours, theirs)


@pytest.mark.world(4)
@pytest.mark.parametrize("name", ["bert", "flan"])
def test_pipelines_with_tensor_parallelism_give_the_gradients_of_transformers(make_mesh, shared_path, name):
    mesh = make_mesh(pp=2, tp=2)
    theirs, microbatches = (
        save_small(name, shared_path, mesh.world),
        [with_targets(inputs(name, n)) for n in (3, 1, 2)],
    )
    ours = models.from_pretrained(shared_path, mesh=mesh, schedule="zero_bubble_v", recompute="selective")
    loss = ours.pipeline().step(microbatches).loss
    assert_relative(loss, sum(their_backward(theirs, batch)[1] for batch in microbatches), 1e-4)
    assert_their_gradients(ours, theirs)


DROPPING = {"hidden_dropout": 0.2, "attention_dropout": 0.2}


def one_process_grads(config, microbatches):
    model = models.build(config, dtype=torch.float64)
    for batch in microbatches:
        out = model(**batch)
        (out.loss_sum + out.aux_loss_sum).backward()
    return pc.full_grads(model)


def numbered(name, counts):
    ids = torch.arange(sum(counts)).split(counts)
    return [with_targets(inputs(name, len(some))) | {"sample_ids": some} for some in ids]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "schedule",
    [
        *(
            pytest.param(name, marks=pytest.mark.world(2))
            for name in ("gpipe", "interleaved", "zero_bubble", "v_half")
        ),
        *(pytest.param(name, marks=pytest.mark.world(2, 3)) for name in ("1f1b", "zero_bubble_v")),
    ],
)
def test_t5_may_be_cut_anywhere_under_every_schedule(make_mesh, mesh, schedule):
    mesh, config = make_mesh(pp=mesh.world.size), replace(T5, cross_attention_bias=True, **DROPPING)
    microbatches = numbered("t5", [2, 1, 3])
    expected = one_process_grads(config, microbatches)
    stages = len(models.build(config, mesh=mesh, schedule=schedule, device="meta").stage_layers)
    for first in range(5):
        rest = [len(part) for part in torch.arange(4 - first).tensor_split(stages - 1)]
        model = models.build(
            config, mesh=mesh, dtype=torch.float64, schedule=schedule, stage_layers=[first, *rest]
        )
        model.pipeline().step(microbatches)
        assert_exact(pc.full_grads(model), expected)


@pytest.mark.parametrize(
    "recompute",
    [
        *(pytest.param(mode, marks=pytest.mark.world(2)) for mode in ("none", "full")),
        pytest.param("selective", marks=pytest.mark.world(2, 4)),
    ],
)
@pytest.mark.parametrize(
    "config",
    [BERT, replace(BERT, post_norm=False), replace(T5, cross_attention_bias=True)],
    ids=["bert", "pre-bert", "t5"],
)
def test_dropout_and_recompute_match_one_process(make_mesh, config, recompute):
    mesh, (batch,) = make_mesh(tp=2), numbered("t5" if isinstance(config, models.T5Config) else "bert", [3])

    def build(layout):
        mode = recompute if layout is mesh else "none"
        return models.build(replace(config, **DROPPING), mesh=layout, dtype=torch.float64, recompute=mode)

    testing.assert_matches_single_process(build, batch, mesh=mesh)


@pytest.mark.world(1, 2)
def test_packed_documents_equal_the_documents_alone(mesh):
    t5, bert = (
        models.build(c, mesh=mesh, dtype=torch.float64)
        for c in (replace(T5, cross_attention_bias=True), BERT)
    )
    randomize(t5), randomize(bert)
    source, target = torch.randint(37, (2, 9)), torch.randint(37, (2, 6))
    bounds, decoder_bounds = [0, 3, 6, 9, 11, 18], [0, 1, 2, 6, 10, 12]
    sources, targets = (
        source.flatten().tensor_split(bounds[1:-1]),
        target.flatten().tensor_split(decoder_bounds[1:-1]),
    )
    packed = t5(source, decoder_input_ids=target, cu_seqlens=bounds, decoder_cu_seqlens=decoder_bounds).logits
    alone = [t5(s[None], decoder_input_ids=t[None]).logits[0] for s, t in zip(sources, targets, strict=True)]
    assert_exact(packed.flatten(0, 1), torch.cat(alone))
    packed, alone = bert(source, cu_seqlens=bounds), [bert(s[None]) for s in sources]
    assert_exact(packed.logits.flatten(0, 1), torch.cat([out.logits[0] for out in alone]))
    assert_exact(packed.pair_logits, torch.cat([out.pair_logits for out in alone]))


def test_the_cross_attention_bias_is_added_to_the_scores_by_distance():
    model = models.build(replace(T5, cross_attention_bias=True, decoder_layers=1), dtype=torch.float64)
    with torch.no_grad():
        model.cross_bias.weight.fill_(-1e4)[0] = 0  # Only the key at the query's own position is left.
    seen, cross = {}, model.decoder["0"].cross_attention
    cross.kv.register_forward_hook(lambda _, args, out: seen.update(values=out.chunk(2, -1)[1]))
    cross.out.register_forward_hook(lambda _, args, out: seen.update(attended=args[0]))
    model(torch.randint(37, (1, 6)), decoder_input_ids=torch.randint(37, (1, 4)))
    assert_exact(seen["attended"], seen["values"][:4])


@pytest.mark.world(1, 2)
def test_a_bert_layer_keeps_less_than_the_published_34_bytes(mesh):
    config = replace(BERT, hidden=128, heads=4, ffn_hidden=512, layers=1, **DROPPING)
    layer = models.build(config, mesh=mesh, dtype=torch.bfloat16, recompute="selective").layers["0"]
    x = torch.randn(256 // mesh.tp.size, 128, dtype=torch.bfloat16, requires_grad=True)
    with saved_bytes(layer) as saved:
        out = layer(
            x, Sequences("thd", shape=(2, 128), padding_mask=torch.ones(2, 128), sample_ids=torch.arange(2))
        )
    assert out.requires_grad
    assert 20 < sum(saved.values()) / x.numel() <= 23


def test_the_gradients_of_small_tables_keep_their_precision_in_bf16():
    # Every token adds to the row of its type, and a 16-bit sum stops growing after a few hundred.
    ids, grads = torch.randint(37, (64, 16)), []
    for dtype in (torch.bfloat16, torch.float64):
        model = models.build(replace(BERT, layers=1), dtype=dtype)
        model(ids, targets=torch.ones_like(ids)).loss_sum.backward()
        grads.append(model.token_types.weight.grad.double())
    assert_relative(*grads, 2e-2)


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("autocast", [False, True])
def test_t5_in_fp16_survives_activations_past_its_largest_number(mesh, autocast):
    config, batch = (
        replace(T5, gated=True, activation="gelu_tanh", hidden_dropout=0.1),
        numbered("t5", [3])[0],
    )
    weights = pc.full_state_dict(models.build(config))
    weights = {
        name: (w * 1e5 if "mlp.down" in name else w).clamp(-6e4, 6e4).half() for name, w in weights.items()
    }
    exact = models.build(config, dtype=torch.float64)
    half = models.build(config, mesh=mesh, dtype=None if autocast else torch.float16, recompute="selective")
    peaks, losses = [], []
    exact.encoder["0"].mlp.register_forward_hook(lambda _, args, out: peaks.append(out.abs().max()))
    for model in (exact, half):
        pc.load_full_state_dict(model, weights)
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            losses.append(model(**batch).loss_sum)
        (losses[-1] * 16).backward()
    assert peaks[0] > torch.finfo(torch.float16).max
    assert_relative(losses[1], losses[0], 2e-3)
    assert_relative(*(pc.full_grads(model)["encoder.0.mlp.up.weight"] for model in (half, exact)), 2e-2)


def test_folders_load_as_they_are_found(tmp_path):
    batch = inputs("bert")
    bare = save_small("bert", tmp_path, kind="BertModel")
    old = {"embeddings.position_ids": torch.arange(16)[None]}
    edit_weights(
        tmp_path, lambda w: {k.replace("Norm.weight", "Norm.gamma"): v.double() for k, v in w.items()} | old
    )
    out, expected = models.from_pretrained(tmp_path)(**batch), bare(**batch)
    assert out.logits is None
    assert_relative(out.hidden_states, expected.last_hidden_state, 1e-4)
    assert_relative(out.pooled, expected.pooler_output, 1e-4)

    masked = save_small("bert", tmp_path, kind="BertForMaskedLM")
    edit_weights(tmp_path, lambda weights: {key: tensor.half() for key, tensor in weights.items()})
    assert_relative(
        models.from_pretrained(tmp_path)(**batch).logits,
        copy.deepcopy(masked).half().float()(**batch).logits,
        1e-4,
    )

    for name, kind in (("bert", "BertForSequenceClassification"), ("t5", "T5ForSequenceClassification")):
        save_small(name, tmp_path, kind=kind)
        with pytest.warns(UserWarning, match="not loaded: classifi"):
            models.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["bert", "flan"])
def test_the_vocabulary_can_grow(tmp_path, name):
    save_small(name, tmp_path)
    batch = inputs(name)
    grown = models.from_pretrained(tmp_path, vocab_size=41)(**batch).logits
    assert grown.shape[-1] == 41
    assert_relative(grown[..., :37], models.from_pretrained(tmp_path)(**batch).logits, 1e-5)


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        (T5, {}, "needs decoder_input_ids"),
        (T5, {"decoder_input_ids": torch.ones(2, 2).long()}, "1 rows"),
        (T5, {"decoder_input_ids": torch.ones(1, 2).long(), "cu_seqlens": [0, 1, 2]}, "pairs sequences"),
        (BERT, {"token_type_ids": torch.tensor([[0, 2]])}, "token_type_ids holds 2"),
        (BERT, {"pair_targets": torch.tensor([2])}, "holds 2"),
        (replace(BERT, pair_head=False), {"pair_targets": torch.tensor([1])}, "pair_head=True"),
        (replace(BERT, mlm_head=False), {"targets": torch.tensor([[1, 1]])}, "mlm_head=True"),
    ],
)
def test_bad_inputs_are_refused(config, arguments, message):
    with pytest.raises(pc.InputError, match=message):
        models.build(config)(torch.ones(1, 2).long(), **arguments)
