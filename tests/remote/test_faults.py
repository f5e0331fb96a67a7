"""A fault that passes costs only time. One that stays is an error that names it, and no secret."""

import json
import pickle
import socket
import traceback

import numpy as np
import pytest

import keras_bigdata as kbd
from keras_bigdata.storage.remote import connections, stores
from tests.remote.data import one_pass, rows_of, save_hdf5, save_npy

X = rows_of(256, 64)


@pytest.mark.parametrize("fault", [503, 429, 500, "drop", "cut"])
def test_a_passing_fault_leaves_the_batches_as_they_were(bucket, server, fault):
    save_hdf5(bucket.folder, X, files=2, chunk=32)
    expected = one_pass(kbd.Loader(kbd.open_array(bucket.folder, "x")), X)
    server.faults += [fault] * 2
    loader = kbd.Loader(kbd.open_array(f"{bucket.url}/*.h5", "x", **bucket.options))
    assert not server.faults
    gets = iter(range(10**6))
    server.judge = lambda method, *_: fault if method == "GET" and next(gets) < 4 else None
    assert one_pass(loader, X) == expected
    assert next(gets) > 4


def test_a_request_that_gets_no_answer_is_made_again(web, server, monkeypatch):
    np.save(web.folder / "x.npy", X)
    array = kbd.open_array(f"{web.url}/x.npy")
    monkeypatch.setattr(connections, "SILENCE_S", 0.3)
    server.faults.append("stall")
    np.testing.assert_array_equal(array[:], X)


def test_a_loader_goes_on_from_the_same_batch_after_an_outage(bucket, server):
    save_npy(bucket.folder, X)
    loader = kbd.Loader(bucket.url, shuffle=False, memory="20kB", batch_size=8, workers=0, **bucket.options)
    batches = iter(loader)
    next(batches)
    server.judge = lambda *request: 503
    with pytest.raises(kbd.DataError, match=r"part_8\.npy cannot be read: .*(503|SlowDown)"):
        next(batches)
    server.judge = lambda *request: None
    assert one_pass(batches, X) == list(range(8, 256))


@pytest.mark.parametrize("rows", [X + 1, X[:9], np.tile(X, (2, 1))], ids=["same size", "shorter", "longer"])
def test_a_replaced_object_is_an_error(bucket, rows):
    np.save(bucket.folder / "x.npy", X)
    array = kbd.open_array(f"{bucket.url}/x.npy", **bucket.options)
    loader = kbd.Loader(array)
    one_pass(loader, X)
    np.save(bucket.folder / "x.npy", rows)
    for read in (lambda: array[100], lambda: list(loader)):
        with pytest.raises(kbd.DataError, match=r"x\.npy changed after it was opened"):
            read()
    np.testing.assert_array_equal(kbd.open_array(array.files)[:], rows)


def test_a_server_that_ignores_range_is_an_error(bucket, server):
    np.save(bucket.folder / "x.npy", X)
    server.honours_range = False
    with pytest.raises(kbd.DataError, match=r"x\.npy .*ignores the Range"):
        kbd.open_array(f"{bucket.url}/x.npy", **bucket.options)


def test_a_missing_key_is_an_error_that_says_what_is_there(bucket):
    np.save(bucket.folder / "x.npy", X)
    for name, message in [("y.npy", "does not exist"), ("*.h5", "No file matches")]:
        with pytest.raises(kbd.DataError, match=f"{message}.*holds 'x.npy'"):
            kbd.open_array(f"{bucket.url}/{name}", **bucket.options)
    array = kbd.open_array(f"{bucket.url}/x.npy", **bucket.options)
    (bucket.folder / "x.npy").unlink()
    with pytest.raises(kbd.DataError, match=r"x\.npy does not exist"):
        array[3]


@pytest.mark.parametrize("name", ["x.npy", "*.npy"])
def test_refused_credentials_are_not_tried_again_and_again(bucket, server, name):
    server.judge = lambda *request: 403
    with pytest.raises(kbd.DataError, match=r"was refused.*storage_options") as caught:
        kbd.open_array(f"{bucket.url}/{name}", **bucket.options)
    assert "dummy-secret" not in str(caught.value)
    assert server.counts.total() <= 3


