"""`keras-bigdata check`: read every row, and say which cannot be trusted."""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.cli import slabs
from keras_bigdata.cli.datasets import Dataset, find_datasets, noting_warnings, options_of
from keras_bigdata.cli.display import Display, counted, printable
from keras_bigdata.cli.findings import Classes, NonFinite
from keras_bigdata.formats.shard import Piece
from keras_bigdata.base.progress import progress
from keras_bigdata.base.errors import DataError
from keras_bigdata.storage.retries import without_pauses

_SLAB_BYTES = 8 << 20
# After this many failed reads in one file, a stretch that fails is reported whole.
_MOST_PROBES = 2000
_SHOWN = 20


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    reports: list[dict[str, Any]] = []
    for dataset in find_datasets(arguments.paths, options_of(arguments)):
        keys = [key for key in dataset.keys(arguments.key) if not dataset.is_single_value(key)]
        arrays = [_Check(dataset, key).run(arguments.uneven) for key in keys]
        for key, files in () if arguments.key else dataset.other_keys().items():
            arrays.append(_Check(Dataset(files, dataset.options), key).run(arguments.uneven))
        error = dataset.problem
        if not error and not keys:
            error = f"{dataset.name} holds only single values. Pass --stack if each file is one sample."
        about = {"name": dataset.name, "files": dataset.files, "format": dataset.format}
        reports.append({**about, "error": error, "arrays": arrays})
    fine = all(not report["error"] and all(array["ok"] for array in report["arrays"]) for report in reports)
    return {"ok": fine, "datasets": reports}


class _Check:
    """One key of a dataset."""

    def __init__(self, dataset: Dataset, key: str) -> None:
        self.dataset, self.key = dataset, key
        self.errors: list[str] = []
        self.unreadable: list[dict[str, Any]] = []
        self.nan, self.inf, self.classes = NonFinite(np.isnan), NonFinite(np.isinf), Classes()
        self.probes = 0

    def run(self, uneven: bool) -> dict[str, Any]:
        warnings: list[str] = []
        with noting_warnings(warnings):
            arrays = [array._uneven() if uneven else array for array in self._open()]
            rows = sum(map(len, arrays))
            with progress(printable(self.key or self.dataset.name)[-40:], rows, show=rows > 0) as advance:
                for array in arrays:
                    for piece in array._pieces:
                        self._read(piece, array.dtype, advance)
        for path, error in self.dataset.failed_checksums(self.key):
            if not any(path in known for known in self.errors):
                self.errors.append(str(error))
        counts = {"nan": self.nan.report, "inf": self.inf.report}
        faults = self.errors, warnings, self.unreadable, *(count["values"] for count in counts.values())
        return {
            **{"key": self.key, "ok": not any(faults), "rows": rows, "errors": self.errors},
            **{"warnings": warnings, "unreadable": self.unreadable, **counts, "classes": self.classes.report},
        }

    def _open(self) -> list[DiskArray]:
        """The whole array or, where that fails, each file that does open: every bad one is named."""
        try:
            return [self.dataset.open(self.key)]
        except DataError as error:
            failure = str(error)
        arrays = []
        for path in self.dataset.files:
            try:
                arrays.append(self.dataset.open(self.key, [path]))
            except DataError as error:
                self.errors.append(str(error))
        self.errors = self.errors or [failure]
        return arrays

    def _read(self, piece: Piece, dtype: np.dtype, advance: Callable[[int], None]) -> None:
        self.probes, known = 0, len(self.unreadable)
        for start, stop in slabs.stretches(piece, _SLAB_BYTES):
            self._read_stretch(piece, start, stop, dtype)
            advance(stop - start)
        # A checksum over a whole file fails at its end, but puts every row in doubt.
        if len(self.unreadable) > known and self.unreadable[known]["start"] > 0 and len(piece.paths) == 1:
            try:
                slabs.read(piece, 0, 1, dtype)
            except DataError as error:
                del self.unreadable[known:]
                self._lost(piece, 0, len(piece), error)
        piece.close()

    def _read_stretch(self, piece: Piece, start: int, stop: int, dtype: np.dtype) -> None:
        try:
            rows = slabs.read(piece, start, stop, dtype)
        except DataError as error:
            self.probes += 1
            blocks = -(-(stop - start) // piece.block_rows)
            if blocks == 1 or (self.probes > _MOST_PROBES and len(piece.paths) == 1):
                self._lost(piece, start, stop, error)
                return
            middle = start + blocks // 2 * piece.block_rows
            with without_pauses():
                self._read_stretch(piece, start, middle, dtype)
                self._read_stretch(piece, middle, stop, dtype)
            return
        for found in (self.nan, self.inf):
            found.add(rows, lambda row: _locate(piece, start + row))
        self.classes.add(rows)

    def _lost(self, piece: Piece, start: int, stop: int, error: DataError) -> None:
        path, first = _locate(piece, start)
        last = self.unreadable[-1] if self.unreadable else None
        if last and (last["file"], last["stop"]) == (path, first):
            last["stop"] += stop - start
        else:
            self.unreadable.append(
                {"file": path, "start": first, "stop": first + stop - start, "error": str(error)}
            )


def _locate(piece: Piece, row: int) -> tuple[str | None, int]:
    return (piece.paths[row], 0) if len(piece.paths) > 1 else (piece.path, row)


def show(report: dict[str, Any]) -> None:
    display = Display()
    for dataset in report["datasets"]:
        display.heading(dataset)
        display.table(("key", "rows", "unreadable", "NaN", "inf", "result"), map(_cells, dataset["arrays"]))
        display.notes([dataset["error"]])
        for array in dataset["arrays"]:
            _show_details(display, array)
        display.line()
    display.line(*(("No problem found.", "green") if report["ok"] else ("Problems found.", "red")))


def _cells(array: dict[str, Any]) -> list[str]:
    lost = sum(part["stop"] - part["start"] for part in array["unreadable"])
    numbers = array["rows"], lost, array["nan"]["values"], array["inf"]["values"]
    return [array["key"] or "-", *(f"{number:,}" for number in numbers), "ok" if array["ok"] else "PROBLEM"]


def _show_details(display: Display, array: dict[str, Any]) -> None:
    name = f"{array['key']}: " if array["key"] else ""
    lost = [
        f"{name}rows {part['start']:,} to {part['stop'] - 1:,} of {part['file']} are unreadable. "
        f"{part['error']}"
        for part in array["unreadable"]
    ]
    errors = array["errors"] + lost
    display.notes(errors[:_SHOWN], array["warnings"][:_SHOWN])
    if len(errors) > _SHOWN:
        display.line(f"  and {counted(len(errors) - _SHOWN, 'more error')}: see --json", "red")
    for kind, found in (("NaN", array["nan"]), ("inf", array["inf"])):
        files: dict[str, list[str]] = {}
        for place in found["first_rows"][:_SHOWN]:
            files.setdefault(place["file"], []).append(str(place["row"]))
        if files:
            places = "; ".join(f"{path}, row {', '.join(rows)}" for path, rows in files.items())
            more = " and more" if found["rows"] > _SHOWN else ""
            display.line(f"  {name}{kind} in {counted(found['rows'], 'row')}: {places}{more}", "red")
    if classes := array["classes"]:
        counts = ", ".join(f"{label}: {count:,}" for label, count in list(classes.items())[:_SHOWN])
        sizes = classes.values()
        more = f" and more, of {min(sizes):,} to {max(sizes):,} rows each" if len(classes) > _SHOWN else ""
        display.line(f"  {name}{len(classes):,} class{'es' * (len(classes) > 1)}. {counts}{more}")
