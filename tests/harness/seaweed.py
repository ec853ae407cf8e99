"""A real S3 server on loopback: SeaweedFS, which `make seaweedfs` installs. Nothing here reaches another host."""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import fsspec

KEY, SECRET = "DUMMYACCESSKEY0123", "dummy/secret+0123456789"
BUCKET = "bucket"
_SERVICES = ("master", "volume", "filer", "s3")


def program():
    """The server's program, or None if it or s3fs is not installed."""
    folders = [Path(__file__).parents[2] / ".venv", Path(sys.prefix)]
    found = shutil.which("weed", path=os.pathsep.join(str(folder / "seaweedfs/bin") for folder in folders))
    return found if importlib.util.find_spec("s3fs") else None


@contextmanager
def endpoint(port, **variables):
    """Send every S3 client of this process and of its children to that port, whatever the user has set up."""
    dropped = ("AWS_", "FSSPEC_", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
    env = {name: value for name, value in os.environ.items() if not name.upper().startswith(dropped)}
    url = f"http://127.0.0.1:{port}"
    env |= {"AWS_ENDPOINT_URL": url, "AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
    env |= {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    env |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "FSSPEC_CONFIG_DIR"], os.devnull)
    with (
        mock.patch.dict(os.environ, env | variables, clear=True),
        mock.patch.dict(fsspec.config.conf, {"s3": {"endpoint_url": url}}, clear=True),
    ):
        yield


class Server:
    def __init__(self, folder):
        self._folder, self._process = Path(folder), None
        with ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
            names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
            self._ports = {name: each.getsockname()[1] for name, each in zip(names, sockets, strict=True)}
        self.port = self._ports["s3.port"]
        user = {
            "name": "tests",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin"],
        }
        (self._folder / "s3.json").write_text(json.dumps({"identities": [user]}))

    def start(self):
        options = {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "dir": self._folder,
        }
        options |= {"s3": "true", "s3.config": "s3.json", "s3.port.iceberg": 0, "s3.iam": "false"}
        options |= {"filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock"}
        options |= {"master.volumeSizeLimitMB": 1024, "volume.max": 32, "volume.minFreeSpace": "100MiB"}
        options |= {"master.electionTimeout": "100ms", "master.heartbeatInterval": "20ms"}
        options |= {"master.peers": "none"}
        flags = [f"-{name}={value}" for name, value in (options | self._ports).items()]
        with open(self._folder / "log", "ab") as log:
            self._process = subprocess.Popen(
                [program(), "server", *flags],
                cwd=self._folder,
                env={"HOME": str(self._folder)},
                stdout=log,
                stderr=log,
            )

    def stop(self):
        self._process.kill()
        self._process.wait()
        for port in self._ports.values():  # It takes no option for these.
            for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                path.unlink()

    def wait(self):
        """Until it stores an object. It then holds further writes back until 15 seconds after its start."""
        fs, deadline = fsspec.filesystem("s3", use_listings_cache=False), time.monotonic() + 90
        while True:
            try:
                socket.create_connection(("127.0.0.1", self.port)).close()
                fs.makedirs(BUCKET, exist_ok=True)
                fs.pipe_file(f"{BUCKET}/ready", b"ready")
                return
            except Exception as error:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    log = (self._folder / "log").read_text()[-3000:]
                    raise RuntimeError(f"SeaweedFS did not start:\n{log}") from error
                time.sleep(0.1)


@contextmanager
def serving(parent=None):
    """A server with one empty bucket, at which this process's clients are pointed."""
    with tempfile.TemporaryDirectory(dir=parent) as folder, endpoint((server := Server(folder)).port):
        server.start()
        try:
            server.wait()
            yield server
        finally:
            server.stop()