def test_a_bucket_that_refuses_signed_urls_is_read_through_s3fs(s3, server):
    np.save(s3.folder / "x.npy", X)
    server.judge = lambda method, url, headers: 403 if "X-Amz-Signature" in url else None
    array = kbd.open_array(f"{s3.url}/x.npy", **s3.options)
    np.testing.assert_array_equal(array[:], X)
    np.save(s3.folder / "x.npy", X + 1)
    with pytest.raises(kbd.DataError, match="changed"):
        array[:]


def test_an_unreachable_host_is_an_error_without_the_secrets(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{closed.getsockname()[1]}"
        s3_options = {"key": "dummy-key", "secret": "hush-1", "endpoint_url": f"http://{host}"}
        signed = f"http://me:hush-2@{host}/x.npy?X-Amz-Signature=hush-3"
        for url, options in [
            ("s3://bucket/x.npy", s3_options),
            (signed, {}),
            (signed, {"client_kwargs": {}}),
        ]:
            with pytest.raises(kbd.DataError, match=r"x\.npy cannot be read: .*onnect") as caught:
                kbd.open_array(url, storage_options=options)
            assert "hush" not in "".join(traceback.format_exception(caught.value))


def test_a_signed_url_is_used_whole_and_never_shown(web, server, tmp_path):
    np.save(web.folder / "x.npy", X)
    server.judge = lambda method, url, headers: (
        None
        if method == "GET" and "sig=hush" in url and headers["Authorization"] == "Basic bWU6aHVzaA=="
        else 403
    )
    url = f"{web.url.replace('//', '//me:hush@')}/x.npy?se=2030&sig=hush"
    array = kbd.open_array(f"{url}1", cache=tmp_path / "cache")
    loader = kbd.Loader(array)
    assert sorted(one_pass(loader, X)) == list(range(256))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(array))[:], X)
    with pytest.raises(kbd.DataError) as caught:
        kbd.open_array(url, "absent")
    kbd.save_split(tmp_path / "cache/splits.csv", train=loader)
    shown = [array, array.files, array.locate(0), loader, loader.position, loader.files_read(), caught.value]
    written = [(path, path.read_bytes()) for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert "hush" not in repr(shown) + json.dumps(loader.state_dict()) + repr(written)
    server.counts.clear()
    np.testing.assert_array_equal(kbd.open_array(f"{url}2", cache=tmp_path / "cache")[:], X)
    assert server.counts["bytes"] <= 1


@pytest.mark.parametrize(
    "options", [{"Authorization": "Bearer t"}, {"headers": {"Authorization": "Bearer t"}}]
)
def test_headers_are_given_as_in_pandas_or_as_in_fsspec(web, server, options):
    save_npy(web.folder, X)
    server.judge = lambda method, url, headers: None if headers["Authorization"] == "Bearer t" else 401
    np.testing.assert_array_equal(kbd.open_array(web.url, storage_options=options)[:], X)


@pytest.mark.parametrize(
    ("login", "options"),
    [*((f"me:hush{sign}1@", {}) for sign in "/?#"), ("", {"Authorization": "Bearer hush\n"})],
)
def test_a_secret_that_is_badly_written_is_not_shown(web, login, options):
    with pytest.raises(kbd.DataError, match=r"%2F|header") as caught:
        kbd.open_array(f"{web.url.replace('//', '//' + login)}/x.npy", storage_options=options)
    assert "hush" not in "".join(traceback.format_exception(caught.value))


def test_s3fs_does_not_try_again_inside_each_of_our_tries(s3, server, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 2)
    server.judge = lambda *request: 503
    with pytest.raises(kbd.DataError, match="SlowDown"):
        kbd.open_array(f"{s3.url}/*.npy", **s3.options)
    assert server.counts.total() == len(stores.PAUSES_S) + 1


@pytest.mark.parametrize("source", ["x", "*/*.npy"])
def test_a_folders_token_opens_its_listing_and_its_files(web, server, source):
    save_npy(web.folder / "x", X)
    server.judge = lambda method, url, headers: None if url.endswith("?token=hush") else 403
    np.testing.assert_array_equal(kbd.open_array(f"{web.url}/{source}?token=hush")[:], X)
