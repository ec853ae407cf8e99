"""Every family of decoders in `family_cases.py`: against `transformers`, and at each layout against one process."""

import copy
import functools
import json
from itertools import pairwise
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import parallel_core as pc
from parallel_core import models
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.values import gather_values
from parallel_core.models.families._registry import FAMILIES, PRIORITIES
from tests.harness.compare import assert_exact, assert_relative, randomize
from tests.models.family_cases import CASES, EAGER, their_model

pytestmark = [pytest.mark.filterwarnings(f"error:.*{text}") for text in ("no effect here", "are not loaded")]
every_case = pytest.mark.parametrize("name", CASES)

SPARSE = [name for name, values in CASES.items() if "num_experts_per_tok" in values]
IDS, TARGETS = torch.randint(37, (2, 2, 29), generator=torch.Generator().manual_seed(0))
IDS[:, 5], IDS[:, 6] = 20, 36  # Pad ids of some cases.
MASK = torch.ones_like(IDS)
MASK[1, 20:] = 0
REAL = MASK == 1
DOCUMENTS = ([0, 11, 12, 29], [0, 29])  # In each row.


def test_every_family_of_decoders_has_a_case():
    decoders = {kind for kind, family in FAMILIES.items() if family.config is models.DecoderConfig}
    assert {values["model_type"] for values in CASES.values()} == decoders - {"qwen"}  # See test_qwen1.py.


def test_a_config_that_names_no_family_is_offered_to_the_most_widely_read_first():
    decoders = [kind for kind, family in FAMILIES.items() if family.config is models.DecoderConfig]
    ranked = sorted(decoders, key=lambda kind: -PRIORITIES[kind])
    assert (ranked[0], ranked[6]) == ("llama", "qwen")
    assert set(ranked[1:6]) == {"gpt2", "mixtral", "qwen2", "qwen3", "qwen3_moe"}
    assert all(PRIORITIES[kind] < PRIORITIES["qwen"] for kind in ranked[7:])


class Pair(NamedTuple):
    theirs: torch.nn.Module
    logits: torch.Tensor
    ours: models.Decoder


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """For a case: a model of `transformers`, its logits, and ours from the folder that it saved."""

    @functools.cache
    def load(name):
        folder, theirs = tmp_path_factory.mktemp("family"), their_model(CASES[name])
        theirs.save_pretrained(folder, max_shard_size="20KB")
        logits = theirs(IDS, attention_mask=MASK, use_cache=False).logits
        return Pair(theirs, logits, models.from_pretrained(folder, dtype=torch.float64))

    return load


@every_case
def test_logits_and_gradients_are_those_of_transformers(pair, name, tmp_path):
    theirs, logits, ours = pair(name)
    assert not ours.training
    assert_relative(ours(IDS, MASK).logits[REAL], logits[REAL], 1e-4)
    targets = TARGETS.where(REAL, -100)
    ours(IDS, MASK, targets=targets).loss_sum.backward()
    weights = list(theirs.parameters())
    loss = F.cross_entropy(logits.mT, targets, reduction="sum")
    # Saved as weights, their gradients reach our logical names by the table that the logits have just proved.
    holder = copy.deepcopy(theirs)
    for weight, grad in zip(holder.parameters(), torch.autograd.grad(loss, weights), strict=True):
        weight.data = grad
    holder.save_pretrained(tmp_path)
    expected, grads = pc.full_state_dict(models.from_pretrained(tmp_path)), pc.full_grads(ours)
    assert sum(grad.numel() for grad in grads.values()) == sum(weight.numel() for weight in weights)
    floor = 0.01 * max(grad.abs().max() for grad in grads.values())  # A key's bias has only rounding errors.
    for key, grad in grads.items():
        assert (grad - expected[key]).abs().max() <= 1e-4 * max(expected[key].abs().max(), floor), key


@every_case
def test_transformers_loads_the_export_and_gives_the_same_logits(pair, name, tmp_path):
    theirs, logits, ours = pair(name)
    models.save_pretrained(ours, tmp_path, dtype=torch.float32)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == [type(theirs).__name__]
    back, report = type(theirs).from_pretrained(tmp_path, output_loading_info=True, **EAGER)
    assert not any(report.values()), report
    assert_relative(back(IDS, attention_mask=MASK, use_cache=False).logits[REAL], logits[REAL], 1e-5)


@every_case
def test_cached_decoding_with_left_padding_equals_the_whole_pass(pair, name):
    ours, prompts, padding = pair(name).ours, IDS[:, :8], torch.tensor([[0], [5]])
    out = models.generate(ours, prompts, torch.arange(8) >= padding, max_new_tokens=7, log_probs=True)
    assert out.sequences.shape == (2, 15)
    for tokens, found, (skipped,) in zip(*out, padding.tolist(), strict=True):
        whole = ours(tokens[None, skipped:-1]).logits[0].detach().log_softmax(-1)
        assert_exact(found[skipped + 1 :], whole.gather(1, tokens[skipped + 1 :, None])[:, 0])


