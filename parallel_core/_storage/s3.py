"""What S3 has beyond fsspec's common calls: conditional writes, and uploads in parts that go side by side."""

from __future__ import annotations

import errno
import io
import logging
import warnings
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any

import fsspec
from fsspec.asyn import sync

from parallel_core._storage import retries
from parallel_core._storage.client import Client, Version
from parallel_core._storage.interface import Writer
from parallel_core._storage.locations import Url
from parallel_core._storage.transfers import STREAMS, in_thread

PART_BYTES = 16 << 20
_MAX_PARTS = 10_000
_SLOWEST = 256 << 10  # Bytes a second, below which a transfer counts as hung.


class S3Client(Client):
    def _options(self) -> dict[str, Any]:
        # At DEBUG these log each request's session token. That must be asked of them, and not follow from the root.
        for logger in map(logging.getLogger, ("botocore", "aiobotocore", "s3fs")):
            if logger.level == logging.NOTSET and logger.isEnabledFor(logging.DEBUG):
                logger.setLevel(logging.INFO)
        config = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 2 * STREAMS}
        for protocol in ("s3", "s3a"):
            config |= fsspec.config.conf.get(protocol, {}).get("config_kwargs", {})
        return {"use_listings_cache": False, "version_aware": False, "config_kwargs": config}

    def _adopt(self, fs: Any) -> None:
        super()._adopt(fs)
        fs.retries = 1  # Its attempts would multiply ours.

    def request(self, method: str, path: Url, **fields: Any) -> dict[str, Any]:
        """One call of the S3 API on an object. The answer's `Body` has been read."""

        async def send(fs: Any, name: str) -> dict[str, Any]:
            bucket, key, _ = fs.split_path(name)
            answer = await fs._call_s3(method, Bucket=bucket, Key=key, **fields)
            if (body := answer.get("Body")) is not None:
                try:
                    answer["Body"] = await body.read()
                finally:
                    body.close()
            return answer

        # No limit of the client's ends a send to a server that has stopped reading.
        limit = retries.PATIENCE + len(fields.get("Body", b"")) / _SLOWEST
        return self.call(path, lambda fs, name: sync(fs.loop, send, fs, name, timeout=limit))

    def _conditional(self, method: str, path: Url, condition: dict[str, Any], **fields: Any) -> None:
        try:
            self.request(method, path, **condition, **fields)
        except OSError as error:
            if error.errno != errno.ENOSYS:
                raise
            if method == "put_object":
                warnings.warn(
                    f"{path.origin} has no conditional writes, so two jobs that begin to save to one folder at "
                    "the same moment may both go ahead. Give each job a root of its own.",
                    stacklevel=1,
                )
            self.request(method, path, **fields)

    def get(self, path: Url) -> Version | None:
        with suppress(FileNotFoundError):
            answer = self.request("get_object", path)
            now = answer["ResponseMetadata"]["HTTPHeaders"].get("date")
            # Both times are in whole seconds.
            age = (parsedate_to_datetime(now) - answer["LastModified"]).total_seconds() - 1 if now else None
            return Version(answer["Body"], answer["ETag"], age)
        return None

    def _replace(self, path: Url, data: bytes, old: Version | None) -> None:
        self._conditional(
            "put_object", path, {"IfMatch": old.tag} if old else {"IfNoneMatch": "*"}, Body=data
        )

    def delete(self, path: Url, tag: str | None = None) -> None:
        with suppress(FileNotFoundError, FileExistsError):
            self._conditional("delete_object", path, {"IfMatch": tag} if tag else {})

    def delete_folder(self, folder: Url) -> None:
        """A folder is only the beginning of its files' names."""

    def upload(self, path: Url, size: int) -> Writer:
        return _PartWriter(self, path, size)

    def unfinished_uploads(self, folder: Url) -> dict[Callable[[], object], str]:
        def request(fs: Any, name: str) -> dict[Callable[[], object], str]:
            bucket, key, _ = fs.split_path(name)
            prefix, found = f"{key}/".lstrip("/"), dict[Callable[[], object], str]()
            after: dict[str, str] = {}
            while True:
                page = fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix, **after)
                for upload in page.get("Uploads", ()):
                    file = upload["Key"].removeprefix(prefix)
                    found[partial(self.abort, folder / file, upload["UploadId"])] = file
                if not page.get("IsTruncated"):
                    return found
                after = {
                    "KeyMarker": page.get("NextKeyMarker", ""),
                    "UploadIdMarker": page["NextUploadIdMarker"],
                }

        return self.call(folder, request)

    def abort(self, path: Url, upload: str) -> None:
        with suppress(FileNotFoundError):
            self.request("abort_multipart_upload", path, UploadId=upload)


class _PartWriter:
    """Holds at most `STREAMS` parts and the one that it fills. A file of one part takes one request."""

    def __init__(self, client: S3Client, path: Url, size: int) -> None:
        self._client, self._path, self._size = client, path, size
        self._part_bytes = max(PART_BYTES, -(-size // _MAX_PARTS))
        self._part, self._sent = io.BytesIO(), list[Future[dict[str, Any]]]()
        self._flying: set[Future[dict[str, Any]]] = set()
        self._upload: str | None = None

    def append(self, data: memoryview) -> None:
        while data:
            if self._part.tell() == self._part_bytes:
                self._send()
            data = data[self._part.write(data[: self._part_bytes - self._part.tell()]) :]

    def _send(self) -> None:
        if self._upload is None:
            self._upload = self._client.request("create_multipart_upload", self._path)["UploadId"]
        if len(self._flying) == STREAMS:
            done, self._flying = wait(self._flying, return_when=FIRST_COMPLETED)
            for part in done:
                part.result()
        fields = {"UploadId": self._upload, "PartNumber": len(self._sent) + 1, "Body": self._part.getvalue()}
        self._part = io.BytesIO()
        self._sent.append(in_thread(self._client.request, "upload_part", self._path, **fields))
        self._flying.add(self._sent[-1])

    def finish(self, *, durable: bool = True) -> None:
        if self._upload is None:
            self._client.request("put_object", self._path, Body=self._part.getvalue())
            return
        self._send()
        parts = [{"PartNumber": at, "ETag": part.result()["ETag"]} for at, part in enumerate(self._sent, 1)]
        try:
            self._client.request(
                "complete_multipart_upload",
                self._path,
                UploadId=self._upload,
                MultipartUpload={"Parts": parts},
            )
        except FileNotFoundError:  # An attempt whose answer was lost may have completed it.
            if (self._client.info(self._path) or {}).get("size") != self._size:
                raise
        self._upload = None

    def close(self) -> None:
        upload, self._upload, self._part = self._upload, None, io.BytesIO()
        if upload is not None:
            wait(self._flying)  # A part that arrives after the abort would be kept, and paid for.
            with suppress(OSError):
                self._client.abort(self._path, upload)
