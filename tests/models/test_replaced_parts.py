"""Modules that know of no group, in every place of a model."""

import io
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import parallel_core as pc
from parallel_core import comm, models, testing
from parallel_core import tensor_parallel as tp
from parallel_core.data_parallel import DistributedOptimizer
from parallel_core.transformer import MLP, Attention, Block, Sequences
from tests.harness.compare import assert_exact
from tests.harness.configs import BERT, GPT2, LLAMA, QWEN, T5

IDS = torch.randint(37, (3, 5), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": IDS, "targets": IDS.roll(1)}
MOE = replace(QWEN, moe=models.MoEConfig(num_experts=4, top_k=2))
both_ways = pytest.mark.parametrize("split", [True, False], ids=["split tokens", "whole tokens"])


@pytest.fixture(autouse=True)
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class Gated(nn.Module):
    """Scales the input and the output of what it wraps."""

    def __init__(self, inner, before=(), after=()):
        super().__init__()
        self.before, self.after = nn.Parameter(1 + torch.rand(before)), nn.Parameter(1 + torch.rand(after))
        self.inner = inner

    def forward(self, x, *args, **kwargs):
        out = self.inner(x * self.before, *args, **kwargs)
        return out * self.after if torch.is_tensor(out) else out._replace(output=out.output * self.after)


class Gathering(nn.Module):
    """Its linear has all the tokens, and so its whole gradient. `gain` has only this rank's."""

    def __init__(self, hidden, group):
        super().__init__()
        self.group, self.linear, self.gain = (
            group,
            nn.Linear(hidden, hidden),
            nn.Parameter(torch.rand(hidden)),
        )

    def forward(self, x):
        return self.gain * tp.scatter_tokens(self.linear(tp.gather_tokens(x, self.group)), self.group)


def plain_mlp(hidden):
    return nn.Sequential(nn.Linear(hidden, 9), nn.Tanh(), nn.Linear(9, hidden))


def decoder_parts(model, group):
    first, second = model.layers.values()
    model.norm, first.attention_norm, first.mlp_norm = nn.LayerNorm(14), nn.RMSNorm(14), Gathering(14, group)
    first.attention.q_norm, first.attention.k_norm = (
        nn.LayerNorm(6),
        tp.SequenceParallelRMSNorm(6, group=None),
    )
    first.attention.qkv, first.attention.out = (
        Gated(first.attention.qkv, 14),
        Gated(first.attention.out, (), 14),
    )
    first.mlp, second.mlp = plain_mlp(14), Gated(second.mlp, 14, 14)
    second.attention, second.mlp_norm = (
        Gated(second.attention, 14, 14),
        tp.SequenceParallelRMSNorm(14, group=None),
    )
    model.layers["1"], model.head = Gated(second, 14, 14), Gated(model.head, 14)
    model.steering = nn.Parameter(torch.rand(14))
    model.embedding.register_forward_hook(lambda module, args, out: out + model.steering)


def gpt2_parts(model, group):
    model.embedding, model.positions = nn.Embedding(37, 15), nn.Embedding(16, 15)
    model.layers["0"].mlp = MLP(15, 7, group=None)


def bert_parts(model, group):
    model.token_types, model.embedding_norm = nn.Embedding(2, 15), nn.LayerNorm(15)
    model.pooler, model.transform, model.head = nn.Linear(15, 15), nn.Linear(15, 15), nn.Linear(15, 37)
    model.layers["0"].mlp_norm = nn.LayerNorm(15)


def t5_parts(model, group):
    model.encoder_norm, model.decoder_norm, model.embedding = (
        nn.RMSNorm(14),
        nn.RMSNorm(14),
        nn.Embedding(37, 14),
    )
    model.decoder["0"].cross_attention_norm, model.encoder["1"].mlp = nn.LayerNorm(14), plain_mlp(14)


CASES = {
    "decoder": (QWEN, decoder_parts, BATCH, {}),
    "logits, selective": (QWEN, decoder_parts, {"input_ids": IDS}, {"recompute": "selective"}),
    "experts, recomputed": (MOE, decoder_parts, BATCH, {"recompute": "full"}),
    "tied": (GPT2, gpt2_parts, BATCH, {}),
    "bert": (replace(BERT, pooler=True, pair_head=True, mlm_head=True), bert_parts, BATCH, {}),
    "t5": (T5, t5_parts, BATCH | {"decoder_input_ids": IDS.flip(1)}, {}),
}


@pytest.mark.world(2)
@both_ways
@pytest.mark.parametrize("case", CASES)
def test_plain_modules_get_the_gradients_of_one_process(make_mesh, case, split):
    config, change, batch, options = CASES[case]

    def build(layout):
        model = models.build(config, mesh=layout, sequence_parallel=split, **options)
        change(model, layout.tp if split else None)
        return model

    mesh = make_mesh(tp=2, expert_tp=2 if config is MOE else 1)
    testing.assert_matches_single_process(build, batch, mesh=mesh)


@pytest.mark.world(2)
@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_a_norm_for_split_tokens_is_right_among_whole_ones(make_mesh, recompute):
    def build(layout):
        model = models.build(QWEN, mesh=layout, sequence_parallel=False, recompute=recompute)
        first, second = model.layers.values()
        model.norm = tp.SequenceParallelRMSNorm(14, group=layout.tp)
        first.mlp_norm = tp.SequenceParallelLayerNorm(14, group=layout.tp)
        second.attention_norm = nn.Sequential(tp.SequenceParallel(nn.LayerNorm(14), group=layout.tp))
        return model

    mesh, grads = make_mesh(tp=2), []
    for layout in (pc.Mesh.single(), mesh):
        model = build(layout)
        optimizer = DistributedOptimizer(model, torch.optim.SGD, mesh=layout)
        model(**BATCH).loss_sum.backward()
        grads.append(pc.full_grads(model, mesh=layout))
        optimizer.close()
    assert_exact(grads[1], grads[0])
    testing.assert_matches_single_process(build, BATCH, mesh=mesh)


@pytest.mark.world(2)
def test_a_norm_for_split_tokens_is_refused_before_a_linear_for_whole_ones(make_mesh):
    group, x = make_mesh(tp=2).tp, torch.rand(4, 6)
    linear = tp.ColumnParallelLinear(6, 8, group=group)
    for norm in (
        tp.SequenceParallelRMSNorm(6, group=group),
        tp.SequenceParallel(nn.LayerNorm(6), group=group),
    ):
        with pytest.raises(pc.LayoutError, match=r"2 times too much.*group=None"):
            linear(norm(x).view(2, 2, 6))
    assert linear(tp.gather_tokens(norm(x), group)).shape == (8, 4)


@pytest.mark.world(2)
@pytest.mark.parametrize("how", ["distributed", "plain", "put in later", "compiled blocks", "fsdp"])
def test_a_plain_norm_trains_as_in_one_process(mesh, how):
    def train(layout):
        model = models.build(LLAMA, mesh=layout)
        model.norm, block = nn.LayerNorm(14), model.layers["0"]
        if how != "put in later":
            block.mlp_norm = nn.LayerNorm(14)
        if layout is mesh and how == "compiled blocks":
            for layer in model.layers.values():
                layer.compile(backend="aot_eager")
        if layout is mesh and how == "fsdp":
            alone, _ = torch.distributed.new_subgroups(1)
            for part in (*model.layers.values(), model):
                fully_shard(part, mesh=DeviceMesh.from_group(alone, "cpu"))
        if layout is mesh and how in ("distributed", "put in later"):
            optimizer = DistributedOptimizer(model, torch.optim.SGD, mesh=mesh, lr=0.1)
        else:
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(2):
            optimizer.zero_grad()
            if step and how == "put in later":
                block.mlp_norm = nn.LayerNorm(14)
            model(**BATCH).loss_sum.backward()
            if not step:
                optimizer.step()
        return pc.full_grads(model)

    assert_exact(train(mesh), train(None))


@pytest.mark.world(4)
def test_plain_norms_in_a_pipeline_with_several_chunks(make_mesh):
    def build(layout):
        options = {"schedule": "zero_bubble_v", "stage_layers": [1, 0, 1, 0]} if layout.pp.size > 1 else {}
        model = models.build(GPT2, mesh=layout, **options)
        for name, plain in (("norm", nn.LayerNorm(15)), ("positions", nn.Embedding(16, 15))):
            if getattr(model, name) is not None:
                setattr(model, name, plain)
        for layer in model.layers.values():
            layer.mlp_norm = nn.LayerNorm(15)
        return model

    testing.assert_matches_single_process(build, [BATCH, BATCH], mesh=make_mesh(tp=2, pp=2))


def block_of(group, split=True):
    options = {"group": group, "sequence_parallel": split}
    block = Block(Attention(8, 2, **options), MLP(8, 6, **options))
    pc.initialize(block, seed=0)
    return block


@pytest.mark.world(2)
def test_a_parameter_that_one_rank_or_none_uses(mesh):
    class Rare(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(8))

        def forward(self, x):
            return x + self.used if mesh.tp.rank == 0 else x

    block = block_of(mesh.tp)
    block.mlp = Rare()
    with comm.trace() as trace:
        block(torch.rand(3, 8), Sequences("thd")).sum().backward()
    assert torch.equal(block.mlp.used.grad, torch.full((8,), 3.0))
    assert block.mlp.unused.grad is None
    assert trace.count("all_reduce") == 3  # One for each norm, and one for all that is undeclared.


@pytest.mark.world(2)
def test_what_can_not_be_made_right_is_refused(mesh):
    class Reentrant(nn.Linear):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=True)

    class Twice(Gathering):
        def forward(self, x):
            return self.linear(super().forward(x))

    for name, part, message in [
        ("mlp_norm", nn.BatchNorm1d(8), "mixes tokens"),
        ("mlp.up", Gated(block_of(mesh.tp).mlp.up, (), 3), r"Block\.mlp\.up\.after .* a copy or a shard"),
        ("mlp", Reentrant(8, 8), "reentrant checkpoint"),
        ("mlp", torch.compile(Gathering(8, mesh.tp), backend="aot_eager"), "runs compiled"),
        ("mlp", Twice(8, mesh.tp), "both on whole tensors and on split ones"),
        ("mlp", MLP(8, 6, group=mesh.tp), "sequence_parallel=True. Give the same"),
        ("attention", nn.MultiheadAttention(8, 2), "only this rank's share"),
    ]:
        block = block_of(mesh.tp)
        with pytest.raises(pc.ParallelCoreError, match=message):  # noqa: PT012
            block.set_submodule(name, part)
            block(torch.rand(3, 8), Sequences("thd"))
    model = models.build(LLAMA, mesh=mesh)
    model.head = nn.Linear(14, 37, bias=False)
    model.head.weight = model.embedding.weight
    with pytest.raises(pc.LayoutError, match="shard it differently"):
        model(IDS)


