"""The real frameworks, on the ranks that the tests already run on. They are imported late, since that is slow."""

import importlib
import os
from unittest import mock

import pytest
import torch.distributed as dist

import parallel_core as pc
from tests.harness.launch import ROOT


@pytest.fixture
def forget_accelerate():
    """accelerate keeps its settings in singletons, and all three frameworks write to the environment."""
    from accelerate.state import AcceleratorState, GradientState

    def forget():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    with mock.patch.dict(os.environ):
        yield forget
    forget()


@pytest.fixture
def make_accelerator(forget_accelerate):
    from accelerate import Accelerator

    def make(**options):
        forget_accelerate()
        return Accelerator(cpu=True, **options)

    return make


@pytest.fixture
def make_fabric(forget_accelerate):
    from lightning.fabric import Fabric

    def make(strategy="auto", **options):
        devices = dist.get_world_size() if dist.is_initialized() else 1
        fabric = Fabric(accelerator="cpu", strategy=strategy, devices=devices, **options)
        fabric.launch()
        return fabric

    return make


@pytest.fixture
def example(make_mesh, forget_accelerate, monkeypatch):
    """Imports an example, whose meshes are then those that the tests share."""
    monkeypatch.syspath_prepend(ROOT / "examples")

    def shared_mesh(device=None, **sizes):
        return make_mesh(**sizes)

    def load(name):
        module = importlib.import_module(name)
        monkeypatch.setattr(module, "pc", mock.Mock(wraps=pc, init_mesh=shared_mesh))
        return module

    return load
