import collections
import os
import pickle
import struct

import numpy as np
import pytest

from keras_bigdata import DataError
from keras_bigdata.formats.registry import identify
from keras_bigdata.formats.strided import ContiguousShard
from keras_bigdata.storage.stats import io_stats
from tests.formats.numpy_helpers import assert_same, container_of, read, rows_of, sample, shard_of


@pytest.fixture
def dump(tmp_path):
    def write(value, protocol=4):
        path = tmp_path / "labels.pkl"
        path.write_bytes(value if type(value) is bytes else pickle.dumps(value, protocol))
        return path

    return write


LISTS = [
    [number % 7 for number in range(2500)],
    [number**3 - 400 for number in range(2500)],
    [number / 7 for number in range(2500)],
    [1, 2.5, True],
    [True, False],
    [2**60, 0.5],
    ["cat", "dog"] * 1200,
    [1 + 2j],
    (4, 5, 6),
    [],
    ["cat", "dög", "cat", "line\nbreak\\", "long " * 99],
    [b"a", b"\xff" * 300],
    list(np.arange(5, dtype="f4")),
    list(np.array(["ab", "c"])),
    list(np.array([1, 2], "M8[D]")),
    [[1, 2], [3, 4], [5, 6]],
    [(1, 2.5)] * 20,
    list(sample((4, 9, 9), "f4")),
    [list(rows) for rows in sample((3, 2, 90), "f4")],
]


@pytest.mark.parametrize("protocol", range(6))
def test_lists_equal_what_numpy_makes_of_them(dump, protocol):
    for value in LISTS:
        assert_same(read(dump(value, protocol)), np.array(value))


@pytest.mark.parametrize("protocol", range(6))
def test_keys_of_nested_plain_data(dump, protocol):
    x = sample((30, 20), "f4")
    value = {
        "train": (x, [1, 2]),
        b"again": x,
        7: collections.OrderedDict(a=collections.defaultdict(list, b=[3])),
        "records": [{"x": row, "y": n} for n, row in enumerate(x)],
        "pairs": [(row, "cat") for row in x],
        "notes": {"lr": 0.1, "none": None, "tags": {"a"}, "blob": bytearray(b"ab")},
    }
    path = dump(value, protocol)
    assert identify(str(path))[0].name == "pickle"
    for key in ("train/0", "again", "records/x", "pairs/0"):
        assert_same(read(path, key), x)
    assert read(path, "train/1").tolist() == [1, 2]
    assert read(path, "7/a/b").tolist() == [3]
    assert read(path, "records/y").tolist() == list(range(30))
    with pytest.raises(DataError, match="a set, which has no order"):
        read(path, "notes/tags")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_big_arrays_stay_in_the_file(dump, protocol):
    x = np.random.default_rng(0).random((900, 300))
    path = dump({"x": x, "y": x[:, :99].copy(), "note": "hi"}, protocol)
    before = io_stats().bytes_read
    shard = shard_of(path, "x")
    assert io_stats().bytes_read - before < 10_000
    assert isinstance(shard, ContiguousShard) == (protocol > 2)
    for start in (700, 3, 898, 350):
        assert_same(rows_of(shard, start, start + 2), x[start : start + 2])


@pytest.mark.parametrize("protocol", [2, 3, 5])
def test_names_of_numpy_1_and_2(dump, protocol):
    array = sample((5, 40), "f4")
    data = pickle.dumps(array, protocol)
    # Protocols 4 and 5 put its length before a name.
    names = [
        ("numpy._core.multiarray", "numpy.core.multiarray"),
        ("numpy._core.numeric", "numpy.core.numeric"),
    ]
    for new, old in names:
        for first, second in [(new, old), (old, new)]:
            lengths = [bytes([len(name)]) if protocol > 3 else b"" for name in (first, second)]
            data = data.replace(lengths[0] + first.encode(), lengths[1] + second.encode())
            assert_same(read(dump(data)), array)


def test_python_2_pickle_in_the_layout_of_cifar(dump):
    array = np.arange(600, dtype="<u2").reshape(2, 300)
    path = dump(
        b"\x80\x02}q\x01(U\x04dataq\x02cnumpy.core.multiarray\n_reconstruct\nq\x03cnumpy\nndarray\nq\x04K\x00"
        b"\x85U\x01b\x87Rq\x05(K\x01\x8a\x01\x02M,\x01\x86cnumpy\ndtype\nq\x06U\x02u2K\x00K\x01\x87Rq\x07(K\x03"
        b"U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T\xb0\x04\x00\x00" + array.tobytes() + b"tb"
        b"U\x06labelsq\x08]q\t(K\x06K\teU\x05namesq\n](U\x03catU\x04d\xc3\xb6geu."
    )
    expected = pickle.loads(path.read_bytes(), encoding="bytes")
    assert_same(read(path, "data"), expected[b"data"])
    assert read(path, "labels").tolist() == expected[b"labels"]
    assert read(path, "names").tolist() == ["cat", "dög"]
    assert read(dump(b"(lp0\nS'a\\xc3\\xa9\\n'\np1\naS\"it's\"\np2\na.")).tolist() == ["aé\n", "it's"]


