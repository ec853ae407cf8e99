"""Under Fabric, accelerate and transformers' Trainer, a habit gives one process's result or is refused."""

import gc
import math
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt
from parallel_core import models
from parallel_core import tensor_parallel as tp
from parallel_core._weights.ddp import wrapped_in_ddp
from parallel_core.data_parallel import DistributedOptimizer
from tests.harness.compare import assert_exact, assert_relative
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


def test_a_module_is_known_to_be_under_ddp_for_as_long_as_that_exists():
    model = nn.Sequential(nn.Linear(2, 2))
    wrapped = DistributedDataParallel(model)
    assert wrapped_in_ddp(model[0])
    del wrapped
    gc.collect()
    assert not wrapped_in_ddp(model[0])


class FabricLoop:
    """The example's set-up, with a framework's own calls under common names."""

    def __init__(self, request, mesh, precision):
        from lightning.fabric.plugins import MixedPrecision

        strategy = request.getfixturevalue("example")("with_fabric").MeshStrategy(tp=mesh.tp.size)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0) if precision == "fp16" else None
        # On a CPU, Fabric would turn "16-mixed" into bf16.
        plugin = precision and MixedPrecision(f"{precision.removeprefix('fp')}-mixed", "cpu", self.scaler)
        self.fabric = request.getfixturevalue("make_fabric")(strategy, plugins=plugin)
        self.set_up, self.backward = self.fabric.setup, self.fabric.backward

    def clip(self, model, optimizer):
        self.fabric.clip_gradients(model, optimizer, max_norm=0.1)


class AccelerateLoop:
    def __init__(self, request, mesh, precision):
        self.accelerator = request.getfixturevalue("make_accelerator")(mixed_precision=precision)
        self.backward, self.scaler = self.accelerator.backward, None
        if precision == "fp16":  # What accelerate does on a GPU.
            self.scaler = self.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
            self.accelerator.native_amp = True

    def set_up(self, model, optimizer):
        return self.accelerator.prepare_model(model, evaluation_mode=True), self.accelerator.prepare(
            optimizer
        )

    def clip(self, model, optimizer):
        self.accelerator.clip_grad_norm_(model.parameters(), 0.1)


@pytest.fixture(params=[FabricLoop, AccelerateLoop])
def make_loop(request):
    return lambda mesh, precision=None: request.param(request, mesh, precision)


@pytest.mark.parametrize(("size", "precision"), [(2, "bf16"), (2, "fp16"), (1, "fp16")])
def test_mixed_precision_gives_the_update_of_one_process(size, precision, make_loop, make_mesh):
    mesh, alone = make_mesh(tp=size), models.build(LLAMA).double()
    loop, model = make_loop(mesh, precision), models.build(LLAMA, mesh=mesh)
    before = pc.full_state_dict(model)
    model, optimizer = loop.set_up(model, DistributedOptimizer(model, torch.optim.SGD, mesh=mesh, lr=1.0))
    # With a scaler, a step comes first that overflows on rank 1 alone.
    for factor in [math.inf if mesh.world.rank else 1.0] * (precision == "fp16") + [1.0]:
        loop.backward(factor * loss_of(model, IDS[0].chunk(mesh.dp.size)[mesh.dp.rank], 24))
        optimizer.step(), optimizer.zero_grad()
    assert loop.scaler is None or loop.scaler.get_scale() == 512
    loss_of(alone, IDS[0], 24).backward()
    after, grads = pc.full_state_dict(model), pc.full_grads(alone)
    for name in grads:
        assert_relative(before[name] - after[name], grads[name], {"bf16": 0.05, "fp16": 0.005}[precision])


