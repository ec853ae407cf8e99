"""What the contenders of the step benchmarks share: shapes, weights, batches, attention and the timed turn."""

from __future__ import annotations

import gc
import inspect
import json
import math
import random
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

import parallel_core as pc
from benchmarks.harness import Contender, Seconds, synchronize
from benchmarks.memory import peak_bytes
from benchmarks.workloads import Answers, Workload, samples, token_ids, training_dtype
from parallel_core import models
from parallel_core.data_parallel import DistributedOptimizer

NORM_EPS, ROPE_BASE, MAX_GRAD_NORM = 1e-5, 500_000.0, 1.0
# The rate changes no work. At this one the weights stay put, so contenders still agree in a later case.
ADAMW = {"lr": 1e-12}
# Through 16 layers, bf16's rounding moves the compared gradient by about 0.07 of its norm, and a wrong mask by 1.5.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.25}
_GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
_LOGICAL_NAMES = {
    "model.": "",
    "embed_tokens": "embedding",
    "lm_head": "head",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "mlp_norm",
    "self_attn.o_proj": "attention.out",
    "self_attn": "attention",
    "_proj": "",
}


class Shape(NamedTuple):
    """A Llama's architecture."""

    hidden: int
    ffn_hidden: int
    layers: int
    heads: int
    kv_heads: int
    vocab: int
    tied: bool

    def config(self) -> dict[str, Any]:
        """The contents of its `config.json`."""
        return {
            "model_type": "llama",
            "hidden_size": self.hidden,
            "intermediate_size": self.ffn_hidden,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocab,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": 8192,
            "rms_norm_eps": NORM_EPS,
            "rope_theta": ROPE_BASE,
        }

    def matrices(self) -> dict[str, tuple[int, int]]:
        """The shapes of one layer's."""
        hidden, inner, keys = self.hidden, self.ffn_hidden, self.hidden // self.heads * self.kv_heads
        attention = {"q": (hidden, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, hidden)}
        mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        return {f"self_attn.{name}_proj": size for name, size in attention.items()} | {
            f"mlp.{name}_proj": size for name, size in mlp.items()
        }

    def flops(self, lengths: Iterable[int]) -> int:
        """Forward and backward for documents of these lengths, with causal attention counted by half."""
        multiplied = self.layers * sum(map(math.prod, self.matrices().values())) + self.vocab * self.hidden
        return sum(6 * length * (multiplied + self.layers * length * self.hidden) for length in lengths)

    def weights(self, device: torch.device) -> dict[str, Tensor]:
        """By the names of `transformers`. They are drawn on the device, and come out alike in every process."""
        drawn = {}
        for name, size in self._sizes():
            generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
            noise = torch.randn(size, generator=generator, device=device).mul_(self.hidden**-0.5)
            drawn[f"{name}.weight"] = noise.add_(len(size) == 1).to(training_dtype(device))
        return drawn

    def _sizes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (self.hidden,))
        for name in ("model.embed_tokens", *(() if self.tied else ("lm_head",))):
            yield name, (self.vocab, self.hidden)
        for layer in range(self.layers):
            for name, size in (self.matrices() | norms).items():
                yield f"model.layers.{layer}.{name}", size
        yield "model.norm", (self.hidden,)


LLAMA_1B = Shape(2048, 8192, 16, 32, 8, 128_256, tied=True)
TINY = Shape(64, 128, 1, 4, 2, 256, tied=True)


def our_llama(shape: Shape, weights: dict[str, Tensor], device: torch.device) -> Any:
    model = models.build(shape.config(), mesh=pc.Mesh.single(device), dtype=training_dtype(device))
    renamed = {}
    for name, weight in weights.items():
        for theirs, ours in _LOGICAL_NAMES.items():
            name = name.replace(theirs, ours)
        renamed[name] = weight
    pc.load_full_state_dict(model, renamed)
    return model


def transformers_llama(shape: Shape, weights: dict[str, Tensor], attention: str = "sdpa") -> Any:
    """Its parameters are the memory of `weights`, which several models can so share."""
    import transformers

    config = transformers.AutoConfig.for_model(**shape.config())
    table = weights["model.embed_tokens.weight"]
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=table.dtype, attn_implementation=attention
        )
    model.load_state_dict({"lm_head.weight": table} | weights, assign=True)
    if shape.tied:
        model.lm_head.weight = model.model.embed_tokens.weight
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(table.device)
    return model


def read_export(folder: str, device: torch.device) -> tuple[SimpleNamespace, dict[str, Tensor]]:
    """The config and the weights that `save_pretrained` wrote."""
    config = SimpleNamespace(**json.loads(Path(folder, "config.json").read_text()))
    files = [load_file(path, device=str(device)) for path in Path(folder).glob("*.safetensors")]
    return config, {name: weight for file in files for name, weight in file.items()}


class Documents(NamedTuple):
    """Where the documents of a packed batch end, counting through its rows from 0, on the host and the device."""

    bounds: tuple[int, ...]
    offsets: Tensor
    longest: int


class Batch(NamedTuple):
    """One microbatch. `documents` is `None` if each row is one."""

    ids: Tensor
    targets: Tensor
    positions: Tensor
    documents: Documents | None

    @classmethod
    def draw(cls, rows: int, length: int, packed: bool, vocab: int, device: torch.device) -> Batch:
        lengths = document_lengths(rows, length, packed)
        positions = torch.cat([torch.arange(count) for count in lengths]).view(rows, length)
        offsets = torch.tensor([0, *lengths]).cumsum(0).int()
        documents = Documents(tuple(offsets.tolist()), offsets.to(device), max(lengths)) if packed else None
        return cls(*(x.to(device) for x in (*token_ids(rows, length, vocab), positions)), documents)


