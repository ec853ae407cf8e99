import copy
import importlib

import pytest
import torch

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt
from tests.harness.compare import assert_relative
from tests.harness.launch import ROOT


@pytest.fixture
def llama(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("llama")


@pytest.mark.world(2, 3)
def test_a_stock_llama_with_our_linears_has_the_stock_gradients(llama, mesh):
    stock, ids = llama.load("tiny").double(), torch.randint(256, (2, 9))
    model = copy.deepcopy(stock)
    llama.parallelize(model, mesh.tp)
    assert model.model.layers[0].mlp.up_proj.weight.shape[0] < 125
    for each in (stock, model):
        each(ids, labels=ids).loss.backward()
    grads = pc.full_grads(model)
    for name, parameter in stock.named_parameters():
        assert_relative(
            grads[name], parameter.grad, 1e-6
        )  # Its norms and loss work in fp32, whatever the model.


@pytest.mark.world(2)
def test_the_example_saves_what_the_stock_model_learns_in_one_process(llama, shared_path):
    llama.main(["--model", "tiny", "--steps", "3", "--lr", "1e-3", "--out", str(shared_path / "run")])

    stock, loaded = llama.load("tiny"), llama.load("tiny")
    optimizer = torch.optim.AdamW(stock.parameters(), lr=1e-3)
    for batch in llama.tokenize(llama.read_text(None), "tiny")[:384].view(3, 2, 64):
        stock(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    ckpt.load(shared_path / "run", {"model": loaded}, mesh=None, modules_only=True)
    torch.testing.assert_close(
        loaded.state_dict(), stock.state_dict(), rtol=0, atol=1e-4
    )  # A step moves 1e-3.
