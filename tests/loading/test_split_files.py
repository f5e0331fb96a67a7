import shutil
from pathlib import Path

import numpy as np
import pytest

import keras_bigdata as kbd
from tests.loading.rows import numbered, row_set, save_parts, served

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def loader(tmp_path):
    names = ["train/a.npy", "train/é b.npy", "val/a.npy"]
    return kbd.Loader(save_parts(tmp_path / "data", [4, 3, 2], names), batch_size=2, drop_remainder=True)


def split_by(loader, folder, text):
    (folder / "splits.csv").write_bytes(text.encode())
    return loader.split_by(folder / "splits.csv")


def rows_of(parts):
    return {name: row_set(part.with_options(drop_remainder=False)) for name, part in parts.items()}


@pytest.mark.parametrize(
    ("name", "options", "rows"),
    [
        ("split_files.csv", {"groups": "file"}, {"train": set(range(7)), "val": {7, 8}}),
        ("split_rows.csv", {"gap": 1}, {"train": set(range(5)), "val": {6, 7, 8}}),
    ],
)
def test_the_stored_tables_are_still_written_and_read(loader, tmp_path, name, options, rows):
    train, val = loader.split([2 / 3, 1 / 3], shuffle=False, **options)
    kbd.save_split(tmp_path / name, train=train, val=val)
    assert (tmp_path / name).read_text("utf-8") == (FIXTURES / name).read_text("utf-8")
    assert rows_of(loader.split_by(FIXTURES / name)) == rows


@pytest.mark.parametrize("name", ["splits.csv", "splits.tsv"])
def test_a_saved_split_gives_the_same_batches_after_the_files_move(tmp_path, name):
    train, val = kbd.Loader(save_parts(tmp_path / "old", [20, 0, 15])).split([0.7, 0.3], seed=3)
    kbd.save_split(tmp_path / name, train=train, val=val)
    expected = served(train).tolist(), served(val).tolist()
    shutil.move(tmp_path / "old", tmp_path / "new")
    parts = kbd.Loader(tmp_path / "new").split_by(tmp_path / name)
    assert (served(parts["train"]).tolist(), served(parts["val"]).tolist()) == expected


def test_rows_in_memory(tmp_path):
    loader = numbered(np.zeros(20))
    parts = dict(zip(["train", "test"], loader.split([0.5, 0.5]), strict=True))
    kbd.save_split(tmp_path / "splits.csv", **parts)
    assert rows_of(loader.split_by(tmp_path / "splits.csv")) == rows_of(parts)


def test_a_table_as_a_spreadsheet_saves_it(loader, tmp_path):
    text = (
        "\ufeffOur split\r\n\r\nSplit;FILE;Row\r\nTest;VAL\\A.NPY;\r\n;;\r\nTRAIN;data/train/a.npy;\r\n"
        "train ;e\u0301 b;0\r\ntest;é b.npy;1\r\n-;é b.npy;2\r\n"
    )
    parts = split_by(loader, tmp_path, text)
    assert rows_of(parts) == {"test": {5, 7, 8}, "train": {0, 1, 2, 3, 4}}
    assert served(parts["test"]).tolist() == [5, 7, 8]
    assert len(served(parts["train"])) == 4


def test_a_view_is_divided_and_parts_outside_it_are_left_out(loader):
    assert rows_of(loader.subset([1, 5, 2]).split_by(FIXTURES / "split_files.csv")) == {"train": {1, 2, 5}}


def test_rows_that_the_table_forgets_are_reported(loader, tmp_path):
    with pytest.warns(UserWarning, match=r"leaves out 3 of 9 rows.*é b\.npy"):
        parts = split_by(loader, tmp_path, "file,split\ntrain/a.npy,train\nval/a.npy,val\n")
    assert rows_of(parts) == {"train": {0, 1, 2, 3}, "val": {7, 8}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,split\na.npy,train\n", "line 2 names 'a.npy', which could be train/a.npy or val/a.npy"),
        ("file,split\ntest/a.npy,train\n", "line 2 .* not among the files"),
        ("file,split\nval/a.npy,val\ntrain/a.npy,\n", "line 3 has no split"),
        ("file,row,split\nval/a.npy,2,val\n", "row 2 of val/a.npy, which has 2 rows"),
        ("file,row,split\nval/a.npy,-1,val\n", "row -1"),
        ("file,row,split\nval/a.npy,,val\nval/a.npy,1,train\n", "line 3 puts .*row 1 in 'train'.* in 'val'"),
        ("file,split\nval/a.npy,val\ntrain/a.npy,val.\n", "line 3 has the split 'val.'.*line 2"),
        ("file,split\n", "names no part"),
        ("file,set\nval/a.npy,val\n", "split"),
        ("row,split\n0,val\n", "file"),
    ],
)
def test_a_faulty_table_names_its_line(loader, tmp_path, text, message):
    with pytest.raises(kbd.DataError, match=message):
        split_by(loader, tmp_path, text)


def test_only_parts_of_one_split_are_saved(loader, tmp_path):
    with pytest.raises(ValueError, match="row 1 is in both train and val"):
        kbd.save_split(tmp_path / "s.csv", train=loader.subset([0, 1]), val=loader.subset([1, 2]))
    with pytest.raises(ValueError, match="different files"):
        kbd.save_split(tmp_path / "s.csv", train=loader, val=numbered(np.zeros(9)))
    with pytest.raises(TypeError, match="by name"):
        kbd.save_split(tmp_path / "s.csv", train=[0, 1])
    assert not (tmp_path / "s.csv").exists()


def test_save_split_makes_its_folder(tmp_path):
    loader = kbd.Loader(np.arange(10))
    train, val = loader.split([0.8, 0.2], shuffle=False)
    kbd.save_split(tmp_path / "run" / "split.csv", train=train, val=val)
    assert loader.split_by(tmp_path / "run" / "split.csv")["val"].indices(0).tolist() == [8, 9]
