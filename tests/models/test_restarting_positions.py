"""With no mask and no `cu_seqlens`, `position_ids` mark documents."""

from dataclasses import replace

import pytest
import torch
import transformers

import parallel_core as pc
from parallel_core import comm, context_parallel, models
from parallel_core._geometry.packing import bounds_of_positions
from tests.harness.cards import on_device, pretending
from tests.harness.compare import assert_exact, assert_relative, randomize
from tests.harness.configs import LLAMA

IDS = torch.randint(37, (2, 7), generator=torch.Generator().manual_seed(0))
# A restart, a jump, a repeat, and a row that goes on from the last.
POSITIONS = torch.tensor([[0, 1, 2, 0, 1, 5, 6], [7, 8, 8, 9, 0, 1, 2]])
BOUNDS = [0, 3, 5, 7, 9, 11, 14]
SIZES = {
    "vocab_size": 37,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}


@pytest.mark.parametrize("family", ["Llama", "Bert"])
def test_documents_are_those_of_transformers(tmp_path, family):
    config = getattr(transformers, f"{family}Config")(**SIZES, initializer_range=0.5)
    kind = transformers.LlamaForCausalLM if family == "Llama" else transformers.BertForPreTraining
    theirs = kind(config).eval()
    theirs.save_pretrained(tmp_path)
    ours = models.from_pretrained(tmp_path).eval()
    for positions, mask in [(POSITIONS, None), (POSITIONS[:1], None), (POSITIONS, torch.ones_like(IDS))]:
        expected = theirs(IDS, attention_mask=mask, position_ids=positions, use_cache=False)
        output = ours(IDS, mask, position_ids=positions)
        assert_relative(output.logits, expected[0], 1e-5)
        if family == "Bert":
            assert_relative(output.pair_logits, expected[1], 1e-5)


@pytest.mark.world(2)
@pytest.mark.parametrize("axis", ["cp", "pp"])
def test_losses_and_gradients_are_those_of_cu_seqlens(make_mesh, axis):
    config = replace(LLAMA, moe=models.MoEConfig(num_experts=4, top_k=2))
    mesh, batch = (
        make_mesh(**{axis: 2}),
        {"input_ids": IDS, "targets": IDS.roll(1), "position_ids": POSITIONS},
    )
    alone, model = (models.build(config, mesh=layout, dtype=torch.float64) for layout in (None, mesh))
    expected = alone(**batch, cu_seqlens=BOUNDS)
    (expected.loss_sum + expected.aux_loss_sum).backward()
    model.pipeline().step([batch])
    assert_exact(pc.full_grads(model, mesh=mesh), pc.full_grads(alone))
    split = context_parallel.shard_batch(IDS, group=mesh.cp, position_ids=POSITIONS).split
    assert split.lengths == (3, 2, 2, 2, 2, 3)


def test_only_positions_on_the_device_are_waited_for():
    model = models.build(LLAMA, dtype=torch.bfloat16)
    for arguments, reads in [
        ({"position_ids": POSITIONS}, False),
        ({"position_ids": on_device(POSITIONS), "cu_seqlens": BOUNDS}, False),
        ({"position_ids": on_device(POSITIONS)}, True),
    ]:
        with pretending("H100"), comm.count_host_syncs() as syncs:
            model(IDS, targets=IDS, **arguments)
        assert bool(syncs) == reads


def test_compiled_and_exported_models_find_the_documents():
    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = models.build(replace(LLAMA, layers=1), dtype=torch.float64)

        def forward(self, positions, **arguments):
            return self.model(IDS, position_ids=positions, **arguments).logits

    logits = Logits().requires_grad_(False)
    randomize(logits)
    expected = logits(POSITIONS, cu_seqlens=BOUNDS)
    assert_exact(torch.compile(logits, backend="eager", fullgraph=True)(POSITIONS), expected)
    assert_exact(torch.export.export(logits, (torch.arange(7).repeat(2, 1),)).module()(POSITIONS), expected)


def test_positions_that_can_not_be_read_mark_nothing_and_a_cuda_graph_asserts_that(monkeypatch):
    assert bounds_of_positions(POSITIONS.to("meta")) is None
    monkeypatch.setattr("parallel_core._geometry.packing.capturing", lambda: True)
    assert bounds_of_positions(on_device(torch.arange(7)[None])) is None
    with pytest.raises(pc.InputError, match="need cu_seqlens"):
        bounds_of_positions(on_device(POSITIONS))


def test_the_compilers_operator_gives_bounds_even_for_plain_rows():
    operator = torch.ops.parallel_core.bounds_of_positions
    assert operator(POSITIONS).tolist() == BOUNDS
    assert operator(torch.arange(7).repeat(2, 1)).tolist() == [0, 7, 14]


@pytest.mark.parametrize(
    "argument", [{"position_ids": POSITIONS}, {"attention_mask": POSITIONS != 0}], ids=min
)
def test_a_compiled_model_reads_an_argument_that_first_comes_after_batches_of_other_shapes(argument):
    """By then the compiler takes the tokens' shape as symbols, and the new tensor's as numbers."""
    torch.compiler.reset()
    model = models.build(replace(LLAMA, layers=1), dtype=torch.float64).requires_grad_(False)
    randomize(model)
    compiled = torch.compile(lambda ids, **more: model(ids, **more).logits, backend="eager", fullgraph=True)
    compiled(torch.zeros(3, 5, dtype=torch.long))
    assert_exact(compiled(IDS, **argument), model(IDS, **argument).logits)
    torch.compiler.reset()
