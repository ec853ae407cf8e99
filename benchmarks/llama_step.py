"""One training step of a Llama on one device, beside `transformers` eager, compiled and with Liger.

A step is forward, backward and torch's fused AdamW. A GPU gets the architecture of Llama 3.2 1B, and a CPU a
small one. All contenders start from the same random weights, and must agree on loss and gradient norm.
"""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks.harness import Bench, Contender, peer
from benchmarks.memory import peak_bytes
from benchmarks.workloads import compiled, require_liger, require_same, token_ids, training_dtype
from parallel_core import Mesh, models

_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
# The fields above, then the batch and the length.
_SIZES = {
    "cuda": (2048, 8192, 16, 32, 8, 128256, 4, 2048),
    "cpu": (512, 2048, 4, 8, 2, 32064, 2, 512),
    "quick": (64, 128, 1, 4, 2, 256, 2, 16),
}
# Dense bf16 TFLOP/s from the makers' data sheets, by a part of the device's name.
_PEAK_TFLOPS = {"H100 80GB HBM3": 989.0, "H200": 989.0, "A100": 312.0}
_TOLERANCE = 0.02
Loss = Callable[[Tensor, Tensor], Tensor]


def _ours(original: Any, device: torch.device) -> tuple[nn.Module, Loss]:
    with tempfile.TemporaryDirectory() as folder:
        original.save_pretrained(folder)
        model = models.from_pretrained(folder, mesh=Mesh.single(device), dtype=original.dtype).train()
    return model, lambda ids, targets: model(ids, targets=targets).loss_sum / targets.numel()


def _eager(original: Any) -> tuple[nn.Module, Loss]:
    model = copy.deepcopy(original)
    return model, lambda ids, targets: model(ids, labels=targets, shift_labels=targets).loss


def _compiled(original: Any, quick: bool) -> tuple[nn.Module, Loss]:
    """Compiling a layer once for all of them takes a fraction of the time of compiling the model."""
    model = copy.deepcopy(original)
    for part in (*model.model.layers, model.model.norm):
        part.forward = compiled(part.forward, quick=quick)

    def head(hidden: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model.lm_head(hidden).float().flatten(0, 1), targets.flatten())

    fused_head = compiled(head, quick=quick)
    return model, lambda ids, targets: fused_head(model.model(ids).last_hidden_state, targets)


def _with_liger(original: Any, device: torch.device) -> tuple[nn.Module, Loss]:
    """Liger replaces names in the module that all Llamas share, so they are put back after each use."""
    require_liger(device)
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    model, loss = _eager(original)
    names = ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP")
    with mock.patch.multiple(modeling_llama, **{name: getattr(modeling_llama, name) for name in names}):
        apply_liger_kernel_to_llama(model=model)
        rope = modeling_llama.apply_rotary_pos_emb
    return model, mock.patch.object(modeling_llama, "apply_rotary_pos_emb", rope)(loss)


class Trainer:
    """A model with its optimizer and one batch."""

    def __init__(self, model: nn.Module, loss: Loss, batch: list[Tensor]) -> None:
        self._model, self._loss = model, partial(loss, *batch)
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        first = self._loss()
        first.backward()
        norm = torch.stack([parameter.grad.float().norm() for parameter in model.parameters()]).norm()
        self.first = {"loss": [first.item()], "gradient norm": [norm.item()]}
        self._optimizer.zero_grad()

    def step(self) -> None:
        self._loss().backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def peak_bytes(self, device: torch.device) -> int:
        """Weights, optimizer state and a step's own peak: what it would need with the device to itself."""
        state = [value for entry in self._optimizer.state.values() for value in entry.values()]
        held = sum(tensor.nbytes for tensor in (*self._model.parameters(), *state))
        return held + peak_bytes(Contender(self.step), device)


def main() -> None:
    import transformers

    bench = Bench("llama_step", __doc__)
    device = bench.device
    *sizes, batch_size, length = _SIZES["quick" if bench.quick else device.type]
    config = transformers.LlamaConfig(
        **dict(zip(_FIELDS, sizes, strict=True)), tie_word_embeddings=True, use_cache=False
    )
    transformers.logging.disable_progress_bar()
    with device:
        original = transformers.AutoModelForCausalLM.from_config(
            config, dtype=training_dtype(device), attn_implementation="sdpa"
        )
    batch = [some.to(device) for some in token_ids(batch_size, length, config.vocab_size)]
    trainers = {"parallel-core": Trainer(*_ours(original, device), batch)}
    contenders = {"parallel-core": Contender(trainers["parallel-core"].step)}

    def rival(name: str, build: Callable[[], tuple[nn.Module, Loss]]) -> Contender:
        trainer = trainers[name] = Trainer(*build(), batch)
        require_same(trainer.first, trainers["parallel-core"].first, _TOLERANCE)
        return Contender(trainer.step)

    builders = {
        "transformers": partial(_eager, original),
        "transformers, Liger": partial(_with_liger, original, device),
        "transformers, compiled": partial(_compiled, original, bench.quick),
    }
    contenders |= {
        name: peer(partial(rival, name, build)) for name, build in builders.items() if bench.wants(name)
    }

    parameters, tokens = original.num_parameters(), batch_size * length
    # Three passes of two operations for each weight, and for the causal half of attention's two products.
    flops = 6 * tokens * (parameters + config.num_hidden_layers * length * config.hidden_size)
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    known = next((value for part, value in _PEAK_TFLOPS.items() if part in device_name), None)
    peak = bench.args.peak_tflops or known

    def columns(name: str, seconds: float) -> dict[str, float | None]:
        tflops = flops / seconds / 1e12
        memory = trainers[name].peak_bytes(device) / 1e6
        return {
            "tokens/s": tokens / seconds,
            "TFLOP/s": tflops,
            "MFU": peak and tflops / peak,
            "peak MB": memory,
        }

    title = f"Llama of {parameters / 1e6:,.1f}M parameters, {batch_size} × {length:,} tokens, "
    title += str(original.dtype).removeprefix("torch.")
    bench.time(title, contenders, repeats=10 if device.type == "cuda" else 5, columns=columns)
    bench.finish()


if __name__ == "__main__":
    main()
