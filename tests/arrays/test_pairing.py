import h5py
import numpy as np
import pytest

import keras_bigdata as kbd
from tests.arrays.helpers import one_pass, save

pytestmark = pytest.mark.usefixtures("here")


def write(names, rows=2):
    return [save(name, np.full(rows, number)) for number, name in enumerate(names.split())]


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ("x_001.npy x_002.npy x_010.npy", "y_001.npy y_002.npy y_010.npy"),
        ("x_001.npy x_002.npy x_010.npy", "labels1.npy labels2.npy labels10.npy"),
        ("x/ab.npy x/b.npy x/é.npy", "y/ab.NPY y/b.npy y/e\u0301.npy"),
        ("1/x.npy 2/x.npy", "1/y.npy 2/y.npy"),
        ("train_img.f32 val_img.f32", "train.lbl val.lbl"),
        ("x/a/1.npy x/b/1.npy", "y/a/1.npy y/b/1.npy"),
    ],
)
@pytest.mark.parametrize("stack", [False, True])
def test_files_pair_by_name_whatever_their_order(x, y, stack):
    x, y = one_pass(kbd.open_array(write(x), stack=stack), kbd.open_array(write(y)[::-1], stack=stack))
    assert x.tolist() == y.tolist() == sorted(x.tolist())


@pytest.mark.parametrize(
    ("x", "y", "alone"),
    [
        ("x_1.npy x_2.npy x_3.npy", "y_1.npy y_3.npy", "x_2.npy of x"),
        ("x_1.npy x_2.npy", "y_1.npy y_2.npy y_3.npy", "y_3.npy of y"),
        ("x_1.npy x_2.npy", "y_1.npy y_3.npy", "x_2.npy of x"),
        ("x_001.npy x_002.npy", "y_011.npy y_012.npy", "x_001.npy of x"),
        ("x/cat.npy x/cow.npy x/dog.npy", "y/cat.npy y/cow.npy", "x/dog.npy of x"),
    ],
)
def test_a_file_with_no_partner_is_named(x, y, alone):
    with pytest.raises(kbd.DataError, match=f"^{alone} has no partner"):
        kbd.Loader(write(x), write(y))


def test_lengths_are_checked_for_each_pair_though_the_totals_agree():
    x = [save("x/a.npy", [1, 2]), save("x/b.npy", [3])]
    y = [save("y/a.npy", [1]), save("y/b.npy", [2, 3])]
    with pytest.raises(kbd.DataError, match=r"y/a\.npy has 1 rows?, but x/a\.npy has 2"):
        kbd.Loader(x, y)
    with pytest.raises(kbd.DataError, match=r"y/a\.npy has 1"):
        kbd.Loader({"first": np.ones(3), "second": x}, np.ones(3), y)


def test_against_a_single_y_the_totals_must_agree():
    x = write("x_1.npy x_2.npy")
    assert one_pass(x, save("y.npy", [5, 6, 7, 8]))[1].tolist() == [5, 6, 7, 8]
    with pytest.raises(kbd.DataError, match=r"y has 3 rows in y\.npy, but x has 4 in 2 files"):
        kbd.Loader(x, save("y.npy", [5, 6, 7]))


def test_keys_of_one_file_are_told_apart_in_the_message():
    for number in range(2):
        np.savez(f"{number}.npz", x=np.ones(3), y=np.ones(3 - number))
    with pytest.raises(kbd.DataError, match=r"y in 1\.npz has 2 rows, but x has 3"):
        kbd.Loader(kbd.open_array("*.npz", "x"), kbd.open_array("*.npz", "y"))


@pytest.mark.parametrize("sizes", [[4], [3, 3], [2, 5], [1, 4], [3, 0, 2]])
@pytest.mark.parametrize("shape", [(1, -1), (-1, 1)])
@pytest.mark.parametrize("memory", ["1GB", 64])
def test_labels_as_one_row_or_one_column(sizes, shape, memory):
    for number, rows in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        save(f"x/{number}.npy", rows)
        save(f"y/{number}.npy", rows.reshape([len(rows) if size < 0 else 1 for size in shape]))
    x, y = one_pass("x", "y", memory=memory)
    assert x.tolist() == y.ravel().tolist()
    assert y.ndim == (2 if shape == (-1, 1) else 1)


def test_samples_of_one_row_and_unequal_widths_are_not_taken_for_labels():
    with pytest.raises(kbd.DataError, match="differ in shape"):
        kbd.Loader([save("0.npy", np.ones((1, 3))), save("1.npy", np.ones((1, 4)))])


def test_keys_pair_by_name():
    with h5py.File("a.h5", "w") as file:
        for number in range(12):
            file[f"images/img_{number}"], file[f"labels/{number:03}"] = [number] * 2, number
        file["images/img_12"] = [12, 12]
    y = kbd.open_array("a.h5", "labels", stack=True)
    with pytest.raises(kbd.DataError, match=r"images/img_12 of x in a\.h5 has no partner"):
        kbd.Loader(kbd.open_array("a.h5", "images", stack=True), y)
    with h5py.File("a.h5", "r+") as file:
        file["labels/012"] = 12
    x, y = one_pass(*(kbd.open_array("a.h5", key, stack=True) for key in ("images", "labels/*")))
    assert x[:, 0].tolist() == y.tolist() == list(range(13))