@pytest.mark.world(2)
def test_a_mixer_put_in_later_is_refused_under_context_parallelism(make_mesh):
    model = models.build(LLAMA, mesh=make_mesh(cp=2))
    model.layers["0"].attention = Gated(model.layers["0"].attention)
    assert model(IDS).logits.shape == (3, 5, 37)
    model.layers["0"].attention = Gated(nn.GRU(14, 14))
    with pytest.raises(pc.LayoutError, match="only this rank's part of each sequence"):
        model(IDS)


HEADS = {
    "column": lambda h, n, tp_: tp.ColumnParallelLinear(h, n, group=tp_),
    "gathering column": lambda h, n, tp_: Gated(tp.ColumnParallelLinear(h, n, group=tp_, gather_output=True)),
    "column on one rank": lambda h, n, tp_: tp.ColumnParallelLinear(h, n, group=None),
    "plain": lambda h, n, tp_: nn.Linear(h, n),
    "pair": lambda h, n, tp_: nn.Sequential(
        tp.ColumnParallelLinear(h, 5, group=tp_), nn.Tanh(), tp.RowParallelLinear(5, n, group=tp_)
    ),
}


@pytest.mark.world(2)
@pytest.mark.parametrize(
    ("config", "head", "classes"),
    [(LLAMA, "column", 1), (replace(BERT, mlm_head=True), "column", 3), (T5, "column", 3)]
    + [(GPT2, head, 3) for head in HEADS],
    ids=lambda value: value if isinstance(value, str | int) else type(value).__name__,
)
def test_a_head_of_another_width_is_applied_as_it_is(mesh, config, head, classes):
    batch = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if config is T5 else {})
    targets = IDS % classes

    def build(layout):
        model = models.build(config, mesh=layout)
        model.head = HEADS[head](config.hidden, classes, layout.tp)
        return model

    def run(model, batch, layout):
        return model(**batch).logits, model(**batch, targets=targets).loss_sum

    testing.assert_matches_single_process(build, batch, mesh=mesh, run=run)
    model = build(pc.Mesh.single())
    (logits, loss), layer = run(model, batch, None), model.head
    model.head = nn.Identity()
    assert_exact(logits, layer(model(**batch).logits))
    assert_exact(loss, F.cross_entropy(logits.mT, targets, reduction="sum"))
    assert logits.shape == (3, 5, classes)


