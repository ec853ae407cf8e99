"""A chain of small stages, and the same chain in one process with plain autograd."""

import copy

import torch
from torch import nn

from parallel_core import pipeline_parallel as pp
from tests.harness.compare import assert_exact

WIDTH = 5
LAYOUTS = [
    ("gpipe", 1),
    ("gpipe", 2),
    ("1f1b", 1),
    ("interleaved", 2),
    ("interleaved", 3),
    ("zero_bubble", 1),
    ("zero_bubble", 2),
    ("zero_bubble_v", 2),
    ("v_half", 2),
    ("dual_pipe_v", 2),
]


class Link(nn.Module):
    """Passes a lone tensor."""

    def __init__(self, last):
        super().__init__()
        self.linear, self.last = nn.Linear(WIDTH, WIDTH, dtype=torch.float64), last

    def forward(self, previous, microbatch):
        out = self.linear(microbatch if previous is None else previous).tanh()
        return (out - microbatch).square().sum() if self.last else out


def chain(count, kind=Link):
    """The same weights on every rank."""
    with torch.random.fork_rng():
        torch.manual_seed(count)
        return [kind(last=index == count - 1) for index in range(count)]


def microbatches(count, seed=0):
    """Sizes that change from one to the next, some of them empty."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [((seed + index + 1) % 4, 1 + index % 3, WIDTH) for index in range(count)]
    return [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]


def declared(stage, microbatch):
    return torch.empty_like(microbatch, device="meta", requires_grad=True)


def through(stages, microbatch):
    value = None
    for stage in stages:
        value = stage(value, microbatch)
    return value


def pipeline_of(stages, group, schedule="1f1b", **options):
    """A pipeline over copies of this rank's stages, which are left to serve as the reference."""
    if isinstance(schedule, str):
        mine = pp.stage_ids(schedule, ranks=group.size, rank=group.rank, chunks=len(stages) // group.size)
    else:
        mine = schedule.stage_ids(group.rank)
    held = {index: pp.defer_weight_grads(copy.deepcopy(stages[index])) for index in mine}
    return pp.Pipeline(held, group=group, schedule=schedule, **options)


def assert_same_grads(pipeline, stages):
    for index, stage in pipeline.stages.items():
        expected = {name: p.grad for name, p in stages[int(index)].named_parameters()}
        assert_exact({name: p.grad for name, p in stage.named_parameters()}, expected)


def assert_step_matches(pipeline, stages, batch, scale=0.25):
    """Gradients add to whatever both sides hold already."""
    result = pipeline.step(batch, scale=scale)
    outputs = [through(stages, microbatch) for microbatch in batch]
    loss = scale * sum(output["loss"] if isinstance(output, dict) else output for output in outputs)
    loss.backward()
    assert_exact(result.loss, loss.detach())
    assert_same_grads(pipeline, stages)
    return result
