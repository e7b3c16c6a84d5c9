import multiprocessing
import os

import pytest

from metaloom.datasets.files.remote import check_url, find_files, list_files
from metaloom.errors import BadSampleError, InputError, RunError

DATA = os.urandom(300_000)


@pytest.fixture
def file(store):
    return find_files([store.write("a", DATA)])[0]


def test_objects_are_found_alike_by_name_and_by_listing(store):
    urls = [*(store.write(f"{n:02}", b"abc") for n in range(16)), f"{store.url}/gone"]
    found = find_files(urls)
    assert len(store.proxy.requests) < 8
    assert found[:2] == find_files(urls[:2]) == list_files(f"{store.url}/0[01]") and found[-1] is None
    assert found[0].local_copy().read_bytes() == b"abc"


@pytest.mark.parametrize("fault", ["refusals", "cuts"])
@pytest.mark.parametrize("is_prefetched", [False, True])
def test_a_read_outlasts_refusals_and_cut_connections(store, file, fault, is_prefetched):
    setattr(store.proxy, fault, 3)
    if is_prefetched:
        file.prefetch(5, 200_000)
    assert file.read(5, 200_000) == DATA[5:200_000] and getattr(store.proxy, fault) == 0


def test_a_prefetched_read_is_one_signed_request(store, file):
    store.proxy.requests.clear()
    file.prefetch(7, 9)
    file.prefetch(7, 9)
    assert file.read(7, 9) == DATA[7:9]
    assert ["X-Amz-Signature" in request for request in store.proxy.requests] == [True]


def test_a_store_that_stays_down_is_a_run_error(store, file, monkeypatch):
    monkeypatch.setenv("METALOOM_STORE_PATIENCE", "0.3")
    store.proxy.refusals = 10**6
    with pytest.raises(RunError, match=f"Could not read {file.url}") as caught:
        file.read(0, 10)
    assert not isinstance(caught.value, BadSampleError)


@pytest.mark.parametrize("new", [DATA[::-1], b"short", None], ids=["same size", "shorter", "gone"])
def test_a_changed_object_is_never_read(store, file, new):
    store.write("a", new) if new else store.server.files.rm(file.url)
    file.prefetch(100, 200)
    with pytest.raises(RunError, match="has changed or gone"):
        file.read(100, 200)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_reads_go_on_in_a_forked_child_and_its_parent(file):
    file.prefetch(0, 9)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(file.read, (0, 9)).get(60) == DATA[:9]
    assert file.read(0, 9) + file.read(9, 20) == DATA[:20]


@pytest.mark.parametrize(
    "url", ["s3://id:hush@bucket/a", "s3://id:hush/x@bucket/a", "https://127.0.0.1/a?X-Amz-Signature=hush"]
)
def test_credentials_in_a_url_are_refused_and_not_repeated(url):
    with pytest.raises(InputError, match="password or a signature") as caught:
        check_url(url)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("url", ["ftp://127.0.0.1/a", "simplecache::s3://bucket/a"])
def test_other_protocols_are_refused(url):
    with pytest.raises(InputError, match="not in a known store"):
        check_url(url)
