"""Every axis at once: train at one drawn layout, save, resume at another, and follow one process throughout."""

import json
import os
import zlib
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

import parallel_core as pc
from parallel_core import data, lora, models, moe, testing
from parallel_core import dist_checkpointing as ckpt
from parallel_core._autograd import host_memory, offload
from parallel_core._weights.logical import held_tensors
from parallel_core._weights.state import local_grad
from parallel_core.comm.values import gather_values
from parallel_core.data_parallel import DistributedOptimizer, Muon, clip_grad_norm_, fully_shard, muon
from parallel_kernels import capabilities
from tests.harness.cards import pretending
from tests.harness.muon import PlainMuon
from tests.together.draws import SAMPLES, draw_case, features

WORLD = int(os.environ.get("SWEEP_WORLD", "8"))
# "cuda", or the name of a card whose routes the CPU then takes, such as "H100".
DEVICE = os.environ.get("SWEEP_DEVICE")
USUAL_SEEDS = (37, 58, 67, 220, 373)
CHOSEN = os.environ.get("SWEEP_SEEDS")
SEEDS = range(*map(int, CHOSEN.split(":"))) if CHOSEN else USUAL_SEEDS
RUNS = [(seed, DEVICE or "cpu") for seed in SEEDS] + (
    [] if CHOSEN or DEVICE else [(17, "H100"), (24, "H100")]
)
STEPS = ((0, 1, 2), (3,))
# The large epsilon keeps Adam from turning the rounding of a gradient that should be 0 into a whole step.
ADAM = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
MUON = {"lr": 0.01, "adamw_eps": 1e-3, "weight_decay": 0.1}
MAX_NORM = 1.0
# The error that a gradient may have, relative to its norm. A missed or doubled reduction gives 0.5 or more.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.15}


@pytest.fixture(autouse=True)
def _limits_for_tiny_models(monkeypatch):
    monkeypatch.setattr(muon, "_LOWEST_QK_CLIP", 0)
    monkeypatch.setattr(offload, "MIN_BYTES", 256)
    monkeypatch.setattr(host_memory, "PAGE_BYTES", 2**13)
    monkeypatch.setattr(offload, "_offloaders", offload._Offloaders())


class Seen(NamedTuple):
    loss: float
    grad_norm: float


def build(case, mesh, *, seed, dtype, **options):
    """Under adapters, the weights that would have been the frozen ones are those that train beside them."""
    model = models.build(
        case.config, mesh=mesh, seed=seed * (not case.trainable_only), dtype=dtype, **options
    )
    if case.adapters:
        lora.apply(model, seed=seed, **case.adapters)
    for entry in held_tensors(model):
        if isinstance(entry.tensor, torch.nn.Parameter) and any(part in entry.name for part in case.frozen):
            entry.tensor.requires_grad_(bool(case.adapters))
        for box in entry.sharding.boxes:
            if box.name.endswith("lora_B"):  # At 0 it would hide errors in A's gradient.
                generator = torch.Generator().manual_seed(zlib.crc32(box.name.encode()) + seed)
                mine = box.view(entry.local.detach())
                mine.copy_(part_of(0.05 * torch.randn(box.shape, generator=generator), box.start, mine.shape))
    return model


def part_of(whole, start, shape):
    return whole[tuple(slice(at, at + size) for at, size in zip(start, shape, strict=True))]


def microbatches_of(case, layout, step, mesh):
    if layout.max_tokens:
        sizes = {"max_tokens": layout.max_tokens, "min_microbatches": layout.microbatches}
        return data.pack(case.samples(step), group=mesh.dp, **sizes).microbatches
    mine = torch.arange(SAMPLES).tensor_split(mesh.dp.size)[mesh.dp.rank]
    parts = mine.tensor_split(layout.microbatches)  # Some may have no rows.
    return [case.batch(step, samples.tolist()) for samples in parts]


def targets_in(batch):
    return int((batch["targets"] != -100).sum())


def update_biases(case, model, mesh):
    if getattr(case.config, "moe", None) and case.config.moe.bias_rate:
        moe.update_biases(model, mesh=mesh)


def write_grads(model, mesh, scale, file):
    """This rank's boxes of the gradients. Files cost far less than gathering each tensor on 8 ranks."""
    boxes = {}
    for entry in held_tensors(model):
        if entry.tensor.requires_grad:
            grad = local_grad(entry, mesh).cpu().double() / scale
            boxes |= {
                json.dumps([b.name, b.shape, b.start]): b.view(grad).clone() for b in entry.sharding.boxes
            }
    save_file({key: values.contiguous() for key, values in boxes.items()}, file)


