"""Write the fixtures of this folder from a release. Today's code must match them, and never writes them.

From the repository's root:

    mkdir ../release && git archive ddd2f46 | tar -x -C ../release
    python -m tests.released.write_fixtures ../release

Run it after adding a case. `git diff` must then show new lines only. Checkpoints, unfinished predictions and
pickles vary with the time and with other libraries, so those that exist are left alone.
"""

import argparse
import os
import sys
import tempfile
import warnings
from importlib import import_module
from pathlib import Path

from tests.released.fixture_files import write

PARTS = ["batches", "flows", "signatures", "command", "stored"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("release", type=Path, help="the folder that holds the release's keras_bigdata")
    parser.add_argument("--only", choices=PARTS, action="append", help="write only this part")
    arguments = parser.parse_args()
    release = arguments.release.resolve()
    sys.path.insert(0, str(release))
    found = Path(import_module("keras_bigdata").__file__).parents[1]
    if found != release or found == Path(__file__).resolve().parents[2]:
        parser.error(f"keras_bigdata was imported from {found}. Give the folder of an unpacked release.")
    os.environ["KERAS_BACKEND"] = "jax"
    warnings.simplefilter("ignore", UserWarning)
    for part in arguments.only or PARTS:
        with tempfile.TemporaryDirectory() as root:
            for name, entries in import_module(f"tests.released.{part}").record(Path(root)).items():
                write(name, entries)


if __name__ == "__main__":
    main()
