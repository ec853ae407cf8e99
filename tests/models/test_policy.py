"""Hidden states, input embeddings and value heads, against plain torch at every layout."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parallel_core as pc
from parallel_core import data_parallel, models
from parallel_core import dist_checkpointing as ckpt
from tests.conftest import WORLD
from tests.harness import reference
from tests.harness.compare import assert_exact, randomize
from tests.harness.configs import BERT, GPT2, LLAMA, T5
from tests.models.test_pipeline import build

CRITIC = replace(GPT2, value_outputs=2)
REWARD = replace(LLAMA, value_outputs=1, lm_head=False, pad_id=0)
IDS, TARGETS = torch.randint(1, 37, (2, 3, 5), generator=torch.Generator().manual_seed(0))
PIXELS = torch.randn(3, 2, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
# The same documents in two forms, with the place of each one's last token.
PADDED = {"attention_mask": torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 1, 1, 1, 0]])}, [4, 6, 13]
PACKED = {"cu_seqlens": [0, 2, 5, 10, 11, 15]}, [1, 4, 9, 10, 14]
LAYOUTS = [
    pytest.param({}, {}, marks=pytest.mark.world(1), id="one"),
    pytest.param({"tp": 2}, {}, marks=pytest.mark.world(2), id="tp"),
    pytest.param({"tp": 2}, {"sequence_parallel": False}, marks=pytest.mark.world(2), id="tp-whole"),
    pytest.param({"cp": 2}, {}, marks=pytest.mark.world(2), id="cp"),
    pytest.param({"pp": 2}, {"schedule": "zero_bubble"}, marks=pytest.mark.world(2), id="pp"),
    pytest.param({"tp": 2, "cp": 2}, {}, marks=pytest.mark.world(4), id="tp-cp"),
]


class Vision(nn.Module):
    """Puts two image tokens in each row."""

    def __init__(self, hidden):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(-1, 1, 4 * hidden, dtype=torch.float64).view(4, hidden))

    def forward(self, text, microbatch):
        return torch.cat([text[:, :1], microbatch["pixels"] @ self.weight, text[:, 3:]], 1)


def plain_output(weights, config, embeds, masks, last):
    documents = torch.arange(3)[:, None].expand(3, 5)
    positions = torch.arange(5).expand(3, 5)
    if bounds := masks.get("cu_seqlens"):
        documents = torch.bucketize(torch.arange(15), torch.tensor(bounds), right=True).view(3, 5) - 1
        positions = torch.arange(15).view(3, 5) - torch.tensor(bounds)[documents]
    allowed = (documents[:, :, None] == documents[:, None]).tril()
    allowed &= masks.get("attention_mask", torch.ones(3, 5)).bool()[:, None]
    # With the embeddings as the table and the identity as the head, the reference's logits are its hidden states.
    table = {"embedding.weight": embeds.flatten(0, 1), "head.weight": torch.eye(config.hidden).double()}
    places = torch.arange(15).view(3, 5)
    hidden = reference.decoder(weights | table, config, places, positions=positions, allowed=allowed[:, None])
    values = hidden @ weights["value_head.weight"].T
    log_probs = -F.cross_entropy((hidden @ weights["embedding.weight"].T).mT, TARGETS, reduction="none")
    return models.ModelOutput(
        hidden_states=hidden, values=values, scores=values.flatten(0, 1)[last], log_probs=log_probs
    )


def loss_fn(output, microbatch):
    """It is no sum over tokens, so each rank needs the whole of every output."""
    real = microbatch.get("attention_mask", torch.ones(3, 5))
    parts = (output.hidden_states.sin().sum(-1), output.values.prod(-1), output.log_probs)
    return sum((part * real).sum(1).square().mean() for part in parts) + output.scores.logsumexp(0).sum()


@pytest.mark.parametrize(("sizes", "options"), LAYOUTS)
@pytest.mark.parametrize(("masks", "last"), [PADDED, PACKED], ids=["padded", "packed"])
def test_an_encoder_and_both_heads_train_as_in_plain_torch(make_mesh, sizes, options, masks, last):
    mesh, plain, vision = make_mesh(**sizes), Vision(15), Vision(15)
    model = build(CRITIC, mesh, **options)
    weights = randomize(model)
    call = {"targets": TARGETS, "log_probs": True, "hidden_states": True, "return_values": True, **masks}
    item = {"input_ids": IDS, "pixels": PIXELS, **call}
    expected = plain_output(weights, CRITIC, plain(weights["embedding.weight"][IDS], item), masks, last)
    loss_fn(expected, item).backward()
    grads = {name: weight.grad for name, weight in weights.items()} | {
        "input_encoder.weight": plain.weight.grad
    }

    pipeline = model.pipeline(loss_fn, encoder=vision)
    pipeline.step([item, item], scale=0.5)
    assert_exact(pc.full_grads(pipeline, mesh=mesh), grads)
    (output,) = model.pipeline(encoder=vision).evaluate([item])
    assert_exact([output.scores, loss_fn(output, item)], [expected.scores, loss_fn(expected, item)])
    if mesh.pp.size == 1:
        pipeline.zero_grad()
        loss_fn(model(inputs_embeds=vision(model.embed(IDS), item), **call), item).backward()
        assert_exact(pc.full_grads(pipeline, mesh=mesh), grads)


@pytest.mark.world(1, 2)
def test_a_reward_model_and_its_encoder_are_stepped_and_saved_through_a_pipeline(make_mesh, shared_path):
    def trained(mesh):
        pipeline = build(REWARD, mesh).pipeline(lambda out, _: out.scores.exp().sum(), encoder=Vision(14))
        optimizer = data_parallel.DistributedOptimizer(pipeline, torch.optim.SGD, mesh=mesh, lr=0.5)
        with optimizer.last_backward():
            pipeline.step([{"input_ids": IDS, "pixels": PIXELS}] * 2)
        optimizer.step()
        return pipeline

    mesh = make_mesh(pp=WORLD)
    pipeline, expected = trained(mesh), pc.full_state_dict(trained(pc.Mesh.single()))
    assert not torch.equal(expected["input_encoder.weight"], Vision(14).weight)
    ckpt.save(shared_path / "both", {"model": pipeline}, mesh=mesh)
    loaded = build(REWARD, mesh).pipeline(encoder=Vision(14))
    ckpt.load(shared_path / "both", {"model": loaded}, mesh=mesh)
    assert_exact(pc.full_state_dict(loaded), expected)
    with pytest.raises(pc.ConfigError, match="would be left out"):
        models.save_pretrained(pipeline, shared_path / "export")

    ckpt.save(shared_path / "model", {"model": pipeline.stages[str(mesh.pp.rank)].model}, mesh=mesh)
    del expected["input_encoder.weight"]
    rebuilt = models.from_checkpoint(shared_path / "model", mesh=make_mesh(tp=mesh.pp.size))
    assert rebuilt.config == REWARD
    assert_exact(pc.full_state_dict(rebuilt), expected)


@pytest.mark.world(2)
def test_weights_that_a_loss_uses_on_whole_outputs_are_right_or_refused(make_mesh):
    mesh = make_mesh(cp=2)

    def parts(mesh):
        head = nn.Linear(14, 1, dtype=torch.float64)
        pc.initialize(head, seed=1)
        return nn.ModuleDict({"policy": build(LLAMA, mesh), "critic": build(REWARD, mesh), "head": head})

    def loss_of(each, output):
        hidden = output.hidden_states
        return (
            each.head(hidden).sum(1) * each.critic(IDS).scores + (hidden @ each.policy.head.weight.T).sum()
        ).sum()

    alone, split = parts(None), parts(mesh)
    loss_of(alone, alone.policy(IDS, hidden_states=True)).backward()
    split.policy.pipeline(lambda out, _: loss_of(split, out)).step(
        [{"input_ids": IDS, "hidden_states": True}]
    )
    assert_exact(pc.full_grads(split, mesh=mesh), pc.full_grads(alone))

    def hidden():
        return split.policy(IDS, hidden_states=True).hidden_states

    split.head(hidden()).sum().backward()  # Nothing sums this head's gradient over cp, so it is right.
    with split.policy.norm.register_forward_hook(lambda _module, _args, out: seen.append(out)):
        seen = []
        (hidden().sum() + seen[0].sum() + split.policy(IDS, targets=TARGETS).loss_sum).backward()
    with pytest.raises(pc.LayoutError, match=r"uses head\.weight outside the model"):
        (hidden() @ split.policy.head.weight.T).sum().backward()
    loss, engine = hidden().sum(), torch.autograd.Variable._execution_engine  # megatron-core calls it so.
    with pytest.raises(pc.LayoutError, match="did not begin in"):
        engine.run_backward((loss,), (torch.ones_like(loss),), False, False, (), True, True)
    with pytest.raises(pc.LayoutError, match="only a part of its gradient"):
        split.policy(inputs_embeds=hidden().tanh())
    optimizer = data_parallel.DistributedOptimizer(split, torch.optim.SGD, mesh=mesh, lr=0.1)
    with pytest.raises(pc.LayoutError, match="would count 2 times"):
        split.head(hidden()).sum().backward()
    split.policy.requires_grad_(False)
    with pytest.raises(pc.LayoutError, match="would count 2 times"):
        split.head(hidden()).sum().backward()
    optimizer.zero_grad()


@pytest.mark.world(2)
def test_an_encoder_and_a_head_under_full_sharding_are_right_or_refused(make_mesh):
    class Probed(nn.Module):
        def __init__(self):
            super().__init__()
            self.policy, self.head = build(GPT2, mesh), nn.Linear(15, 1, dtype=torch.float64)

        def forward(self):
            return self.head(self.policy(IDS, hidden_states=True).hidden_states).sum()

    mesh, item = make_mesh(cp=2), {"input_ids": IDS, "targets": TARGETS, "pixels": PIXELS}
    model, encoder = data_parallel.fully_shard(build(GPT2, mesh), mesh=mesh), Vision(15)
    with pytest.raises(pc.ConfigError, match="only while the model runs"):
        model.embed(IDS)
    with pytest.raises(pc.ConfigError, match="on the encoder too"):
        model.pipeline(encoder=encoder).step([item])
    alone = build(GPT2).pipeline(encoder=Vision(15))
    sharded = model.pipeline(encoder=data_parallel.fully_shard(encoder, mesh=mesh))
    for pipeline in (alone, sharded):
        pipeline.step([item, item])
    assert_exact(pc.full_grads(sharded), pc.full_grads(alone))
    probed = Probed()
    with pytest.raises(pc.LayoutError, match=r"uses head\.\w+ outside the model"):
        data_parallel.fully_shard(probed, mesh=mesh)().backward()


@pytest.mark.world(1, 2)
@pytest.mark.parametrize(
    "config", [BERT, T5, replace(LLAMA, embedding_scale=3.0, mtp_layers=1)], ids=["bert", "t5", "mtp"]
)
def test_embeddings_stand_for_their_ids(mesh, config):
    call = {"targets": TARGETS, "hidden_states": True} | ({"decoder_input_ids": IDS} if config is T5 else {})
    alone, model = build(config), build(config, mesh)
    ids = None if config in (BERT, T5) else IDS
    outputs = alone(IDS, **call), model(ids, inputs_embeds=model.embed(IDS), **call)
    for output in outputs:
        (output.loss_sum + output.aux_loss_sum + output.hidden_states.sin().sum()).backward()
    assert_exact(outputs[1].hidden_states, outputs[0].hidden_states)
    assert_exact(pc.full_grads(model), pc.full_grads(alone))


def test_scores_skip_the_pad_token_and_are_0_for_an_empty_row():
    output = build(REWARD)(torch.tensor([[4, 5, 0], [0, 0, 0], [0, 4, 5]]))
    assert output.logits is None
    assert output.scores.flatten().tolist() == [output.values[0, 1, 0], 0, output.values[2, 2, 0]]
    assert models.build(REWARD, dtype=torch.bfloat16)(IDS).scores.dtype == torch.float32


@pytest.mark.parametrize(
    ("config", "call", "message"),
    [
        (LLAMA, {"input_ids": IDS, "return_values": True}, "value_outputs=1"),
        (REWARD, {"input_ids": IDS, "targets": IDS}, "lm_head=False"),
        (LLAMA, {"inputs_embeds": torch.ones(3, 5, 13)}, r"\[batch, seq, 14\]"),
        (LLAMA, {"input_ids": IDS, "inputs_embeds": torch.ones(3, 4, 14)}, "of any input_ids"),
        (
            replace(LLAMA, mtp_layers=1),
            {"inputs_embeds": torch.ones(3, 5, 14), "targets": IDS},
            "Pass input_ids",
        ),
    ],
)
def test_a_call_that_the_model_cannot_serve_is_refused(config, call, message):
    with pytest.raises(pc.InputError, match=message):
        build(config)(**call)
