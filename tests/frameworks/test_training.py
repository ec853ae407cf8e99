"""Under Fabric, accelerate and transformers' Trainer, a habit gives one process's result or is refused."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt
from parallel_core import models
from parallel_core import tensor_parallel as tp
from parallel_core.data_parallel import DistributedOptimizer
from tests.harness.compare import assert_exact
from tests.harness.configs import LLAMA

pytestmark = pytest.mark.world(2)
IDS = torch.randint(37, (2, 4, 7), generator=torch.Generator().manual_seed(0))


def loss_of(model, ids, count):
    return model(ids[:, :-1], targets=ids[:, 1:]).loss_sum / count


def pair(group):
    return nn.Sequential(tp.ColumnParallelLinear(4, 6, group=group), tp.RowParallelLinear(6, 4, group=group))


@pytest.mark.parametrize("name", ["with_fabric", "with_accelerate"])
def test_an_example_trains_saves_and_resumes_as_one_process_does(
    name, example, forget_accelerate, shared_path
):
    script = example(name)
    for steps, size in ((2, 2), (3, 2), (4, 1)):
        forget_accelerate()
        script.main(["--out", str(shared_path), "--steps", str(steps), "--tp", str(size)])

    model, loaded = (models.build(script.CONFIG) for _ in range(2))
    optimizer, moments = (torch.optim.AdamW(each.parameters(), lr=3e-3) for each in (model, loaded))
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=10)
    rows = torch.tensor(list(script.read_text(None).encode()[:2000])).unfold(0, 33, 32)
    for ids in rows[:32].chunk(4):
        loss_of(model, ids, 256).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
    assert ckpt.load(ckpt.latest(shared_path), {"model": loaded, "optimizer": moments}, mesh=None) == {
        "step": 4
    }
    torch.testing.assert_close(
        loaded.state_dict(), model.state_dict(), rtol=0, atol=1e-4
    )  # A step moves 1e-3.
    # Adam hides a wrong factor in the gradients, but its first moment does not.
    torch.testing.assert_close(
        moments.state_dict()["state"], optimizer.state_dict()["state"], rtol=1e-3, atol=1e-6
    )


@pytest.fixture(params=["fabric", "accelerate"])
def set_up(request):
    """The call that each framework's tutorial begins with."""
    if request.param == "fabric":
        return request.getfixturevalue("make_fabric")("ddp").setup
    return request.getfixturevalue("make_accelerator")().prepare


@pytest.mark.parametrize("kind", ["layers", "tp", "pp"])
def test_ddp_over_different_shards_is_refused_before_it_overwrites_them(kind, set_up, make_mesh):
    model = pair(make_mesh(tp=2).tp) if kind == "layers" else models.build(LLAMA, mesh=make_mesh(**{kind: 2}))
    before = [parameter.clone() for parameter in model.parameters()]
    with pytest.raises(pc.LayoutError, match=r"ranks 0 and 1 for copies.*evaluation_mode=True"):
        set_up(model, torch.optim.SGD(model.parameters()))
    assert_exact(list(model.parameters()), before)


def test_ddp_is_refused_beside_a_distributed_optimizer_in_either_order(set_up, make_mesh):
    mesh, model = make_mesh(), nn.Linear(2, 2)
    optimizer = DistributedOptimizer(model, torch.optim.SGD, mesh=mesh)
    with pytest.raises(pc.ConfigError, match="DDP would average it as well"):
        set_up(model, optimizer)
    optimizer.close()
    with pytest.raises(pc.ConfigError, match="DDP"):
        DistributedOptimizer(set_up(model), torch.optim.SGD, mesh=mesh)


def test_their_ddp_serves_a_model_that_is_whole_on_each_rank(set_up, make_mesh):
    mesh = make_mesh()
    model, alone = (models.build(LLAMA, mesh=each) for each in (mesh, None))
    wrapped, _ = set_up(model, torch.optim.SGD(model.parameters()))
    loss_of(wrapped, IDS[0].chunk(2)[mesh.dp.rank], 12).backward()
    loss_of(alone, IDS[0], 24).backward()
    torch.testing.assert_close(pc.full_grads(wrapped), pc.full_grads(alone))


def test_ddp_may_span_shards_that_it_is_told_to_ignore(mesh):
    model = nn.Sequential(nn.Linear(4, 4), pair(mesh.tp))
    ignored = [name for name, _ in model.named_parameters() if name.startswith("1.")]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    before = model[1][0].weight.clone()
    assert torch.equal(DistributedDataParallel(model).module[1][0].weight, before)


def stock_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=37, num_hidden_layers=1, **sizes))


def train_with_trainer(model, optimizer, folder, *, batch_size):
    from transformers import Trainer, TrainingArguments

    quiet = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    options = {"use_cpu": True, "max_steps": 1, "per_device_train_batch_size": batch_size, **quiet}
    samples = [{"input_ids": row, "labels": row} for row in IDS[0]]
    Trainer(
        model, TrainingArguments(folder, **options), train_dataset=samples, optimizers=(optimizer, None)
    ).train()


def test_trainer_is_refused_where_it_would_double_the_update_or_overwrite_shards(
    example, make_mesh, tmp_path
):
    model = stock_llama()
    optimizer = DistributedOptimizer(model, torch.optim.SGD, mesh=make_mesh(), lr=1.0)
    with pytest.raises(pc.ConfigError, match="in place of Trainer"):
        train_with_trainer(model, optimizer, tmp_path, batch_size=2)

    model = stock_llama()
    example("llama").parallelize(model, make_mesh(tp=2).tp)
    with pytest.raises(pc.LayoutError, match="in place of Trainer"):
        train_with_trainer(model, None, tmp_path, batch_size=2)


@pytest.mark.world(1, 2)
def test_trainer_gives_the_stock_update_with_whole_layers(example, make_mesh, tmp_path):
    """In one process it has no DDP, and so it takes a DistributedOptimizer too."""
    model, stock, mesh = stock_llama(), stock_llama(), make_mesh()
    example("llama").parallelize(model, mesh.tp)
    if mesh.dp.size == 1:
        optimizer = DistributedOptimizer(model, torch.optim.SGD, mesh=mesh, lr=1.0)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    train_with_trainer(model, optimizer, tmp_path, batch_size=4 // mesh.dp.size)
    stock(IDS[0], labels=IDS[0]).loss.backward()
    nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
    torch.optim.SGD(stock.parameters(), lr=1.0).step()
    torch.testing.assert_close(pc.full_state_dict(model), dict(stock.state_dict()))
