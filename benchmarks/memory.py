"""Peak memory as torch's allocator sees it, on a GPU or a CPU."""

from __future__ import annotations

from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness import Contender


def peak_bytes(contender: Contender, device: torch.device) -> int:
    """The most bytes that one run holds beyond those allocated before it."""
    if contender.setup:
        contender.setup()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        contender.run()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        contender.run()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate((e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())), initial=0))
