import gc
import io
import pickle
import struct
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from keras_bigdata import DataError
from keras_bigdata.formats import npz
from keras_bigdata.formats.strided import ContiguousShard
from keras_bigdata.storage import decoded
from keras_bigdata.storage.locations import open_source
from keras_bigdata.storage.stats import io_stats
from tests.formats.numpy_helpers import assert_same, container_of, read, rows_of, sample, shard_of

ARRAY = sample((6000, 1000), "u1")


def write_zip(path, array, method, level=1):
    body = io.BytesIO()
    np.save(body, array)
    with zipfile.ZipFile(path, "w", method, compresslevel=level) as archive:
        archive.writestr("x.npy", body.getvalue())
    return path


def patch_directory(path, at, value):
    """Set a 4-byte field of the last member's entry in the zip's directory."""
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + at, value)
    path.write_bytes(data)


@pytest.fixture(scope="module")
def deflated(tmp_path_factory):
    return write_zip(tmp_path_factory.mktemp("npz") / "a.npz", ARRAY, zipfile.ZIP_DEFLATED)


def read_blocks(shard, order):
    for block in order:
        start, stop = block * shard.block_rows, min((block + 1) * shard.block_rows, len(shard))
        assert np.array_equal(rows_of(shard, start, stop), ARRAY[start:stop])


def shuffled_blocks(shard, seed=0):
    return np.random.default_rng(seed).permutation(-(-len(shard) // shard.block_rows)).tolist()


def test_stored_members_are_read_in_place(tmp_path):
    np.savez(tmp_path / "a.npz", x=ARRAY, y=np.arange(6000))
    before = io_stats().bytes_read
    shard = shard_of(tmp_path / "a.npz", "x")
    assert isinstance(shard, ContiguousShard) and io_stats().bytes_read - before < 100_000
    assert_same(rows_of(shard, 17, 19), ARRAY[17:19])
    for key in (None, "z"):
        with pytest.raises(DataError, match="'x', 'y'"):
            shard_of(tmp_path / "a.npz", key)


def test_opening_inflates_nothing_and_a_second_pass_inflates_each_block_once(deflated):
    before = io_stats().bytes_read
    shard = shard_of(deflated)
    assert io_stats().bytes_read - before < 100_000
    assert 200_000 < shard.block_rows * shard.row_bytes <= 1 << 20
    read_blocks(shard, shuffled_blocks(shard))
    before = io_stats().bytes_read
    read_blocks(shard, shuffled_blocks(shard, 1))
    assert io_stats().bytes_read - before < 1.1 * deflated.stat().st_size


def test_threads_share_a_member_and_so_does_a_pickled_copy(deflated):
    shard = shard_of(deflated)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: read_blocks(shard, shuffled_blocks(shard, seed)), range(4)))
    description = pickle.dumps(shard)
    assert len(description) < 2000
    read_blocks(pickle.loads(description), [9, 2])


def test_checkpoints_stay_within_their_bound_over_all_files(deflated, monkeypatch):
    monkeypatch.setattr(decoded, "MAX_CHECKPOINTS", 12)
    shards = [shard_of(deflated) for _ in range(6)]
    tracemalloc.start()
    try:
        for shard in shards:
            read_blocks(shard, [22, 5, 13])
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    # Unbounded, these would be 132 checkpoints. The cursors of the 18 reads are kept as well.
    assert held < (12 + 18) * 50_000


def test_reading_in_order_never_goes_back(deflated, monkeypatch):
    monkeypatch.setattr(decoded, "MAX_CHECKPOINTS", 0)
    shard, before = shard_of(deflated), io_stats().bytes_read
    read_blocks(shard, sorted(shuffled_blocks(shard)))
    assert io_stats().bytes_read - before < 1.1 * deflated.stat().st_size


def test_a_flipped_bit_that_still_inflates_fails_the_checksum(tmp_path):
    path = write_zip(tmp_path / "a.npz", ARRAY[:900], zipfile.ZIP_DEFLATED, level=0)
    data = bytearray(path.read_bytes())
    data[5000] ^= 1
    path.write_bytes(data)
    shard = shard_of(path)
    for start in (899, 0):
        with pytest.raises(DataError, match=r"'x' in .*a\.npz is damaged: its CRC"):
            rows_of(shard, start, start + 1)


def test_stored_members_are_verified_when_small_or_on_request(tmp_path):
    for rows in (10, 900):
        patch_directory(write_zip(tmp_path / f"{rows}.npz", ARRAY[:rows], zipfile.ZIP_STORED), 16, 1)
    with pytest.raises(DataError, match="CRC"):
        read(tmp_path / "10.npz")
    with pytest.raises(DataError, match="CRC"):
        container_of(tmp_path / "900.npz").verify("x")


@pytest.mark.parametrize(("size", "cause"), [(2**32 - 2, "claims to hold"), (128 + 8, "inflates past")])
def test_a_member_of_another_size_than_it_claims_is_refused(tmp_path, size, cause):
    path = write_zip(tmp_path / "a.npz", np.zeros(100_000), zipfile.ZIP_DEFLATED)
    patch_directory(path, 24, size)
    with pytest.raises(DataError, match=cause):
        read(path)


def test_zip64_member_beyond_4_gib(tmp_path):
    with open(tmp_path / "a.npz", "wb") as out:
        out.write(b"PK\x03\x04")
        out.seek(5 << 30)
        with zipfile.ZipFile(out, "w") as archive, archive.open("x.npy", "w", force_zip64=True) as member:
            np.save(member, ARRAY[:5])
    assert_same(read(tmp_path / "a.npz"), ARRAY[:5])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_pickled_members(tmp_path, save):
    names = np.array(["cat", "dog"], object)
    save(tmp_path / "a.npz", data={"x": ARRAY[:600], "y": [3, 4]}, names=names)
    assert_same(read(tmp_path / "a.npz", "data/x"), ARRAY[:600])
    assert_same(read(tmp_path / "a.npz", "names"), names)
    with pytest.raises(DataError, match="'data/x', 'data/y'"):
        read(tmp_path / "a.npz", "data")


def test_numpys_own_file_with_a_class_in_it_is_refused(public_files):
    with pytest.raises(DataError, match=r"py3-objarr\.npz is a pickle that holds '.*range'"):
        read(public_files / "py3-objarr.npz")


def test_other_zip_files_are_refused(tmp_path, deflated):
    (tmp_path / "cut.npz").write_bytes(deflated.read_bytes()[:9000])
    write_zip(tmp_path / "bzip.npz", ARRAY[:2], zipfile.ZIP_BZIP2)
    with zipfile.ZipFile(tmp_path / "model.npz", "w") as archive:
        archive.writestr("config.json", "{}")
    for name, cause in [("cut", "truncated"), ("bzip", "zip method 12"), ("model", "without .npy")]:
        assert npz.is_valid(open_source(tmp_path / f"{name}.npz"))
        with pytest.raises(DataError, match=rf"{name}\.npz.*{cause}"):
            read(tmp_path / f"{name}.npz")
    (tmp_path / "raw").write_bytes(npz.MAGICS[0] + bytes(range(200)))
    assert not npz.is_valid(open_source(tmp_path / "raw"))