def read_grads(files):
    """The whole gradients. What no rank holds stays NaN, and what several hold must agree."""
    whole = {}
    for file in files:
        for key, values in load_file(file).items():
            name, shape, start = json.loads(key)
            tensor = whole.setdefault(name, torch.full(shape, torch.nan, dtype=torch.float64))
            box = part_of(tensor, start, values.shape)
            if not box.isnan().any():
                torch.testing.assert_close(values, box, rtol=1e-5, atol=1e-6, msg=f"copies of {name} differ")
            box.copy_(values)
    return whole


class AdamW(torch.optim.AdamW):
    """The step that a user of `fully_shard` writes, with what the sweep uses of `DistributedOptimizer`."""

    last_backward = nullcontext

    def __init__(self, model, mesh, scale):
        super().__init__([{"params": model.parameters()}], **ADAM)
        self.model, self.mesh, self.scale = model, mesh, scale

    def step(self):
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.grad /= self.scale
        self.grad_norm = clip_grad_norm_(self.model, MAX_NORM, mesh=self.mesh).item()
        if self.grad_norm <= (self.skip_grad_norm or torch.inf):
            super().step()


def train(case, phase, mesh, path):
    """What each step saw, and the weights at the end. The second phase resumes from the first."""
    layout = case.layouts[phase]
    # On a GPU, only explicit scores have the dropout masks of one process.
    explicit = case.config.attention_dropout and capabilities(mesh.device).gpu
    options = layout.model | ({"attention_scores": "explicit"} if explicit else {})
    model = build(case, mesh, seed=phase, dtype=case.dtype, **options)
    pipeline = model.pipeline(batched=layout.batched)
    scale = 64.0 if case.dtype == torch.float16 else 1.0
    if layout.fully_shard is not None:
        optimizer = AdamW(fully_shard(model, mesh=mesh, **layout.fully_shard), mesh, scale)
    else:
        optimizer = DistributedOptimizer(
            model,
            Muon if case.muon else torch.optim.AdamW,
            mesh=mesh,
            max_grad_norm=MAX_NORM,
            loss_scale=scale,
            **(MUON | {"qk_clip": case.qk_clip} if case.muon else ADAM),
            **layout.optimizer,
        )
    state = {"model": model, "optimizer": optimizer}
    if phase:
        ckpt.load(path / "run", state, mesh=mesh)
    seen = []
    for step in STEPS[phase]:
        microbatches = [each | case.loss for each in microbatches_of(case, layout, step, mesh)]
        with (
            torch.autocast(mesh.device.type, torch.bfloat16, enabled=case.autocast),
            optimizer.last_backward() if layout.reduce_in_backward else nullcontext(),
        ):
            result = pipeline.step(microbatches, scale=scale / targets_in(case.batch(step)))
        loss = sum(gather_values(result.loss.item(), mesh.dp_cp)) / scale
        write_grads(model, mesh, scale, path / f"grads-{step}-{mesh.world.rank}")
        optimizer.skip_grad_norm = case.skip_grad_norms[step]
        optimizer.step()
        optimizer.zero_grad()
        update_biases(case, model, mesh)
        seen.append(Seen(loss, optimizer.grad_norm))
    if not phase and layout.save_in_background:
        with ckpt.AsyncSaver(mesh=mesh) as saver:
            saver.save(path / "run", state, trainable_only=case.trainable_only)
    elif not phase:
        ckpt.save(path / "run", state, mesh=mesh, trainable_only=case.trainable_only)
    testing.assert_copies_equal(model, mesh=mesh)
    return seen, pc.full_state_dict(model) if phase else None


def assert_near(actual, expected, tolerance, what):
    """Tensors that are tiny beside the rest are held to the rest's scale."""
    assert actual.keys() == expected.keys()
    floor = 0.02 * torch.nn.utils.get_total_norm(expected.values())
    for name, tensor in expected.items():
        error = (actual[name].double() - tensor.double()).norm() / max(tensor.norm(), floor)
        assert error <= tolerance, f"{what}: {name} is off by {error:.3g} of its norm"


def watch_logits(model):
    mixers = [part for part in model.modules() if hasattr(part, "qk_clip_rows")]
    for mixer in mixers:
        mixer.max_logits = torch.zeros(mixer.heads, dtype=torch.float64)
    return mixers