def differs_across(group, x):
    first, second = tp.gather_tokens(x.detach()[None], group)
    return not torch.equal(first, second)


@pytest.mark.world(2)
@pytest.mark.parametrize("how", ["trained", "frozen", "initialized and compiled", "split tokens"])
def test_dropout_with_no_group_follows_the_linear_before_it(mesh, how):
    torch.manual_seed(mesh.tp.rank)
    row = tp.RowParallelLinear(4, 50, group=mesh.tp, sequence_parallel=how == "split tokens")
    layers = nn.Sequential(
        row.requires_grad_(how != "frozen"), *[nn.Tanh()] * (how != "frozen"), pc.Dropout(0.5)
    )
    if how == "initialized and compiled":
        pc.initialize(layers, seed=0)
        layers.compile(backend="eager")
    first, second = (layers(torch.ones(4, 2)) == 0 for _ in range(2))
    assert differs_across(mesh.tp, first.long()) == (how == "split tokens")
    assert not torch.equal(first, second)


@pytest.mark.world(2)
def test_draws_on_whole_tokens_in_a_block_agree_or_are_refused(mesh):
    x, block = torch.rand(4, 8), block_of(mesh.tp, split=False)
    torch.manual_seed(mesh.tp.rank)
    block.mlp_dropout, block.mlp = pc.Dropout(0.5), nn.Sequential(block.mlp, pc.Dropout(0.5))
    assert not differs_across(mesh.tp, block(x, Sequences("thd")))
    block.mlp[1] = nn.Dropout(0.5)
    with pytest.raises(pc.ConfigError, match=r"Dropout drew from torch's generator"):
        block(x, Sequences("thd"))
    torch.manual_seed(0)
    assert not differs_across(mesh.tp, block(x, Sequences("thd")))


