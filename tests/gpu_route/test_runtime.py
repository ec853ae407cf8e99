"""The start and the end of a job on GPUs, with made-up answers from `torch.cuda`."""

import contextlib
import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch

import parallel_core as pc
from parallel_core import _devices as devices
from parallel_core.comm import mesh as meshes
from parallel_core.comm import startup
from tests.harness.cards import pretending


@pytest.fixture
def two_gpus(monkeypatch):
    """Returns the list of the devices that were made current."""
    current = []
    for name, answer in {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 2,
        "set_device": current.append,
        "current_device": lambda: 1,
        "get_device_properties": lambda device: SimpleNamespace(uuid=device.index),
    }.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    return current


def test_a_rank_takes_the_gpu_of_its_local_rank(two_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert (
        two_gpus == [meshes._choose_device(None)] == [torch.device("cuda", 1)] == [devices.default_device()]
    )


@pytest.mark.parametrize(("ranks", "backend"), [("2", meshes._GPU_BACKEND), ("3", "gloo")])
def test_a_job_starts_on_nccl_where_each_rank_has_a_gpu(two_gpus, monkeypatch, ranks, backend):
    started = []
    for name, value in {"RANK": "0", "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(startup, "start", lambda backend, timeout: started.append(backend))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: False)
    pc.init_mesh()
    assert started == [backend]
    monkeypatch.setenv(
        "SLURM_GPUS_PER_TASK", "2"
    )  # Then the GPUs that it sees are its own, unless torchrun shares them.
    pc.init_mesh()
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "1")
    pc.init_mesh()
    assert started[1:] == [meshes._GPU_BACKEND, backend]


@pytest.mark.world(2)
def test_ranks_on_one_card_get_gloo_unless_nccl_takes_them_for_two_hosts(mesh, monkeypatch, recwarn):
    def backend(index):
        return meshes._agree_on_backend([1], torch.device("cuda", index), timedelta(seconds=30))[0]

    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=device.index)
    )
    assert (backend(mesh.world.rank), backend(0)) == (meshes._GPU_BACKEND, "gloo")
    monkeypatch.setenv("NCCL_HOSTID", str(mesh.world.rank))
    assert backend(0) == meshes._GPU_BACKEND
    assert [str(each.message)[:27] for each in recwarn] == ["Ranks 0, 1 each share a GPU"] * (
        mesh.world.rank == 0
    )


def test_after_a_crash_a_rank_does_not_wait_in_nccls_shutdown(two_gpus, monkeypatch):
    ended = []
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: ended.append(True))
    for error in (ValueError(), None):
        monkeypatch.setattr(sys, "last_value", error, raising=False)
        startup._shut_down()
        assert len(ended) == (error is None)


def test_the_gpus_generator_is_saved_and_restored(two_gpus, monkeypatch):
    restored, state = [], torch.arange(16, dtype=torch.uint8)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda: state)
    monkeypatch.setattr(torch.cuda, "set_rng_state", restored.append)
    devices.restore_gpu_generator(devices.gpu_generator_state())
    assert restored == [state]


def test_only_a_gpu_is_made_current(monkeypatch):
    entered, device = [], torch.device("cpu")
    monkeypatch.setattr(
        torch.cuda, "device", lambda device: entered.append(device) or contextlib.nullcontext()
    )
    with devices.made_current(device):
        assert not entered
    with pretending("H100"), monkeypatch.context() as patch:
        patch.setattr(devices.torch.cuda, "device", torch.cuda.device)
        with devices.made_current(device):
            assert entered == [device]


def test_another_thread_inherits_the_gpu_and_its_stream(monkeypatch):
    entered, device = [], torch.device("cpu")
    monkeypatch.setattr(devices, "current_place", lambda place: (place, "the caller's stream"))
    place = devices.inherited_place(device)
    assert not entered
    with pretending("H100"), monkeypatch.context() as patch:
        for name in ("device", "stream"):
            patch.setattr(
                devices.torch.cuda, name, lambda each: entered.append(each) or contextlib.nullcontext()
            )
        with place:
            assert entered == [device, "the caller's stream"]


def test_a_job_on_the_fake_back_end_asks_no_other_rank(monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_backend", lambda: "fake")
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    assert meshes._agree_on_backend([1], torch.device("cuda", 0), timedelta(seconds=1))[0] == "fake"
