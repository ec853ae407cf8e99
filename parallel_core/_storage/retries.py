"""Every request to a store goes through here, to be tried again if that can help, and to fail with no secret shown.

A client's error may quote a signed URL, a header or the server's echo of a key. So only its class, its status and the
server's one-word code go into ours, which is raised with no cause and no context.
"""

from __future__ import annotations

import errno
import logging
import math
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from parallel_core._storage.interface import StoreError

PATIENCE = 120.0  # Seconds for which one request is tried.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_NETWORK = re.compile(r"Connection|Timeout|HTTPClient|Payload|IncompleteRead|ResponseParser|Streaming|EOF")
_PASSING_CODES = (
    "RequestTimeout",
    "ConditionalRequestConflict",
    "OperationAborted",
    "IncompleteBody",
    "SlowDown",
)
_T = TypeVar("_T")


class MissingCredentialFileError(Exception):
    """A store's client could not find a file of its own on this machine."""


class Retries:
    def __init__(self, origin: str) -> None:
        self._origin, self._gave_up, self._warned = origin, -math.inf, -math.inf

    def __call__(self, request: Callable[[], _T], *, once: bool = False) -> _T:
        """Raises `OSError`: with `ENOENT` for a missing file, and with `EEXIST` for a condition that is not met."""
        start, pause = time.monotonic(), _FIRST_PAUSE
        # What clears up after a failure must not wait out the same outage again, request by request.
        once = once or start - self._gave_up < PATIENCE / 20
        while True:
            try:
                result = request()
                self._gave_up = -math.inf
                return result
            except Exception as error:
                failure = _without_secrets(error)
            if failure.errno != errno.EAGAIN:
                raise failure
            now = time.monotonic()
            if once:
                raise StoreError(errno.EIO, f"the store does not answer ({failure.strerror})")
            if now - start > PATIENCE and pause > _FIRST_PAUSE:
                self._gave_up = now
                raise StoreError(
                    errno.EIO, f"the store did not answer for {PATIENCE:g} s ({failure.strerror})"
                )
            if pause > 4 * _FIRST_PAUSE and now - self._warned > PATIENCE:
                self._warned = now
                logging.getLogger("parallel_core.dist_checkpointing").warning(
                    "%s does not answer (%s). Trying for up to %g s.",
                    self._origin,
                    failure.strerror,
                    PATIENCE,
                )
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))  # The global generator is the run's.
            pause = min(2 * pause, _LONGEST_PAUSE)


def _without_secrets(error: Exception) -> OSError:
    """A new error. Its number is `EAGAIN` if the trouble may pass."""
    status, code = _answer(error)
    name = f"{code}, HTTP {status}" if code else f"HTTP {status}" if status else type(error).__name__
    if code == "NoSuchBucket":
        return StoreError(errno.ENXIO, "there is no such bucket")
    if isinstance(error, MissingCredentialFileError):
        return StoreError(
            errno.EACCES, "a local file that its client needs is missing, such as a key or a token"
        )
    if code == "InvalidObjectState":
        return OSError(errno.ENODATA, "it is in an archive, and must be restored first")
    if isinstance(error, FileNotFoundError) or status == 404:
        return FileNotFoundError(errno.ENOENT, "there is no such file")
    if isinstance(error, FileExistsError) or status == 412:
        return FileExistsError(errno.EEXIST, "another job has changed it")
    if isinstance(error, NotImplementedError) or status == 501:
        return StoreError(errno.ENOSYS, f"the store does not support this ({name})")
    if isinstance(error, PermissionError) or status in (401, 403) or re.search("Credential|Token", name):
        return StoreError(
            errno.EACCES, f"access is denied ({name}). Check the credentials and their permissions"
        )
    kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
    broken = not status and _NETWORK.search(kinds) and not re.search("SSL|Certificate", kinds)
    if broken or status in (408, 429, 500, 502, 503, 504) or code in _PASSING_CODES:
        return StoreError(errno.EAGAIN, name)
    if not status and isinstance(error, OSError) and error.errno and error.errno in errno.errorcode:
        name += f", {errno.errorcode[error.errno]}"
    return StoreError(errno.EIO, f"the request failed ({name})")


def _answer(error: Exception) -> tuple[int, str]:
    """The HTTP status and the server's code for it, if it answered."""
    for each in (error, error.__cause__):
        if isinstance(response := getattr(each, "response", None), dict):  # botocore
            code = str(response.get("Error", {}).get("Code"))
            is_word = re.fullmatch(r"([A-Z][a-z]+){1,8}(SHA256Mismatch)?", code)
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), code if is_word else ""
        for attribute in ("status", "status_code", "code"):  # aiohttp, Azure, Google
            if isinstance(status := getattr(each, attribute, None), int) and 300 <= status < 600:
                return status, ""
    return 0, ""
