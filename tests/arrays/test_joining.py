"""Labels from a table reach the sample that their line names."""

import csv
from pathlib import Path

import h5py
import numpy as np
import pytest

import keras_bigdata as kbd
from tests.arrays.helpers import one_pass, save

pytestmark = pytest.mark.usefixtures("here")


def stack(names):
    return kbd.open_array([save(name, [number]) for number, name in enumerate(names.split(" "))], stack=True)


def table(text, path="labels.csv"):
    Path(path).write_text(text, "utf-8")
    return kbd.open_array(path, "class")


@pytest.mark.parametrize(
    ("files", "cells"),
    [
        ("d/a.npy d/b.npy", ["a.npy", "b.npy"]),
        ("d/a.npy d/b.npy", ["a", "./d/b"]),
        ("d/a.npy d/é.npy", ["D\\A.NPY", "e\u0301.jpg"]),
        ("d/a.npy d/b.npy", ["{here}/d/a.npy", "../d/b.npy"]),
        ("d/007.npy d/010.npy d/000.npy", ["7", "10", "0"]),
        ("d/01.npy d/1.npy", ["01", "1"]),
        ("d/a.npy d/A.npy", ["a", "A"]),
        ("d/s.1.npy d/s.2.npy", ["s.1", "s.2"]),
        ("d/s.left.npy d/s.right.npy", ["S.left", "S.right"]),
        ("cat/1.npy dog/1.npy", ["cat/1.npy", "dog/1"]),
        ("d/a.npy d/more/a.npy", ["a.npy", "more/a.npy"]),
        ("d/a\xa0b.npy d/c.npy", ["a b", "c"]),
        ("p1/scan.npy p2/scan.npy", ["p1", "p2"]),
    ],
)
def test_a_cell_names_its_file_in_any_usual_way(here, files, cells):
    lines = [f"{number},{cell.format(here=here)}\n" for number, cell in enumerate(cells)]
    x, y = one_pass(stack(files), table("".join(["Class,File\n", "99,other.npy\n", *lines[::-1]])))
    assert x.ravel().tolist() == y.tolist() == list(range(len(cells)))


def test_lines_about_another_folder_are_passed_over():
    labels = table("file,class\ntest/a.npy,7\na.npy,8\ntrain/a.npy,0\ntrain/b.npy,1\ntrain/b.npy,1\n")
    assert one_pass(stack("train/a.npy train/b.npy"), labels)[1].tolist() == [0, 1]


def test_each_folder_may_have_its_own_table():
    x = stack("a/1.npy b/1.npy")
    table("file,class\n1.npy,0\n", "a/labels.csv")
    table("file,class\n1.npy,1\n", "b/labels.csv")
    assert one_pass(x, kbd.open_array(["b/labels.csv", "a/labels.csv"], "class"))[1].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,class\ncat/1.npy,0\n", r"dog/1\.npy has no line in labels\.csv"),
        ("file,class\ncat/1.npy,0\nfox/1.npy,1\n", r"dog/1\.npy has no line"),
        ("file,class\n1.npy,0\n", r"line 2 names 1\.npy, which could be cat/1\.npy or dog/1\.npy"),
        ("file,class\ncat/1,0\ndog/1,1\ncat/1,2\n", "line 4 gives cat/1 the label 2, but .*line 2"),
        ("subject,class\ncat,0\ndog,1\n", "no column 'file'.*'subject'"),
    ],
)
def test_a_table_that_leaves_doubt_is_refused(text, message):
    with pytest.raises(kbd.DataError, match=message):
        kbd.Loader(stack("cat/1.npy dog/1.npy"), table(text))


@pytest.mark.parametrize("cells", [("s1/x", "s2/x"), ("s1", "s2"), ("a.h5/s1/x", "/s2/x")])
def test_cells_name_keys_too(cells):
    with h5py.File("a.h5", "w") as file:
        file["s1/x"], file["s2/x"] = [1], [2]
    labels = table(f"file,class\n{cells[1]},dog\n{cells[0]},cat\n")
    assert one_pass(kbd.open_array("a.h5", "*/x", stack=True), labels)[1].tolist() == ["cat", "dog"]


def test_rows_of_shards_are_joined_by_file_and_row():
    x = [save("a.npy", [0, 1]), save("b.npy", [2])]
    assert one_pass(x, table("file,class\nb.npy,2\na.npy,0\na.npy,1\n"))[1].tolist() == [0, 1, 2]
    assert one_pass(x, table("file,row,class\na,1,1\nb,0,2\na,0,0\n"))[1].tolist() == [0, 1, 2]
    assert one_pass(x, table("file,class\np.jpg,0\nq.jpg,1\nr.jpg,2\n"))[1].tolist() == [0, 1, 2]
    with pytest.raises(kbd.DataError, match=r"has 1 lines? for a\.npy, which has 2 rows"):
        kbd.Loader(x, table("file,class\nb.npy,2\na.npy,0\nb.npy,1\n"))
    with pytest.raises(kbd.DataError, match="where row 0 is due"):
        kbd.Loader(x, table("file,row,class\na,1,0\na,2,1\nb,1,2\n"))


def test_weights_and_groups_are_joined_like_labels():
    x = stack("a.npy b.npy c.npy d.npy")
    y = table("file,class,weight,who\nd,3,0.3,p\nb,1,0.1,q\na,0,0.0,p\nc,2,0.2,q\n")
    assert one_pass(x, y, kbd.open_array("labels.csv", "weight"))[2].tolist() == [0, 0.1, 0.2, 0.3]
    parts = kbd.Loader(x, y).split([0.5, 0.5], groups=kbd.open_array("labels.csv", "who"))
    assert sorted(sorted(part[0][1].tolist()) for part in parts) == [[0, 3], [1, 2]]


def test_a_public_table_that_repeats_its_file_names(public_files):
    path = public_files / "raccoon_labels.csv"
    with open(path, newline="") as file:
        widths = {line["filename"]: int(line["width"]) for line in csv.DictReader(file)}
    for name, width in widths.items():
        save(f"features/{Path(name).stem}.npy", np.array([width]))
    x = kbd.open_array("features", stack=True)
    found, y = one_pass(x, kbd.open_array(path, "width"))
    assert found.ravel().tolist() == y.tolist()
    with pytest.raises(kbd.DataError, match="Keep one line for each sample"):
        kbd.Loader(x, kbd.open_array(path, "xmin"))
