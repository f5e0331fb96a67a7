"""Random combinations of format, view, shuffle, workers and resume, checked against the rows' own numbers."""

import json
import random
from collections import Counter
from itertools import islice
from typing import NamedTuple

import numpy as np
import pytest

from tests.released.batches import SHUFFLES, listed, with_draws
from tests.released.layouts import LAYOUTS, labels_of, layout

# The loader says so when a small memory mixes poorly.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

VIEWS = ["whole", "subset", "split", "folds", "shard", "split and shard", "balanced"]


class Case(NamedTuple):
    layout: str
    view: str
    shuffle: str
    small_memory: bool
    batch_size: int
    steps_per_epoch: int | None
    drop_remainder: bool
    workers: int | None
    processes: bool
    seed: int


def draw(number):
    pick = random.Random(number).choice
    return Case(
        layout=list(LAYOUTS)[number % len(LAYOUTS)],
        view=VIEWS[number % len(VIEWS)],
        shuffle=pick(list(SHUFFLES)),
        small_memory=pick([True, False]),
        batch_size=pick([9, 16, 23]),
        steps_per_epoch=pick([None, None, 3, 7]),
        drop_remainder=pick([False, False, True]),
        workers=2 if number % 15 == 9 else pick([None, 1, 3]),
        processes=number % 15 == 9,
        seed=pick(range(1000)),
    )


CASES = [draw(number) for number in range(42)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


def in_file_order(view):
    plain = view.with_options(shuffle=False, mix_files=None, steps_per_epoch=None, drop_remainder=False)
    return [row for ids, *_ in listed(plain) for row in ids]


def ranks_of(case, data, **workers):
    """A loader for each rank, and the ids that they share."""
    loader = data.loader(
        batch_size=case.batch_size,
        steps_per_epoch=case.steps_per_epoch,
        drop_remainder=case.drop_remainder,
        memory=data.small if case.small_memory else "1GB",
        seed=case.seed,
        augment=with_draws,
        **SHUFFLES[case.shuffle],
        **workers,
    )
    ids = data.ids.tolist()
    if case.view == "subset":
        places = random.Random(case.seed).sample(range(len(ids)), len(ids) // 2)
        loader, ids = loader.subset(places), [ids[place] for place in places]
    elif case.view in ("split", "folds", "split and shard"):
        options = {"seed": case.seed, "stratify": True}
        if case.layout.startswith("windows"):
            options = {"seed": case.seed, "groups": "file"}
        if case.view == "folds":
            loader, held_out = next(iter(loader.folds(4, **options)))
        else:
            loader, held_out = loader.split([0.8, 0.2], **options)
        ids = list(set(ids) - set(in_file_order(held_out)))
    elif case.view == "balanced":
        loader = loader.balanced()
    return ([loader.shard(rank, 2) for rank in range(2)] if "shard" in case.view else [loader]), ids


def take(loader, count):
    """So many batches, over as many epochs as that takes."""
    batches = []
    while len(batches) < count:
        batches += listed(islice(loader, count - len(batches)))
    return batches


def check_pass(case, served, ids, step):
    counts = Counter(served)
    assert counts.keys() <= set(ids)
    left_out = len(ids) % step if case.drop_remainder else 0
    # Ranks take the same number of samples, so one may repeat a row.
    repeated = 0 if case.drop_remainder else len(ids) % (step // case.batch_size)
    assert len(served) == len(ids) - left_out + repeated
    if case.view == "balanced":
        assert np.ptp(np.bincount(labels_of(np.array(served)))) <= 1 + left_out
    else:
        assert len(counts) == len(ids) - left_out


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_every_sample_comes_once_a_pass_with_any_workers_and_after_a_resume(case, root):
    data = layout(case.layout, root)
    ranks, ids = ranks_of(case, data, workers=0)
    step = case.batch_size * len(ranks)
    steps = len(ids) // step if case.drop_remainder else -(-len(ids) // step)
    unbroken = [take(rank, 2 * steps) for rank in ranks]
    for batches in unbroken:
        assert all(labels == labels_of(np.array(rows)).tolist() for rows, labels, _ in batches)
    for start in (0, steps):
        served = [row for batches in unbroken for rows, *_ in batches[start : start + steps] for row in rows]
        check_pass(case, served, ids, step)

    cut = case.seed % (2 * steps)
    workers = {"workers": case.workers, "use_multiprocessing": case.processes}
    with ranks_of(case, data, **workers)[0][-1] as first, ranks_of(case, data, **workers)[0][-1] as second:
        before = take(first, cut)
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert before + take(second, 2 * steps - cut) == unbroken[-1]
