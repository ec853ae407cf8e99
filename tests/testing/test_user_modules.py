"""What a user writes from public names alone, and what the checker says when they get it wrong."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import models, testing, transformer
from parallel_core import tensor_parallel as tp
from tests.harness.configs import BERT, QWEN


class Bilinear(nn.Module):
    """Each rank holds some of the inner features. `gain` is whole, but each rank sees a part of its effect."""

    def __init__(self, group, fault=None):
        super().__init__()
        self.group, self.fault = group, fault
        self.records = {
            "left": pc.Sharding.split((5, 7), 1, group, init=pc.Normal(0.5)),
            "right": pc.Sharding.split((7, 5), 0, group, init=pc.Uniform(0.5)),
            "gain": pc.Sharding.replicated((), partial_over=group, init=pc.Constant(0.7)),
            "shift": pc.Sharding.replicated((5,), init=lambda draws: draws.log()),
        }
        for name, record in self.records.items():
            self.register_parameter(name, nn.Parameter(torch.empty(record.local_shape, dtype=torch.float64)))
        pc.initialize(self, seed=0)

    def shardings(self):
        return self.records

    def forward(self, x):
        gain = self.gain if self.fault == "partial" else self.records["gain"].complete_grad(self.gain)
        shift = tp.sum_grads(self.shift, self.group) if self.fault == "twice" else self.shift
        x = x if self.fault == "input" else tp.sum_grads(x, self.group)
        out = (gain * x @ self.left).tanh() @ self.right
        return (out if self.fault == "output" else tp.sum_partials(out, self.group)) + shift


X = torch.linspace(-1, 1, 30, dtype=torch.float64).view(6, 5)


@pytest.mark.world(1, 2, 3, 4)
def test_a_users_own_sharded_module_matches_one_process(mesh):
    testing.assert_matches_single_process(lambda layout: Bilinear(layout.tp), X, mesh=mesh)
    torch.testing.assert_close(
        pc.full_state_dict(Bilinear(mesh.tp)), dict(Bilinear(None).state_dict()), rtol=0, atol=0
    )


@pytest.mark.world(2, 4)
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("twice", "the gradient of shift is 2 times that of one process"),
        ("partial", r"the gradient of gain is \S+ times"),
        ("input", "the gradient of input is off by"),
        ("output", "output is off by"),
    ],
)
def test_the_checker_names_what_differs_and_by_what_factor(make_mesh, fault, message):
    with pytest.raises(AssertionError, match=f"On rank 0 of Mesh.*, {message}"):
        testing.assert_matches_single_process(
            lambda layout: Bilinear(layout.tp, fault), X, mesh=make_mesh(tp=2)
        )


@pytest.mark.world(2)
def test_the_checker_finds_one_wrong_copy(mesh):
    def build(layout):
        module = Bilinear(layout.tp)
        module.shift.register_hook(lambda grad: grad * (1 - 0.5 * layout.tp.rank))
        return module

    with pytest.raises(AssertionError, match=r"On rank 1 .* shift is 0\.5 times"):
        testing.assert_matches_single_process(build, X, mesh=mesh)


class LoRA(nn.Module):
    def __init__(self, base, rank=3):
        super().__init__()
        self.base = base
        placed = {"bias": False, "device": base.weight.device, "dtype": base.weight.dtype}
        like = {
            "group": base.group,
            "sequence_parallel": base.sequence_parallel,
            "ranges": base.ranges,
            **placed,
        }

        def whole(*sizes):
            group = base.group if base.sequence_parallel else None
            return tp.SequenceParallel(nn.Linear(*sizes, **placed), group=group)

        if isinstance(base, tp.ColumnParallelLinear):
            self.a, self.b = (
                whole(base.in_features, rank),
                tp.ColumnParallelLinear(rank, base.out_features, **like),
            )
        else:
            self.a, self.b = (
                tp.RowParallelLinear(base.in_features, rank, **like),
                whole(rank, base.out_features),
            )

    def logical_names(self):
        return {"base": ""}

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


@pytest.mark.world(2, 3, 4)
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("recompute", ["none", "selective"])
def test_lora_on_column_row_and_fused_linears_matches_one_process(mesh, sequence_parallel, recompute):
    def build(layout):
        options = {
            "sequence_parallel": sequence_parallel,
            "recompute": recompute if layout is mesh else "none",
        }
        model = models.build(QWEN, mesh=layout, dtype=torch.float64, **options).requires_grad_(False)
        for block in model.layers.values():
            block.attention.qkv, block.attention.out = LoRA(block.attention.qkv), LoRA(block.attention.out)
            block.mlp.up, block.mlp.down = LoRA(block.mlp.up), LoRA(block.mlp.down)
        model.head = LoRA(model.head)
        return model

    ids = torch.randint(37, (2, 5))
    testing.assert_matches_single_process(build, {"input_ids": ids, "targets": ids.roll(1)}, mesh=mesh)
    assert "layers.1.attention.b.k.weight" in pc.full_grads(build(mesh))


@pytest.mark.world(2)
def test_the_manuals_lora_starts_and_trains_on_every_linear_of_bert(mesh):
    def build(layout):
        config = replace(BERT, layers=1, mlm_head=True, pooler=True, pair_head=True, tie_embeddings=False)
        model = models.build(config, mesh=layout, dtype=torch.float64).requires_grad_(False)
        for path in [path for path, part in model.named_modules() if hasattr(part, "in_features")]:
            model.set_submodule(path, layer := LoRA(model.get_submodule(path)))
            pc.initialize(layer.a, seed=1)
            nn.init.normal_(layer.b.weight)
        assert sum(isinstance(part, LoRA) for part in model.modules()) == 8
        return model

    ids = torch.randint(37, (2, 5))
    testing.assert_matches_single_process(build, {"input_ids": ids, "targets": ids.roll(1)}, mesh=mesh)


def test_an_adapter_on_a_linear_with_a_fused_bias_is_not_bypassed():
    mlp = transformer.MLP(5, 7, group=None, dtype=torch.float64)
    mlp.up = LoRA(mlp.up)
    torch.testing.assert_close(mlp(X), mlp.down(nn.functional.gelu(mlp.up(X))))


def test_the_check_takes_a_model_with_quantised_weights(mesh):
    def build(layout):
        layer = nn.Linear(4, 4)
        layer.codes = nn.Parameter(torch.ones(3, dtype=torch.int8), requires_grad=False)
        return layer

    testing.assert_matches_single_process(build, torch.randn(6, 4), mesh=mesh)
