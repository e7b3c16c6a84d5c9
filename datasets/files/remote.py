"""Object stores, through fsspec: a client for each process, retries, and ranged reads that can run ahead."""

import os
import random
import re
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from metaloom.datasets.files.cache import cached
from metaloom.datasets.files.signed_reads import SignedReads
from metaloom.errors import InputError, RunError, require_extra

_T = TypeVar("_T")

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]+://")
_CREDENTIALS = re.compile(r"://[^/]*@|://[^/]*:[^/]*[^/0-9]|\?.*=")
_CLIENTS = {"s3": "s3fs", "gs": "gcsfs", "http": "aiohttp", "https": "aiohttp"}
_EXTRAS = {"s3": "s3", "gs": "gcs", "http": "s3", "https": "s3"}
_PATIENCE_SECONDS = 120
_OPENING_SECONDS = 10  # a wrong endpoint should be reported soon
_REQUESTS_AT_ONCE = 64
_BYTES_AHEAD = 2**28
_COPY_BYTES = 2**24
_LISTED_FROM = 16  # with this many names in a folder, one listing beats a request for each


def is_url(name: str) -> bool:
    return _URL.match(name) is not None


def check_url(url: str) -> None:
    """Raises InputError unless this is the plain URL of a known store, whose client is installed."""
    protocol = url.partition("://")[0]
    if _CREDENTIALS.search(url):  # so the message must not repeat it
        raise InputError(
            f"A {protocol}:// URL holds a password or a signature, which would end up in files and logs. "
            "Give the plain URL, and set the store's usual credentials in the environment."
        )
    if protocol not in _CLIENTS or "::" in url:
        raise InputError(f"{url} is not in a known store. Give one of {'://, '.join(_CLIENTS)}://.")
    require_extra(_EXTRAS[protocol], _CLIENTS[protocol])


def filesystem(url: str) -> Any:
    """This process's fsspec client for the URL's store. It caches no listing and leaves retries to us."""
    return _client(url.partition("://")[0], os.getpid())


@cache  # never dropped: a forked child that closed its parent's client would close the parent's sockets
def _client(protocol: str, _process: int) -> Any:
    import fsspec

    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
    if protocol != "s3":
        return fsspec.filesystem(protocol, **options)
    ours = {
        "max_pool_connections": _REQUESTS_AT_ONCE,
        "retries": {"total_max_attempts": 1},
        "signature_version": "s3v4",
    }
    theirs = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    client = fsspec.filesystem("s3", config_kwargs=ours | theirs, local_expiry_check=True, **options)
    client.retries = 1
    return client


def retrying(what: str, call: Callable[[], _T], seconds: float = float("inf")) -> _T:
    """Tries with back-off for $METALOOM_STORE_PATIENCE seconds at most, and then raises RunError.

    `what` completes "Could not ...". FileNotFoundError is an answer, and is raised as it is.
    """
    start, pause = time.monotonic(), 0.1
    while True:
        try:
            return call()
        except (FileNotFoundError, InputError, RunError):
            raise
        except Exception as error:  # each store's client has error types of its own
            is_late = time.monotonic() + pause - start > min(seconds, _patience())
            if is_late or isinstance(error, PermissionError):
                raise RunError(
                    f"Could not {what}: {str(error).rstrip('.') or type(error).__name__}. Check the store, "
                    "its endpoint and the credentials, and run the same command again."
                ) from error
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1))  # so that ranks do not return all at once
        pause = min(2 * pause, 10)


def _patience() -> float:
    try:
        return float(os.environ.get("METALOOM_STORE_PATIENCE") or _PATIENCE_SECONDS)
    except ValueError:
        raise InputError("METALOOM_STORE_PATIENCE should be a number of seconds.") from None


