"""Checkpoints on a real S3 server."""

import json
import logging
import os
import socket
import subprocess
import sys
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
import torch

import parallel_core as pc
from parallel_core import _storage, models
from parallel_core import dist_checkpointing as ckpt
from parallel_core._storage import lease, objects, retries, s3, transfers
from tests.dist_checkpointing.crashes import state
from tests.dist_checkpointing.runs import assert_same
from tests.dist_checkpointing.s3_jobs import CONFIG, PART, URL, intercepted, large_state
from tests.harness import seaweed
from tests.harness.launch import ROOT
from tests.harness.sampling import ALL

pytestmark = pytest.mark.skipif(not seaweed.program(), reason="needs s3fs and SeaweedFS: make seaweedfs")
TOKEN = "dummy-session-token"


@pytest.fixture(scope="module", autouse=True)
def server():
    with seaweed.serving() as running:
        yield running


@pytest.fixture(autouse=True)
def _no_outage_remembered(monkeypatch):
    monkeypatch.setattr(objects, "_STORES", {})


@pytest.fixture
def fs():
    return fsspec.filesystem("s3", use_listings_cache=False)


@pytest.fixture
def root(tmp_path):
    return f"{URL}/{tmp_path.name}"


@pytest.fixture(scope="module")
def outcomes(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    command = [sys.executable, "-m", "tests.dist_checkpointing.s3_jobs", folder, str(server.port)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")])}
    run = subprocess.run(command, capture_output=True, text=True, timeout=400, env=env, check=False)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout.splitlines()[-1])


def save(path, step, large=False, **options):
    ckpt.save(path, large_state(step) if large else state(step), mesh=None, **options)


def latest_step(root):
    values = ckpt.load(ckpt.latest(root), {}, mesh=None)
    assert_same({key: values[key] for key in ("step", "a", "b")}, state(values["step"]))
    return values["step"]


def uploads(fs):
    return [upload["Key"] for upload in fs.list_multipart_uploads(seaweed.BUCKET)]


@contextmanager
def another_job():
    """What runs in here shares no lock in memory with the saves that are under way."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(objects, "_STORES", {})
        yield


def test_a_run_saves_prunes_and_resumes_in_a_bucket(root, fs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(transfers, "RANGE_BYTES", 300_000)
    model = models.build(CONFIG)
    assert ckpt.latest(root) is None
    fs.pipe_file(f"{root}/step-1/notes.txt", b"mine")
    ckpt.save(f"{root}/step-1/", {"model": model}, mesh=None, keep=2)
    with ckpt.AsyncSaver(mesh=None) as saver:
        for step in (2, 3):
            saver.save(f"{root}/step-{step}", {"model": model}, keep=2)
    assert ckpt.list_checkpoints(root) == [f"{root}/step-2", f"{root}/step-3"]
    assert len(fs.find(root)) == 5
    assert fs.cat_file(f"{root}/step-1/notes.txt") == b"mine"
    assert_same(models.from_checkpoint(ckpt.latest(root)).state_dict(), model.state_dict())
    stored = ckpt.Checkpoint(ckpt.latest(root))
    stored.verify()
    assert_same(
        stored.read("model/embedding.weight", slice(3, 400), slice(5, 9)),
        model.embedding.weight[3:400, 5:9].detach(),
    )
    fs.get(stored.path, str(tmp_path / "copy"), recursive=True)
    ckpt.Checkpoint(tmp_path / "copy").verify()
    assert os.listdir() == ["copy"]


def test_parts_and_ranges_travel_side_by_side_and_each_byte_once(root, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", PART)
    monkeypatch.setattr(transfers, "RANGE_BYTES", PART)
    values, received = torch.randn(PART), []
    together = {name: threading.Barrier(4, timeout=30) for name in ("upload", "download")}
    request, read_range = s3.S3Client.request, s3.S3Client.read_range

    def upload(self, method, path, **fields):
        if len(fields.get("Body", b"")) == PART:
            together["upload"].wait()
        return request(self, method, path, **fields)

    def download(self, path, start, stop):
        received.append(stop - start)
        if stop - start == PART:
            together["download"].wait()
        return read_range(self, path, start, stop)

    monkeypatch.setattr(s3.S3Client, "request", upload)
    monkeypatch.setattr(s3.S3Client, "read_range", download)
    ckpt.save(root, {"values": values}, mesh=None)
    assert_same(ckpt.load(root, {}, mesh=None)["values"], values)
    assert values.nbytes < sum(received) < values.nbytes + 8192
    received.clear()
    assert_same(ckpt.Checkpoint(root).read("values", slice(70_000, 70_010)), values[70_000:70_010])
    assert sum(received) < (128 + 8) << 10


def test_a_rank_downloads_little_more_than_it_holds(outcomes):
    for outcome in outcomes["downloads"]:
        assert outcome.startswith("{"), outcome
        ratios = json.loads(outcome)
        print(ratios)
        assert all(1 <= ratios[axis] <= 1.2 for axis in ("tp", "dp"))


def test_a_program_that_ends_finishes_its_upload(outcomes):
    assert latest_step(f"{URL}/ended") == 2


def test_a_kill_at_any_request_loses_nothing_and_the_next_save_clears_up(outcomes, fs, monkeypatch):
    series = {}
    for case in outcomes["kills"]:
        series.setdefault((case["name"], case["victim"]), []).append(case)
    assert uploads(fs)
    for (_, victim), (*killed, spared) in series.items():
        assert spared["outcomes"] == ["saved", "saved"]
        assert killed[-1]["number"] >= (5 if victim else 11)
        assert all(case["outcomes"][1 - victim].startswith("CommError") for case in killed)
        with warnings.catch_warnings(action="error", category=UserWarning):
            steps = [latest_step(case["root"]) for case in (*killed, spared)]
        assert steps == sorted(steps)
        assert (steps[0], steps[-2], steps[-1]) == (1, 1 if victim else 2, 2)
    monkeypatch.setattr(lease, "_age", lambda lock: lease.LEASE)
    for case in outcomes["kills"]:
        save(f"{case['root']}/{case['name']}", 3, keep=1)
        assert ckpt.Checkpoint(f"{case['root']}/{case['name']}").read("a")[0] == 3
        assert len(fs.find(case["root"])) == 2, case
    assert not uploads(fs)


def test_a_server_that_stops_and_returns_costs_a_save_only_time(root, server, monkeypatch, caplog):
    monkeypatch.setattr(s3, "PART_BYTES", PART)
    save(f"{root}/step-1", 1)
    restarts = []

    def restart(done, total):
        if done > PART + (1 << 20) and not restarts:
            restarts.append(done)
            server.stop()
            server.start()

    save(f"{root}/step-2", 2, large=True, keep=2, progress=restart)
    assert "does not answer" in caplog.text
    assert (latest_step(f"{root}/step-1"), latest_step(root)) == (1, 2)


def test_a_server_that_stays_away_is_an_error_and_no_fresh_start(root, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE", 0.1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with seaweed.endpoint(closed.getsockname()[1]):
            for call in (ckpt.latest, ckpt.Checkpoint, lambda path: save(path, 1)):
                with pytest.raises(pc.CheckpointError, match=r"the store d\w+ not answer"):
                    call(root)


def test_requests_whose_answers_are_lost_are_safe_to_repeat(root, fs, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", PART)
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)
    seen = []

    def lose(method, fields, answer):
        if not method.startswith("create") and (request := (method, fields)) not in seen:
            seen.append(request)
            raise ConnectionResetError

    with monkeypatch.context() as patch:
        patch.setattr(*intercepted(after=lose))
        for step, name in enumerate(["step-1", "step-1", "step-2"]):
            save(f"{root}/{name}", step, large=step == 2, keep=1)
        assert latest_step(root) == 2
    assert len(fs.find(root)) == 2


@pytest.mark.parametrize("method", ["head_object", "get_object"])
def test_an_outage_is_not_taken_for_damage(root, monkeypatch, method):
    for step in (1, 2):
        save(f"{root}/step-{step}", step)

    def fail(name, fields):
        if name == method and "step-2" in fields["Key"] and ("rank" in fields["Key"] or "Range" in fields):
            raise TimeoutError

    monkeypatch.setattr(retries, "PATIENCE", 0.01)
    monkeypatch.setattr(*intercepted(fail))
    with pytest.raises(pc.CheckpointError, match=r"step-2.*did not answer"):
        ckpt.latest(root)


def test_a_manifest_that_is_replaced_while_it_is_read_is_read_again(root, monkeypatch):
    save(root, 1)
    read_range = s3.S3Client.read_range

    def late(self, *arguments):
        monkeypatch.setattr(s3.S3Client, "read_range", read_range)
        ckpt.save(root, state(2) | {"more": torch.ones(1)}, mesh=None)
        return read_range(self, *arguments)

    monkeypatch.setattr(s3.S3Client, "read_range", late)
    assert ckpt.Checkpoint(root).values()["step"] == 2


def test_a_second_job_is_refused_while_the_first_lives(root, monkeypatch):
    monkeypatch.setattr(lease, "LEASE", 5.0)

    def rival(done, total):
        if done == total:
            with another_job(), pytest.raises(pc.CheckpointError, match="Another job is saving"):
                save(root, 2)

    save(root, 1, progress=rival)
    assert latest_step(root) == 1


def test_of_jobs_that_lock_at_once_one_wins(root, monkeypatch):
    together, write = threading.Barrier(4, timeout=30), lease.Lease._write
    monkeypatch.setattr(lease.Lease, "_write", lambda *arguments: (together.wait(), write(*arguments))[1])
    stores, folder = [objects.ObjectStore(s3.S3Client(URL)) for _ in range(4)], _storage.as_location(root)
    with ThreadPoolExecutor(4) as pool:
        (release,) = filter(None, pool.map(lambda store: store.lock(folder, wait=False), stores))
    release()


def test_a_dead_job_s_lock_runs_out(root, fs, monkeypatch):
    monkeypatch.setattr(lease, "LEASE", 0.5)
    fs.pipe_file(f"{root}/{_storage.LOCK_FILE}", b'{"owner": "dead"}')
    save(root, 1)
    assert len(fs.find(root)) == 2


@pytest.mark.parametrize("rival_fails", [False, True])
def test_a_job_that_is_paused_at_any_write_and_loses_its_lock_does_no_harm(root, monkeypatch, rival_fails):
    """The rival runs just before the paused job's request goes out, after every check that this has made."""
    monkeypatch.setattr(lease, "_age", lambda lock: lease.LEASE)
    monkeypatch.setattr(lease, "LEASE", 1.0)
    monkeypatch.setattr(lease.Lease, "_keep", lambda self: None)
    request, countdown, rivals = s3.S3Client.request, [0], []

    def attempt(step, **options):
        try:
            save(root, step, **options)
            return True
        except (pc.CheckpointError, ZeroDivisionError):
            return False

    def paused(self, method, path, **fields):
        countdown[0] -= method != "get_object"
        if countdown[0] == 0 and method != "get_object":
            with another_job():
                rivals.append(attempt(3, progress=lambda *_: 1 / (not rival_fails)))
        return request(self, method, path, **fields)

    monkeypatch.setattr(s3.S3Client, "request", paused)
    for number in range(1, 9) if ALL else (5, 7 if rival_fails else 4):
        rivals.clear()
        countdown[0] = -1
        save(root, 1)
        countdown[0] = number
        saved = attempt(2)
        assert rivals == [not rival_fails]
        ckpt.Checkpoint(root).verify()
        # The first write takes the lock, and the fifth is the commit.
        assert saved == (not 2 <= number <= 5)
        assert latest_step(root) == (2 if saved and (rival_fails or number == 1) else 1 if rival_fails else 3)


def test_a_commit_that_arrives_after_its_job_gave_up_finds_its_shards_or_is_refused(root, monkeypatch):
    monkeypatch.setattr(lease, "_age", lambda lock: lease.LEASE)
    request, delayed = s3.S3Client.request, []

    def delay(self, method, path, **fields):
        if (method, path.name) == ("put_object", "manifest.json"):
            delayed.append(lambda: request(self, method, path, **fields))
            raise _storage.StoreError(0, "no answer")
        return request(self, method, path, **fields)

    def give_up(step):
        with monkeypatch.context() as patch:
            patch.setattr(s3.S3Client, "request", delay)
            with pytest.raises(pc.CheckpointError, match="no answer"):
                save(root, step)

    save(root, 1)
    give_up(2)
    delayed.pop()()
    assert latest_step(root) == 2
    save(root, 3)
    give_up(4)
    with pytest.raises(ZeroDivisionError):
        save(root, 5, progress=lambda *_: 1 / 0)
    with pytest.raises(FileExistsError):
        delayed.pop()()
    assert latest_step(root) == 3


def test_a_failed_upload_is_aborted(root, fs, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", PART)
    with pytest.raises(ZeroDivisionError):
        save(root, 1, large=True, progress=lambda done, total: 1 / (total - done))
    assert not fs.find(root)
    assert not [key for key in uploads(fs) if root.endswith(key.partition("/")[0])]


def test_a_bucket_that_does_not_exist_is_no_fresh_start():
    for call in (ckpt.latest, lambda path: save(path, 1)):
        with pytest.raises(pc.CheckpointError, match="no such bucket"):
            call("s3://misspelt/run")


class Echo(BaseHTTPRequestHandler):
    """Refuses each request and quotes it, as S3 does for a wrong signature."""

    def do_GET(self):
        said = f"{self.headers} {seaweed.SECRET}"
        body = f"<Error><Code>SignatureDoesNotMatch</Code><Message>{said}</Message></Error>".encode()
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def everything_in(error):
    """With the causes and contexts that a traceback leaves out."""
    if error is None:
        return ""
    return "".join(
        [
            *traceback.format_exception(error),
            repr(error),
            *map(everything_in, (error.__cause__, error.__context__)),
        ]
    )


def test_no_credential_reaches_a_file_a_log_or_an_error(root, fs, caplog, capfd, monkeypatch):
    caplog.set_level(logging.DEBUG)
    save(root, 1)
    seen = [str(fs.cat(fs.find(root)))]
    monkeypatch.setattr(retries, "PATIENCE", 0.5)
    monkeypatch.setattr(retries, "_LONGEST_PAUSE", 0.41)
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as echo:
        threading.Thread(target=echo.serve_forever, args=(0.01,), daemon=True).start()
        with seaweed.endpoint(echo.server_port, AWS_SESSION_TOKEN=TOKEN):
            for echo.status, cause in ((403, "SignatureDoesNotMatch"), (503, "HTTP 503")):
                for call in (ckpt.latest, lambda path: save(path, 2)):
                    with pytest.raises(pc.CheckpointError, match=cause) as raised:
                        call(root)
                    seen.append(everything_in(raised.value))
        echo.shutdown()
    for url in (f"s3://{seaweed.KEY}:{seaweed.SECRET}@bucket/run", f"s3://bucket/run?token={TOKEN}"):
        for call in (ckpt.latest, ckpt.Checkpoint, models.from_checkpoint, models.from_pretrained):
            with pytest.raises(pc.ConfigError) as raised:
                call(url)
            seen.append(everything_in(raised.value))
    for text in (*seen, caplog.text, *capfd.readouterr()):
        assert not [secret for secret in (seaweed.KEY, seaweed.SECRET, TOKEN) if secret in text]
