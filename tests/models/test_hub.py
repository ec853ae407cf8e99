"""Hub names, with the real client and a small hub on this machine's loopback address."""

import hashlib
import json
import threading
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

import parallel_core as pc
from parallel_core import lora, models
from parallel_core.comm.values import gather_values

CONFIG = models.DecoderConfig(vocab_size=37, hidden=16, layers=1, heads=2, ffn_hidden=24)
NAME, OLD, NEW = "someone/tiny", "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, (revision, name) = self.server, self.path.split("/")[-2:]
        hub.requests.append((self.command, revision, name))
        commit = hub.main if revision == "main" else revision
        hub.main = hub.pushed or hub.main
        path, data, headers = hub.root / commit / name, b"", {"X-Repo-Commit": commit}
        if name in hub.statuses:
            status, headers = hub.statuses[name], {}
        elif path.exists():
            status, data = 200, path.read_bytes()
            headers["ETag"] = hashlib.sha1(data).hexdigest()
        else:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Each rank has its own server, which shows who asked for what, and its own cache."""
    from huggingface_hub import constants
    from huggingface_hub.utils import _http

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    vars(server).update(root=tmp_path, main=OLD, pushed=None, statuses={}, requests=[])
    for seed, commit in enumerate((OLD, NEW)):
        model = models.build(CONFIG, seed=seed)
        models.save_pretrained(model, tmp_path / commit, eos_token_id=5 + seed, max_file_bytes=8000)
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(_http, "time", types.SimpleNamespace(**vars(_http.time) | {"sleep": lambda _: None}))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def assert_is_old(model):
    assert model.special_tokens == {"eos_token_id": 5}
    torch.testing.assert_close(pc.full_state_dict(model), pc.full_state_dict(models.build(CONFIG)))


@pytest.mark.world(2)
@pytest.mark.parametrize("shared", [True, False])
def test_one_rank_asks_and_a_push_meanwhile_mixes_nothing(mesh, hub, shared_path, monkeypatch, shared):
    if shared:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(shared_path))
    hub.main, hub.pushed = NEW if mesh.world.rank else OLD, NEW
    assert_is_old(models.from_pretrained(NAME, mesh=mesh))
    files = sorted(path.name for path in (hub.root / OLD).iterdir())
    first, second = gather_values(hub.requests, mesh.world)
    assert len(files) == 5
    assert sorted(name for method, _, name in first if method == "GET") == files
    assert sorted(second) == [
        [method, OLD, name] for method in ("GET", "HEAD") for name in files if not shared
    ]


@pytest.mark.world(2)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_file_that_is_unreachable_is_not_taken_for_absent(mesh, hub, rank):
    hub.statuses = {"generation_config.json": 503} if mesh.world.rank == rank else {}
    with pytest.raises(pc.CheckpointError, match=r"generation_config\.json could not be fetched"):
        models.from_pretrained(NAME, mesh=mesh)


@pytest.mark.world(2)
def test_a_rank_loads_alone_but_ranks_of_one_mesh_load_one_thing(mesh, hub):
    if mesh.world.rank == 1:
        assert_is_old(models.from_pretrained(NAME))
    with pytest.raises(pc.CheckpointError, match="disagree on what to load"):
        models.from_pretrained(NAME if mesh.world.rank else hub.root / OLD, mesh=mesh)
    with pytest.raises(pc.CheckpointError, match="disagree on the settings of generation"):
        models.from_pretrained(hub.root / (NEW if mesh.world.rank else OLD), mesh=mesh)


def test_the_cache_serves_when_the_hub_is_down_or_switched_off(hub, monkeypatch):
    hub.statuses = {"adapter_config.json": 404}  # A mirror's answer, of which the cache keeps no note.
    assert_is_old(models.from_pretrained(NAME))
    hub.statuses = dict.fromkeys((name for *_, name in hub.requests), 503)
    with pytest.raises(pc.CheckpointError, match="HF_HUB_OFFLINE=1"):
        models.from_pretrained(NAME)
    with monkeypatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert_is_old(models.from_pretrained(NAME))
    del hub.statuses["adapter_config.json"]
    models.from_pretrained(NAME)
    hub.statuses["adapter_config.json"] = 503
    assert_is_old(models.from_pretrained(NAME))


def test_a_revision_is_followed_and_a_refusal_comes_before_the_weights(hub):
    assert models.from_pretrained(NAME, revision=NEW).special_tokens == {"eos_token_id": 6}
    hub.requests.clear()
    (hub.root / OLD / "adapter_config.json").write_text(json.dumps({"peft_type": "IA3"}))
    with pytest.raises(pc.CheckpointError, match="peft_type='IA3'"):
        models.from_pretrained(NAME)
    assert not any("safetensors" in name for *_, name in hub.requests)


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("mirror", [False, True])
def test_a_repository_with_only_an_adapter_is_loaded_onto_its_base(mesh, hub, mirror):
    model = lora.apply(models.from_pretrained(NAME, revision=NEW), rank=2, seed=5)
    hub.main = "c" * 40
    models.save_adapter(model, hub.root / hub.main)
    # The base's files are in the cache by now.
    hub.statuses = {"config.json": 404} if mirror else {}
    loaded = models.from_pretrained(NAME, mesh=mesh)
    torch.testing.assert_close(pc.full_state_dict(loaded), pc.full_state_dict(model))
