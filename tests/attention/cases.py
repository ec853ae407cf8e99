"""Every option of attention, and a float64 reference that knows nothing of blocks or kernels."""

from dataclasses import dataclass, field
from itertools import accumulate, product

import torch

import parallel_core as pc
from parallel_core.attention import Sequences

LENGTHS = {"rows": [21, 21, 21], "packed": [19, 1, 0, 7, 7, 2, 27]}
PADDING = ["none", "left", "right", "holes"]
EXTRAS = [
    "none",
    "softcap",
    "sinks",
    "wide values",
    "narrow values",
    "odd width",
    "dropout",
    "dense",
    "bias",
    "all",
]


@dataclass
class Case:
    packing: str = "rows"
    causal: bool = True
    padding: str = "none"
    prefixes: bool = False
    window: int | None = None
    extra: str = "none"
    chunk: int | None = None
    lengths: list = field(default=None, repr=False)

    def __post_init__(self):
        self.lengths = self.lengths or LENGTHS[self.packing]
        generator, has = torch.Generator().manual_seed(1), lambda extra: self.extra in (extra, "all")
        lengths, longest = torch.tensor(self.lengths), max(self.lengths)
        self.sequence = torch.arange(len(lengths)).repeat_interleave(lengths)
        self.place = torch.cat([torch.arange(length) for length in self.lengths])
        # The last sequence is all padding, and the first has none.
        cut = torch.tensor(
            [0, *[(2 * index + 3) % (n + 1) for index, n in enumerate(self.lengths[1:-1])], 99]
        )
        cut = cut[: len(lengths)]
        self.real = {
            "none": None,
            "left": self.place >= cut[self.sequence],
            "right": self.place < (lengths - cut)[self.sequence],
            "holes": (torch.rand(len(self.place), generator=generator) < 0.6) & (self.place > 2),
        }[self.padding]
        prefixes = torch.tensor([(5 * index + 8) % (length + 2) for index, length in enumerate(self.lengths)])
        self.prefix_lengths = prefixes if self.prefixes else None
        self.dropout, self.kept = pc.Dropout(0.25) if self.extra == "dropout" else None, 1
        self.softcap = 1.5 if has("softcap") else None
        self.width = 5 if self.extra == "odd width" else 16
        self.value_width = 24 if has("wide values") else 8 if self.extra == "narrow values" else self.width
        self.sinks = torch.randn(6, generator=generator) if has("sinks") else None
        self.dense = torch.rand(3, 6, 21, 21, generator=generator) < 0.4 if self.extra == "dense" else None
        self.bias = torch.randn(6, longest, longest, generator=generator) if self.extra == "bias" else None

    def operands(self, dtype):
        """q, k, v and the output's gradient, and then the sinks and the bias, all rounded to `dtype`."""
        shapes = (6, self.width), (2, self.width), (2, self.value_width), (6, self.value_width)
        drawn = [torch.randn(len(self.place), *shape) for shape in shapes]
        return [x if x is None else x.to(dtype) for x in (*drawn, self.sinks, self.bias)]

    def sequences(self, bias=None, move=lambda x: x):
        rows, cu_seqlens = self.packing == "rows", torch.tensor([0, *accumulate(self.lengths)])
        shape = (len(self.lengths), self.lengths[0]) if rows else None
        return Sequences(
            "thd",
            shape=shape,
            cu_seqlens=None if rows else move(cu_seqlens),
            padding_mask=None if self.real is None else move(self.real.view(shape or -1)),
            prefix_lengths=None if self.prefix_lengths is None else move(self.prefix_lengths),
            mask=self.dense,
            sample_ids=torch.arange(len(self.lengths)),
            position_bias=bias,
        )

    def options(self, sinks):
        return {
            "causal": self.causal,
            "window": self.window,
            "chunk": self.chunk,
            "softcap": self.softcap,
            "sinks": sinks,
            "dropout": self.dropout,
            "scale": 0.3,
        }

    def find_dropout_mask(self, attend, dtype):
        """With equal scores and one-hot values, the output of `attend(q, k, v)` shows which weights are kept."""
        if self.dropout is not None:
            q, k = (torch.zeros(len(self.place), heads, self.width, dtype=dtype) for heads in (6, 2))
            shown = attend(q, k, torch.eye(32, dtype=dtype)[self.place, None].repeat(1, 2, 1)).cpu()
            self.kept = (shown[:, :, self.place] > 0).transpose(0, 1) / torch.tensor(0.75).double()

    def reference(self, q, k, v, sinks, bias):
        sequence, place = self.sequence, self.place
        allowed = sequence[:, None] == sequence
        if self.causal:
            prefix = 0 if self.prefix_lengths is None else self.prefix_lengths[sequence]
            allowed &= (place <= place[:, None]) | (place < prefix)
        if self.window:
            allowed &= (place - place[:, None]).abs() < self.window
        if self.chunk:
            real = torch.ones_like(place) if self.real is None else self.real
            skipped = torch.stack([(part.cumsum(0) == 0).sum() for part in real.split(self.lengths)])
            chunks = (place - skipped[sequence]) // self.chunk
            allowed &= chunks == chunks[:, None]
        if self.real is not None:
            allowed &= self.real
        if self.dense is not None:
            allowed = allowed & self.dense[sequence[:, None], :, place[:, None], place].permute(2, 0, 1)
        scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(3, 1)) * 0.3
        scores = scores if self.softcap is None else self.softcap * (scores / self.softcap).tanh()
        scores = scores if bias is None else scores + bias[:, place[:, None], place]
        weights = scores.exp() * allowed
        total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
        return torch.einsum(
            "hqk,khd->qhd", self.kept * weights / total.masked_fill(total == 0, 1), v.repeat_interleave(3, 1)
        )

    def expected(self, q, k, v, upstream, sinks, bias):
        """The output, and the gradients of whichever of q, k, v, the sinks and the bias there are."""
        inputs = [x if x is None else x.double().requires_grad_() for x in (q, k, v, sinks, bias)]
        out = self.reference(*inputs)
        return [out, *torch.autograd.grad(out, [x for x in inputs if x is not None], upstream.double())]


def every_case(extras=EXTRAS):
    """All masks are crossed with each other, and with each of the other options."""
    masks = product(LENGTHS, [(True, False), (True, True), (False, False)], PADDING, [None, 1, 4, 12])
    for (packing, (causal, prefixes), padding, window), extra in product(masks, extras):
        if (packing, extra) != ("packed", "dense"):
            yield Case(packing, causal, padding, prefixes, window, extra)
    for packing, padding, chunk, extra in product(LENGTHS, PADDING, [3, 8], extras):
        if extra != "dense":
            yield Case(packing, padding=padding, extra=extra, chunk=chunk)


def assert_close(actual, expected, dtype, case):
    """Within 1e-10 in float64, and otherwise within a few roundings of the largest value."""
    tolerance = {torch.float64: 1e-10, torch.float32: 1e-5}.get(dtype, 4 * torch.finfo(dtype).eps)
    # Where a query sees one key, the gradients of q and k are 0 by cancellation of terms as large as the others.
    largest = max(float(x.detach().abs().max()) for x in expected[:4])
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        error = (ours.detach().cpu().double() - theirs.detach()).abs().max()
        assert error <= tolerance * max(float(theirs.detach().abs().max()), largest), (
            f"result {index} of {case}"
        )
