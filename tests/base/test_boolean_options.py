"""A string from a command line or a config file would count as true, so a boolean option refuses it."""

import inspect
from functools import partial

import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import data, models, transformer
from parallel_core import dist_checkpointing as ckpt
from parallel_core import tensor_parallel as tp

SIZES = {"vocab_size": 19, "hidden": 8, "layers": 1, "heads": 2, "ffn_hidden": 6}
LATENT = {"kv_rank": 4, "head_dim": 4, "rotary_dim": 2, "value_dim": 4}
MAKERS = [
    partial(tp.ColumnParallelLinear, 8, 8, group=None),
    partial(tp.RowParallelLinear, 8, 8, group=None),
    partial(tp.VocabParallelEmbedding, 8, 8, group=None),
    partial(tp.SequenceParallelLayerNorm, 8, group=None),
    partial(pc.Dropout),
    partial(transformer.Attention, 8, 2, group=None),
    partial(transformer.LatentAttention, 8, 2, group=None, **LATENT),
    partial(transformer.GatedDeltaNet, 8, 2, group=None),
    partial(transformer.MLP, 8, 8, group=None),
    partial(transformer.RelativeBias, 2, group=None),
    partial(transformer.Rotary),
    partial(models.DecoderConfig, **SIZES),
    partial(models.BertConfig, **SIZES),
    partial(models.MoEConfig, num_experts=2, top_k=1),
    partial(data.Loader, [{"x": 0}], group=None, batch_size=1),
]


def assert_refuses_strings(call):
    options = inspect.signature(call).parameters.values()
    flags = [option.name for option in options if option.annotation in ("bool", "bool | None")]
    assert flags
    for name in flags:
        with pytest.raises(pc.ConfigError, match=f"{name}.*'no'"):
            call(**{name: "no"})


@pytest.mark.parametrize("make", MAKERS, ids=lambda make: make.func.__name__)
def test_layers_configs_and_loaders_refuse_a_string(make):
    assert_refuses_strings(make)


def test_saves_and_loads_refuse_a_string(tmp_path):
    state = {"model": nn.Linear(2, 2)}
    ckpt.save(tmp_path, state, mesh=None)
    for call in (ckpt.save, ckpt.load):
        assert_refuses_strings(partial(call, tmp_path, state, mesh=None))


def test_generate_refuses_a_string():
    model = models.build(models.DecoderConfig(**SIZES))
    assert_refuses_strings(partial(models.generate, model, torch.tensor([[1]]), max_new_tokens=1))
