"""Each contender reads one dataset from the server at `endpoint`, and returns its rate in samples a second."""

import os
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import s3fs
import torch

import keras_bigdata as kbd
from benchmarks.reading.data import ROOT


def keys(endpoint):
    return {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": endpoint}


def loader_of(data, endpoint=None, **options):
    """On the default settings. With no endpoint, it reads the local files."""
    if data.kind == "raw":
        options |= {"dtype": data.dtype, "shape": (-1, *data.shape)}
    if data.kind == "hdf5":
        options["key"] = "x"
    if endpoint:
        options["storage_options"] = keys(endpoint)
    x = kbd.open_array(f"s3://{data.name}/part_*" if endpoint else ROOT / data.name, **options)
    return kbd.Loader(x, data.labels, batch_size=data.batch_size)


def timed_pass(batches, began):
    """The rate, and the seconds until the first batch came."""
    batches = iter(batches)
    count, first = len(next(batches)[0]), time.perf_counter() - began
    count += sum(len(batch[0]) for batch in batches)
    return {"rate": count / (time.perf_counter() - began), "first": first}


def ours(data, endpoint):
    """A whole pass, with the time to list and open the files."""
    began = time.perf_counter()
    return timed_pass(loader_of(data, endpoint), began)


def cached_pass(data, endpoint, number, between):
    """The last of so many passes, from an empty cache."""
    with tempfile.TemporaryDirectory(dir=ROOT) as cache:
        began = time.perf_counter()
        with loader_of(data, endpoint, cache=cache) as loader:
            for _ in range(number - 1):
                timed_pass(loader, began)
                between()
                began = time.perf_counter()
            return timed_pass(loader, began)


def second_local_pass(data):
    loader = loader_of(data)
    timed_pass(loader, 0)
    return timed_pass(loader, time.perf_counter())


class RemoteRows(torch.utils.data.Dataset):
    """One request for each row, or for each chunk, with the files kept open."""

    def __init__(self, data, endpoint):
        self.data, self.endpoint, self.labels, self.files = data, endpoint, data.labels, {}
        self.header = os.path.getsize(data.paths[0]) - data.rows_per_file * data.row_bytes

    def __len__(self):
        return self.data.rows

    def __getitem__(self, index):
        data, system = self.data, s3fs.S3FileSystem(**keys(self.endpoint))
        number, row = divmod(index, data.rows_per_file)
        path = Path(data.paths[number]).relative_to(ROOT).as_posix()
        if data.kind == "hdf5":
            if number not in self.files:
                self.files[number] = h5py.File(system.open(path, cache_type="none"))["x"]
            return self.files[number][row], self.labels[index]
        start = self.header + row * data.row_bytes
        stored = bytearray(system.cat_file(path, start=start, end=start + data.row_bytes))
        return np.frombuffer(stored, data.dtype).reshape(data.shape), self.labels[index]


def s3fs_workers(data, endpoint, seconds=12):
    """Timed from when each of the eight workers has given its first batch."""
    size = min(data.batch_size, data.rows // 100)
    batches = iter(torch.utils.data.DataLoader(RemoteRows(data, endpoint), size, shuffle=True, num_workers=8))
    for _ in range(8):
        next(batches)
    began, count = time.perf_counter(), 0
    for number, (x, _) in enumerate(batches, 1):
        count += len(x)
        # The workers finish at about the same time, so only whole rounds give a fair rate.
        if not number % 8 and time.perf_counter() - began > seconds:
            break
    return {"rate": count / (time.perf_counter() - began), "alive": batches}


def convert_for_litdata(data):
    from litdata.streaming import Cache

    if not (ROOT / "litdata/index.json").exists():
        (ROOT / "litdata").mkdir(exist_ok=True)
        cache, labels = Cache(str(ROOT / "litdata"), chunk_bytes="64MB"), data.labels
        for index, row in enumerate(row for path in data.paths for row in np.load(path)):
            cache[index] = row, int(labels[index])
        cache.done()
        cache.merge()
    return {}


def litdata_workers(data, endpoint, workers):
    """A whole pass over a converted copy, which it downloads in chunks of 64 MB."""
    import litdata

    # Its fast client takes no option for a server without TLS.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = "true"
    began = time.perf_counter()
    options = {
        "endpoint_url": endpoint,
        "aws_access_key_id": "dummy-key",
        "aws_secret_access_key": "dummy-secret",
    }
    with tempfile.TemporaryDirectory(dir=ROOT) as folder:
        rows = litdata.StreamingDataset(
            "s3://litdata", cache_dir=folder, shuffle=True, storage_options=options
        )
        return timed_pass(
            litdata.StreamingDataLoader(rows, batch_size=data.batch_size, num_workers=workers), began
        )


def limit(data, endpoint):
    """Only fetching the stored bytes, in order, in 32 connections."""

    def fetch(part):
        path, start = part
        url = f"{endpoint}/{Path(path).relative_to(ROOT).as_posix()}"
        wanted = {"Range": f"bytes={start}-{start + step - 1}"}
        with urllib.request.urlopen(urllib.request.Request(url, headers=wanted)) as answer:
            while answer.readinto(scratch):
                pass

    step, scratch, began = 8 << 20, bytearray(1 << 20), time.perf_counter()
    parts = [(path, start) for path in data.paths for start in range(0, os.path.getsize(path), step)]
    with ThreadPoolExecutor(32) as threads:
        list(threads.map(fetch, parts))
    return {"rate": data.rows / (time.perf_counter() - began)}
