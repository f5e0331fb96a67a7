"""Making sure that row i of every array is the same sample."""

import os
import re
from collections.abc import Sequence

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.arrays.joining import joined
from keras_bigdata.formats.piece import Piece, Values
from keras_bigdata.formats.stack import Stack
from keras_bigdata.formats.table import Column
from keras_bigdata.storage.errors import DataError

_LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")


def align(arrays: dict[str, DiskArray]) -> dict[str, DiskArray]:
    """The arrays with their files in the order of the first one's. The keys name them in messages."""
    aligned: dict[str, DiskArray] = {}
    for name, array in arrays.items():
        if aligned:
            # Files pair with those of the first array that has several.
            lead_name = next(
                (key for key, other in aligned.items() if len(other.files) > 1), next(iter(aligned))
            )
            array = _beside(aligned[lead_name], lead_name, array, name)
        aligned[name] = array
    return aligned


def _beside(lead: DiskArray, lead_name: str, array: DiskArray, name: str) -> DiskArray:
    pieces = array._pieces
    if len(pieces) == 1 and isinstance(pieces[0], Column):
        pieces = [joined(pieces[0], lead)]
    elif len(lead.files) > 1 and len(array.files) > 1:
        order = _partners(lead.files, array.files, name, lead_name)
        if order is not None and len(pieces) == 1 and isinstance(pieces[0], Stack):
            pieces = [pieces[0].reordered(order)]
        elif order is not None:
            pieces = [pieces[place] for place in order]
    if len(pieces) == len(lead._pieces):
        pieces = [_like(own, piece, name, lead_name) for own, piece in zip(lead._pieces, pieces, strict=True)]
    elif len(pieces) == 1:
        pieces = [_turned(pieces[0], len(lead))]
    if any(new is not old for new, old in zip(pieces, array._pieces, strict=True)):
        array = DiskArray(pieces, dtype=array.dtype)
    if len(lead.files) > 1 and len(array.files) > 1:
        counts, own = np.diff(array._file_starts), np.diff(lead._file_starts)
        for place in np.flatnonzero(counts != own)[:1]:
            raise DataError(
                f"{array.files[place]} has {counts[place]:,} rows of {name}, but {lead.files[place]} has "
                f"{own[place]:,} of {lead_name}. Each pair of files must hold the same samples."
            )
    if len(array) != len(lead):
        raise DataError(
            f"{name} ({array._where()}) has {len(array):,} rows, but {lead_name} ({lead._where()}) has "
            f"{len(lead):,}. They must hold the same samples: check for a missing file, or a wrong shape or dtype."
        )
    return array


def _like(lead: Piece, piece: Piece, name: str, lead_name: str) -> Piece:
    if isinstance(lead, Stack) and isinstance(piece, Stack) and lead.keyed and piece.keyed:
        order = _partners(lead.names, piece.names, f"{name} ({piece.path})", f"{lead_name} ({lead.path})")
        return piece if order is None else piece.reordered(order)
    return _turned(piece, len(lead))


def _turned(piece: Piece, rows: int) -> Piece:
    """Labels of shape (1, n), as MATLAB stores them, as n rows."""
    if rows == 1 or piece.shape != (1, rows):
        return piece
    values = np.empty(piece.shape, piece.dtype.newbyteorder("="))
    piece.read_into(0, 1, values)
    return Values(values[0], piece.path)


def _partners(lead: Sequence[str], other: Sequence[str], name: str, lead_name: str) -> list[int] | None:
    """For each of `lead`, the place of its partner in `other`; None if they are in order already."""
    if lead == other:
        return None
    lonely: list[list[str]] = []
    for naming in (_stems, _cores):
        wanted, offered = naming(lead), naming(other)
        places = {core: place for place, core in enumerate(offered)}
        if wanted == offered and (naming is _cores or len(places) == len(offered)):
            return None
        if len(places) == len(offered) == len(wanted) and places.keys() == set(wanted):
            return [places[core] for core in wanted]
        known = set(wanted)
        found = [
            f"{path} has no partner in {name}"
            for path, c in zip(lead, wanted, strict=True)
            if c not in places
        ]
        found += [
            f"{path} has no partner in {lead_name}"
            for path, c in zip(other, offered, strict=True)
            if c not in known
        ]
        lonely += [found] if found else []
    problems = min(
        lonely, key=len, default=[f"{lead_name} has {len(lead):,} files and {name} has {len(other):,}"]
    )
    more = f" ({len(problems) - 3:,} more have none)" if len(problems) > 3 else ""
    raise DataError(
        f"{'; '.join(problems[:3])}{more}. Files pair by name, apart from what all names on one side start or "
        "end with. Add the missing file, or leave out the one that is alone."
    )


def _stems(paths: Sequence[str]) -> list[str]:
    return [os.path.splitext(os.path.basename(path))[0] for path in paths]


def _cores(paths: Sequence[str]) -> list[str]:
    """What tells the names apart. No number is cut through, or x_001 would pair with y_011."""
    names = [re.sub(r"\.[A-Za-z][A-Za-z0-9]*$", "", os.path.normpath(path)) for path in paths]
    start = len(os.path.commonprefix(names).rstrip("0123456789"))
    end = len(os.path.commonprefix([name[start:][::-1] for name in names]).rstrip("0123456789"))
    return [_LEADING_ZEROS.sub("", name[start : len(name) - end]) for name in names]
