"""Reading from S3 at 30 ms a request and 80 MB/s a connection. The server runs on the same cores."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import urllib.request
import warnings

from benchmarks.reading.data import CLIP, IMAGE, ROOT, Data
from benchmarks.reading.measuring import in_child, shuffle_quality
from benchmarks.remote import contenders

CASES = {
    "npy": Data("remote-npy", "npy", 100, 1664, IMAGE, "uint8", 64),
    "gzip-64": Data("remote-gzip-64", "hdf5", 100, 1664, IMAGE, "uint8", 64, (64, *IMAGE)),
    "gzip-1": Data("remote-gzip-1", "hdf5", 100, 1664, IMAGE, "uint8", 64, (1, *IMAGE)),
    "video": Data("remote-video", "raw", 4, 112, CLIP, "uint8", 8),
    "npy-1000": Data("remote-npy-1000", "npy", 1000, 1664, IMAGE, "uint8", 64, linked=True),
}
FIGURES = ("rate", "first", "rss", "bytes", "GET")


def counts(endpoint):
    """The requests and bytes since the last call."""
    with urllib.request.urlopen(f"{endpoint}/?counts") as answer:
        return json.load(answer)


def medians(runs, rounds, endpoint):
    """The runs take turns, each in a new process."""
    found = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            counts(endpoint)
            result = in_child(*run)
            found[name].append({"bytes": 0, "GET": 0, **counts(endpoint), **result})
    return {
        name: {key: statistics.median(each[key] for each in results) for key in results[0] if key in FIGURES}
        for name, results in found.items()
    }


def runs_of(name, data, endpoint):
    runs = {"ours": (contenders.ours, data, endpoint)}
    if name == "npy-1000":
        return runs
    runs["s3fs, 8 workers"] = contenders.s3fs_workers, data, endpoint
    if name == "npy":
        in_child(contenders.convert_for_litdata, data)
        for workers in (2, 8):
            runs[f"LitData, {workers} workers"] = contenders.litdata_workers, data, endpoint, workers
    return runs | {
        "limit": (contenders.limit, data, endpoint),
        "pass 1, cached": (contenders.cached_pass, data, endpoint, 1, lambda: None),
        "pass 2, cached": (contenders.cached_pass, data, endpoint, 2, lambda: counts(endpoint)),
        "pass 2, local": (contenders.second_local_pass, data),
    }


def quality(data, endpoint):
    loader = contenders.loader_of(data, endpoint)
    return {
        "text": f", shuffle quality {shuffle_quality(loader, data.labels):.2f}" * ("window" in repr(loader))
    }


def report(name, data, results, endpoint):
    stored = sum(map(os.path.getsize, data.paths))
    print(f"{name}: {data.files} files, {stored / 1e9:.1f} GB{in_child(quality, data, endpoint)['text']}")
    for contender, run in results.items():
        ours = results.get("pass 2, cached" if "pass 2" in contender else "ours", run)
        line = (
            f"  {contender:20}{run['rate']:10,.0f} /s{ours['rate'] / run['rate']:8.2f}x{run['rss']:7,.0f} MB"
        )
        if contender in ("ours", "pass 2, cached"):
            line += f", first in {run['first']:.1f} s, {run['GET']:,.0f} GETs, {run['bytes'] / stored:.3f}x the bytes"
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--only", nargs="+", default=[""], help="the contenders whose names start so")
    parser.add_argument("--rounds", type=int, default=3, help="how many runs each contender has")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    ROOT.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "benchmarks.remote.server", ROOT]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        endpoint = f"http://127.0.0.1:{int(server.stdout.readline())}"
        # So that no library looks for real credentials, or for a newer version of itself.
        os.environ.update(
            AWS_ACCESS_KEY_ID="dummy-key",
            AWS_SECRET_ACCESS_KEY="dummy-secret",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_ENDPOINT_URL=endpoint,
            AWS_EC2_METADATA_DISABLED="true",
            LITDATA_DISABLE_VERSION_CHECK="1",
        )
        try:
            for name in arguments.cases or CASES:
                data = CASES[name].build()
                data.warm()
                runs = runs_of(name, data, endpoint)
                runs = {each: run for each, run in runs.items() if each.startswith(tuple(arguments.only))}
                report(name, data, medians(runs, arguments.rounds, endpoint), endpoint)
        finally:
            server.kill()


main()