def document_lengths(rows: int, length: int, packed: bool) -> list[int]:
    """Packed ones are log-normal, about seven to a row, and are cut at its end."""
    lengths, draws = [], random.Random(0)
    for _ in range(rows):
        left = length
        while left:
            wanted = math.ceil(draws.lognormvariate(math.log(length / 10), 1)) if packed else length
            lengths.append(min(left, wanted))
            left -= lengths[-1]
    return lengths


def attend(q: Tensor, k: Tensor, v: Tensor, documents: Documents | None) -> Tensor:
    """Causal attention over `[rows, length, heads, features]` by torch's fused kernels.

    It is lent to the peers whose own fused attention needs a package that has to be compiled.
    """
    if documents is None:
        by_head = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(1, 2)
    flat = [x.flatten(0, 1) for x in (q, k, v)]
    if q.device.type != "cpu":
        return attend_varlen(*flat, documents).view(q.shape)
    spans = pairwise(documents.bounds)
    return torch.cat(
        [attend(*(x[None, start:stop] for x in flat), None) for start, stop in spans], 1
    ).reshape(q.shape)


def attend_varlen(q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> Tensor:
    _, offsets, longest = documents
    options = {"scale": q.shape[-1] ** -0.5, "window_size": (-1, 0), **_GROUPED_HEADS}
    return varlen_attn(q, k, v, offsets, offsets, longest, longest, **options)


class MasterAdamW:
    """The peers' optimizer: torch's fused AdamW on fp32 master weights, which clips inside its kernel."""

    def __init__(self, model: nn.Module, **options: Any) -> None:
        self._weights = list(model.parameters())
        self._masters = [weight.detach().float() for weight in self._weights]  # In fp32 they are the weights.
        self._adamw = torch.optim.AdamW(self._masters, fused=True, **options)

    @torch.no_grad()
    def step(self) -> None:
        norms = torch._foreach_norm([weight.grad for weight in self._weights], dtype=torch.float32)
        norm = torch.stack(norms).norm()
        for weight, master in zip(self._weights, self._masters, strict=True):
            master.grad, weight.grad = weight.grad.float(), None
        self._adamw.grad_scale = (norm / MAX_GRAD_NORM).clamp(min=1)  # The fused step divides by it.
        self._adamw.step()
        if self._weights[0].dtype != torch.float32:
            torch._foreach_copy_(self._weights, self._masters)

    def zero_grad(self) -> None:
        self._adamw.zero_grad()

    def close(self) -> None:
        self._adamw.state.clear()


@dataclass(frozen=True)
class Trainer:
    """One contender on one case.

    Optimizer state for all contenders would not fit on one card. So each makes its own for a turn, takes untimed
    steps until the allocator has settled, times one, and gives the memory back.

    Attributes:
        model: Has the weights.
        loss: The mean loss of one microbatch.
        probe: The first layer's first norm weight, whose gradient has passed through the whole model.
        microbatches: How many a step takes.
        optimizer: Makes the optimizer for `model`.
    """

    model: nn.Module
    loss: Callable[[], Tensor]
    probe: Tensor
    microbatches: int
    optimizer: Callable[..., Any] = MasterAdamW

    def workload(self) -> Workload:
        return Workload(Contender(self._turn, setup=lambda: None), self._answers, self._peak_bytes)

    def _answers(self) -> Answers:
        try:
            loss = self.loss()
            loss.backward()
            norm = nn.utils.get_total_norm([weight.grad.float().norm() for weight in self.model.parameters()])
            return {
                "loss": [loss.item()],
                "gradient norm": [norm.item()],
                "a gradient": samples(self.probe.grad),
            }
        finally:
            self._release()

    def _turn(self) -> Seconds:
        return self._train(untimed=2 if self.probe.is_cuda else 1)

    def _train(self, untimed: int) -> Seconds:
        optimizer = self.optimizer(self.model, **ADAMW)
        try:
            for _ in range(untimed + 1):
                synchronize(self.probe.device)
                start = time.perf_counter()
                for _ in range(self.microbatches):
                    (self.loss() / self.microbatches).backward()
                optimizer.step()
                optimizer.zero_grad()
            synchronize(self.probe.device)
            return Seconds(time.perf_counter() - start)
        finally:
            optimizer.close()
            del optimizer
            self._release()

    def _peak_bytes(self) -> int:
        """What it would need with the device to itself. A turn runs on copies of the weights, so they count too."""
        originals = {weight: weight.data for weight in self.model.parameters()}

        def train_copies() -> None:
            for weight in originals:
                weight.data = weight.data.clone()
            self._train(untimed=1)

        try:
            return peak_bytes(Contender(train_copies), self.probe.device)
        finally:
            for weight, data in originals.items():
                weight.data = data
            self._release()

    def _release(self) -> None:
        self.model.zero_grad()
        if self.probe.is_cuda:
            gc.collect()
            torch.cuda.empty_cache()  # Some contenders are in other processes.


def our_workload(model: Any, batch: Batch, microbatches: int) -> Workload:
    ids, targets, _, documents = batch
    bounds = documents and list(documents.bounds)
    return Trainer(
        model,
        lambda: model(ids, targets=targets, cu_seqlens=bounds).loss_sum / targets.numel(),
        model.layers["0"].attention_norm.weight,
        microbatches,
        partial(
            DistributedOptimizer,
            optimizer_class=torch.optim.AdamW,
            mesh=model.mesh,
            max_grad_norm=MAX_GRAD_NORM,
        ),
    ).workload()