@pytest.mark.parametrize(("size", "sharded"), [(2, True), (1, True), (2, False)])
def test_their_clipping_is_refused(size, sharded, make_loop, make_mesh):
    mesh = make_mesh(tp=size)
    loop, model = make_loop(mesh), models.build(LLAMA, mesh=mesh)
    make = (
        partial(DistributedOptimizer, model, torch.optim.SGD, mesh=mesh)
        if sharded
        else partial(torch.optim.SGD, model.parameters())
    )
    model, optimizer = loop.set_up(model, make(lr=1.0))

    def train():
        for ids in IDS:
            loop.backward(loss_of(model, ids.chunk(mesh.dp.size)[mesh.dp.rank], 24))
            loop.clip(model, optimizer)
            optimizer.step(), optimizer.zero_grad()

    with pytest.raises(
        pc.ParallelCoreError, match="max_grad_norm" if sharded else "data_parallel.clip_grad_norm_"
    ):
        train()


def test_fabric_passes_a_new_max_grad_norm_on(make_fabric, make_mesh):
    optimizer = DistributedOptimizer(nn.Linear(2, 2), torch.optim.SGD, mesh=make_mesh())
    make_fabric("ddp").setup_optimizers(optimizer).max_grad_norm = 0.5
    assert optimizer.max_grad_norm == 0.5


def test_a_cast_by_fabric_after_the_optimizer_was_built_is_refused(example, make_fabric, mesh):
    fabric = make_fabric(example("with_fabric").MeshStrategy(tp=2), precision="bf16-true")
    model = models.build(LLAMA, mesh=mesh)
    model, optimizer = fabric.setup(model, DistributedOptimizer(model, torch.optim.SGD, mesh=mesh))
    with pytest.raises(pc.ConfigError, match="optimizer"):
        fabric.backward(loss_of(model, IDS[0], 24)), optimizer.step()


@pytest.mark.parametrize("framework", ["fabric", "accelerate"])
@pytest.mark.parametrize("kind", ["model", "layers"])
def test_their_loaders_are_refused_where_they_divide_samples_over_tp(
    framework, kind, make_fabric, make_accelerator, mesh
):
    prepare = make_fabric("ddp").setup_dataloaders if framework == "fabric" else make_accelerator().prepare
    loader = prepare(DataLoader(IDS.flatten(0, 1), batch_size=1))
    model = (
        models.build(LLAMA, mesh=mesh)
        if kind == "model"
        else nn.Sequential(nn.Embedding(37, 4), pair(mesh.tp))
    )
    optimizer = DistributedOptimizer(model, torch.optim.SGD, mesh=mesh, lr=0.1)

    def train():
        for ids in loader:
            (loss_of(model, ids, 6) if kind == "model" else model(ids).sum()).backward()
            optimizer.step()

    with pytest.raises(pc.CommError, match="samples"):
        train()


@pytest.mark.parametrize("kind", ["layers", "stages", "optimizer"])
def test_their_saves_are_refused_where_they_would_lose_other_ranks_parts(
    kind, make_fabric, make_accelerator, make_mesh, shared_path
):
    accelerator, fabric = make_accelerator(), make_fabric("ddp")
    if kind == "optimizer":
        part = accelerator.prepare(
            DistributedOptimizer(nn.Linear(2, 2), torch.optim.AdamW, mesh=make_mesh())
        ).optimizer
    else:
        part = pair(make_mesh(tp=2).tp) if kind == "layers" else models.build(LLAMA, mesh=make_mesh(pp=2))
        accelerator.prepare_model(part, evaluation_mode=True)
    with pytest.raises(pc.CheckpointError, match=r"fabric\.save writes rank 0's"):
        fabric.save(shared_path / "fabric.pt", {"part": part})
    with pytest.raises(pc.CheckpointError, match=r"save_state writes rank 0's"):
        accelerator.save_state(shared_path)
    assert not list(shared_path.iterdir())
    assert part.state_dict()


def test_save_pretrained_is_refused_for_shards_and_takes_whole_weights(example, mesh, tmp_path):
    model, stock = stock_llama(), stock_llama()
    example("llama").parallelize(model, mesh.tp)
    with pytest.raises(pc.CheckpointError, match="save_pretrained writes rank 0's"):
        model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, state_dict=pc.full_state_dict(model))
    if mesh.world.rank == 0:
        assert_exact(load_file(tmp_path / "model.safetensors"), dict(stock.state_dict()))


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
