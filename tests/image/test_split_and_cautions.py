"""Splitting a flow, pictures that lose values, and batches where an array is due."""

import copy
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import keras_bigdata as kbd
from keras_bigdata.image import DirectoryIterator, ImageDataGenerator, load_img

SMALL = {"target_size": (2, 2), "batch_size": 4}


@pytest.fixture
def numbered(tmp_path):
    """Picture i has the value i, and is of class "b" if i is a multiple of 4."""
    for number in range(20):
        folder = tmp_path / ("a" if number % 4 else "b")
        folder.mkdir(exist_ok=True)
        Image.fromarray(np.full((2, 2), number, "uint8")).save(folder / f"{number:02}.png")
    return tmp_path


def one_pass(flow):
    batches = [next(flow) for _ in range(len(flow))]
    return np.concatenate([batch[0][:, 0, 0, 0] for batch in batches]).astype(int), batches


def test_split_gives_flows_that_share_out_the_files_with_their_labels(numbered):
    flow = ImageDataGenerator().flow_from_directory(numbered, class_mode="sparse", seed=1, **SMALL)
    next(flow)
    train, val = flow.split([0.8, 0.2], stratify=True, seed=3)
    seen = []
    for part, count in ((train, 16), (val, 4)):
        numbers, batches = one_pass(part)
        assert (part.n, part.samples, len(numbers), part.classes.sum()) == (count, count, count, count // 4)
        assert np.concatenate([y for _, y in batches]).tolist() == (numbers % 4 == 0).tolist()
        assert (numbers.tolist() == [int(name[2:4]) for name in part.filenames]) == (part is val)
        seen += numbers.tolist()
    assert sorted(seen) == list(range(20))
    assert (flow.n, flow.total_batches_seen, len(flow.filenames)) == (20, 1, 20)


@pytest.mark.parametrize("mode", ["raw", "multi_output"])
def test_split_keeps_targets_weights_and_groups_together(numbered, mode):
    table = pd.DataFrame({"filename": sorted(map(str, numbered.glob("*/*")))})
    table["n"] = [int(name[-6:-4]) for name in table.filename]
    flow = ImageDataGenerator().flow_from_dataframe(
        table, y_col=["n"], weight_col="n", class_mode=mode, **SMALL
    )
    groups = []
    for part in flow.split([0.5, 0.5], groups=table.n // 5):
        numbers, batches = one_pass(part)
        for column in (1, 2):
            assert np.concatenate([np.ravel(b[column]) for b in batches]).tolist() == numbers.tolist()
        groups += set(numbers // 5)
    assert sorted(groups) == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="Give stratify an array"):
        flow.split([0.5, 0.5], stratify=True)


def test_split_is_still_the_originals_attribute(numbered):
    generator = ImageDataGenerator(validation_split=0.2)
    whole, part = (generator.flow_from_directory(numbered, subset=name) for name in (None, "training"))
    assert not whole.split and [whole.split] == [None] and copy.deepcopy(whole.split) is None
    assert part.split == pickle.loads(pickle.dumps(part)).split == (0.2, 1)
    assert [flow.n for flow in part.split([0.75, 0.25])] == [12, 4]
    whole.split = "mine"
    assert whole.split == "mine"


def test_a_subclass_is_not_split(numbered):
    class Own(DirectoryIterator):
        pass

    with pytest.raises(TypeError, match="what else Own keeps"):
        Own(numbered, ImageDataGenerator()).split([0.5, 0.5])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_flow_warns_once_that_it_clips_and_the_remedy_keeps_the_values(tmp_path, workers):
    (tmp_path / "scans").mkdir()
    for number in range(6):
        Image.fromarray(np.full((2, 2), 4000, "uint16")).save(tmp_path / "scans" / f"{number}.png")
    options = {"workers": workers, "skip_unreadable": True, **SMALL}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        with ImageDataGenerator().flow_from_directory(tmp_path, **options) as flow:
            assert set(one_pass(flow)[0]) == {255}
    (message,) = (str(each.message) for each in caught)
    assert ".png is a 16-bit picture" in message and "color_mode='grayscale'" in message
    with ImageDataGenerator().flow_from_directory(tmp_path, color_mode="grayscale", **options) as flow:
        assert set(one_pass(flow)[0]) == {4000}


@pytest.mark.parametrize("dtype", [">u2", "float32"])
def test_load_img_warns_for_pictures_that_even_grayscale_clips(tmp_path, dtype):
    path = tmp_path / "scan.tif"
    Image.fromarray(np.array([[0, 4000]], dtype)).save(path)
    with pytest.warns(UserWarning, match=r"scan\.tif.* to 4000.*np\.save") as caught:
        assert np.max(load_img(path, color_mode="grayscale")) == 255
    assert caught[0].filename == __file__
    with Image.open(path) as picture:
        assert np.asarray(picture).tolist() == [[0, 4000]]
    Image.fromarray(np.array([[0, 255]], dtype)).save(path)
    assert np.max(load_img(path)) == 255


def test_batches_are_refused_where_an_array_is_due_and_the_remedy_works(numbered):
    generator = ImageDataGenerator(featurewise_center=True)
    flow = ImageDataGenerator().flow_from_directory(numbered, **SMALL)
    for batches in (flow, kbd.Loader(np.zeros((4, 2, 2, 3)))):
        for call in (generator.fit, generator.flow):
            with pytest.raises(TypeError, match="gives batches"):
                call(batches)
    generator.fit(np.concatenate([next(flow)[0] for _ in range(20)]))
    assert generator.mean.ravel().tolist() == [9.5] * 3
