"""A table that is read in blocks gives what its lines say, and the messages of one that is read whole."""

import csv
import io
import tracemalloc

import numpy as np
import pytest

import keras_bigdata as kbd
from keras_bigdata.formats import csv as tables
from keras_bigdata.formats.csv import coded
from tests.loading.rows import save_parts, served

SIZES = {"a.npy": 300, "é b.npy": 200, "c.npy": 100}
PARTS = np.random.default_rng(0).choice(["train", "val", "-"], 600).tolist()
PLACES = [(file, row) for file, size in SIZES.items() for row in range(size)]
LINES = [[*place, part] for place, part in zip(PLACES, PARTS, strict=True)]
HEADER = ["file", "row", "split"]


@pytest.fixture
def loader(tmp_path):
    return kbd.Loader(save_parts(tmp_path / "data", SIZES.values(), list(SIZES)), batch_size=1000)


@pytest.fixture
def in_blocks(monkeypatch):
    """Small blocks, and no way back to reading the file whole."""
    monkeypatch.setattr(coded, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(tables, "MAX_TABLE_BYTES", 1000)


def text_of(lines, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(lines)
    return text.getvalue()


def rows_of(parts):
    return {name: sorted(served(part).tolist()) for name, part in parts.items()}


PLAIN = text_of([HEADER, *LINES])
EXPECTED = {name: [row for row, part in enumerate(PARTS) if part == name] for name in ("train", "val")}
SPELLINGS = {
    "plain": PLAIN.encode(),
    "no last line end": PLAIN.replace("\r\n", "\n").strip().encode(),
    "CR": PLAIN.replace("\r\n", "\r").encode(),
    "mixed line ends": PLAIN.replace("val\r\n", "val\n").encode(),
    "UTF-16": PLAIN.replace(",", "\t").encode("utf-16"),
    "titled": f"\ufeffOur split\r\n\r\n{PLAIN.replace(',', ';')}\x1a".encode(),
    "spaces": PLAIN.replace(",", " , ").replace("é", "e\u0301").replace("val", "VAL").encode(),
    "quoted": text_of([HEADER, *LINES[::-1]], quoting=csv.QUOTE_ALL).encode(),
    "floats": text_of([HEADER, *([file, float(row), part] for file, row, part in LINES)]).encode(),
    "notes": text_of(
        [["note", *HEADER], *([f'{n}, "x"' + "\ny" * (n % 9 == 0), *line] for n, line in enumerate(LINES))]
    ).encode(),
    "joined": text_of([HEADER, *LINES[:400], [], ["# more"], HEADER, *LINES[350:]]).encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_spelling_is_read_in_blocks(loader, tmp_path, in_blocks, spelling):
    (tmp_path / "s.csv").write_bytes(SPELLINGS[spelling])
    assert rows_of(loader.split_by(tmp_path / "s.csv")) == EXPECTED


def test_a_long_table_in_windows_1252_is_read_whole(loader, tmp_path, monkeypatch):
    monkeypatch.setattr(coded, "BLOCK_BYTES", 1000)
    (tmp_path / "s.csv").write_bytes(PLAIN.encode("cp1252"))
    assert rows_of(loader.split_by(tmp_path / "s.csv")) == EXPECTED


@pytest.mark.parametrize(
    "line",
    [
        "a.npy,300,train",
        "a.npy,-1,train",
        "a.npy,x,train",
        "a.npy,99999999999999999999,train",
        "a.npy,,val",
        "a.npy,5,test",
        "é b.npy,149,test",
        "d.npy,0,train",
        "a.npy,5,",
        "a.npy,5,val.",
        "a.npy,5,train,more",
        "a.npy,5\r\nval,a.npy,6,val",
        "split,row,file",
        'a.npy,5,"train',
        "a.npy,5,tr\x01in",
    ],
)
def test_a_fault_far_down_gets_the_same_message(loader, tmp_path, monkeypatch, line):
    path = tmp_path / "s.csv"
    path.write_bytes(f"{text_of([HEADER, *LINES[:450]])}{line}\r\n{text_of(LINES[450:])}".encode())
    with pytest.raises(kbd.DataError) as whole:
        loader.split_by(path)
    monkeypatch.setattr(coded, "BLOCK_BYTES", 1000)
    with pytest.raises(kbd.DataError) as in_blocks:
        loader.split_by(path)
    assert str(in_blocks.value) == str(whole.value)


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
@pytest.mark.parametrize("groups", [None, "file"])
@pytest.mark.parametrize(
    "name", ["{}.npy", "a,b;c;d|{}.npy", '#"{}".npy', " {}.npy", "a\tb\tc {}.npy", "{}/file.npy"]
)
def test_whatever_save_split_wrote_is_read(tmp_path, in_blocks, name, groups, suffix):
    loader = kbd.Loader(save_parts(tmp_path, [2] * 120, [name.format(number) for number in range(120)]))
    parts = dict(zip(["train", "a, b"], loader.split([0.5, 0.5], groups=groups), strict=True))
    kbd.save_split(tmp_path / f"s{suffix}", **parts)
    assert rows_of(loader.split_by(tmp_path / f"s{suffix}")) == rows_of(parts)


def test_save_split_refuses_names_that_split_by_would(loader, tmp_path):
    with pytest.raises(ValueError, match="must differ"):
        kbd.save_split(tmp_path / "s.csv", **{"val": loader.subset([0]), "val+": loader.subset([1])})


def test_the_text_is_not_held(tmp_path):
    loader = kbd.Loader(save_parts(tmp_path, [200_000], ["x" * 80 + ".npy"]))
    train, val = loader.split([0.8, 0.2])
    kbd.save_split(tmp_path / "s.csv", train=train, val=val)
    tracemalloc.start()
    try:
        assert len(loader.split_by(tmp_path / "s.csv")["val"]) == len(val)
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / "s.csv").stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_a_table_under_the_home_folder(loader, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    kbd.save_split("~/runs/s.csv", train=loader)
    assert (tmp_path / "home/runs/s.csv").exists() and not (tmp_path / "~").exists()
    assert list(loader.split_by("~/runs/s.csv")) == ["train"]


def named(loader, folder, names):
    (folder / "s.csv").write_text(text_of([["file", "split"], *zip(SIZES, names, strict=True)]), "utf-8")
    return loader.split_by(folder / "s.csv")


@pytest.mark.parametrize(
    ("names", "shuffled"),
    [
        (["Training", "validation", "testing"], ["training"]),
        (["train_1", "train2", "test"], ["train_1", "train2"]),
        (["train", "train-dev", "not train"], ["train"]),
        (["train_val", "test", "constrained"], ["train_val"]),
        (["val", "test", "test"], []),
    ],
)
def test_a_part_for_training_is_shuffled_under_any_usual_name(loader, tmp_path, names, shuffled):
    parts = named(loader, tmp_path, names)
    assert [name for name, part in parts.items() if (np.diff(served(part)) < 0).any()] == shuffled


def test_parts_whose_names_say_nothing_get_a_warning(loader, tmp_path):
    with pytest.warns(UserWarning, match="'a', 'b' will come in file order.*shuffle=True"):
        parts = named(loader, tmp_path, ["a", "b", "test"])
    assert (np.diff(served(parts["a"].with_options(shuffle=True))) < 0).any()
    named(loader.with_options(shuffle=False), tmp_path, ["a", "b", "test"])
