"""What a loader serves and saves, for each layout, shuffle and view."""

import hashlib
import json
from itertools import islice, product
from pathlib import Path

import numpy as np

from tests.released.layouts import LARGE_LAYOUTS, LAYOUTS, ROWS, ids_of, layout

SHUFFLES = {
    "none": {"shuffle": False},
    "global": {"shuffle": "global"},
    "window": {"shuffle": "window"},
    "mix_files": {"mix_files": 2},
    "default": {},
}
_GROUPS = np.arange(ROWS) ** 2 // 9000


def _by_table(loader, root):
    files = [Path(path).name for path in loader.files_read()]
    lines = [f"{name},,{'val' if name == files[2] else 'train'}" for name in files[1:]]
    lines += [f"{files[0]},{row},{('train', 'val', '-')[row % 3]}" for row in range(90)]
    (root / "split.csv").write_text("\n".join(["file,row,split", *lines]))
    return list(loader.split_by(root / "split.csv").values())


def _ranks(loader, count):
    return [loader.shard(rank, count) for rank in range(count)]


#: Each gives a list of views.
VIEWS = {
    "whole": lambda a, _: [a],
    "subset, range": lambda a, _: [a.subset(range(50, 500, 3))],
    "subset, backwards": lambda a, _: [a.subset(slice(400, 20, -2))],
    "subset, repeats": lambda a, _: [a.subset(np.arange(250) * 37 % 211 * 2)],
    "subset, mask": lambda a, _: [a.subset(np.arange(ROWS) % 7 < 3)],
    "split": lambda a, _: a.split([0.6, 0.25, 0.15], seed=3),
    "split, stratified": lambda a, _: a.split([0.7, 0.3], stratify=True),
    "split, strata given": lambda a, _: a.split([0.7, 0.3], stratify=np.arange(ROWS) // 250, seed=1),
    "split, groups": lambda a, _: a.split([0.7, 0.3], groups=_GROUPS, seed=2),
    "split, named groups": lambda a, _: a.split([0.7, 0.3], groups=[f"p{group}" for group in _GROUPS]),
    "split, stratified groups": lambda a, _: a.split([0.7, 0.3], stratify=True, groups=_GROUPS),
    "split, files": lambda a, _: a.split([0.7, 0.3], groups="file"),
    "split, in order": lambda a, _: a.split([0.7, 0.3], shuffle=False, gap=9),
    "split, in order, stratified": lambda a, _: a.split([0.7, 0.3], shuffle=False, stratify=True),
    "folds": lambda a, _: list(a.folds(3, seed=4))[1],
    "folds, stratified groups": lambda a, _: list(a.folds(3, stratify=True, groups=_GROUPS))[2],
    "split_by": _by_table,
    "balanced": lambda a, _: [a.balanced()],
    "balanced, shares": lambda a, _: [a.balanced({0: 1, 1: 0, 2: 2.5, 3: 4})],
    "balanced, then unshuffled": lambda a, _: [a.balanced().with_options(shuffle=False)],
    "class_names": lambda a, _: [a.with_options(class_names=[3, 1, 0, 2]).balanced([1, 2, 3, 4])],
    "shard": lambda a, _: _ranks(a, 3),
    "with_options": lambda a, _: [a.with_options(seed=2**40 + 1, batch_size=77, memory="30kB")],
    "steps_per_epoch": lambda a, _: [a.with_options(steps_per_epoch=steps) for steps in (5, 13)],
    "drop_remainder": lambda a, _: [a.with_options(drop_remainder=True)],
    "shard, steps, drop": lambda a, _: _ranks(a.with_options(steps_per_epoch=3, drop_remainder=True), 2),
    "split, balanced, shard": lambda a, _: _ranks(a.split([0.8, 0.2], stratify=True)[0].balanced(), 2),
    "subset, split, shard": lambda a, _: _ranks(a.subset(np.arange(ROWS)[::-1]).split([0.9, 0.1])[0], 2),
    "subset, split in order": lambda a, _: a.subset(np.arange(ROWS)[::-1]).split([0.6, 0.4], shuffle=False),
}
OTHER_VIEWS = {
    "windows in order": ("windows of npy", lambda a, _: a.split([0.7, 0.3], shuffle=False, gap=3)),
    "windows by file": ("windows of gzip", lambda a, _: list(a.folds(2, groups="file"))[1]),
    "pad_to": ("stacked files, uneven", lambda a, _: [a.with_options(pad_to=9, pad_value=-1)]),
}
#: A name, and the layout and the views that it stands for.
CASES = {
    **{name: (name, VIEWS["whole"]) for name in LAYOUTS},
    **{f"{name} of npy": ("npy shards", view) for name, view in VIEWS.items() if name != "whole"},
    **{f"{name} of gzip": ("hdf5, gzip", view) for name, view in VIEWS.items() if name != "whole"},
    **OTHER_VIEWS,
}


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def with_draws(x, y, *weights, rng):
    # numpy promises the raw stream, and not what its distributions make of it.
    return x, y, rng.bit_generator.random_raw(len(y))


def listed(batches):
    """Each batch as its ids, its labels, and any draws."""
    return [[ids_of(x).tolist(), *(part.tolist() for part in rest)] for x, *rest in batches]


def views(case, shuffle, memory, root):
    name, view = CASES[case]
    data = layout(name, root)
    memory = data.small if memory == "small" else "1GB"
    return view(
        data.loader(batch_size=64, seed=7, augment=with_draws, memory=memory, **SHUFFLES[shuffle]), root
    )


def _place(loader):
    epoch, batch, samples, file, row = loader.position
    return [epoch, batch, samples, file and Path(file).name, row, list(loader.files_read().values())]


def run(loader):
    """Two epochs, the state after a batch of the second, and the position there."""
    with loader:
        first, loop = listed(loader), iter(loader)
        second = listed(islice(loop, 1))
        state, place = loader.state_dict(), _place(loader)
        return [first, second + listed(loop)], state, place


def _settings(case):
    small = [(shuffle, "small") for shuffle in SHUFFLES]
    if case in LAYOUTS:
        return [*small, ("window", "large"), ("default", "large")]
    # Chunks matter only to a window shuffle, and the others would decode each one many times.
    return [("default", "small")] if case.endswith(" of gzip") else small


def orders(case, root):
    """For each shuffle and memory: digests of the batches, of the states and of the positions."""
    found = {}
    for shuffle, memory in _settings(case):
        parts = zip(*map(run, views(case, shuffle, memory, root)), strict=True)
        found[f"{shuffle}, {memory}"] = " ".join(map(digest, parts))
    return found


def large_orders(name, root):
    """As `orders`, from the row numbers of a few batches."""
    data, found = layout(name, root), {}
    for shuffle, memory in product(["global", "window", "default"], [data.small, "1GB"]):
        with data.loader(batch_size=50, seed=7, memory=memory, **SHUFFLES[shuffle]) as loader:
            loader.set_epoch(2)
            rows = [loader.indices(index).tolist() for index in (0, len(loader) // 2, len(loader) - 1)]
            found[f"{shuffle}, {memory}"] = digest(rows)
    return found


#: The states that are stored whole. All others are stored as digests.
STATES = {
    f"{case}: {shuffle}": (case, shuffle)
    for case, shuffle in [
        *product(["npy shards", "hdf5, gzip"], SHUFFLES),
        *((case, "window") for case in CASES if not case.endswith(" of npy")),
        *((f"{view} of npy", shuffle) for view in ("split", "shard") for shuffle in SHUFFLES),
    ]
}


def saved_state(name, root):
    """A state in mid-epoch, and the batches from there to the end of the next epoch."""
    with views(*STATES[name], "small", root)[0] as loader:
        (_, second), state, _ = run(loader)
        return {"state": state, "then": digest([second[1:], listed(loader)])}


def record(root):
    return {
        "orders": {case: orders(case, root) for case in CASES}
        | {name: large_orders(name, root) for name in LARGE_LAYOUTS},
        "loader_states": {name: saved_state(name, root) for name in STATES},
    }
