"""Folders with block-scaled FP8 and MXFP4 weights, against arithmetic by the element and against `transformers`."""

import itertools
import json

import pytest
import torch
from safetensors.torch import save_file

import parallel_core as pc
from parallel_core import models
from parallel_core.comm.values import gather_values
from parallel_core.models.huggingface import weights
from parallel_core.models.huggingface.folder import _StoredTensor
from tests.harness.compare import assert_relative, randomize
from tests.models.family_cases import CASES, EAGER

E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
GPT_OSS = CASES["gpt_oss"] | {"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 3}


def fp8(weight, block):
    """Random stored tensors for a weight, by the suffix of their keys, and the values that they stand for."""
    values = (50 * torch.randn(weight.shape)).to(torch.float8_e4m3fn)
    grid = [len(range(0, size, step)) for size, step in zip(weight.shape[-2:], block, strict=True)]
    scales = 0.002 + 0.01 * torch.rand(*weight.shape[:-2], *grid)
    exact = values.float()
    for i, j in itertools.product(*map(range, grid)):
        rows, columns = slice(i * block[0], (i + 1) * block[0]), slice(j * block[1], (j + 1) * block[1])
        exact[..., rows, columns] *= scales[..., i, j, None, None]
    return {"": values, "_scale_inv": scales}, exact


def mxfp4(weight):
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs))
    scales = torch.randint(120, 126, (experts, outputs, inputs // 32))
    exact = torch.tensor(E2M1)[codes] * 2.0 ** (scales.repeat_interleave(32, -1) - 127)
    blocks = (codes[..., 0::2] + 16 * codes[..., 1::2]).unflatten(-1, (-1, 16))
    return {"_blocks": blocks.to(torch.uint8), "_scales": scales.to(torch.uint8)}, exact.mT


def save(folder, values, quantization, quantize, group=None):
    """A folder in bf16 but for the keys for which `quantize` gives something. Returns its values by key."""
    model = models.build(values)
    randomize(model)
    files, exact = {}, {}
    for key, weight in models.pretrained_weights(model, dtype=torch.bfloat16):
        parts, exact[key] = quantize(key, weight) or ({"": weight}, weight.float())
        files |= {key + suffix: part for suffix, part in parts.items()}
    if pc.Group.of(group).rank == 0:
        save_file(files, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(values | {"quantization_config": quantization}))
    gather_values(None, pc.Group.of(group))
    return exact


def save_fp8(folder, values, block, group=None):
    def quantize(key, weight):
        return fp8(weight, block) if key.endswith(("_proj.weight", "experts.gate_up_proj")) else None

    stated = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": block,
    }
    return save(folder, values, stated, quantize, group)


def save_mxfp4(folder, values, group=None):
    def quantize(key, weight):
        return mxfp4(weight) if key.endswith("_proj") else None

    return save(folder, values, {"quant_method": "mxfp4", "modules_to_not_convert": []}, quantize, group)


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("kind", ["fp8", "stacked fp8", "mxfp4"])
def test_each_rank_decodes_its_slices_exactly(make_mesh, mesh, shared_path, monkeypatch, kind):
    monkeypatch.setattr(weights, "_DECODED_VALUES", 500)
    if kind == "mxfp4":  # Two ranks cut the 96 inputs inside a group of 32.
        expected = save_mxfp4(shared_path, GPT_OSS, mesh.world)
    else:  # No size is a multiple of the block's.
        expected = save_fp8(shared_path, CASES["qwen3_moe"] if kind == "fp8" else GPT_OSS, [7, 5], mesh.world)
    model = models.from_pretrained(shared_path, mesh=make_mesh(tp=mesh.tp.size, expert_tp=mesh.tp.size))
    torch.testing.assert_close(dict(models.pretrained_weights(model)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_the_logits_are_those_of_transformers_and_a_16_bit_export_is_not_quantised(tmp_path, kind):
    import transformers

    if kind == "fp8":  # transformers can't read partial blocks.
        save_fp8(tmp_path, CASES["llama"] | {"intermediate_size": 16}, [2, 4])
        decoding = transformers.FineGrainedFP8Config(dequantize=True)
    else:
        save_mxfp4(tmp_path, GPT_OSS)
        decoding = transformers.Mxfp4Config(dequantize=True)
    ids = torch.arange(18).view(2, 9)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, quantization_config=decoding, **EAGER
    )
    assert_relative(models.from_pretrained(tmp_path)(ids).logits, theirs(ids).logits, 1e-5)
    models.save_pretrained(models.from_pretrained(tmp_path, dtype="auto"), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["dtype"], "quantization_config" in config) == ("bfloat16", False)
    back, report = type(theirs).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()), report
    assert all(
        torch.equal(back.get_parameter(key), weight.bfloat16()) for key, weight in theirs.named_parameters()
    )


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"quant_method": "compressed-tensors"}, "quant_method='compressed-tensors', which is not supported"),
        ({"quant_method": "fp8", "weight_block_size": None}, "a scale for each block"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "activation_scheme='static'"),
        ({"quant_method": "fp8"}, r"weight_scale_inv is F32 of shape .* calls for .* \[1, 1\]"),
        (None, "is F8_E4M3, with no scales"),
    ],
)
def test_other_methods_and_scales_that_do_not_fit_are_refused(tmp_path, stated, message):
    save_fp8(tmp_path, CASES["llama"], [7, 5])
    (tmp_path / "config.json").write_text(json.dumps(CASES["llama"] | {"quantization_config": stated}))
    with pytest.raises(pc.ParallelCoreError, match=message):
        models.from_pretrained(tmp_path)


@pytest.mark.world(2)
def test_the_ranks_together_read_each_fp8_value_once(mesh, shared_path, monkeypatch):
    def counted(tensor, index, plain=_StoredTensor.__getitem__):
        values = plain(tensor, index)
        read.append(values.numel() * (values.dtype == torch.float8_e4m3fn))
        return values

    stored, read = save_fp8(shared_path, CASES["llama"], [7, 5], mesh.world), []
    monkeypatch.setattr(_StoredTensor, "__getitem__", counted)
    models.from_pretrained(shared_path, mesh=mesh)
    everything = sum(weight.numel() for key, weight in stored.items() if key.endswith("_proj.weight"))
    assert sum(gather_values(sum(read), mesh.world)) == everything
