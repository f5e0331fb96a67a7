import os
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest

import keras_bigdata as kbd
from tests.arrays.helpers import save

pytestmark = pytest.mark.usefixtures("here")


def values(source, *key, **options):
    return kbd.open_array(source, *key, **options)[:].ravel().tolist()


@pytest.mark.parametrize("folder", ["data", "my données [v2]", "[a]", "star*"])
def test_folders_and_globs_sort_naturally_past_what_systems_leave_behind(folder):
    for number, name in [(10, "part_10.npy"), (2, "Part_2.NPY"), (1, "part_1.npy")]:
        save(f"{folder}/{name}", [number])
    save(f"{folder}/.ipynb_checkpoints/part_1-checkpoint.npy", [-1])
    save(f"{folder}/__MACOSX/part_1.npy", [-1])
    for name in (
        ".DS_Store",
        "._part_1.npy",
        "Thumbs.db",
        "README.md",
        "y.csv",
        "part_1.npy:Zone.Identifier",
    ):
        Path(folder, name).write_text("not,data\n1,2\n")
    for source in (
        folder,
        f"{folder}/",
        Path(folder),
        f"{folder}/*.npy",
        f"{folder}/*",
        f"{folder}/**/*.npy",
    ):
        assert values(source) == [1, 2, 10], source
    assert values([f"{folder}/part_10.npy", Path(folder, "part_1.npy")]) == [10, 1]


def test_brackets_are_a_range_only_where_no_name_has_them():
    for number in range(4):
        save(f"a{number}.npy", [number])
    assert values("a[12].npy") == [1, 2]
    save("a[12].npy", [9])
    assert values("a[12].npy") == values("a[12]*.npy") == [9]


def test_collections_with_no_order_of_their_own_are_sorted(here):
    paths = [save(f"{number}.npy", [number]) for number in (3, 20, 1)]
    assert values(set(paths)) == values(here.glob("*.npy")) == [1, 3, 20]
    assert values(tuple(paths)) == values(np.array(paths), stack=True) == [3, 20, 1]


@pytest.mark.parametrize(
    "given",
    [
        iter,
        lambda paths: map(str, paths),
        lambda paths: (path for path in paths),
        lambda p: dict.fromkeys(p).keys(),
    ],
)
def test_an_iterator_whose_own_order_is_lost_gets_a_warning(given):
    paths = [save(f"{number}.npy", [number]) for number in (3, 20, 1)]
    with pytest.warns(UserWarning, match=r"1\.npy comes first.*pass a list"):
        assert values(given(paths)) == [1, 3, 20]
    assert values(list(given(paths))) == [3, 20, 1]
    assert values(set(given(paths))) == values(given([paths[2], *paths[:2]])) == [1, 3, 20]


def test_the_home_folder(here, monkeypatch):
    monkeypatch.setenv("HOME", str(here))
    save("d/a.npy", [1])
    assert values("~/d") == values("~/d/*.npy") == values([Path("~/d/a.npy")]) == [1]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("data/x_*.npy", r"No file matches data/x_\*\.npy.*holds 'a\.npy'"),
        ("data/b.npy", r"data/b\.npy does not exist.*holds 'a\.npy'"),
        (["data/a.npy", "data/b.npy"], r"data/b\.npy does not exist"),
        ([], "empty"),
        ("empty", "empty has no data files"),
        (".", r"For those in its folders, give \./\*/\*"),
    ],
)
def test_no_file_is_an_error_that_says_what_is_there(source, message):
    save("data/a.npy", [1])
    os.mkdir("empty")
    with pytest.raises(kbd.DataError, match=message):
        kbd.Loader(source)


def test_a_broken_link_in_a_folder_is_not_skipped():
    save("data/a.npy", [1])
    os.symlink("gone.npy", "data/b.npy")
    for source in ("data", "data/*.npy"):
        with pytest.raises(kbd.DataError, match=r"b\.npy"):
            kbd.open_array(source)


def test_relative_paths_survive_a_change_of_folder_and_a_pickle(here):
    for number in range(2):
        save(f"{number}.npy", [number])
        with h5py.File(f"{number}.h5", "w") as file:
            file["plain"] = [number]
            for name in ("gzip", "lzf"):
                file.create_dataset(name, data=[number], compression=name)
    arrays = [kbd.open_array("*.npy", stack=stack) for stack in (False, True)]
    arrays += [
        kbd.open_array("*.h5", key, stack=stack)
        for key in ("plain", "gzip", "lzf")
        for stack in (False, True)
    ]
    arrays.append(kbd.open_array("*.h5", "g*", stack=True))
    save("other/0.npy", [-1])
    os.chdir("other")
    for array in arrays:
        array.close()
        assert array[:].ravel().tolist() == pickle.loads(pickle.dumps(array))[:].ravel().tolist() == [0, 1]
