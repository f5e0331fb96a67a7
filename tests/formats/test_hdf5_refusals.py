"""Bad HDF5 files, and files that only claim to be data, give an error with the file and the cause."""

import gzip
import os
import warnings
import zlib

import h5py
import numpy as np
import pytest

import keras_bigdata as kbd
from keras_bigdata.formats.registry import identify
from keras_bigdata.storage.locations import open_source

VALUES = np.arange(600, dtype="f4").reshape(100, 6)


def write(path, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=VALUES, **options)
    return path


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n<!DOCTYPE html><html><title>Google Drive - Virus scan warning</title>", "web page"),
        (b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "git lfs pull"),
        (gzip.compress(b"data", mtime=0), "gzip archive. Unpack"),
        (b"MATLAB 5.0 MAT-file, Platform: GLNXA64" + bytes(200), "-v7.3"),
        (b"CDF\x01" + bytes(40), "netCDF3"),
        (b"", "empty"),
        (b"\x89HDF", "truncated"),
        (bytes(64), "dtype and shape"),
    ],
)
@pytest.mark.parametrize("name", ["data.h5", "data.npy"])
def test_a_file_that_is_not_data_says_what_it_is(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(kbd.DataError, match=f"{name}.*{cause}"):
        kbd.open_array(tmp_path / name, "x")


def test_the_content_decides_the_format_and_only_a_header_overrides_raw(tmp_path):
    assert identify(open_source(write(tmp_path / "a.npy")))[0].name == "hdf5"
    assert (kbd.open_array(tmp_path / "a.npy", dtype="f4", shape=(-1, 6))[:] == VALUES).all()
    for start in (b"\x80\x04\x95\x00", b"PK\x03\x04", b"\x1f\x8b\x08\x00", b"\x93NUMPY\0\0"):
        (tmp_path / "b.h5").write_bytes(start.ljust(64, b"\1"))
        assert kbd.open_array(tmp_path / "b.h5", dtype="u1")[:].tobytes() == start.ljust(64, b"\1")
    (tmp_path / "c.dat").write_bytes(b"<html><body>Not found</body></html>".ljust(64))
    with pytest.raises(kbd.DataError, match="web page"):
        kbd.open_array(tmp_path / "c.dat", dtype="f4")


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
@pytest.mark.parametrize("kept", [20, 1000, -1])
def test_a_truncated_download_is_refused_when_opened(tmp_path, options, kept):
    path = write(tmp_path / "a.h5", **options)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(kbd.DataError, match=r"a\.h5.*truncated.*again"):
        kbd.open_array(path, "x")


@pytest.mark.parametrize(
    ("options", "cause"), [({"fletcher32": True}, "checksum"), ({"compression": "gzip"}, "does not inflate")]
)
def test_a_damaged_chunk_names_its_rows_and_spares_the_others(tmp_path, options, cause):
    path = write(tmp_path / "a.h5", chunks=(10, 6), **options)
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(3).byte_offset
    content = bytearray(path.read_bytes())
    content[offset + 20] ^= 1
    path.write_bytes(content)
    array = kbd.open_array(path)
    with pytest.raises(kbd.DataError, match=rf"a\.h5.*rows 30 to 39 .*{cause}"):
        array[:]
    assert (array[40:] == VALUES[40:]).all()


@pytest.mark.parametrize("size", [10, 20_000_000])
def test_a_chunk_that_inflates_to_another_size_is_refused(tmp_path, size):
    path = write(tmp_path / "a.h5", chunks=(1, 6), compression="gzip")
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((7, 0), zlib.compress(bytes(size)))
    with pytest.raises(kbd.DataError, match="row 7 does not inflate to its size of 24 bytes"):
        kbd.open_array(path)[[3, 7]]


@pytest.mark.parametrize("shape", [(2**50, 8), (2, 2**40)])
def test_absurd_sizes_are_refused_when_opened(tmp_path, shape):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", shape, "f4", chunks=(1, 8), compression="gzip")
    with pytest.raises(kbd.DataError, match="claims shape"):
        kbd.open_array(tmp_path / "a.h5")


def test_an_unknown_filter_is_refused_when_opened(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (4,), "f4", compression=399, allow_unknown_filter=True)
    with pytest.raises(kbd.DataError, match=r"filter 399.*HDF5_PLUGIN_PATH"):
        kbd.open_array(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("gone", r"gone\.h5, which is missing"),
        ("circle", "circle"),
        ("dangling", "no key 'dangling'"),
        ("scalar", "single value"),
        ("null", "is empty"),
        ("group", "stack=True"),
        ("group/x/more", "no key"),
        ("table/b", "no field 'b'.*'a'"),
        (None, "several arrays"),
    ],
)
def test_keys_that_hold_no_rows(tmp_path, key, cause):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["gone"] = h5py.ExternalLink("gone.h5", "/x")
        file["circle"], file["dangling"] = h5py.SoftLink("/circle"), h5py.SoftLink("/nowhere")
        file["scalar"], file["null"] = 1, h5py.Empty("f4")
        file["group/x"], file["table"] = VALUES, np.zeros(3, [("a", "i4")])
    with pytest.raises(kbd.DataError, match=cause):
        kbd.open_array(tmp_path / "a.h5", key)


def test_damage_anywhere_gives_values_or_a_data_error(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=VALUES, chunks=(16, 4), compression="gzip", shuffle=True)
    content = (tmp_path / "a.h5").read_bytes()
    refused = 0
    for number, place in enumerate(np.random.default_rng(0).integers(0, len(content), 150)):
        damaged = bytearray(content)
        damaged[place] ^= 0x55
        (tmp_path / f"{number}.h5").write_bytes(damaged)
        try:
            with warnings.catch_warnings(action="error"):
                # This version of the format has a checksum on all that matters, so values must be right.
                assert (kbd.open_array(tmp_path / f"{number}.h5", "x")[:] == VALUES).all()
        except kbd.DataError as error:
            assert f"{number}.h5" in str(error)
            refused += 1
    assert refused > 30


def test_a_chunk_too_large_for_its_stored_bytes_is_refused_before_it_is_read(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (4, 2**29), "u1", chunks=(4, 2**29), compression="gzip")
        dataset.id.write_direct_chunk((0, 0), zlib.compress(b"little"))
    with pytest.raises(kbd.DataError, match="claims chunks of"):
        kbd.open_array(tmp_path / "a.h5")


def test_damage_to_a_file_without_checksums_gives_only_data_errors(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["plain"], file["soft"] = VALUES[:2], h5py.SoftLink("/plain")
        file.create_dataset("group/gzip", data=VALUES[:9], chunks=(4, 4), compression="gzip", shuffle=True)
        file.create_dataset("chunked", data=VALUES[:4], chunks=(2, 6))
    content = np.fromfile(tmp_path / "a.h5", "u1")
    used = np.flatnonzero(np.convolve(content > 0, np.ones(5), "same"))
    rng, refused = np.random.default_rng(0), 0
    for number in range(int(os.environ.get("KBD_FUZZ_ROUNDS", "200"))):
        damaged = content.copy()
        damaged[rng.choice(used, 3)] = rng.choice([0, 1, 128, 255], 3)
        damaged.tofile(path := tmp_path / f"{number % 100}.h5")
        for key in ("soft", "group/gzip", "chunked"):
            try:
                with warnings.catch_warnings(action="ignore"):
                    array = kbd.open_array(path, key)
                if array.layout.row_bytes < 10**6:
                    array[:9]
            except kbd.DataError as error:
                assert path.name in str(error)
                refused += 1
    assert refused > 50
