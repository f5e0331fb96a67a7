"""Against a real S3 server, which checks signatures. It needs `weed`, from conda-forge's seaweedfs, on the path."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import numpy as np
import pytest
import s3fs

import keras_bigdata as kbd
from tests.remote.data import one_pass, rows_of, save_hdf5, save_npy

X = rows_of(1024, 256)
KEYS = {"key": "dummy-key", "secret": "dummy-secret"}
ROLES = ("s3", "master", "volume", "filer")


def free_ports():
    """One for each role. The server also takes the port 10,000 above each."""
    for first in range(19040 + os.getpid() % 200 * len(ROLES), 22000, len(ROLES)):
        ports = range(first, first + len(ROLES))
        with suppress(OSError), ExitStack() as held:
            for port in (*ports, *(each + 10_000 for each in ports)):
                held.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return dict(zip(ROLES, ports, strict=True))
    raise AssertionError("No ports are free.")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    if not shutil.which("weed") and not os.environ.get("CI"):
        pytest.skip("SeaweedFS is not installed")
    folder, ports = tmp_path_factory.mktemp("seaweedfs"), free_ports()
    credentials = [{"accessKey": KEYS["key"], "secretKey": KEYS["secret"]}]
    identity = {"name": "tests", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    # Without these flags it binds other addresses, and sends telemetry.
    command = [
        "weed",
        "server",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=64",
        "-s3",
        "-s3.port.iceberg=0",
    ]
    command += [f"-dir={folder}", f"-s3.config={folder}/s3.json"]
    command += [f"-{role}.port={port}" for role, port in ports.items()]
    with open(folder / "log", "wb") as log, subprocess.Popen(command, stdout=log, stderr=log) as weed:
        try:
            while not is_listening(ports["s3"]):
                assert weed.poll() is None, (folder / "log").read_text()
                time.sleep(0.2)
            system = s3fs.S3FileSystem(**KEYS, endpoint_url=f"http://127.0.0.1:{ports['s3']}")
            system.mkdir("bucket")
            yield system
        finally:
            weed.kill()


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def options(store, **changes):
    return {"storage_options": {**KEYS, "endpoint_url": store.endpoint_url, **changes}}


@pytest.mark.parametrize(("save", "key"), [(save_npy, None), (save_hdf5, "x")])
def test_a_pass_serves_each_row_once_and_in_the_same_order_through_a_cache(store, tmp_path, save, key):
    (tmp_path / "data").mkdir()
    save(tmp_path / "data", X)
    folder = f"s3://bucket/{save.__name__}/caf\u00e9 + 100%"
    for path in (tmp_path / "data").iterdir():
        store.pipe_file(f"{folder}/{path.name}", path.read_bytes())
    orders = [
        one_pass(kbd.Loader(kbd.open_array(f"{folder}/part_*", key, cache=cache, **options(store))), X)
        for cache in (None, tmp_path / "cache", tmp_path / "cache")
    ]
    assert sorted(orders[0]) == list(range(len(X)))
    assert orders[0] == orders[1] == orders[2]


def test_a_listing_of_several_pages_misses_no_file(store):
    store.pipe({f"bucket/many/{number}.dat": np.int32(number).tobytes() for number in range(1010)})
    array = kbd.open_array("s3://bucket/many", dtype="int32", **options(store))
    np.testing.assert_array_equal(array[:], np.arange(1010))


def test_wrong_credentials_a_missing_key_and_a_replaced_object_are_named(store):
    url, described = "s3://bucket/faults/x.dat", {"dtype": "int32", "shape": (-1, 256)}
    store.pipe_file(url, X.tobytes())
    with pytest.raises(kbd.DataError, match=r"x\.dat was refused") as caught:
        kbd.open_array(url, **described, **options(store, secret="dummy-wrong"))
    assert "dummy-wrong" not in str(caught.value)
    with pytest.raises(kbd.DataError, match=r"y\.dat does not exist.*holds 'x\.dat'"):
        kbd.open_array("s3://bucket/faults/y.dat", **described, **options(store))
    array = kbd.open_array(url, **described, **options(store))
    signed = kbd.open_array(store.sign(url), **described)
    for each in (array, signed):
        np.testing.assert_array_equal(each[[900, 3]], X[[900, 3]])
    store.pipe_file(url, (X + 1).tobytes())
    for each in (array, signed):
        with pytest.raises(kbd.DataError, match="changed after it was opened"):
            each[500]


# The model is large enough to be uploaded in parts.
SCRIPT = """
import json, os, signal, sys
import keras, numpy as np, s3fs
import keras_bigdata as kbd

call = s3fs.S3FileSystem._call_s3
async def call_or_die(self, method, *arguments, **named):
    if sys.argv[2] in named.get("Key", "") and method == "complete_multipart_upload":
        os.kill(os.getpid(), signal.SIGKILL)
    return await call(self, method, *arguments, **named)
s3fs.S3FileSystem._call_s3 = call_or_die

layer = keras.layers.Dense(1)
layer.add_weight(shape=(27_000_000,), initializer="zeros", trainable=False)
model = keras.Sequential([keras.Input((1,)), layer])
model.compile("sgd", "mse")
checkpoint = kbd.callbacks.Checkpoint("s3://bucket/runs/7", **json.loads(sys.argv[1]))
x = np.ones((4, 1), "float32")
print(model.fit(kbd.ArraySequence(x, x), epochs=2, callbacks=[checkpoint], verbose=0).epoch)
"""


def test_a_kill_during_an_upload_leaves_the_last_checkpoint_whole(store):
    def start(fatal):
        command = [sys.executable, "-c", SCRIPT, json.dumps(options(store)), fatal]
        return subprocess.run(command, capture_output=True, text=True)

    killed = start("000002")
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert store.ls("bucket/runs/7", refresh=True) == ["bucket/runs/7/checkpoint-000001.kbd"]
    resumed = start("never")
    assert "checkpoint-000001.kbd: epoch 2 goes on" in resumed.stdout, resumed.stderr
    assert resumed.stdout.endswith("[0, 1]\n")
