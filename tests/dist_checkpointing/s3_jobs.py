"""Real processes that save to the tests' S3 server, and are killed or counted.

    python -m tests.dist_checkpointing.s3_jobs FOLDER PORT

As in `crashes`, each job is forked from this process, and the outcomes go to stdout as JSON.
"""

import json
import os
import signal
import socket
import sys
import threading
from pathlib import Path

import fsspec
import torch

import parallel_core as pc
from parallel_core import data_parallel, models
from parallel_core import dist_checkpointing as ckpt
from parallel_core._storage import s3
from tests.dist_checkpointing import crashes
from tests.harness import seaweed
from tests.harness.sampling import ALL

URL = f"s3://{seaweed.BUCKET}"
PART = 5 << 20  # The least that S3 takes.
CONFIG = models.DecoderConfig(vocab_size=512, hidden=128, layers=2, heads=4, ffn_hidden=256)


def large_state(step):
    return crashes.state(step) | {"padding": torch.zeros(PART + (3 << 20), dtype=torch.uint8)}


def intercepted(before=lambda method, fields: None, after=lambda method, fields, answer: None):
    """A stand-in for the method through which s3fs sends its requests."""
    from s3fs import S3FileSystem

    async def call(self, method, *arguments, send=S3FileSystem._call_s3, **fields):
        before(method, fields)
        answer = await send(self, method, *arguments, **fields)
        after(method, fields, answer)
        return answer

    return S3FileSystem, "_call_s3", call


def die_at(number):
    """Kill this process before its `number`th request that changes the store, or once its shard is whole."""
    steps = []

    def step(counts):
        steps.extend([None] * counts)
        if len(steps) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    s3.PART_BYTES = PART
    setattr(
        *intercepted(
            lambda method, _: step(not method.startswith(("get", "head", "list"))),
            lambda method, *_: step(method.startswith("complete")),
        )
    )


def kills(root):
    results = []
    for name, in_background, victim in (("step-1", False, 0), ("step-2", True, 0), ("step-1", True, 1)):
        for number in range(1, 100) if ALL else range(2, 100, 3):
            case = {"name": name, "background": in_background, "victim": victim, "number": number}
            padding = [PART, PART] if name == "step-1" else []  # Each rank then uploads two parts.
            results.append(crashes.run(root, die_at, url=URL, padding=padding, **case))
            if results[-1]["outcomes"][victim] != "SIGKILL":
                break
    return results


def downloads(folder, rank):
    """The bytes that this rank downloads over those that it holds, at two layouts."""
    crashes.join(folder, rank)
    received, ratios = [], {}
    setattr(
        *intercepted(
            after=lambda _, __, answer: received.append("Body" in answer and answer["ContentLength"])
        )
    )

    def start(mesh, seed):
        model = models.build(CONFIG, mesh=mesh, seed=seed)
        return {
            "model": model,
            "optimizer": data_parallel.DistributedOptimizer(model, torch.optim.AdamW, mesh=mesh),
        }

    for axis in ("tp", "dp"):
        mesh = pc.init_mesh(tp=2 if axis == "tp" else 1, device="cpu")
        state, fresh, tokens = start(mesh, 0), start(mesh, 1), torch.arange(8)[None]
        state["model"](tokens, targets=tokens).loss_sum.backward()
        state["optimizer"].step()
        ckpt.save(f"{URL}/counted/{axis}", state, mesh=mesh)
        received.clear()
        ckpt.load(f"{URL}/counted/{axis}", fresh, mesh=mesh)
        for saved, loaded in zip(state["model"].parameters(), fresh["model"].parameters(), strict=True):
            assert torch.equal(saved, loaded)
        weights = sum(weight.nbytes for weight in fresh["model"].parameters())
        ratios[axis] = sum(received) / (weights + 2 * weights / mesh.dp.size)  # Two moments, divided over dp.
    return json.dumps(ratios)


def end_without_waiting(port):
    """A program ends before its background save has uploaded anything, or looked the server's name up."""

    def look_up(host, *rest, look_up=socket.getaddrinfo, **options):
        assert host == "localhost"
        return look_up("127.0.0.1", *rest, **options)

    def program():
        socket.getaddrinfo, s3.PART_BYTES = look_up, PART
        connections = {
            "connector_args": {"force_close": True, "keepalive_timeout": None, "use_dns_cache": False}
        }
        fsspec.config.conf["s3"] |= {"endpoint_url": f"http://localhost:{port}", "config_kwargs": connections}
        ended = threading.main_thread().join
        ckpt.AsyncSaver(mesh=None).save(f"{URL}/ended", large_state(2), progress=lambda *_: ended())

    process = crashes.start(program)
    process.join(60)
    process.kill()


def main(root, port):
    from aiobotocore.session import AioSession

    torch.set_num_threads(1)
    fsspec.config.conf["s3"]["session"] = AioSession()  # Or each fork would parse the S3 API's description.
    outcomes = {"kills": kills(root)}
    torch.optim.AdamW([torch.zeros(1)])  # Its imports are slow, and both ranks need them.
    outcomes["downloads"] = crashes.on_two_ranks(lambda rank: downloads(root, rank))
    end_without_waiting(port)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    with seaweed.endpoint(int(sys.argv[2])):
        main(Path(sys.argv[1]), int(sys.argv[2]))