@every_case
def test_a_batch_of_no_rows_gives_zero_gradients(pair, name):
    ours = pair(name).ours
    loss = ours(IDS[:0], MASK[:0], targets=TARGETS[:0]).loss_sum
    assert not any(grad.any() for grad in (loss, *torch.autograd.grad(loss, list(ours.parameters()))))


@pytest.mark.parametrize("name", SPARSE)
def test_experts_load_as_transformers_holds_them_in_memory(pair, name, tmp_path):
    theirs, _, ours = pair(name)
    theirs.save_pretrained(tmp_path, save_original_format=False)
    stacked = models.from_pretrained(tmp_path, dtype=torch.float64)
    torch.testing.assert_close(pc.full_state_dict(stacked), pc.full_state_dict(ours), rtol=0, atol=0)


SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP |= {"image_size": 8, "patch_size": 4}
QWEN_VL = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 2, "out_hidden_size": 8}
QWEN_VL |= {"patch_size": 2, "num_position_embeddings": 4}
TOWERS = {
    "gemma3": SIGLIP,
    "llama4": SIGLIP | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 8),
    "qwen3_5": QWEN_VL,
    "qwen3_5_moe": QWEN_VL,
}
TEXT_MODELS = {
    outer: values for values in CASES.values() if (outer := FAMILIES[values["model_type"]].multimodal)
}


@pytest.mark.parametrize("outer", TEXT_MODELS)
def test_a_multimodal_folder_gives_its_text_model_which_exports_alone(outer, tmp_path):
    import transformers

    text = TEXT_MODELS[outer]
    values = {
        "model_type": outer,
        "text_config": text,
        "vision_config": TOWERS[outer],
        "eos_token_id": [3, 4],
    }
    theirs = their_model(values, "ImageTextToText")
    expected = theirs(IDS, use_cache=False).logits
    for original in (True, False):  # The keys as they are published, and as newer versions hold them.
        theirs.save_pretrained(tmp_path, save_original_format=original)
        (tmp_path / "generation_config.json").unlink()
        ours = models.from_pretrained(tmp_path)
        assert_relative(ours(IDS).logits, expected, 1e-4)
    assert ours.special_tokens["eos_token_id"] == [3, 4]
    assert models.build(theirs.config, device="meta").config == ours.config
    models.save_pretrained(ours, tmp_path)
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **EAGER)
    assert (back.config.model_type, back.config.eos_token_id) == (text["model_type"], [3, 4])
    assert_relative(back(IDS, use_cache=False).logits, expected, 1e-5)


@functools.cache
def alone(name):
    """One process's model, and its loss and gradients from running each document by itself."""
    model, total = models.build(CASES[name], dtype=torch.float64), 0
    randomize(model)
    for row, ends in enumerate(DOCUMENTS):
        for start, stop in pairwise(ends):
            out = model(IDS[row, None, start:stop], targets=TARGETS[row, None, start:stop])
            total = total + out.loss_sum + (0 if out.aux_loss_sum is None else out.aux_loss_sum)
    total.backward()
    return model, total.detach(), pc.full_grads(model)


# The axes, those that only a model with experts takes, and the options.
LAYOUTS = {
    "tp-cp": ({"tp": 2, "cp": 2}, {"expert_tp": 2}, {}),
    "tp-pp-ep": ({"tp": 2, "pp": 2}, {"ep": 2}, {"schedule": "zero_bubble", "recompute": "full"}),
}


@pytest.mark.sampled
@pytest.mark.world(4)
@pytest.mark.parametrize("name", sorted(CASES, key=SPARSE.__contains__))  # Neighbours share a mesh.
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_loads_trains_on_packed_documents_and_exports_as_one_process(
    make_mesh, shared_path, layout, name
):
    (sizes, of_experts, options), (reference, loss, grads) = LAYOUTS[layout], alone(name)
    mesh = make_mesh(**sizes, **(of_experts if reference.config.moe else {}))
    if mesh.world.rank == 0:
        models.save_pretrained(reference, shared_path)
    gather_values(None, mesh.world)
    model = models.from_pretrained(shared_path, mesh=mesh, dtype=torch.float64, **options).train()
    rows = [
        {"input_ids": IDS[row, None], "targets": TARGETS[row, None], "cu_seqlens": ends}
        for row, ends in enumerate(DOCUMENTS)
    ]
    assert_exact(all_reduce(model.pipeline().step(rows).loss.clone(), mesh.dp_cp).wait(), loss)
    assert_exact(pc.full_grads(model, mesh=mesh), grads)
    if mesh.pp.size > 1:
        exports = [dict(models.pretrained_weights(each)) for each in (model, reference)]
        torch.testing.assert_close(*exports, rtol=0, atol=0)