@pytest.mark.world(2)
@pytest.mark.parametrize("what", ["model", "experts", "linear"])
def test_load_state_dict_refuses_the_shards_of_another_rank(make_mesh, what):
    mesh = make_mesh(ep=2) if what == "experts" else make_mesh(tp=2)
    if what == "linear":
        module = tp.RowParallelLinear(4, 4, group=mesh.tp)
    else:
        module = models.build(MOE if what == "experts" else replace(LLAMA, vocab_size=38), mesh=mesh)
    assert module.state_dict().keys() == dict(module.named_parameters()).keys()
    torch.save(module.state_dict(), file := io.BytesIO())
    files = [None, None]
    torch.distributed.all_gather_object(files, file.getvalue())
    mine, theirs = (torch.load(io.BytesIO(files[mesh.world.rank - i]), weights_only=True) for i in (0, 1))
    with pytest.raises(pc.CheckpointError, match="another rank's shard"):
        module.load_state_dict(theirs)
    module.load_state_dict(dict(mine))
    module.load_state_dict(mine)
    assert_exact(module.state_dict(), mine)


@pytest.mark.world(2)
def test_one_ranks_shards_with_no_metadata_are_found_at_the_next_call(mesh):
    model = models.build(replace(LLAMA, vocab_size=38, kv_heads=2, ffn_hidden=24), mesh=mesh)
    files = [dict(model.state_dict())]  # As safetensors or torch's distributed checkpoints give it back.
    torch.distributed.broadcast_object_list(files)
    model.load_state_dict(files[0])
    with pytest.raises(pc.CommError, match="with the same values"):
        model(IDS)
