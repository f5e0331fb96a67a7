"""Signatures, helper functions, errors and warnings against the original."""

import inspect
import io
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest

from keras_bigdata import image
from tests.image.helpers import TOLERANCE, assert_same, noise, original, quietly

X = noise(6, 5, 5, 3, dtype="float32")
METHODS = ["flow", "flow_from_directory", "flow_from_dataframe", "fit", "standardize"]
METHODS += ["get_random_transform", "apply_transform", "random_transform"]


@pytest.mark.parametrize(
    "name", [*sorted(set(image.__all__) - {"list_pictures"}), *(f"ImageDataGenerator.{m}" for m in METHODS)]
)
def test_every_argument_has_its_name_position_and_default(name):
    def positional(found):
        for part in name.split("."):
            found = getattr(found, part)
        parameters = inspect.signature(found).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(image) == positional(original())


def test_the_generator_has_the_originals_attributes():
    options = {"zoom_range": 0.2, "zca_whitening": True, "featurewise_std_normalization": True}
    with quietly():
        ours, theirs = (vars(module.ImageDataGenerator(**options)) for module in (image, original()))
    assert {name: ours[name] for name in theirs} == theirs


@pytest.mark.parametrize("axes", [(), (0, 1, 2), (1, 0, 2), (2, 1, 0)])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("random_rotation", (40,)),
        ("random_shift", (0.3, 0.1)),
        ("random_shear", (30,)),
        ("random_zoom", ((0.6, 1.5),)),
        ("random_zoom", ((1, 1),)),
        ("apply_affine_transform", (20, 1.5, -2, 10, 0.8, 1.3)),
    ],
)
def test_geometric_functions(name, arguments, axes, engine):
    def result(module):
        np.random.seed(1)
        return getattr(module, name)(noise(4, 9, 3, dtype="float32"), *arguments, *axes), np.random.random()

    with quietly():
        assert_same(result(image), result(original()), TOLERANCE)


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.apply_channel_shift(X[0], 40.5, 2),
        lambda m: m.apply_channel_shift(X[0].astype("uint8"), -7.5),
        lambda m: m.random_channel_shift(X[0], 50),
        lambda m: m.apply_brightness_shift(X[0] / 255, 0.6),
        lambda m: m.apply_brightness_shift(X[0] - 100, 1.4, scale=False),
        lambda m: m.random_brightness(noise(4, 4, 4), (0.5, 1.5)),
        lambda m: m.flip_axis(X.tolist(), 2),
        lambda m: m.transform_matrix_offset_center(X[0, :3, :3, 0], 7, 10),
        lambda m: m.img_to_array(m.array_to_img(X[0] / 9 - 3), "channels_first"),
        lambda m: m.img_to_array(m.array_to_img(X[0, :, :, :1] * 9, scale=False), dtype="int32"),
        lambda m: m.img_to_array(m.array_to_img(noise(4, 2, 5), "channels_first", False)),
        lambda m: m.img_to_array(m.array_to_img(np.ones((2, 2, 1))), "channels_first"),
    ],
)
def test_other_functions(call):
    def result(module):
        np.random.seed(1)
        return call(module)

    with quietly():
        assert_same(result(image), result(original()))


def test_loading_and_saving(photos, tmp_path):
    for path in image.list_pictures(photos):
        for options in ({}, {"grayscale": True}, {"target_size": (5, 8), "keep_aspect_ratio": True}):
            with quietly():
                ours, theirs = (module.load_img(path, **options) for module in (image, original()))
            assert (ours.mode, ours.size, ours.tobytes()) == (theirs.mode, theirs.size, theirs.tobytes())
    image.save_img(tmp_path / "a.png", X[0], scale=False)
    assert_same(image.img_to_array(image.load_img(io.BytesIO((tmp_path / "a.png").read_bytes()))), X[0])
    with pytest.warns(UserWarning, match="alpha"):
        image.save_img(tmp_path / "b.jpg", noise(4, 4, 4), file_format="jpg", quality=90)
    assert image.load_img(tmp_path / "b.jpg").format == "JPEG"


