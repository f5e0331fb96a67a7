"""Splits as tables with the columns `file`, `split` and optionally `row`."""

import csv
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.arrays.joining import Finder, short_names
from keras_bigdata.base.atomic import replacing
from keras_bigdata.base.errors import DataError
from keras_bigdata.base.rows import Rows, at, slices, smallest_type
from keras_bigdata.formats.csv import read_table
from keras_bigdata.order.splits import LEFT_OUT

#: In the `split` column: left out on purpose. In the `file` column: rows that are in memory.
_NONE = "-"
_UNLISTED = LEFT_OUT - 1


def write_split(path: str | os.PathLike[str], parts: dict[str, tuple[DiskArray, Rows]]) -> None:
    """Write a table of the parts, each of which is some rows of an array."""
    primary, owners = _owners(parts)
    names, files, starts = (
        [*parts, _NONE],
        short_names(primary.files) or [_NONE],
        primary.layout.file_starts.tolist(),
    )
    spans = [
        (file, first, end) for file, (first, end) in zip(files, pairwise(starts), strict=True) if end > first
    ]
    if len(set(files)) < len(files):
        raise ValueError(
            f"A file is opened twice in {primary.layout.where()}, so a table cannot tell its rows apart."
        )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft, open(draft, "w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream, delimiter="\t" if os.fspath(path).lower().endswith(".tsv") else ",")
        if all(np.all(owners[first:end] == owners[first]) for _, first, end in spans):
            writer.writerow(["file", "split"])
            writer.writerows((file, names[owners[first]]) for file, first, _ in spans)
        else:
            writer.writerow(["file", "row", "split"])
            for file, first, end in spans:
                writer.writerows((file, row, names[part]) for row, part in enumerate(owners[first:end]))


def _owners(parts: dict[str, tuple[DiskArray, Rows]]) -> tuple[DiskArray, np.ndarray]:
    """The array that the parts share, and the part of each of its rows."""
    if len({name.strip().lower() for name in parts} - {"", _NONE}) < len(parts):
        raise ValueError(
            f"The names {list(parts)} must differ by more than letter case, and not be {_NONE!r}."
        )
    names, primary = list(parts), next(iter(parts.values()))[0]
    owners = np.full(len(primary), LEFT_OUT, smallest_type(len(parts)))
    for number, (name, (other, chosen)) in enumerate(parts.items()):
        if other.files != primary.files or not np.array_equal(
            other.layout.file_starts, primary.layout.file_starts
        ):
            raise ValueError(f"{names[0]} and {name} are over different files. Give parts of one loader.")
        for run in slices(len(chosen)):
            rows = at(chosen, run)
            if len(taken := rows[(owners[rows] != LEFT_OUT) & (owners[rows] != number)]):
                raise ValueError(
                    f"{primary.layout.where(taken[0])} is in both {names[owners[taken[0]]]} and {name}. "
                    "Give the parts of one split."
                )
            owners[rows] = number
    return primary, owners


def read_split(path: str | os.PathLike[str], primary: DiskArray, rows: Rows) -> tuple[list[str], np.ndarray]:
    """The names of the table's parts, and the part of each of `rows`."""
    table = read_table(path)
    labels = _labels(table)
    names = [name for name in dict.fromkeys(labels) if name != _NONE]
    numbers = {name: number for number, name in enumerate(names)} | {_NONE: LEFT_OUT}
    owners = np.full(len(primary), _UNLISTED, smallest_type(len(names) + 1))
    for line, (first, end) in enumerate(_spans(table, primary)):
        part, own = numbers[labels[line]], owners[first:end]
        if (end - first != 1 or own[0] != _UNLISTED) and (clash := (own != _UNLISTED) & (own != part)).any():
            row = first + int(clash.argmax())
            raise DataError(
                f"{table.where(line)} puts {primary.layout.where(row)} in {labels[line]!r}, but an earlier line put "
                f"it in {[*names, _NONE][owners[row]]!r}. A row can be in one part only."
            )
        own[:] = part
    parts = owners[rows.start : rows.stop : rows.step] if isinstance(rows, range) else owners[rows]
    if (unlisted := parts == _UNLISTED).any():
        warnings.warn(
            f"{table.path} leaves out {np.count_nonzero(unlisted):,} of {len(rows):,} rows, the first being "
            f"{primary.layout.where(rows[int(unlisted.argmax())])}. If that is meant, give them the split {_NONE!r}.",
            stacklevel=3,
        )
    return names, np.maximum(parts, LEFT_OUT)


def _labels(table: Any) -> list[str]:
    """The `split` column in lower case. A stray mark must not make a part of its own."""
    labels = [unicodedata.normalize("NFKC", label).lower() for label in table.text("split")]
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        if not label:
            raise DataError(
                f"{table.where(labels.index(''))} has no split. Name one, or {_NONE!r} to leave it out."
            )
        if (other := spellings.setdefault(re.sub(r"^\W+|\W+$", "", label), label)) != label:
            raise DataError(
                f"{table.where(labels.index(label))} has the split {label!r}, and "
                f"{table.where(labels.index(other))} has {other!r}. Spell each name in one way."
            )
    if not set(labels) - {_NONE}:
        raise DataError(f"{table.path} names no part. Give a line for each file, such as 'a.npy,train'.")
    return labels


def _spans(table: Any, primary: DiskArray) -> Iterator[tuple[int, int]]:
    """The rows of `primary`, first and end, that each line stands for."""
    starts, finder = primary.layout.file_starts.tolist(), Finder(primary.files)
    column = table.file_column()
    files = [_NONE] * len(table) if column is None and len(starts) == 2 else table.text(column or "file")
    cells = table.text("row") if "row" in table else [""] * len(table)
    local = table.integers("row").tolist() if "row" in table and all(cells) else cells
    for line, (name, row) in enumerate(zip(files, local, strict=True)):
        found = [0] if name == _NONE and len(starts) == 2 else finder.find(name, table.path).numbers
        if len(found) != 1:
            raise DataError(f"{table.where(line)} names {name!r}, which {_explain(found, finder, primary)}")
        first, end = starts[found[0]], starts[found[0] + 1]
        if row == "":
            yield first, end
        elif str(row).isdecimal() and int(row) < end - first:
            yield first + int(row), first + int(row) + 1
        else:
            raise DataError(
                f"{table.where(line)} names row {row} of {name}, which has {end - first:,} rows. "
                "Rows are counted from 0 in each file."
            )


def _explain(found: list[int], finder: Finder, primary: DiskArray) -> str:
    if found:
        first, second = (finder.names[number] for number in found[:2])
        return f"could be {first} or {second}. Write it with its folder and suffix."
    return f"is not among the files of x ({primary.layout.where()}). Correct it, or open that file too."