@dataclass(frozen=True)
class RemoteFile:
    """An object as it was when it was found. A read that fails is a RunError, and never a bad sample."""

    url: str
    size: int
    version: str
    """The ETag, or else the time of the last change."""

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def stamp(self) -> Hashable:
        return self.url, self.size, self.version

    def read(self, start: int, end: int) -> bytes:
        started = _reads_ahead(os.getpid()).take((self, start, end))
        if started and not started.exception():
            return started.result()
        return retrying(f"read {self.url}", partial(self._fetch, start, end))

    def prefetch(self, start: int, end: int) -> None:
        """Starts a read that will be asked for soon."""
        filesystem(self.url)  # made here, or each thread would make its own
        quick = _signed_reads(os.getpid()) if self.url.startswith("s3:") else None

        def fetch() -> bytes:
            return (quick and quick.read(self.url, self.version, start, end)) or self._fetch(start, end)

        _reads_ahead(os.getpid()).start((self, start, end), fetch)

    def check_unchanged(self) -> None:
        if _ask(self.url) != self:
            raise self._changed()

    def local_copy(self) -> Path:
        """In the cache, under its own name."""

        def copy(folder: Path) -> None:
            with (folder / self.name).open("wb") as file:
                for start in range(0, self.size, _COPY_BYTES):
                    file.write(self.read(start, min(start + _COPY_BYTES, self.size)))

        return cached("copies", [], self.stamp, copy) / self.name

    def _fetch(self, start: int, end: int) -> bytes:
        try:
            data: bytes = self._request(start, end)
        except OSError:
            self.check_unchanged()
            raise
        except ValueError as error:
            if "range requests" not in str(error):  # fsspec has no type for it
                raise
            raise RunError(
                f"The server of {self.url} cannot send a part of a file. Download the file, or serve it from "
                "one that takes range requests."
            ) from error
        if len(data) != end - start:
            raise ConnectionError(f"it sent {len(data):,} bytes instead of {end - start:,}")
        return data

    def _request(self, start: int, end: int) -> Any:
        if self.url.startswith("gs:"):  # opening a file there costs a request of its own
            return filesystem(self.url).cat_file(self.url, start, end)
        with filesystem(self.url).open(self.url, size=self.size, cache_type="none") as file:
            # s3fs compares each answer's ETag with this one.
            file.details = {"name": self.url, "size": self.size, "ETag": f'"{self.version}"'}
            file.seek(start)
            return file.read(end - start)

    def _changed(self) -> RunError:
        return RunError(
            f"{self.url} has changed or gone since the dataset was opened. Put it back to resume, or start a "
            "new run on the new data."
        )


def find_files(urls: Sequence[str]) -> list[RemoteFile | None]:
    """Each object as it is now, or None where there is none."""
    by_folder = defaultdict(list)
    for url in urls:
        check_url(url)
        filesystem(url)
        by_folder[url.rpartition("/")[0]].append(url)
    listed: dict[str, RemoteFile] = {}
    for folder, members in by_folder.items():
        if len(members) >= _LISTED_FROM and not folder.startswith("http"):
            with suppress(RunError):  # one may be allowed to read and not to list
                listed |= {file.url: file for file in list_files(f"{folder}/*")}

    def find(url: str) -> RemoteFile | None:
        return listed.get(url) or retrying(f"find {url}", partial(_ask, url), _OPENING_SECONDS)

    pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    try:
        return list(pool.map(find, urls))
    finally:
        pool.shutdown(cancel_futures=True)


def list_files(pattern: str) -> list[RemoteFile]:
    """The objects that a glob matches."""
    check_url(pattern)
    client = filesystem(pattern)
    try:
        found = retrying(f"list {pattern}", partial(client.glob, pattern, detail=True), _OPENING_SECONDS)
    except FileNotFoundError:
        return []
    files = (_described(client.unstrip_protocol(name), details) for name, details in found.items())
    return [file for file in files if file]


def _ask(url: str) -> RemoteFile | None:
    try:
        return _described(url, filesystem(url).info(url))
    except FileNotFoundError as error:
        # fsspec's HTTP client reports every failure like this, with the real one as the cause.
        if url.startswith("http") and getattr(error.__cause__, "status", None) != 404:
            raise ConnectionError(error.__cause__) from error
        return None


def _described(url: str, details: dict[str, Any]) -> RemoteFile | None:
    if details["type"] != "file" or details["size"] is None:
        return None
    version = details.get("ETag") or details.get("etag") or details.get("Last-Modified") or ""
    return RemoteFile(url, details["size"], version.strip('"'))


_Range = tuple[RemoteFile, int, int]


class _ReadsAhead:
    """Reads under way, and finished ones that nobody has asked for yet. The oldest make room for new ones."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE, "prefetch")
        self._reads: dict[_Range, Future[bytes]] = {}
        self._bytes = 0

    def start(self, wanted: _Range, fetch: Callable[[], bytes]) -> None:
        if wanted not in self._reads:
            self._reads[wanted] = self._pool.submit(fetch)
            self._bytes += wanted[2] - wanted[1]
        while self._bytes > _BYTES_AHEAD and (oldest := self.take(next(iter(self._reads)))):
            oldest.cancel()

    def take(self, wanted: _Range) -> Future[bytes] | None:
        if read := self._reads.pop(wanted, None):
            self._bytes -= wanted[2] - wanted[1]
        return read


@cache
def _signed_reads(_process: int) -> SignedReads:
    return SignedReads(lambda url, seconds: filesystem(url).sign(url, expiration=seconds))


@cache
def _reads_ahead(_process: int) -> _ReadsAhead:
    return _ReadsAhead()