def test_listing(photos):
    assert len(image.list_pictures(photos)) == 19
    assert image.list_pictures(photos, "JPG") == sorted(map(str, photos.rglob("*.jpg")))
    names = [photos / "loose.png", photos / "gone.png", photos / "dog" / "notes.txt"]
    assert [image.validate_filename(str(name), ("png",)) for name in names] == [True, False, False]


@pytest.mark.parametrize(
    "method", ["bilinear", "nearest", "bicubic", "area", "lanczos3", "lanczos5", "gaussian", "mitchellcubic"]
)
def test_smart_resize(method):
    for x, size in [(noise(23, 40, 3), (10, 7)), (noise(2, 7, 5, 1, dtype="float32"), (16, 19)), (X, (5, 5))]:
        assert_same(image.smart_resize(x, size, method), original().smart_resize(x, size, method), 2e-3)


def test_smart_resize_inside_tf_data():
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices(noise(1, 9, 14, 3)).map(lambda x: image.smart_resize(x, (4, 4)))
    assert_same(next(iter(data)).numpy(), original().smart_resize(noise(9, 14, 3), (4, 4)))


def frame(photos, **columns):
    return pd.DataFrame({"filename": [str(photos / "loose.png")] * 3, "class": ["a", "b", "c"]} | columns)


def G(module, **options):
    return module.ImageDataGenerator(**options)


BAD = [
    lambda m, p: G(m, data_format="nhwc"),
    lambda m, p: G(m, validation_split=1.0),
    lambda m, p: G(m, zoom_range=(1, 2, 3)),
    lambda m, p: G(m, zoom_range=("a", "b")),
    lambda m, p: G(m, zoom_range=None),
    lambda m, p: G(m, brightness_range=0.2),
    lambda m, p: G(m, zca_whitening=True, featurewise_std_normalization=True),
    lambda m, p: G(m, featurewise_std_normalization=True, samplewise_std_normalization=True),
    lambda m, p: G(m, featurewise_center=True, zca_whitening=True).standardize(X[0].copy()),
    lambda m, p: next(G(m, featurewise_center=True).flow(X[:1])),
    lambda m, p: G(m, rescale=0.5).standardize(noise(2, 2, 3)),
    lambda m, p: G(m).fit(X[0]),
    lambda m, p: G(m).fit(noise(2, 3, 3, 5)),
    lambda m, p: G(m).flow(X[0]),
    lambda m, p: G(m).flow(noise(2, 3, 3, 2)),
    lambda m, p: G(m).flow(X, np.arange(5)),
    lambda m, p: G(m).flow(X, {"a": np.arange(6)}),
    lambda m, p: G(m).flow((X, np.arange(5))),
    lambda m, p: G(m).flow(X, sample_weight=[1]),
    lambda m, p: G(m).flow(X, subset="test"),
    lambda m, p: G(m).flow(X, wrong=1),
    lambda m, p: G(m, validation_split=0.5).flow(X, np.arange(6), subset="training"),
    lambda m, p: G(m).flow(X, batch_size=4)[2],
    lambda m, p: next(G(m, rotation_range=5, fill_mode="edge").flow(X)),
    lambda m, p: next(G(m, rotation_range=5, interpolation_order=6).flow(X)),
    lambda m, p: next(G(m, brightness_range=(1, 2)).flow(noise(1, 3, 3, 2))),
    lambda m, p: G(m).random_transform(X),
    lambda m, p: next(m.Iterator(4, 2, False, None)),
    lambda m, p: G(m).flow_from_directory(p / "absent"),
    lambda m, p: G(m).flow_from_directory(p, color_mode="cmyk"),
    lambda m, p: G(m).flow_from_directory(p, class_mode="raw"),
    lambda m, p: G(m).flow_from_directory(p, subset="test"),
    lambda m, p: next(G(m).flow_from_directory(p, interpolation="cubic")),
    lambda m, p: G(m).flow_from_dataframe(frame(p), class_mode="wrong"),
    lambda m, p: G(m).flow_from_dataframe(frame(p), x_col="absent"),
    lambda m, p: G(m).flow_from_dataframe(frame(p), y_col="absent"),
    lambda m, p: G(m).flow_from_dataframe(frame(p), y_col=["class", "filename"]),
    lambda m, p: G(m).flow_from_dataframe(frame(p), class_mode="multi_output"),
    lambda m, p: G(m).flow_from_dataframe(frame(p), class_mode="binary"),
    lambda m, p: G(m).flow_from_dataframe(frame(p), class_mode="binary", classes=["a"]),
    lambda m, p: G(m).flow_from_dataframe(frame(p, n=[1, 2, 3]), x_col="n"),
    lambda m, p: G(m).flow_from_dataframe(frame(p, n=[1, 2, 3]), y_col="n"),
    lambda m, p: G(m).flow_from_dataframe(frame(p, n=["a", None, "b"]), y_col="n", class_mode="sparse"),
    lambda m, p: G(m).flow_from_dataframe(frame(p), weight_col="class"),
    lambda m, p: G(m).flow_from_dataframe(frame(p), class_mode="input", classes=["a"]),
    lambda m, p: G(m).flow_from_dataframe(frame(p), class_mode="other", has_ext=1, sort=1, drop_duplicates=1),
    lambda m, p: G(m).flow_from_dataframe(frame(p, filename=["a.png", "b", str(p / "loose.png")])),
    lambda m, p: next(G(m).flow_from_dataframe(frame(p, filename=list("abc")), validate_filenames=False)),
    lambda m, p: m.load_img(5),
    lambda m, p: m.load_img(p / "gone.png"),
    lambda m, p: m.load_img(p / "dog" / "notes.txt"),
    lambda m, p: m.load_img(p / "loose.png", color_mode="hsv"),
    lambda m, p: m.load_img(p / "loose.png", grayscale=True),
    lambda m, p: m.array_to_img(X),
    lambda m, p: m.array_to_img(noise(3, 3, 2)),
    lambda m, p: m.array_to_img(X[0], "nhwc"),
    lambda m, p: m.img_to_array(X),
    lambda m, p: m.img_to_array(X[0], "nhwc"),
    lambda m, p: m.smart_resize(X, (2, 2, 2)),
    lambda m, p: m.smart_resize(X[0, 0], (2, 2)),
    lambda m, p: m.smart_resize(X, (2, 2), "box"),
    lambda m, p: m.random_zoom(X[0], (1,)),
    lambda m, p: m.random_brightness(X[0], (1,)),
    lambda m, p: m.apply_affine_transform(X, theta=1),
    lambda m, p: m.apply_affine_transform(X[0], row_axis=0),
    lambda m, p: m.apply_affine_transform(X[0], row_axis=3),
    lambda m, p: m.apply_affine_transform(X[0], row_axis=0, channel_axis=1),
    lambda m, p: m.apply_channel_shift(X[0], 1.0, 3),
]


