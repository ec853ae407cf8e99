"""Saves and loads a checkpoint in a bucket, beside s3fs moving the same bytes.

torchrun --nproc-per-node 2 -m benchmarks.object_storage [--folder s3://bucket/scratch]

With no --folder, it starts the tests' SeaweedFS on loopback, which `make seaweedfs` installs.
"""

from __future__ import annotations

import secrets
from contextlib import ExitStack, suppress

import fsspec
import torch

from benchmarks.checkpoint import Cases
from benchmarks.harness import Bench, Contender
from parallel_core import dist_checkpointing as ckpt
from parallel_core._storage.s3 import PART_BYTES
from parallel_core._storage.transfers import RANGE_BYTES, STREAMS
from parallel_core.comm.values import gather_values
from tests.harness import seaweed


def measure(bench: Bench, root: str) -> None:
    cases, fs = Cases(bench), fsspec.filesystem("s3", use_listings_cache=False, max_concurrency=STREAMS)
    state, raw = {"model": cases.build(0)}, f"{root}/raw-{bench.world.rank}"
    data = (
        torch.cat([weight.detach().flatten() for weight in state["model"].parameters()])
        .cpu()
        .numpy()
        .tobytes()
    )

    def clear() -> None:
        gather_values(None, bench.world)
        if bench.world.rank == 0:
            with suppress(FileNotFoundError):
                fs.rm(root, recursive=True)

    def save() -> None:
        ckpt.save(f"{root}/step", state, mesh=cases.mesh)

    def upload() -> None:
        fs.pipe_file(raw, data, chunksize=PART_BYTES)

    if bench.wants(title := f"Save {cases.size}"):
        contenders = {"ours": Contender(save, clear), "raw upload": Contender(upload, clear, "reference")}
        timing = bench.time(title, contenders, repeats=7, warmup=1)
        bench.target("Save: time over a raw upload's", timing.ratio(over="raw upload"), at_most=1.2)
    if bench.wants(title := f"Load {cases.size}"):
        save()
        upload()
        contenders = {
            "ours": Contender(lambda: ckpt.load(f"{root}/step", state, mesh=cases.mesh)),
            "raw download": Contender(lambda: fs.cat_file(raw, chunksize=RANGE_BYTES), role="reference"),
        }
        bench.time(title, contenders, repeats=7, warmup=1)
    clear()
    gather_values(None, bench.world)


def main() -> None:
    bench = Bench("object_storage", __doc__)
    folder = bench.args.folder if str(bench.args.folder).startswith("s3://") else None
    if folder is None and not seaweed.program():
        bench.target("Save: time over a raw upload's (needs make seaweedfs)", None, at_most=1.2)
        bench.finish()
        return
    with ExitStack() as stack:
        if folder is None:
            port = None if bench.world.rank else stack.enter_context(seaweed.serving(bench.args.folder)).port
            stack.enter_context(seaweed.endpoint(gather_values(port, bench.world)[0]))
        name = gather_values(secrets.token_hex(8), bench.world)[0]
        measure(bench, f"{(folder or f's3://{seaweed.BUCKET}').rstrip('/')}/{name}")
    bench.finish()


if __name__ == "__main__":
    main()
