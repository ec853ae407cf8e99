import re
from pathlib import Path

import pytest
import torch

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt
from parallel_core import models
from parallel_core.dist_checkpointing.contents import TABLES
from parallel_core.dist_checkpointing.manifest import DTYPES
from tests.dist_checkpointing.runs import assert_same
from tests.dist_checkpointing.version_1 import VALUES, WEIGHTS, build, build_model, build_plain
from tests.harness.launch import ROOT

HERE = Path(__file__).parent
VERSION_1 = HERE / "version-1"
PAGE = (ROOT / "docs" / "checkpoint-format.md").read_text()


@pytest.mark.world(1, 2)
@pytest.mark.filterwarnings("ignore:own is not loaded")
@pytest.mark.parametrize("version", [1, 2])
def test_each_version_loads(mesh, version):
    state = build(mesh)
    values = ckpt.load(HERE / f"version-{version}", state, mesh=mesh)
    assert {key: values[key] for key in VALUES} == VALUES
    assert_same(values["alike"], torch.ones(2))
    assert mesh.world.size == 1 or values["own"][0] == mesh.world.rank
    assert_same(pc.full_state_dict(state["model"]), WEIGHTS)
    assert (state["model"][1].key, state["model"][1]._calls) == (-12345, 7)
    assert state["scheduler"].last_epoch == 1
    assert state["optimizer"].param_groups[0]["lr"] == 2**-13
    # Each gradient was its weight, so Adam moved every master by the rate, which bf16 can't show.
    for parameter, held in state["optimizer"]._parameter_states().items():
        weight = parameter.detach().float().flatten()
        assert_same(dict(held.moments), {"exp_avg": weight / 2, "exp_avg_sq": weight**2 / 4})
        assert_same(held.master, weight - 2**-12 * weight.sign())
        assert held.scalars["step"] == 1


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_of_a_plain_model_loads(version):
    state, expected = build_plain(filled=False), build_plain(filled=True)
    ckpt.load(HERE / f"version-{version}-plain", state, mesh=None)
    assert_same(state["model"][1].weight, expected["model"][1].weight)
    assert_same(state["model"][0].note[0], torch.arange(3))
    assert state["model"][0].note[1] == frozenset([1])
    assert_same(state["optimizer"].state_dict()["state"], expected["optimizer"].state_dict()["state"])


def test_version_2_builds_its_model_and_knows_its_frozen_weights():
    model, expected = models.from_checkpoint(HERE / "version-2-model"), build_model()
    assert (model.config.rotary.theta, model.special_tokens["eos_token_id"]) == (50, 3)
    assert_same(*(one(torch.arange(5)[None]).logits for one in (model, expected)))
    state = build_plain(filled=False)
    state["model"][1].bias += 1
    with pytest.raises(pc.CheckpointError, match="not the frozen weight"):
        ckpt.load(HERE / "version-2-plain", state, mesh=None)


def test_the_specification_names_every_table_and_type():
    assert not [name for name in (*TABLES, *DTYPES) if f"`{name}`" not in PAGE]


def test_the_reader_in_the_specification_reads_what_ours_does(tmp_path):
    reader = {}
    for code in re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        exec(code, reader)
    tensors = {name: torch.ones(8, dtype=torch.uint8).view(dtype) for name, dtype in DTYPES.items()}
    ckpt.save(tmp_path, tensors | {"blocks": torch.randn(300, 1000).t(), "none": torch.ones(0, 2)}, mesh=None)
    for folder in (*HERE.glob("version-*"), tmp_path):
        stored = ckpt.Checkpoint(folder)
        stored.verify()
        for name in stored.tensors:
            assert_same(reader["read_tensor"](folder, name), stored.read(name))
    entries = reader["read_json"](VERSION_1, "/state")["entries"]
    for key, value in ckpt.Checkpoint(VERSION_1).values(rank=1).items():
        assert repr(reader["read_value"](VERSION_1, entries[key]["value"], rank=1)) == repr(value)
