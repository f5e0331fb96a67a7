"""`save_split` and `split_by` on a table with a line for each of ten million rows: seconds, and peak bytes a row.

python benchmarks/split_table.py [--rows N] [--files N] [--name-length N]

The peak is the growth of resident memory as Linux reports it, and includes the parts that come back.
"""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np

import keras_bigdata as kbd


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(name, action, rows):
    Path("/proc/self/clear_refs").write_text("5")
    before, wall, cpu = status_bytes("VmRSS"), time.perf_counter(), time.process_time()
    result = action()
    print(
        f"{name}: {time.perf_counter() - wall:.1f} s ({time.process_time() - cpu:.1f} s of CPU), "
        f"{(status_bytes('VmHWM') - before) / rows:.1f} bytes a row"
    )
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--files", type=int, default=100)
    parser.add_argument("--name-length", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for number, rows in enumerate(np.array_split(np.zeros(options.rows, "uint8"), options.files)):
            np.save(Path(folder, f"{number}.npy".rjust(options.name_length, "x")), rows)
        loader, table = kbd.Loader(folder, batch_size=options.rows), Path(folder, "splits.csv")
        train, val = loader.split([0.8, 0.2])
        measure("save_split", lambda: kbd.save_split(table, train=train, val=val), options.rows)
        parts = measure("split_by", lambda: loader.split_by(table), options.rows)
        assert np.array_equal(parts["val"].indices(0), val.indices(0))
        print(
            f"{options.rows:,} rows in {os.path.getsize(table) / 1e6:,.0f} MB; load average {os.getloadavg()[0]:.1f}"
        )


if __name__ == "__main__":
    main()
