import h5py
import numpy as np
import pytest

import keras_bigdata as kbd
from tests.loading.rows import numbered, served

NAMES = ["owl", "chèvre", "ant", "owl", "ant", "owl"]


@pytest.mark.parametrize("form", ["list", "unicode", "bytes", "column", "hdf5", "csv"])
def test_inferred_names_are_sorted_and_labels_become_their_places(tmp_path, form):
    with h5py.File(tmp_path / "labels.h5", "w") as file:
        file["y"] = np.array(NAMES, h5py.string_dtype())
    (tmp_path / "labels.csv").write_text("\n".join(["class", *NAMES]), encoding="utf-8")
    labels = {
        "list": NAMES,
        "unicode": np.array(NAMES),
        "bytes": np.char.encode(NAMES, "utf-8"),
        "column": np.array(NAMES)[:, None],
        "hdf5": kbd.open_array(tmp_path / "labels.h5"),
        "csv": kbd.open_array(tmp_path / "labels.csv", "class"),
    }[form]
    loader = numbered(labels, class_names="infer", shuffle=False, batch_size=4)
    assert loader.class_names == ["ant", "chèvre", "owl"]
    y = served(loader, 1)
    assert y.dtype == np.int64 and y.shape == ((6, 1) if form == "column" else (6,))
    assert y.ravel().tolist() == [2, 1, 0, 2, 0, 2]


@pytest.mark.parametrize(
    ("labels", "class_names", "names", "places"),
    [
        (NAMES, ["owl", "yak", "ant", "chèvre"], None, [0, 3, 2, 0, 2, 0]),
        ([30, 7, 30, -1], "infer", [-1, 7, 30], [2, 1, 2, 0]),
        ([30.0, 7.0], [30, 7], None, [0, 1]),
        ([1, 0, 1], ["no", "yes"], None, [1, 0, 1]),
        ([1, 2, 1], ["1", "2", "3"], None, [0, 1, 0]),
        (np.eye(3)[[2, 0]], "infer", [0, 1, 2], [2, 0]),
        (np.eye(3)[[2, 0]], ["a", "b", "c"], None, [2, 0]),
    ],
)
def test_other_labels_and_given_names(labels, class_names, names, places):
    loader = numbered(labels, class_names=class_names, shuffle=False)
    assert loader.class_names == (names or class_names)
    assert served(loader, 1).tolist() == places


def test_a_part_that_lacks_a_class_keeps_the_same_numbers():
    _, val = numbered(NAMES, class_names="infer").split([0.5, 0.5], shuffle=False)
    assert val.class_names == ["ant", "chèvre", "owl"]
    assert served(val, 1).tolist() == [2, 0, 2]
    assert val.class_weights() == {0: 1.5, 2: 0.75}
    assert numbered(NAMES).class_names is None


def test_of_several_outputs_the_one_with_text_is_encoded():
    loader = kbd.Loader(
        np.arange(6), {"kind": NAMES, "age": np.arange(6) / 2}, class_names="infer", shuffle=False
    )
    assert loader[0][1]["kind"].tolist() == [2, 1, 0, 2, 0, 2]
    assert loader[0][1]["age"].tolist() == [0, 0.5, 1, 1.5, 2, 2.5]


def test_labels_that_lie_one_in_a_file_beside_padded_samples(tmp_path):
    for number, place in enumerate([2, 0, 2, 2]):
        np.save(tmp_path / f"x_{number}.npy", np.ones(number + 1))
        np.save(tmp_path / f"y_{number}.npy", np.eye(3)[place])
    x, y = (kbd.open_array(tmp_path / f"{name}_*.npy", stack=True) for name in "xy")
    loader = kbd.Loader(x, y, pad_to=9, class_names=["a", "b", "c"], shuffle=False)
    assert loader[0][1].tolist() == [2, 0, 2, 2]
    assert loader.class_weights() == {0: 2, 2: 2 / 3}


def test_an_unknown_label_is_named_with_its_file_and_row_when_the_loader_is_built(tmp_path):
    labels = np.full(70_000, "cat")
    labels[69_000] = "cta"
    np.save(tmp_path / "y.npy", labels)
    with pytest.raises(kbd.DataError, match=r"y\.npy, row 69000 has the label 'cta'.*'cat', 'dog'"):
        kbd.Loader(np.arange(70_000), tmp_path / "y.npy", class_names=["cat", "dog"])


@pytest.mark.parametrize(
    ("labels", "class_names", "message"),
    [
        (NAMES, "sorted", "neither"),
        (NAMES, {"ant", "owl"}, "neither"),
        (NAMES, ["ant", "ant"], "more than once"),
        ([0, 1, 2, 0, 0, 0], ["no", "yes"], "row 2 has the label 2"),
        ([0, 1, 0.5, 0, 0, 0], "infer", "not a class"),
        ((NAMES, NAMES), "infer", "one output"),
        (None, "infer", "has no y"),
    ],
)
def test_class_names_that_do_not_fit(labels, class_names, message):
    with pytest.raises(ValueError, match=message):
        kbd.Loader(np.arange(6), labels, class_names=class_names)


@pytest.mark.parametrize("names", [[1, 2, 3], [2, 1, 0], ["1", "2", "3"]])
def test_names_of_one_hot_labels_go_with_the_columns(names):
    loader = kbd.Loader(np.arange(4), np.eye(3)[[2, 0, 1, 2]], class_names=names, shuffle=False)
    assert loader[0][1].tolist() == [2, 0, 1, 2] and loader.class_names == names


def test_weights_of_a_balanced_view_follow_renumbered_classes():
    tilted = kbd.Loader(np.arange(6), list("aaaaab"), class_names="infer").balanced({"a": 1, "b": 2})
    view = tilted.with_options(class_names=["b", "a"])
    assert np.bincount(view[0][1]).tolist() == [4, 2]
    assert view.class_weights() == {0: 0.75, 1: 1.5}
