import numpy as np
import pytest

from keras_bigdata import DataError
from keras_bigdata.formats import raw
from keras_bigdata.storage.locations import open_source
from tests.formats.numpy_helpers import assert_same, rows_of, sample

ARRAY = sample((10, 4, 3), ">i2")


@pytest.fixture
def file(tmp_path):
    (tmp_path / "x.dat").write_bytes(b"header" + ARRAY.tobytes())
    return open_source(tmp_path / "x.dat")


@pytest.mark.parametrize(
    ("dtype", "shape", "expected"),
    [
        (">i2", (-1, 4, 3), ARRAY),
        (">i2", [None, 4, 3], ARRAY),
        (">i2", np.array([10, 4, 3]), ARRAY),
        (">i2", (10, -1), ARRAY.reshape(10, 12)),
        (">i2", None, ARRAY.ravel()),
        (">i2", 120, ARRAY.ravel()),
        ((">i2", (4, 3)), None, ARRAY),
    ],
)
def test_ways_to_give_a_shape(file, dtype, shape, expected):
    assert_same(rows_of(raw.stored_array(file, dtype, shape, 6).shard()), expected)


@pytest.mark.parametrize(
    ("dtype", "shape", "offset", "message"),
    [
        (None, None, 0, "give its dtype and shape"),
        ("i2", (-1, 4, 3), 0, r"246 bytes: 10 samples of \(4, 3\) int16 and 6 bytes over.*offset=6"),
        ("i2", (11, 4, 3), 6, "10 samples.*needs 264 bytes.*truncated"),
        ("i2", (5, 4, 3), 6, "10 samples.*put -1"),
        ("i2", (-1, -1), 6, "cannot describe"),
        ("i2", (-1, 2.5), 6, "cannot describe"),
        ("i2", (-1, 0), 6, "bytes over"),
        (object, None, 0, "no fixed size"),
        ("u1", None, 999, "outside"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(file, dtype, shape, offset, message):
    with pytest.raises(DataError, match=message) as caught:
        raw.stored_array(file, dtype, shape, offset)
    assert "x.dat" in str(caught.value)