def test_payload_over_4_gib(tmp_path):
    small = pickle.dumps({"x": np.full((251, 1), 7, "u1"), "y": [1, 2]}, 3)
    head, tail = small.split(b"C\xfb" + b"\x07" * 251)
    head = head.replace(b"K\xfbK\x01", b"M\x00\x50J" + struct.pack("<i", 1 << 18))
    with open(tmp_path / "big.pkl", "wb") as out:
        out.write(head + b"\x8e" + struct.pack("<Q", 5 << 30))
        out.seek((5 << 30) - 1, os.SEEK_CUR)
        out.write(b"\x2a" + tail)
    shard = shard_of(tmp_path / "big.pkl", "x")
    assert shard.shape == (0x5000, 1 << 18) and rows_of(shard, 0x4FFF)[0, -2:].tolist() == [0, 42]
    assert read(tmp_path / "big.pkl", "y").tolist() == [1, 2]


def test_rows_of_different_lengths_are_objects(dump, tmp_path):
    arrays = [sample((length, 30), "f4") for length in (3, 1, 8)]
    np.save(tmp_path / "a.npy", np.array(arrays, object))
    for path in (tmp_path / "a.npy", dump(arrays)):
        for found, expected in zip(read(path), arrays, strict=True):
            assert_same(found, expected)
    for rows in ([[1, 2], [], [3]], [np.array([1, 2]), np.array([]), np.array([3])]):
        assert str([row.tolist() for row in read(dump(rows))]) == "[[1, 2], [], [3]]"


def test_subclasses_of_ndarray_and_arrays_of_objects(dump, tmp_path):
    mapped = np.memmap(tmp_path / "m.dat", "i4", "w+", shape=(99, 2))
    mapped[:] = sample((99, 2), "i4")
    assert_same(read(dump(mapped)), np.array(mapped))
    records = np.rec.fromarrays([[1, 2], [0.5, 1.5]], names="a,b")
    assert read(dump(records), "b").tolist() == [0.5, 1.5]
    assert_same(read(dump(np.array([[1, 2], [3, 4]], object, order="F"))), np.array([[1, 2], [3, 4]]))
    if hasattr(np.dtypes, "StringDType"):
        assert read(dump(np.array(["a", "bc"], np.dtypes.StringDType()))).tolist() == ["a", "bc"]


@pytest.mark.parametrize("protocol", range(6))
def test_nothing_is_executed(dump, tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(DataError, match=r"labels\.pkl is a pickle that holds '\w+\.mkdir'.*np\.save"):
        read(dump({"x": np.zeros(3), "extra": MakesFolder()}, protocol), "x")
    assert not (tmp_path / "made").exists()


def shared(wrap, levels):
    value = 1
    for _ in range(levels):
        value = wrap(value)
    return value


def holding_itself(container):
    container[0] = container
    return container


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (b"\x80\x02" + b"]" * 10**6 + b"a" * (10**6 - 1) + b".", "nested more than 100"),
        (b"\x80\x02N" + b"\x85" * 10**6 + b".", "nested more than 100"),
        (b"\x80\x02" + b"(" * 10**6, "nested more than 100"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 1 << 60) + b".", "truncated"),
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "memo index"),
        (pickle.dumps(np.zeros(99))[:-30], "truncated"),
        (pickle.dumps(np.zeros(99), 3).replace(b"Kc\x85", b"Kd\x85"), "does not fit its shape"),
        (pickle.dumps(np.zeros(2, "S77,i4"), 3).replace(b"KM\x86", b"J\xff\xff\xff\x7f\x86"), "damaged"),
        (pickle.dumps([1]) * 2, "several pickles"),
        (shared(lambda inner: [inner] * 1000, 9), "limit"),
        (shared(lambda inner: dict.fromkeys("abcdefgh", inner), 30), "over the limit"),
        (holding_itself([0]), "holds itself"),
        (holding_itself({}), "holds itself"),
        ([1, None], "value 1 is None"),
        ([1, "a"], "value 1 is text, and the first is a number"),
        ([2**70], "64 bits"),
        ([2**60 + 1, 0.5], "64 bits"),
        ([np.int64(2**60 + 1), np.uint64(1)], "64 bits"),
        ([np.array([0.5]), np.array([2**60 + 1])], "row 1 has whole numbers"),
        ({1: [1], "1": [2]}, "two keys"),
        (np.ma.masked_array([1]), "holds 'numpy.ma"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_absurd_and_unusable_pickles_are_refused(dump, value, cause):
    with pytest.raises(DataError, match=rf"labels\.pkl.*{cause}"):
        read(dump(value))


@pytest.mark.parametrize("filler", [b"]\x94", b"(1", b"]Na"])
def test_a_pickle_without_values_is_refused_from_its_start(dump, filler):
    path = dump(b"\x80\x04](" + filler * 5_000_000 + b"e.")
    before = io_stats().bytes_read
    with pytest.raises(DataError, match="opcodes for only 0 numbers and strings"):
        container_of(path)
    assert io_stats().bytes_read - before < 500_000


@pytest.mark.parametrize(
    ("limit", "cause"),
    [("pickle.reader.MAX_OPCODES", "opcodes"), ("pickle.tape.MAX_VALUE_BYTES", "Python values")],
)
def test_caps_on_time_and_memory(dump, monkeypatch, limit, cause):
    path = dump([str(number) for number in range(2000)])
    assert len(container_of(path)) == 1
    monkeypatch.setattr(f"keras_bigdata.formats.{limit}", 1000)
    with pytest.raises(DataError, match=f"{cause}, which is over the limit"):
        container_of(path)
