"""Saves, loads and reshards a checkpoint, beside torch.distributed.checkpoint and the bare disk.

torchrun --nproc-per-node 2 -m benchmarks.checkpoint
"""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import parallel_core as pc
from benchmarks.checkpoint_planning import STYLES, claims
from benchmarks.harness import Bench, Contender, peer
from parallel_core import dist_checkpointing as ckpt
from parallel_core import tensor_parallel as tp
from parallel_core.comm.values import gather_values
from parallel_core.dist_checkpointing.manifest import Index
from parallel_core.dist_checkpointing.planning import plan

TORCH = "torch.distributed.checkpoint"


class Cases:
    """A stack of square fp32 weights that tensor parallelism cuts."""

    def __init__(self, bench: Bench) -> None:
        self.bench, self.mesh = bench, pc.init_mesh(tp=bench.world.size)
        self.width, self.layers = (64, 2) if bench.quick else (2048, 32)
        self.size = f"{self.layers * self.width**2 * 4 / 2**20:g} MiB"

    def build(self, dim: int, factor: int = 1) -> nn.Module:
        """The weights, cut along `dim`."""
        kind = tp.RowParallelLinear if dim else tp.ColumnParallelLinear
        model = nn.Sequential(
            *(
                kind(self.width, self.width, False, group=self.mesh.tp, device="meta")
                for _ in range(factor * self.layers)
            )
        )
        values = torch.randn(model[0].weight.shape, device=self.bench.device)
        for parameter in model.to_empty(device=self.bench.device).parameters():
            parameter.detach().copy_(values)
        return model

    def as_dtensors(self, model: nn.Module, dim: int) -> dict[str, torch.Tensor]:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import DTensor, Shard

        grid = DeviceMesh.from_group(self.mesh.tp.process_group, self.bench.device.type)
        whole = {"shape": (self.width, self.width), "stride": (self.width, 1)}
        return {
            n: DTensor.from_local(p.detach(), grid, [Shard(dim)], **whole)
            for n, p in model.named_parameters()
        }

    def torchs(
        self, action: str, model: nn.Module, dim: int, folder: Path, setup: Callable[[], None] | None
    ) -> Contender:
        def make() -> Contender:
            import torch.distributed.checkpoint as dcp

            state = self.as_dtensors(model, dim)
            return Contender(lambda: getattr(dcp, action)(state, checkpoint_id=folder), setup)

        return peer(make)

    def clear(self, folder: Path) -> None:
        gather_values(None, self.mesh.world)
        if self.mesh.world.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            os.sync()

    def time_saving(
        self, model: nn.Module, folder: Path, title: str, repeats: int, with_torch: bool = False
    ) -> tuple[float | None, float | None]:
        def raw() -> None:
            with open(folder / f"raw-{self.mesh.world.rank}", "wb") as file:
                for parameter in model.parameters():
                    file.write(parameter.detach().cpu().numpy().data)
                file.flush()
                os.fsync(file.fileno())

        contenders = {
            "ours": Contender(
                lambda: ckpt.save(folder, {"model": model}, mesh=self.mesh), lambda: self.clear(folder)
            ),
            "raw write and fsync": Contender(raw, lambda: self.clear(folder), "reference"),
        }
        if with_torch:
            contenders[TORCH] = self.torchs("save", model, 0, folder, lambda: self.clear(folder))
        timing = self.bench.time(title, contenders, repeats=repeats, warmup=1)
        self.clear(folder)
        return timing.median(), timing.ratio(over="raw write and fsync")

    def time_loading(self, saved: nn.Module, root: Path) -> None:
        ckpt.save(root / "ours", {"model": saved}, mesh=self.mesh)
        if (theirs := self.torchs("save", saved, 0, root / "torch", None)).run:
            theirs.run()
        for title, dim in (
            (f"Load {self.size}, same layout", 0),
            (f"Load {self.size}, rows resharded to columns", 1),
        ):
            state = {"model": self.build(dim)}

            def ours(checksums: bool, state: dict[str, nn.Module] = state) -> Callable[[], object]:
                return lambda: ckpt.load(root / "ours", state, mesh=self.mesh, checksums=checksums)

            contenders = {"ours": ours(True), "ours, no checksums": ours(False)}
            timing = self.bench.time(
                title,
                {**contenders, TORCH: self.torchs("load", state["model"], dim, root / "torch", None)},
                repeats=7,
                warmup=1,
            )
            self.bench.target(f"{title}: time over torch's", timing.ratio("ours, no checksums"), at_most=1.0)
            self.bench.target(f"{title}: with checksums", timing.ratio("ours"), at_most=1.25)

    def time_pause(self, model: nn.Module, folder: Path) -> None:
        saver = ckpt.AsyncSaver(mesh=self.mesh)
        pinned = self.bench.device.type == "cuda"
        copies = [torch.empty(parameter.shape, pin_memory=pinned) for parameter in model.parameters()]

        def copy() -> None:
            for target, parameter in zip(copies, model.parameters(), strict=True):
                target.copy_(parameter.detach(), non_blocking=True)

        def settle() -> None:
            saver.wait()
            self.clear(folder)

        contenders = {
            "ours": Contender(lambda: saver.save(folder / "step", {"model": model}), settle),
            "one memory copy": Contender(copy, settle, "reference"),
        }
        timing = self.bench.time(f"Pause of a background save, {self.size}", contenders, repeats=7, warmup=1)
        settle()
        self.bench.target("Pause over one memory copy", timing.ratio(over="one memory copy"), at_most=1.5)

    def extra_mib(self, work: Callable[[], object]) -> float | None:
        """How far the process's resident memory rises, on the rank where it rises most. Only Linux can tell."""

        def peak() -> int:
            return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:
            return None
        before = peak()
        work()
        return max(gather_values(peak() - before, self.mesh.world)) / 1024

    def measure_memory(self, model: nn.Module, folder: Path) -> None:
        other = self.build(1)
        figures = {
            "save": self.extra_mib(lambda: ckpt.save(folder, {"model": model}, mesh=self.mesh)),
            "load, resharded": self.extra_mib(lambda: ckpt.load(folder, {"model": other}, mesh=self.mesh)),
        }
        self.bench.record(f"Extra memory, {self.size}", figures, unit="MiB")
        for name, figure in figures.items():
            self.bench.target(f"Extra MiB to {name}", figure, at_most=64 + model[0].weight.nbytes / 2**20)

    def measure_growth(self, model: nn.Module, folder: Path) -> None:
        times = []
        for factor, sized in ((1, model), (10, self.build(0, 10))):
            saving, _ = self.time_saving(sized, folder, f"Growth: save {factor} × {self.size}", repeats=3)
            state = {"model": sized}
            ckpt.save(folder, state, mesh=self.mesh)
            load = {"ours": lambda state=state: ckpt.load(folder, state, mesh=self.mesh)}
            times.append(
                (
                    saving,
                    self.bench.time(
                        f"Growth: load {factor} × {self.size}", load, repeats=3, warmup=1
                    ).median(),
                )
            )
            self.clear(folder)
        for name, small, large in zip(("save", "load"), *times, strict=True):
            self.bench.target(f"Time to {name} ten times the size", large / small, at_most=12)

    def time_planning(self) -> None:
        sizes = (
            {"tp": 2, "pp": 2, "dp": 2, "layers": 2}
            if self.bench.quick
            else {"tp": 8, "pp": 8, "dp": 64, "layers": 80}
        )
        ranks = sizes["tp"] * sizes["pp"] * sizes["dp"]
        planning, parsing, megabytes = {}, {}, {}
        for style in STYLES if self.mesh.world.rank == 0 else ():
            texts = [claim.text for claim in claims(style, **sizes)]
            start = time.perf_counter()
            index, _ = plan(texts)
            planning[style] = time.perf_counter() - start
            text = json.dumps(index.to_json(), separators=(",", ":"))
            start = time.perf_counter()
            Index.from_json(json.loads(text), ranks)
            parsing[style], megabytes[style] = time.perf_counter() - start, len(text) / 2**20
        self.bench.record(
            f"Planning a save of 70B parameters on {ranks:,} ranks", planning, unit="seconds", notes=STYLES
        )
        self.bench.record("Its manifest", megabytes, unit="MiB")
        self.bench.record("Reading and checking that manifest", parsing, unit="seconds")
        self.bench.target("Seconds to plan", max(planning.values(), default=None), at_most=10)


def main() -> None:
    bench = Bench("checkpoint", __doc__)
    cases = Cases(bench)
    made = tempfile.mkdtemp(dir=bench.args.folder) if bench.world.rank == 0 else None
    root, model = Path(gather_values(made, bench.world)[0]), cases.build(0)
    try:
        if bench.wants(title := f"Save {cases.size}"):
            _, ratio = cases.time_saving(model, root / "a", title, repeats=7, with_torch=True)
            bench.target("Save: time over a raw write's", ratio, at_most=1.15)
        if bench.wants("Load"):
            cases.time_loading(model, root)
        if bench.wants("Pause"):
            cases.time_pause(model, root / "a")
        if bench.wants("Extra memory"):
            cases.measure_memory(model, root / "a")
        if bench.wants("Planning"):
            cases.time_planning()
        if bench.wants("Growth"):
            cases.measure_growth(model, root / "a")
        gather_values(None, bench.world)
    finally:
        if made:
            shutil.rmtree(made)
    bench.finish()


if __name__ == "__main__":
    main()
