"""A cheaper way to read from S3: plain HTTP, to a URL that the store's own client has signed.

A request through botocore takes more processor time than decoding an image does.
"""

import http.client
import threading
import time
from collections.abc import Callable
from functools import lru_cache
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies, proxy_bypass

_SIGNED_SECONDS = 600
_TIMEOUT_SECONDS = 15
_TRIAL_FAILURES = 64


class SignedReads:
    """For one process. `sign` is fsspec's. A signed URL is a secret, and never leaves this class."""

    def __init__(self, sign: Callable[[str, int], str]) -> None:
        self._signed = lru_cache(2**14)(lambda url, _period: urlsplit(sign(url, 2 * _SIGNED_SECONDS)))
        self._is_direct = lru_cache(lambda scheme, host: scheme not in getproxies() or proxy_bypass(host))
        self._threads = threading.local()
        self._failures = 0
        self._has_worked = False

    def read(self, url: str, version: str, start: int, end: int) -> bytes | None:
        """None if anything is amiss. The store's client then reads it, or says what is wrong."""
        if self._failures >= _TRIAL_FAILURES and not self._has_worked:  # such as a private certificate
            return None
        try:
            target = self._signed(url, time.time() // _SIGNED_SECONDS)
            data = self._get(target, version, start, end) if self._is_direct(*target[:2]) else None
        except Exception:  # signing raises botocore's own types
            data = None
        self._failures += data is None
        self._has_worked |= data is not None
        return data

    def _get(self, target: SplitResult, version: str, start: int, end: int) -> bytes | None:
        idle: dict[str, http.client.HTTPConnection] = vars(self._threads)
        kind = http.client.HTTPSConnection if target.scheme == "https" else http.client.HTTPConnection
        connection = idle.pop(target.netloc, None) or kind(target.netloc, timeout=_TIMEOUT_SECONDS)
        try:
            connection.request(
                "GET", f"{target.path}?{target.query}", headers={"Range": f"bytes={start}-{end - 1}"}
            )
            answer = connection.getresponse()
            is_same = answer.getheader("ETag", "").strip('"') == version
            if (answer.status, answer.length, is_same) != (http.client.PARTIAL_CONTENT, end - start, True):
                return None
            data = answer.read()
            idle[target.netloc] = connection
            return data
        finally:
            if target.netloc not in idle:
                connection.close()
