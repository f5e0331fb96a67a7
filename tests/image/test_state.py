"""The position of a flow, as Checkpoint stores it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from keras_bigdata.image import ImageDataGenerator
from keras_bigdata.loading.cursor import cursor_of
from tests.image.helpers import BUSY, assert_same, take

X = (np.arange(10 * 4 * 4).reshape(10, 4, 4, 1) * 7 % 256).astype("uint8")
Y = np.arange(10, dtype="<i8")
STORED = json.loads((Path(__file__).parent / "fixtures" / "state_v1.json").read_text())


def cursor(x=X, y=Y, steps=2, **options):
    flow = ImageDataGenerator(**BUSY).flow(x, y, **{"batch_size": 4, "seed": 5} | options)
    return cursor_of(flow).in_epochs_of(steps)


def test_the_stored_state_of_version_1_still_seeks():
    resumed = cursor(workers=2, memory="1MB")
    resumed.load_state(STORED)
    resumed.begin()
    assert (resumed.epoch.number, resumed.epoch.resume_batch, resumed.unused) == (3, 1, False)
    assert_same(resumed.fetch(1), take(ImageDataGenerator(**BUSY).flow(X, Y, 4, seed=5), 8)[-1])
    assert resumed.state() == STORED


def test_a_state_carries_the_seed_of_an_unseeded_flow_and_an_order_set_by_hand():
    saved, resumed = cursor(seed=None), cursor(seed=None)
    saved.set_epoch(300_000)
    saved.begin()
    saved.pipeline.pin(saved.epoch, saved.step, Y[::-1])
    resumed.load_state(json.loads(json.dumps(saved.state(1))))
    assert_same(resumed.fetch(1), saved.fetch(1))
    assert resumed.fetch(1)[1].tolist() == [5, 4, 3, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 5}, "batch_size was 4 and is now 5"),
        ({"seed": 6}, "seed was 5"),
        ({"shuffle": False}, "shuffle was True"),
        ({"steps": None}, "steps_per_epoch was 2"),
        ({"x": X[:9], "y": Y[:9]}, "samples was 10"),
        ({"x": X + 1}, "not the same"),
        ({"y": Y[::-1]}, "not the same"),
    ],
)
def test_a_state_of_another_flow_names_the_difference(change, message):
    with pytest.raises(ValueError, match=message):
        cursor(**change).load_state(STORED)


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 2}, "Upgrade"), ({"format": None}, "image flow")]
)
def test_an_unknown_state_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        cursor().load_state(STORED | change)


def test_moving_the_folder_is_no_change_but_renaming_a_file_is(photos, tmp_path):
    def over(folder):
        return cursor_of(ImageDataGenerator().flow_from_directory(folder, (4, 4), seed=1))

    state, moved = over(photos).state(), shutil.copytree(photos, tmp_path / "elsewhere")
    over(moved).load_state(state)
    (moved / "cat" / "deep.png").rename(moved / "cat" / "other.png")
    with pytest.raises(ValueError, match="their names"):
        over(moved).load_state(state)


def test_another_batch_size_goes_on_from_the_same_batch_number():
    flow = ImageDataGenerator().flow(X, Y, 2, seed=5)
    cursor_of(flow).next_epoch()
    flow.batch_size = 4
    expected = take(ImageDataGenerator().flow(X, Y, 4, seed=5), 6)[-1]
    assert_same(cursor_of(flow).in_epochs_of(2).fetch(0), expected)
