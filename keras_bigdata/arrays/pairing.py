"""Putting each label beside its own sample."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.arrays.joining import joined_on_file
from keras_bigdata.storage.locations import DATA_SUFFIXES
from keras_bigdata.arrays.concatenation import TurnedExtent, TurnedValues, is_one_row, joined, turned
from keras_bigdata.formats.shard import Piece
from keras_bigdata.formats.stack import Stack
from keras_bigdata.formats.csv import Column
from keras_bigdata.base.errors import DataError

_LEADING_ZEROS = re.compile(r"(?<![0-9])0+(?=[0-9])")


def align(arrays: dict[str, DiskArray]) -> dict[str, DiskArray]:
    """The arrays with row i of each belonging to one sample. The keys name them in messages.

    The first array whose samples have names (many files, or a stack) keeps its order.
    """
    first_name, first = next(iter(arrays.items()))
    if turned_piece := next((p for p in first._pieces if isinstance(p, TurnedExtent | TurnedValues)), None):
        raise DataError(
            f"The files of {first_name}, such as {turned_piece.path}, each hold one row, and the rows differ "
            "in shape. If the last axis counts the samples, pass sample_axis=-1."
        )
    rows = len(first)
    arrays = {name: array if array is first else _upright(array, rows) for name, array in arrays.items()}
    lead = next((name for name, array in arrays.items() if _has_names(array)), first_name)
    return {
        name: array if name == lead else _beside(lead, arrays[lead], name, array)
        for name, array in arrays.items()
    }


def _has_names(array: DiskArray) -> bool:
    return isinstance(array._pieces[0], Stack) or len(array._pieces) > 1


def _upright(array: DiskArray, rows: int) -> DiskArray:
    """Labels of shape (1, n) as n rows, where as they stand they cannot fit."""
    filled = [piece for piece in array._pieces if len(piece)]
    if len(array) == rows or not filled or not all(map(is_one_row, filled)):
        return array
    if array.shape[1] * len(array) != rows and len(filled) == 1:
        return array
    if any(isinstance(piece, Stack) for piece in filled):
        return array
    return joined([turned(piece) if len(piece) else piece for piece in array._pieces], array.dtype)


def _beside(lead_name: str, lead: DiskArray, name: str, array: DiskArray) -> DiskArray:
    ours, theirs = lead._pieces, array._pieces
    if (
        all(isinstance(piece, Column) for piece in theirs)
        and (found := joined_on_file(lead, array)) is not None
    ):
        return found
    pieces = theirs
    if len(ours) == len(theirs) == 1 and isinstance(ours[0], Stack) and isinstance(theirs[0], Stack):
        pieces = [_stack_beside(lead_name, ours[0], name, theirs[0])]
    elif len(lead.files) > 1 and len(array.files) > 1:
        pieces = _files_beside(lead_name, lead, name, array)
    if len(array) != len(lead):
        raise DataError(
            f"{name} has {len(array):,} rows in {array._where()}, but {lead_name} has {len(lead):,} in "
            f"{lead._where()}. They must hold the same samples.{_turn_hint(array, len(lead))}"
        )
    same = all(new is old for new, old in zip(pieces, theirs, strict=True))
    return array if same else DiskArray(pieces, dtype=array.dtype)


def _turn_hint(array: DiskArray, rows: int) -> str:
    return " If the last axis counts them, open it with sample_axis=-1." * (array.shape[-1] == rows)


def _files_beside(lead_name: str, lead: DiskArray, name: str, array: DiskArray) -> list[Piece]:
    lead_files, files = lead.files, array.files
    order = _partners(lead_name, lead_files, name, files)
    lead_rows, rows = np.diff(lead._file_starts), np.diff(array._file_starts)
    if len(array._pieces) == 1:
        assert isinstance(array._pieces[0], Stack)
        pieces: list[Piece] = [array._pieces[0].reordered(order)]
    else:
        pieces = [array._pieces[number] for number in order]
        if len(lead._pieces) == len(pieces):
            pieces = [
                _stack_beside(lead_name, ours, name, theirs)
                if isinstance(ours, Stack) and isinstance(theirs, Stack)
                else theirs
                for ours, theirs in zip(lead._pieces, pieces, strict=True)
            ]
    for number in np.flatnonzero(rows[order] != lead_rows)[:1]:
        path, lead_path = files[order[number]], lead_files[number]
        theirs, ours = (f"{name} in {path}", lead_name) if path == lead_path else (path, lead_path)
        raise DataError(
            f"{theirs} has {rows[order[number]]:,} rows, but {ours} has {lead_rows[number]:,}. Each pair of "
            "files must hold the same samples."
        )
    return pieces


def _stack_beside(lead_name: str, lead: Stack, name: str, stack: Stack) -> Stack:
    if lead.names == stack.names:
        return stack
    where = [
        f"{side} in {each.path}" if each.path else side for side, each in ((lead_name, lead), (name, stack))
    ]
    return stack.reordered(_partners(where[0], lead.names, where[1], stack.names))


def _partners(lead_name: str, lead: Sequence[str], name: str, others: Sequence[str]) -> list[int]:
    """For each of `lead`, the place in `others` of the one with the same name."""
    if list(lead) == list(others):
        return list(range(len(lead)))
    attempts = []
    # Where a partner is missing, the sides may not share the same prefix, so the first way can blame the
    # wrong file. The others find the right one, and also pair files whose suffixes vary.
    for naming in (_middles, _stems, _numbers):
        ours, theirs = _counted(naming(lead)), _counted(naming(others))
        alone = [(lead_name, lead[at], name) for key, at in ours.items() if key not in theirs]
        alone += [(name, others[at], lead_name) for key, at in theirs.items() if key not in ours]
        distinct = all(count == 0 for _, count in ours)
        if not alone and (naming is _middles or (naming is _stems and distinct)):
            return [theirs[key] for key in ours]
        if alone and (distinct or naming is _middles):
            attempts.append(alone)
    alone = min(attempts, key=len)
    side, path, other_side = alone[0]
    more = f" Also unpaired: {', '.join(path for _, path, _ in alone[1:4])}." if len(alone) > 1 else ""
    raise DataError(
        f"{path} of {side} has no partner in {other_side} ({lead_name} has {len(lead):,}, {name} has "
        f"{len(others):,}).{more} They pair by name, as x_001.npy does with y_001.npy: add what is missing, "
        "rename it, or leave that one out."
    )


def _counted(names: list[str]) -> dict[tuple[str, int], int]:
    """Each name's place, with repeats told apart by their count so far."""
    seen: Counter[str] = Counter()
    places = {}
    for place, name in enumerate(names):
        places[name, seen[name]] = place
        seen[name] += 1
    return places


def _middles(paths: Sequence[str]) -> list[str]:
    """The paths without their common prefix and suffix. Numbers stay whole: 011 is no partner of 001."""
    names = [unicodedata.normalize("NFC", _without_suffix(path)) for path in paths]
    start = _shared_start(names)
    end = _shared_start([name[start:][::-1] for name in names])
    return [_LEADING_ZEROS.sub("", name[start : len(name) - end]) for name in names]


def _shared_start(names: list[str]) -> int:
    low, high = min(names), max(names)
    length = next((at for at, sign in enumerate(low) if sign != high[at]), len(low))
    return len(low[:length].rstrip("0123456789"))


def _stems(paths: Sequence[str]) -> list[str]:
    return [unicodedata.normalize("NFC", _without_suffix(os.path.basename(path))) for path in paths]


def _numbers(paths: Sequence[str]) -> list[str]:
    return [str([int(number) for number in re.findall("[0-9]+", stem)]) for stem in _stems(paths)]


def _without_suffix(path: str) -> str:
    stem, _, suffix = path.rpartition(".")
    return stem if f".{suffix.lower()}" in DATA_SUFFIXES else path
