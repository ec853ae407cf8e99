"""What other libraries wrap around a model, an optimizer or a scheduler leaves no trace in a checkpoint."""

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt
from parallel_core import models
from parallel_core._weights import logical
from parallel_core.data_parallel import DistributedOptimizer
from tests.harness.compare import assert_exact
from tests.harness.configs import BERT, LLAMA, T5

IDS = torch.arange(12).view(2, 6)


def test_fabric_runs_our_models_and_overwrites_none_of_their_attributes(make_fabric):
    fabric = make_fabric()
    for config in (LLAMA, BERT, T5):
        model = models.build(config).eval()
        inputs = {"input_ids": IDS, "targets": IDS} | ({"decoder_input_ids": IDS} if config is T5 else {})
        expected = model(**inputs).loss_sum
        wrapped = fabric.setup(model)
        assert torch.equal(wrapped(**inputs).loss_sum, expected)
        # Fabric sets an attribute of its own on the model too, if that has one of the name.
        fabrics = set(dir(wrapped)) - set(dir(nn.Module()))
        assert "_device" in fabrics
        assert not [
            name
            for part in (*model.modules(), *model.pipeline().modules())
            for name in fabrics
            if hasattr(part, name)
        ]


def small():
    return nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3)), nn.Linear(3, 2))


@pytest.fixture(
    params=["fabric", "fabric-compile", "fabric-layer", "accelerate", "data-parallel", "averaged", "peft"]
)
def wrap(request):
    def in_fabric(module):
        return request.getfixturevalue("make_fabric")().setup(module)

    def in_peft(module):
        from peft import LoraConfig, get_peft_model

        return get_peft_model(module, LoraConfig(r=1, target_modules=["1.0"], modules_to_save=["2"]))

    return {
        "fabric": in_fabric,
        "fabric-compile": lambda module: torch.compile(in_fabric(module)),
        "fabric-layer": lambda module: nn.Sequential(module[0], in_fabric(module[1]), module[2]),
        "accelerate": lambda m: request.getfixturevalue("make_accelerator")(mixed_precision="bf16").prepare(
            m
        ),
        "data-parallel": nn.DataParallel,
        "averaged": AveragedModel,
        "peft": in_peft,
    }[request.param]


def test_a_wrapper_adds_its_own_tensors_and_renames_none(wrap, tmp_path):
    plain, wrapped = small(), wrap(small())
    ckpt.save(tmp_path, {"model": wrapped}, mesh=None)
    loaded = ckpt.load(tmp_path, {"model": plain}, mesh=None, strict=False)
    assert not loaded.missing
    assert all(
        any(own in name for own in ("n_averaged", "lora_", "modules_to_save")) for name in loaded.unexpected
    )
    weights = pc.full_state_dict(wrapped)
    assert_exact(dict(plain.state_dict()), {name: weights[name] for name in plain.state_dict()})


def test_a_checkpoint_whose_names_include_the_wrappers_still_loads(wrap, tmp_path, monkeypatch):
    first, second = wrap(small()), wrap(small())
    with monkeypatch.context() as format_1:
        format_1.setattr(logical, "child_names", lambda _: {})
        ckpt.save(tmp_path, {"model": first}, mesh=None)
    ckpt.load(tmp_path, {"model": second}, mesh=None)
    assert_exact(pc.full_state_dict(second), pc.full_state_dict(first))


@pytest.fixture(params=["fabric", "accelerate"])
def prepare(request):
    """Wraps an optimizer, and gives it a scheduler."""

    def schedule(optimizer):
        return torch.optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, step_size_up=4)

    def prepare(optimizer, *, wrapped):
        if not wrapped:
            return optimizer, schedule(optimizer)
        if request.param == "accelerate":
            return request.getfixturevalue("make_accelerator")().prepare(optimizer, schedule(optimizer))
        optimizer = request.getfixturevalue("make_fabric")().setup_optimizers(optimizer)
        return optimizer, schedule(optimizer)

    return prepare


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("saved_wrapped", [False, True])
def test_an_optimizer_and_its_scheduler_load_with_or_without_their_wrappers(
    prepare, sharded, saved_wrapped, tmp_path
):
    def start(wrapped):
        model = nn.Linear(3, 2)
        optimizer = (
            DistributedOptimizer(model, torch.optim.AdamW, mesh=None)
            if sharded
            else torch.optim.AdamW(model.parameters())
        )
        return dict(
            zip(
                ("model", "optimizer", "scheduler"),
                (model, *prepare(optimizer, wrapped=wrapped)),
                strict=True,
            )
        )

    def train(model, optimizer, scheduler):
        for _ in range(2):
            model(torch.ones(3)).square().sum().backward()
            optimizer.step(), optimizer.zero_grad(), scheduler.step()
        return model.state_dict()

    first, second = start(saved_wrapped), start(not saved_wrapped)
    train(**first)
    ckpt.save(tmp_path, first, mesh=None)
    ckpt.load(tmp_path, second, mesh=None)
    assert_exact(train(**second), train(**first))