def outcome(call, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            call(*arguments)
            error = None
        except Exception as raised:
            error = raised
    return error, [
        w.category for w in caught if "scipy" not in str(w.message) and "Pillow" not in str(w.message)
    ]


@pytest.mark.parametrize("call", BAD)
def test_bad_input_gives_the_same_exception_types_and_warnings(call, photos):
    (ours, our_warnings), (theirs, their_warnings) = (outcome(call, m, photos) for m in (image, original()))
    assert theirs is not None or their_warnings
    assert isinstance(ours, type(theirs))
    assert our_warnings == their_warnings


def test_tiff_files_get_a_warning(tmp_path):
    (tmp_path / "a").mkdir()
    image.save_img(tmp_path / "a" / "1.tiff", X[0])
    with pytest.warns(UserWarning, match="tiff"):
        assert image.ImageDataGenerator().flow_from_directory(tmp_path).n == 1


def test_the_generator_needs_no_keras_and_still_follows_its_settings(tmp_path, monkeypatch):
    (tmp_path / "keras.json").write_text('{"image_data_format": "channels_first", "floatx": "float64"}')
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    script = """if True:
        import sys, numpy
        from keras_bigdata.image import ImageDataGenerator
        generator = ImageDataGenerator(rotation_range=5)
        print(generator.data_format, generator(numpy.ones((2, 1, 4, 4)))[0].dtype, "keras" in sys.modules)
    """
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert printed.split() == ["channels_first", "float64", "False"]
