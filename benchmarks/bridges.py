"""The speed of to_torch() and to_tf() beside that of the loader that they wrap, on large rows.

    python benchmarks/bridges.py

The three take turns an epoch at a time, on a file in the page cache that is larger than `memory`.
"""

import argparse
import math
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import keras_bigdata as kbd

CASES = {
    "9 MB video rows, batch 2": ((60, 224, 224, 3), "uint8", 2),
    "9 MB video rows, batch 8": ((60, 224, 224, 3), "uint8", 8),
    "128 KiB rows, batch 256": ((512, 64), "float32", 256),
}


def samples_a_second(batches):
    began = time.perf_counter()
    return sum(x.shape[0] for x, _ in batches) / (time.perf_counter() - began)


def measure(path, shape, dtype, batch_size, rounds):
    rows = path.stat().st_size // (math.prod(shape) * np.dtype(dtype).itemsize)
    x = np.memmap(path, dtype, "r", shape=(rows, *shape))
    with kbd.Loader(x, np.arange(rows), batch_size=batch_size) as loader:
        ways = {"loader": loader, "to_torch": loader.to_torch(), "to_tf": loader.to_tf()}
        turns = [{name: samples_a_second(way) for name, way in ways.items()} for _ in range(rounds + 1)][1:]
    for name in ways:
        rate = statistics.median(turn[name] for turn in turns)
        ratio = statistics.median(turn[name] / turn["loader"] for turn in turns)
        print(f"  {name:10}{rate:10,.0f} samples/s{ratio:7.2f}x the loader", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=4, help="the size of the file")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path, block = Path(folder) / "x.dat", np.random.default_rng(0).bytes(10**7)
        with open(path, "wb") as file:
            file.writelines([block] * int(arguments.gigabytes * 100))
        for title, case in CASES.items():
            print(title)
            measure(path, *case, arguments.rounds)


if __name__ == "__main__":
    main()