def clip_heads(model, mixers, masters, limit):
    """The QK clip of whole weights."""
    factors = {}
    for mixer in mixers:
        shrink = (limit / mixer.max_logits).clamp(max=1)
        for weight, rows in mixer.qk_clip_rows().items():
            column = torch.stack([shrink[head] ** power for head, power in rows])
            factors[weight] = column.view(-1, *[1] * (weight.ndim - 1)).expand_as(weight).contiguous()
    for entry in held_tensors(model):
        for box in entry.sharding.boxes if entry.tensor in factors else ():
            if box.name in masters:
                mine = box.view(factors[entry.tensor])
                part_of(masters[box.name], box.start, mine.shape).mul_(mine)


def assert_follows_one_process(case, seen, final, path):
    """One float64 process checks each gradient, and plain AdamW or Muon, fed the run's gradients, each update."""
    alone = pc.Mesh.single()
    weights = pc.full_state_dict(build(case, alone, seed=0, dtype=case.dtype))
    reference = build(case, alone, seed=0, dtype=torch.float64)
    masters = {name: weights[name].double() for name in pc.full_grads(reference)}
    plain = PlainMuon(masters, **MUON) if case.muon else torch.optim.AdamW(masters.values(), **ADAM)
    tolerance = TOLERANCES[torch.bfloat16 if case.autocast else case.dtype]
    exact = TOLERANCES[torch.promote_types(case.dtype, torch.float32)]
    for step, (loss, grad_norm) in enumerate(seen):
        grads = read_grads(path.glob(f"grads-{step}-*"))
        pc.load_full_state_dict(reference, weights)
        reference.zero_grad()
        batch = case.batch(step)
        mixers = watch_logits(reference) if case.qk_clip else []
        output = reference(**batch, **case.loss)
        expected = (output.loss_sum + output.aux_loss_sum) / targets_in(batch)
        expected.backward()
        assert loss == pytest.approx(expected.item(), rel=tolerance), f"the loss of step {step}"
        assert_near(grads, pc.full_grads(reference), tolerance, f"the gradients of step {step}")

        used = {
            b.name for e in held_tensors(reference) if e.tensor.grad is not None for b in e.sharding.boxes
        }
        for name, master in masters.items():
            master.grad = grads[name] if name in used else None
        norm = torch.nn.utils.clip_grad_norm_(masters.values(), MAX_NORM)
        assert grad_norm == pytest.approx(norm.item(), rel=exact), f"the norm of step {step}"
        if norm <= (case.skip_grad_norms[step] or torch.inf):
            plain.step()
            clip_heads(reference, mixers, masters, case.qk_clip)
        update_biases(case, reference, alone)
        weights = pc.full_state_dict(reference) | {n: m.to(case.dtype, copy=True) for n, m in masters.items()}
    # A master weight that differs in its last bit may round to the next 16-bit number.
    assert_near(final, weights, max(exact, torch.finfo(case.dtype).eps / 2), "the last weights")


def test_the_usual_seeds_draw_every_large_feature_in_float64():
    cases = [draw_case(seed, 8) for seed in USUAL_SEEDS]
    assert {case.dtype for case in cases} == {torch.float64}
    assert set().union(*map(features, cases)) >= {
        *("DecoderConfig", "BertConfig", "T5Config", "moe", "mtp_layers"),
        *("attention", "latent_attention", "gated_delta_net", "window", "chunk"),
        *("padded", "packed", "prefixed", "pack", "z_loss"),
        *("muon", "qk_clip", "adapters", "trainable_only", "fully_shard"),
        *("tp", "pp", "cp", "ep", "expert_tp", "node_size", "ring", "all_to_all"),
        *("dual_pipe_v", "zero_bubble", "offload", "full", "selective", "overlap_gather", "overlap_scatter"),
    }


@pytest.mark.world(WORLD)
@pytest.mark.deadline(180)
@pytest.mark.parametrize(("seed", "device"), RUNS)
def test_a_drawn_run_resumes_at_another_layout_and_equals_one_process(seed, device, shared_path):
    case, seen = draw_case(seed, WORLD), []
    print(case)
    for phase, layout in enumerate(case.layouts):
        mesh = pc.init_mesh(**layout.mesh, device="cuda" if device == "cuda" else "cpu", timeout=120)
        with pretending("cpu" if device == "cuda" else device):
            steps, weights = train(case, phase, mesh, shared_path)
        seen += steps
        mesh.close()
    # The ranks hold the same whole tensors, so one of them, in turn, does the comparing.
    if mesh.world.rank == seed % WORLD:
        assert_follows_one_process(case, seen, weights, shared_path)
