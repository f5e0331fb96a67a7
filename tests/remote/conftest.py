import threading
from types import SimpleNamespace

import pytest

from benchmarks.remote.server import Server
from keras_bigdata.storage.remote import connections, stores


@pytest.fixture(scope="session")
def running(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("served")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def server(running, tmp_path, monkeypatch):
    """The server with an empty bucket and no faults. One serves all tests, since an S3 client is slow to make."""
    running.root, running.latency, running.most_in_flight = tmp_path / "served", 0, 0
    running.honours_range = running.gives_versions = True
    running.judge = lambda *request: None
    running.faults.clear()
    running.counts.clear()
    (running.root / "bucket").mkdir(parents=True)
    monkeypatch.setattr(stores, "PAUSES_S", (0.0,) * len(stores.PAUSES_S))
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    monkeypatch.setattr(stores, "_stores", {})
    monkeypatch.setattr(connections, "SILENCE_S", 30)
    return running


def bucket_at(server, way):
    url, options = {
        "s3": ("s3://bucket", {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": server.url}),
        "http": (f"{server.url}/bucket", {}),
        # An option that only aiohttp knows sends every read through fsspec, as for GCS and Azure.
        "fsspec": (f"{server.url}/bucket", {"client_kwargs": {"trust_env": False}}),
    }[way]
    return SimpleNamespace(url=url, folder=server.root / "bucket", options={"storage_options": options})


@pytest.fixture(params=["s3", "http", "fsspec"])
def bucket(server, request):
    return bucket_at(server, request.param)


@pytest.fixture
def s3(server):
    return bucket_at(server, "s3")


@pytest.fixture
def web(server):
    return bucket_at(server, "http")
