import json
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import keras_bigdata as kbd
from tests.loading.samples import flat, ids, write_shards

SIZES = [170, 400, 30, 250, 181]
STORED = Path(__file__).parent / "fixtures/loader_states_v1.json"


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "data", SIZES)


def state_after(loader, batches):
    list(islice(loader, batches))
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("cut", [0, 1, 6, 100])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": False},
        {"shuffle": "window", "memory": "20kB"},
        {"mix_files": 2},
        {"steps_per_epoch": 8},
    ],
)
def test_a_loaded_state_goes_on_at_the_next_batch(shards, options, cut):
    reference, first = (kbd.Loader(*shards, batch_size=100, **options) for _ in range(2))
    expected = [batch for _ in range(4) for batch in ids(reference)]
    list(first)
    state = state_after(first, cut)
    done = len(first) + min(cut, len(first))
    second = kbd.Loader(*shards, batch_size=100, workers=2, **{**options, "memory": "50kB"})
    second.load_state_dict(state)
    assert second.position == first.position and second.state_dict() == state
    next(iter(second))
    served = ids(second) + ids(second)
    assert served == expected[done : done + len(served)] and len(served) > len(first)


def test_data_may_move_to_another_folder(shards, tmp_path):
    loader = kbd.Loader(*shards)
    state, rest = state_after(loader, 3), ids(loader)[3:]
    shutil.move(tmp_path / "data", tmp_path / "moved")
    moved = kbd.Loader(tmp_path / "moved/x", tmp_path / "moved/y")
    moved.load_state_dict(state)
    assert ids(moved) == rest


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"batch_size": 16}, "batch_size was 32 and is now 16"),
        ({"shuffle": False}, "shuffle was 'global'"),
        ({"drop_remainder": True}, "drop_remainder"),
        ({"steps_per_epoch": 3}, "steps_per_epoch"),
        ({"mix_files": 2}, "mix_files"),
    ],
)
def test_a_changed_option_is_named(shards, options, words):
    with pytest.raises(kbd.DataError, match=words):
        kbd.Loader(*shards, **options).load_state_dict(state_after(kbd.Loader(*shards), 2))


def test_a_state_of_other_data_is_refused(shards, tmp_path):
    state = state_after(kbd.Loader(*shards), 2)
    others = {
        r"part_1\.npy\) had shape \(1031, 4\)": kbd.Loader(*write_shards(tmp_path / "a", [5, 5])),
        "divided among its files": kbd.Loader(*write_shards(tmp_path / "b", SIZES[::-1])),
        "arrays were x, y and are now x": kbd.Loader(shards[0]),
        "another split": kbd.Loader(*shards).subset(range(1, 1031)),
    }
    for words, other in others.items():
        with pytest.raises(kbd.DataError, match=words):
            other.load_state_dict(state)
    np.save(shards[1] / "part_2.npy", np.zeros(30, int))
    with pytest.raises(kbd.DataError, match=r"y \(5 files.*holds other values"):
        kbd.Loader(*shards).load_state_dict(state)


def test_what_is_not_a_state_is_refused(shards):
    loader = kbd.Loader(*shards)
    state = loader.state_dict()
    beyond = {**state, "position": {**state["position"], "next": [0, 5000, 0]}}
    for wrong in (None, {}, {**state, "version": 99}, {**state, "position": {}}, beyond):
        with pytest.raises(kbd.DataError, match="state"):
            loader.load_state_dict(wrong)


@pytest.mark.parametrize("steps", [None, 20])
def test_a_state_of_two_ranks_goes_on_with_three(shards, steps):
    loader = kbd.Loader(*shards, batch_size=10, steps_per_epoch=steps)
    two = [loader.shard(rank, 2) for rank in range(2)]
    rows = [row for shard in two for row in flat(islice(shard, 7))]
    for rank in range(3):
        shard = loader.shard(rank, 3)
        shard.load_state_dict(two[0].state_dict())
        batches = ids(shard) + ids(shard)
        rows += [row for batch in batches[:30] for row in batch]
    assert len(rows) == 1031 and set(rows) == set(range(1031))


def test_a_window_shuffle_changes_ranks_only_between_passes(shards):
    loader = kbd.Loader(*shards, shuffle="window")
    with pytest.raises(kbd.DataError, match="world_size=2, and cannot go on with 3"):
        loader.shard(0, 3).load_state_dict(state_after(loader.shard(0, 2), 1))
    resumed, reference = loader.shard(0, 3), loader.shard(0, 3)
    resumed.load_state_dict(state_after(loader.shard(0, 2), 1000))
    reference.set_epoch(1)
    assert ids(resumed) == ids(reference)


def test_stored_states_of_version_1_give_the_same_next_batch(shards):
    for case in json.loads(STORED.read_text()):
        loader = kbd.Loader(*shards, **case["options"])
        loader.load_state_dict(case["state"])
        assert ids([next(iter(loader))]) == [case["next"]]
