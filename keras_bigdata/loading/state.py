"""The saved form of a position, and the check that it belongs here. docs/state.md describes the format."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.formats.shard import Values
from keras_bigdata.loading.options import Options
from keras_bigdata.loading.planning import Shuffle
from keras_bigdata.loading.position import Progress
from keras_bigdata.data.columns import Store
from keras_bigdata.order.balance import Balance
from keras_bigdata.order.schedule import Point
from keras_bigdata.base.rows import Rows, at, slices
from keras_bigdata.base.errors import DataError
from keras_bigdata.storage.retries import ReadFault

FORMAT, VERSION = "keras_bigdata.loader", 1

_WHOLE_BYTES = 4 << 20
_SAMPLED_ROWS = 8
_KINDS = ("none", "global", "window", "files", "balanced")
_DATA_FACTS = {
    "shape": "had shape {0} and now has {1}",
    "dtype": "had dtype {0} and now has {1}",
    "files": "came from {0} files and now from {1}",
    "file_rows": "is divided among its files in another way",
    "values": "holds other values",
}


def digest(values: Iterable[np.ndarray]) -> str:
    total = hashlib.sha256()
    for value in values:
        _feed(total, value)
    return total.hexdigest()[:16]


def _feed(total: Any, value: Any) -> None:
    if not isinstance(value, np.ndarray):
        total.update((value if isinstance(value, bytes) else str(value).encode(errors="replace")) + b"\0")
    elif value.dtype.names:
        # The bytes between fields are whatever the buffer held before.
        for name in value.dtype.names:
            _feed(total, value[name])
    elif value.dtype.hasobject:
        for item in value.flat:
            _feed(total, item)
    else:
        total.update(value.astype(value.dtype.newbyteorder("<"), copy=False).tobytes())


def _describe_array(store: Store, array: DiskArray, *, read: bool = True) -> dict[str, Any]:
    count, values = len(array), None
    # Indexing somebody's array-like may be slow or have effects, so only files and ndarrays are sampled.
    if read and (array.files or all(isinstance(piece, Values) for piece in array._pieces)):
        whole = count * array._row_bytes <= _WHOLE_BYTES and len(array.files) <= 1000
        rows = np.arange(count) if whole else np.arange(_SAMPLED_ROWS) * (count - 1) // (_SAMPLED_ROWS - 1)
        values = digest(store.take(array, part) for part in ([rows] if whole else rows[:, None]))
    return {
        "shape": list(array.shape),
        "dtype": str(array.dtype),
        "files": len(array._file_starts) - 1,
        "file_rows": digest([array._file_starts.astype(np.int64)]),
        "values": values,
    }


def describe_data(store: Store, *, saving: bool) -> dict[str, Any]:
    """What tells this data from other data. Paths are left out, so that the files may move."""
    if store.description is None:
        try:
            store.description = {name: _describe_array(store, array) for name, array in store.arrays.items()}
        except ReadFault:
            if not saving:
                raise
            # A drive that has just failed is a good reason to save one's place.
            return {name: _describe_array(store, array, read=False) for name, array in store.arrays.items()}
    return store.description


def describe_rows(rows: Rows, balance: Balance | None) -> dict[str, Any]:
    """Which rows a view serves."""
    if isinstance(rows, range):
        chosen: Any = [rows.start, len(rows), rows.step]
    else:
        total = hashlib.sha256()
        for run in slices(len(rows)):
            _feed(total, at(rows, run))
        chosen = total.hexdigest()[:16]
    return {"count": len(rows), "chosen": chosen, "balance": None if balance is None else balance.describe()}


def describe_options(options: Options) -> dict[str, Any]:
    names = ("seed", "batch_size", "drop_remainder", "mix_files", "steps_per_epoch", "world_size")
    return {name: getattr(options, name) for name in names}


def write_state(described: dict[str, Any], progress: Progress, count: int) -> dict[str, Any]:
    position = {
        "epoch": progress.epoch,
        "batch": count,
        "steps": progress.steps,
        "origin": progress.origin,
        "next": progress.point(count),
    }
    return json.loads(json.dumps({"format": FORMAT, "version": VERSION, **described, "position": position}))


def read_state(state: Any, like: Progress) -> tuple[Shuffle, Progress]:
    """The shuffle and the position in `state`, which has yet to be compared with the loader."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise DataError("This is not the state of a loader. Pass what state_dict() returned.")
    if state.get("version") != VERSION:
        raise DataError(
            f"This state has format version {state.get('version')!r}, and this keras_bigdata reads version "
            f"{VERSION}. Upgrade keras_bigdata."
        )
    try:
        saved, shuffle = state["position"], Shuffle(state["shuffle"]["kind"], state["shuffle"]["window"])
        origin, anchor = Point(*saved["origin"]), Point(*saved["next"])
        steps, batch = saved["steps"], saved["batch"]
        numbers = (*origin, *anchor, saved["epoch"], batch, shuffle.window, steps or 0)
        sound = all(type(number) is int and number >= 0 for number in numbers) and shuffle.kind in _KINDS
        sound = sound and max(origin.offset, anchor.offset) < state["rows"]["count"] and steps != 0
        sound = sound and all(isinstance(state[part], Mapping) for part in ("data", "options"))
    except (KeyError, TypeError):
        sound = False
    if not sound:
        raise DataError("This loader state is damaged. Pass what state_dict() returned, unchanged.")
    return shuffle, Progress(like.schedule, steps, saved["epoch"], origin, batch, anchor, batch, False)


def differences(state: Mapping[str, Any], now: Mapping[str, Any], store: Store) -> list[str]:
    """What has changed between a saved state and the loader that `now` describes."""
    found = []
    if state["data"].keys() != now["data"].keys():
        found.append(f"the arrays were {', '.join(state['data'])} and are now {', '.join(now['data'])}")
    for name in [name for name in now["data"] if name in state["data"]]:
        before, after = state["data"][name], now["data"][name]
        for fact, text in _DATA_FACTS.items():
            if before.get(fact) != after[fact] and None not in (before.get(fact), after[fact]):
                change = text.format(
                    *(tuple(v) if isinstance(v, list) else v for v in (before[fact], after[fact]))
                )
                found.append(f"the data has changed: {name} ({store.arrays[name]._where()}) {change}")
                break
    if not found and state["rows"] != now["rows"]:
        found.append(
            f"it is for another split, subset or balance of the data ({state['rows']['count']:,} rows then, "
            f"{now['rows']['count']:,} now)"
        )
    before, after = state["options"], now["options"]
    # With other ranks, a new batch_size is how the global batch stays the same.
    free = {"world_size"} | ({"batch_size"} if before.get("world_size") != after["world_size"] else set())
    found += [
        f"{name} was {before.get(name)!r} and is now {value!r}"
        for name, value in after.items()
        if name not in free and before.get(name) != value
    ]
    if state.get("class_names") != now["class_names"]:
        found.append(
            f"class_names was {state.get('class_names')!r:.200} and is now {now['class_names']!r:.200}"
        )
    return found
