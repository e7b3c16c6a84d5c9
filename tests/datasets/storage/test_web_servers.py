"""Shards at http:// addresses, from real servers on loopback, and at gs:// ones from a stand-in."""

import asyncio
import http.server
import socket
import threading
from functools import partial

import fsspec
import pytest
from aiohttp import web
from tests.datasets.sample_files import pairs, read_levels, write_yaml
from tests.datasets.shard_files import flat_samples, named, write_shards, write_webdataset

from metaloom import TsvDataset
from metaloom.datasets.files.remote import list_files
from metaloom.errors import BadSampleError, InputError, RunError


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def google_routes(folder):
    """As much of Google's JSON API as reading needs, with the folder as the bucket."""

    def described(path):
        status = path.stat()
        return {
            "bucket": "bucket",
            "name": path.name,
            "size": str(status.st_size),
            "etag": str(status.st_mtime_ns),
        }

    async def listing(request):
        found = [
            described(path) for path in folder.glob(f"{request.query.get('prefix', '')}*") if path.is_file()
        ]
        return web.json_response({"kind": "storage#objects", "items": found})

    async def one(request):
        if not (path := folder / request.match_info["name"]).is_file():
            raise web.HTTPNotFound
        return web.FileResponse(path) if "alt" in request.query else web.json_response(described(path))

    objects = "/storage/v1/b/bucket/o"
    return [
        web.get(objects, listing),
        *(web.get(f"{top}{objects}/{{name}}", one) for top in ("", "/download")),
    ]


@pytest.fixture
def url_of(tmp_path):
    app, loop = web.Application(), asyncio.new_event_loop()
    app.add_routes([*google_routes(tmp_path), web.static("/", tmp_path)])
    runner, listener = web.AppRunner(app, shutdown_timeout=0.01), socket.create_server(("127.0.0.1", 0))
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.SockSite(runner, listener).start())
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    yield lambda path: f"http://127.0.0.1:{listener.getsockname()[1]}/{path.name}"
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.mark.parametrize("storage", ["img", "webdataset", "parquet"])
def test_every_format_reads_by_range(tmp_path, url_of, storage):
    files = write_shards(tmp_path, storage, flat_samples(2), flat_samples(2, first=2))
    dataset = TsvDataset(write_yaml(tmp_path, **named(files, url_of)))
    assert pairs(dataset) == [(f"k{n}", f"{n}.0") for n in range(4)] and read_levels(dataset, 3) == [30]


def test_a_changed_file_stops_the_run_and_a_missing_one_is_named(tmp_path, url_of):
    tar = write_webdataset(tmp_path / "a.tar", flat_samples(2))
    dataset = TsvDataset(write_yaml(tmp_path, webdataset=url_of(tar)))
    write_webdataset(tar, flat_samples(9, first=2))
    with pytest.raises(RunError, match="has changed") as caught:
        read_levels(dataset, 0)
    assert not isinstance(caught.value, BadSampleError)
    with pytest.raises(InputError, match=r"b\.tar does not exist"):
        TsvDataset(write_yaml(tmp_path, webdataset=url_of(tmp_path / "b.tar")))


def test_googles_client_finds_lists_and_reads(tmp_path, url_of, monkeypatch):
    # With these, the client asks nothing of any other host.
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    monkeypatch.setitem(
        fsspec.config.conf, "gs", {"token": "anon", "endpoint_url": url_of(tmp_path).rpartition("/")[0]}
    )
    pytest.importorskip("gcsfs", reason="needs the gcs extra")
    tar = write_webdataset(tmp_path / "a.tar", flat_samples(2))
    dataset = TsvDataset(write_yaml(tmp_path, webdataset="gs://bucket/a.tar"))
    assert read_levels(dataset, 1) == [10] and list_files("gs://bucket/*.tar") == [
        dataset.shards[0].visual.path
    ]
    write_webdataset(tar, flat_samples(2, first=2))
    with pytest.raises(RunError, match="has changed"):
        read_levels(dataset, 0)


def test_a_server_without_ranges_is_refused_at_once(tmp_path):
    write_webdataset(tmp_path / "a.tar", flat_samples(2))
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            with pytest.raises(RunError, match="cannot send a part of a file"):
                TsvDataset(write_yaml(tmp_path, webdataset=f"http://127.0.0.1:{server.server_port}/a.tar"))[1]
        finally:
            server.shutdown()
