"""The command's flags, the keys of its JSON reports, and the order that `repack --shuffle` writes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np

import keras_bigdata as kbd
from tests.released.batches import digest
from tests.released.layouts import ids_of, layout


def _run(*arguments):
    command = [sys.executable, "-m", "keras_bigdata", *map(str, arguments)]
    # From there, the child imports the same copy of the package.
    folder = Path(kbd.__file__).parents[1]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout


def _flags(*command):
    """Each flag that the help lists: whether it takes a value, its choices, and any default in brackets."""
    usage, _, text = _run(*command, "--help").partition("\n\n")
    for entry in re.findall(r"^  (-.*(?:\n {4,}.*)*)", text, re.MULTILINE):
        spelling, *words = re.split(r"\s{2,}", entry)
        flags = re.findall(r"(?:^|, )(--?[\w-]+)", spelling)
        for flag in flags:
            yield f"{flag} {'takes a value' if re.search(r' [^-]', spelling) else 'is a switch'}"
        if any(f"[{flag}" in usage for flag in flags):
            yield f"{flags[-1]} is optional"
        for choices in re.findall(r"\{(.*?)\}", spelling):
            yield from (f"{flags[-1]} may be {choice}" for choice in choices.split(","))
        if default := re.search(r"\((\w+)\)$", " ".join(words)):
            yield f"{flags[-1]} is {default[1]} unless given"


def _keys(value, path=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}{key}"
            yield from _keys(inner, f"{path}{key}.")
    elif isinstance(value, list):
        for inner in value:
            yield from _keys(inner, path)


def describe(root):
    """Lists of facts. A later version may add to each list, and must keep what is in it."""
    found = {"flags": sorted(_flags())}
    data = layout("npy shards", root)
    shuffle = ["--labels", data.y, "--shuffle"]
    calls = {"inspect": [], "check": [], "repack": [*shuffle, "-o", root / "out", "--shard-size", "8kB"]}
    for name, arguments in calls.items():
        found[f"{name} flags"] = sorted(_flags(name))
        found[f"{name} report"] = sorted(set(_keys(json.loads(_run(name, data.x, "--json", *arguments)))))
    found["repacked shards"] = [
        f"{path.relative_to(root / 'out').as_posix()} {digest(ids_of(np.load(path)).tolist())}"
        for path in sorted((root / "out").rglob("*.npy"))
    ]
    _run("repack", data.x, *shuffle, "-o", root / "out.h5", "--seed", "5", "--memory", "20kB")
    with h5py.File(root / "out.h5") as file:
        found["repacked HDF5"] = [
            f"{key} {rows.compression} {digest(ids_of(rows[:]).tolist())}" for key, rows in file.items()
        ]
    return found


def record(root):
    return {"command": describe(root)}
