"""Whole objects under one address in an object store. What still fails after retries is a RunError."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from metaloom.datasets.files import remote
from metaloom.errors import InputError, RunError

_FIRST_CONTACT_SECONDS = 10


def check_bucket(url: str) -> None:
    """No message repeats the address, which may hold a secret."""
    if not url.startswith(("s3://", "gs://")):
        raise InputError("give a bucket's address, such as s3://bucket/runs/one or gs://bucket/runs/one.")
    remote.check_url(url)


class Bucket:
    def __init__(self, url: str) -> None:
        check_bucket(url)
        self.url = url.rstrip("/")

    def read(self, name: str, is_first_contact: bool = False) -> bytes | None:
        """None if there is no such object. A wrong endpoint is worth only a short wait."""
        seconds = _FIRST_CONTACT_SECONDS if is_first_contact else math.inf
        return self._ask("read", name, lambda store, url: store.cat_file(url), seconds)  # type: ignore[no-any-return]

    def download(self, name: str, path: Path) -> None:
        """Makes no file if there is no such object."""
        path.parent.mkdir(parents=True, exist_ok=True)
        self._ask("read", name, lambda store, url: store.get_file(url, str(path)))

    def names_under(self, folder: str) -> list[str]:
        paths = self._ask("list", folder, lambda store, url: store.find(url)) or ()
        return [path.removeprefix(f"{self.url.partition('://')[2]}/{folder}/") for path in paths]

    def remove(self, name: str) -> None:
        self._ask("remove", name, lambda store, url: store.rm_file(url))

    def write(self, name: str, content: bytes) -> None:
        self._put(name, lambda store, url: store.pipe_file(url, content))

    def upload(self, path: Path, name: str) -> None:
        self._put(name, lambda store, url: store.put_file(str(path), url))

    def _ask(self, verb: str, name: str, call: Callable[[Any, str], Any], seconds: float = math.inf) -> Any:
        url = f"{self.url}/{name}"
        with contextlib.suppress(FileNotFoundError):
            return remote.retrying(f"{verb} {url}", lambda: call(remote.filesystem(url), url), seconds)
        return None

    def _put(self, name: str, call: Callable[[Any, str], object]) -> None:
        url = f"{self.url}/{name}"
        try:
            remote.retrying(f"write {url}", lambda: call(remote.filesystem(url), url))
        except FileNotFoundError as error:
            raise RunError(
                f"Could not write {url}: {error}. Make the bucket, or set another `mirror`."
            ) from None
