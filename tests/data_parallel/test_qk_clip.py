"""The QK clip brings each head's logits under the bound, and does the same at every layout."""

import math
from dataclasses import replace

import pytest
import torch

import parallel_core as pc
from parallel_core import lora, models, testing
from parallel_core.data_parallel import DistributedOptimizer, Muon
from parallel_core.transformer import Attention, LatentAttention, Rotary
from parallel_core.transformer import attention as attention_module
from parallel_core.transformer import latent_attention as latent_module

PLACED = {"group": None, "rotary": Rotary(), "dtype": torch.float64}
LATENT = {"kv_rank": 5, "head_dim": 7, "rotary_dim": 4, "value_dim": 5, "q_rank": 6}
MIXERS = {
    "multi-head": lambda: Attention(12, 4, head_dim=4, output_gate=True, **PLACED),
    "grouped": lambda: Attention(12, 4, kv_heads=2, head_dim=4, **PLACED),
    "latent": lambda: LatentAttention(12, 4, **LATENT, **PLACED),
}
SPECS = [models.LayerSpec(), models.LayerSpec(mixer="latent_attention", mixer_options=LATENT)]
CONFIG = models.DecoderConfig(
    vocab_size=37,
    hidden=12,
    layers=2,
    heads=4,
    head_dim=4,
    ffn_hidden=9,
    qkv_bias=True,
    init_std=1.5,
    layer_specs=SPECS,
)


@pytest.mark.parametrize("name", [*MIXERS, "compiled"])
def test_only_the_heads_over_the_bound_shrink_and_by_what_they_exceed_it(monkeypatch, name):
    mixer, seen, real = MIXERS.get(name, MIXERS["grouped"])(), [], attention_module.attention
    x = 2 * torch.randn(2, 6, 12, dtype=torch.float64)

    def spy(q, k, *rest, scale, **options):
        keys = k.repeat_interleave(q.shape[-2] // k.shape[-2], -2)
        seen.append(scale * torch.einsum("bqhw,bkhw->hbqk", q, keys).detach())
        return real(q, k, *rest, scale=scale, **options)

    def logits():
        with monkeypatch.context() as patch:
            for module in (attention_module, latent_module):
                patch.setattr(module, "attention", spy)
            mixer(x)
        return seen[-1]

    with torch.no_grad():
        for parameter in mixer.parameters():
            parameter.normal_(0, 2)
    before = logits()
    peaks = before.masked_fill(torch.ones(6, 6).triu(1).bool(), -math.inf).logsumexp(-1).amax((1, 2))
    limit = peaks.sort().values[1:3].mean().item()
    optimizer = DistributedOptimizer(mixer, Muon, mesh=None, lr=0, qk_clip=limit, skip_grad_norm=1e-9)
    run = torch.compile(mixer, backend="aot_eager") if name == "compiled" else mixer
    run(9 * x).sum().backward()
    optimizer.step()  # It is skipped, so it clips nothing, and its logits are forgotten.
    optimizer.skip_grad_norm = None
    run(x).sum().backward()
    optimizer.step()
    torch.testing.assert_close(logits(), before * (limit / peaks).clamp(max=1)[:, None, None, None])
    optimizer.close()
    assert mixer.max_logits is None


def trained(mesh, qk_clip, dtype=torch.float64, **options):
    model = models.build(CONFIG, mesh=mesh, dtype=dtype, **options)
    optimizer = DistributedOptimizer(model, Muon, mesh=mesh, adamw_eps=1e-3, qk_clip=qk_clip)
    ids = torch.randint(37, (4, 7), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(7) < torch.tensor([7, 3, 5, 6])[:, None]
    batch = {"input_ids": ids, "targets": ids.masked_fill(~mask, -100), "attention_mask": mask}
    model.pipeline().step([{key: x.tensor_split(mesh.dp.size)[mesh.dp.rank] for key, x in batch.items()}])
    optimizer.step()
    testing.assert_copies_equal(model, mesh=mesh)
    return pc.full_state_dict(model)


@pytest.mark.world(2)
def test_no_layout_changes_what_is_clipped(make_mesh):
    alone = pc.Mesh.single()
    expected, unclipped = trained(alone, 20), trained(alone, None)
    changed = {name.removeprefix("layers.") for name in expected if not expected[name].equal(unclipped[name])}
    assert changed >= {f"{layer}.attention.{part}.weight" for layer in "01" for part in "qk"}
    for sizes, options in [
        ({}, {"recompute": "full"}),
        ({"tp": 2}, {}),
        ({"pp": 2}, {}),
        ({"cp": 2}, {"context_parallel": "ring"}),
        ({"cp": 2}, {"context_parallel": "all_to_all"}),
    ]:
        torch.testing.assert_close(trained(make_mesh(**sizes), 20, **options), expected, rtol=1e-7, atol=1e-7)
    name, rounded = "layers.0.attention.q.weight", trained(make_mesh(), 20, torch.bfloat16)
    assert (rounded[name] - expected[name]).norm() < 0.1 * (unclipped[name] - expected[name]).norm()


def test_a_qk_norm_or_an_adapter_is_refused():
    with pytest.raises(pc.ConfigError, match="QK norm would cancel"):
        DistributedOptimizer(models.build(replace(CONFIG, qk_norm=True)), Muon, mesh=None, qk_clip=100)
    lora.apply(model := models.build(CONFIG), rank=2)
    with pytest.raises(pc.ConfigError, match="no adapter"):
        DistributedOptimizer(model, Muon, mesh=None, qk_clip=100)
