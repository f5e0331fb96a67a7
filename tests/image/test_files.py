"""The flows over picture files against the original, and what they add."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image, UnidentifiedImageError

from keras_bigdata import DataError, image
from keras_bigdata.image import ImageDataGenerator
from tests.image.helpers import BUSY, TOLERANCE, assert_same, leaves, noise, original, quietly, take

ATTRIBUTES = ["n", "samples", "filenames", "filepaths", "image_shape", "target_size", "split", "batch_index"]


def reading_options(rng):
    def pick(*values):
        return values[rng.integers(len(values))]

    return {
        "target_size": pick((12, 12), (7, 15), [20, 6]),
        "color_mode": pick("rgb", "rgba", "grayscale"),
        "interpolation": pick("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"),
        "subset": pick(None, "training", "validation"),
        "shuffle": pick(True, False),
        "batch_size": pick(3, 32),
        "seed": 7,
    }


def compare(make, capsys, tolerance):
    with quietly():
        ours, said = make(image), capsys.readouterr().out
        batches = take(ours, 8)
        theirs = make(original())
        assert said == capsys.readouterr().out
        for batch, expected in zip(batches, take(theirs, 8), strict=True):
            assert_same(batch, expected, tolerance * max(1, leaves(expected)[0].max(initial=0) / 255))
    for name in [*ATTRIBUTES, "classes", "labels", "class_indices", "num_classes", "sample_weight"]:
        if hasattr(theirs, name):
            np.testing.assert_equal(getattr(ours, name), getattr(theirs, name), err_msg=name)
            assert type(getattr(ours, name)) is type(getattr(theirs, name))


@pytest.mark.parametrize("seed", range(20))
def test_flow_from_directory(photos, capsys, seed):
    options = reading_options(np.random.default_rng(seed)) | {
        "class_mode": ["categorical", "binary", "sparse", "input", None][seed % 5],
        "classes": [None, None, ["emu", "absent", "cat"]][seed % 3],
        "keep_aspect_ratio": seed % 4 < 2,
    }
    settings = {"validation_split": 0.35, "data_format": "channels_first" if seed % 7 < 2 else None}
    settings |= BUSY if seed % 2 else {}

    def make(module):
        return module.ImageDataGenerator(**settings).flow_from_directory(photos, **options)

    compare(make, capsys, TOLERANCE * (seed % 2))


@pytest.fixture
def table(photos):
    files = [os.path.relpath(path, photos) for path in image.list_pictures(photos)] + [
        "gone.png",
        "dog/notes.txt",
    ]
    rows = np.arange(len(files))
    columns = {
        "filename": files,
        "class": [["b", "a", "c"][row % 3] for row in rows],
        "pair": [["yes", "no"][row % 2] for row in rows],
        "tags": [[["a", "b"], ("c",), "b", ["a"]][row % 4] for row in rows],
        "age": rows * 1.5,
        "box": [[row, row + 1] for row in rows],
        "weight": rows % 4,
    }
    return pd.DataFrame(columns, index=rows[::-1] // 2)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"classes": ["c", "a", "c"], "weight_col": "weight"},
        {"y_col": "tags"},
        {"y_col": "tags", "classes": ["b", "z"]},
        {"class_mode": "sparse"},
        {"class_mode": "binary", "y_col": "pair"},
        {"class_mode": "binary", "classes": ["c", "b"]},
        {"class_mode": "raw", "y_col": "age", "weight_col": "weight"},
        {"class_mode": "other", "y_col": ["age", "weight"]},
        {"class_mode": "multi_output", "y_col": ["age", "box"]},
        {"class_mode": "input"},
        {"class_mode": None, "y_col": None, "weight_col": "weight"},
    ],
)
def test_flow_from_dataframe(photos, table, capsys, options, seed):
    options, kept = options | reading_options(np.random.default_rng(seed + len(str(options)))), table.copy()

    def make(module):
        generator = module.ImageDataGenerator(validation_split=0.4, horizontal_flip=True, rescale=1 / 255)
        rows = table if seed else table.iloc[:-2]
        return generator.flow_from_dataframe(rows, photos, validate_filenames=seed > 0, **options)

    compare(make, capsys, 0)
    pd.testing.assert_frame_equal(table, kept)


def test_a_dataframe_flow_keeps_the_aspect_ratio_and_needs_no_generator(photos, table):
    options = {"target_size": (6, 12), "keep_aspect_ratio": True, "shuffle": False, "class_mode": None}
    cropped = next(ImageDataGenerator().flow_from_dataframe(table.iloc[:-2], photos, **options))
    assert_same(cropped, next(original().DataFrameIterator(table.iloc[:-2], photos, **options)))
    assert_same(cropped, next(image.DataFrameIterator(table.iloc[:-2], photos, **options)))


def test_links_are_followed_only_on_request(photos, tmp_path):
    (tmp_path / "all").mkdir()
    (tmp_path / "all" / "link").symlink_to(photos / "emu")
    counts = [ImageDataGenerator().flow_from_directory(tmp_path, follow_links=f).n for f in (False, True)]
    assert counts == [0, 4]


def test_exif_orientation_is_ignored(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(noise(4, 9, 3)).save(tmp_path / "turned.jpg", exif=exif)
    assert image.load_img(tmp_path / "turned.jpg").size == (9, 4)


@pytest.fixture
def damaged(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "photos")
    (root / "cat" / "empty.png").touch()
    Image.fromarray(noise(64, 64, 3)).save(root / "emu" / "cut.jpg")
    os.truncate(root / "emu" / "cut.jpg", 1500)
    return root


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize(("kind", "name"), [("cat", "empty.png"), ("emu", "cut.jpg")])
def test_a_corrupt_image_is_named(damaged, kind, name, workers):
    flow = ImageDataGenerator().flow_from_directory(damaged, (8, 8), classes=[kind], workers=workers)
    with pytest.raises(DataError, match=f"{name} cannot be read.*skip_unreadable") as caught:
        next(flow)
    assert isinstance(caught.value, UnidentifiedImageError)


def test_skip_unreadable_leaves_corrupt_images_out_and_lists_them(photos, damaged):
    whole = ImageDataGenerator().flow_from_directory(photos, (8, 8), seed=1)
    with pytest.warns(UserWarning, match=r"Left out 2 .*empty\.png.*cut\.jpg"):
        flow = ImageDataGenerator().flow_from_directory(damaged, (8, 8), seed=1, skip_unreadable=True)
    assert flow.skipped == [str(damaged / "cat" / "empty.png"), str(damaged / "emu" / "cut.jpg")]
    assert (flow.filenames, flow.n) == (whole.filenames, whole.n)
    assert_same(next(flow), next(whole))

    rows = pd.DataFrame({"filename": ["emu/cut.jpg", "loose.png"], "age": [1, 2]})
    with pytest.warns(UserWarning, match=r"cut\.jpg"):
        flow = ImageDataGenerator().flow_from_dataframe(
            rows, damaged, y_col="age", class_mode="raw", skip_unreadable=True
        )
    assert next(flow)[1].tolist() == [2]


@pytest.mark.parametrize(("memory", "all_kept"), [("1GB", True), ("8kB", False)])
def test_decoded_images_are_cached_within_memory(photos, tmp_path, memory, all_kept):
    root = shutil.copytree(photos, tmp_path / "photos")

    def spoil(x):
        x[...] += 1
        return x

    generator = ImageDataGenerator(preprocessing_function=spoil)
    flow = generator.flow_from_directory(root, (16, 16), batch_size=1, shuffle=False, memory=memory)
    first = take(flow, flow.n)
    shutil.rmtree(root)
    assert_same(next(flow), first[0])
    if all_kept:
        assert_same(take(flow, flow.n - 1), first[1:])
    else:
        with pytest.raises(FileNotFoundError, match=str(root)):
            take(flow, 8000 // (16 * 16 * 3))
