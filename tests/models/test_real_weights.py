"""Pretrained models against `transformers`. Loading is the cost, so only one rank loads each whole model."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from parallel_core import models
from parallel_core.comm.values import gather_values
from tests.harness.compare import assert_relative

KINDS = {
    "distilbert/distilgpt2": "CausalLM",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "CausalLM",
    "google-bert/bert-base-uncased": "MaskedLM",
    "google-t5/t5-small": "Seq2SeqLM",
    "google/flan-t5-small": "Seq2SeqLM",
}
PROMPTS = [
    "translate English to German: Thank you.",
    "translate English to German: The house is very old and small.",
]
NEW = 8


def ask_transformers(name, generating):
    """A padded batch, its logits and, if wanted, its greedy continuation."""
    import transformers

    kind = KINDS[name]
    side = "left" if kind == "CausalLM" else "right"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prompts = tokenizer(PROMPTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    batch = {**prompts, **({"decoder_input_ids": prompts.input_ids[:, :7]} if kind == "Seq2SeqLM" else {})}
    theirs = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, dtype=torch.float32)
    answers = {"logits": theirs(**batch).logits}
    if generating:
        answers["tokens"] = theirs.generate(**prompts, max_new_tokens=NEW, do_sample=False)
    return {key: tensor.clone().contiguous() for key, tensor in (batch | answers).items()}


@pytest.mark.sampled(2)
@pytest.mark.world(2, 3)
@pytest.mark.download
@pytest.mark.deadline(600)
@pytest.mark.parametrize("name", KINDS)
@torch.no_grad()
def test_logits_and_greedy_tokens_are_those_of_transformers(mesh, make_mesh, shared_path, name):
    """On two ranks: one process, tp=2 and pp=2. On three: the logits at tp=3."""
    two, file = mesh.world.size == 2, shared_path / "expected.safetensors"
    generating = two and "bert-base" not in name and "flan" not in name
    if mesh.world.rank == 0:
        save_file(ask_transformers(name, generating), file)
    alone = [models.from_pretrained(name)] if two and mesh.world.rank == 1 else []
    gather_values(None, mesh.world)
    batch = load_file(file)
    logits, tokens = batch.pop("logits"), batch.pop("tokens", None)
    real = batch["attention_mask"] == 1 if KINDS[name] == "CausalLM" else slice(None)
    layouts = [mesh, make_mesh(pp=2)] if generating else [mesh]
    for layout in layouts + [None] * len(alone):
        model = alone[0] if layout is None else models.from_pretrained(name, mesh=layout)
        if model.mesh.pp.size == 1:
            assert_relative(model(**batch).logits[real], logits[real], 1e-4)
        if generating and layout is not None:
            made = models.generate(model, batch["input_ids"], batch["attention_mask"], max_new_tokens=NEW)
            assert torch.equal(made, tokens)
