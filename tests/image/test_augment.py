"""The generator as a Loader's `augment=`."""

import numpy as np
import pytest

import keras_bigdata as kbd
from keras_bigdata.image import ImageDataGenerator
from tests.image.helpers import BUSY, FILL_MODES, TOLERANCE, assert_same, noise, original, quietly


class Recording(ImageDataGenerator):
    def get_random_transform(self, img_shape, seed=None):
        self.drawn.append(super().get_random_transform(img_shape, seed))
        return self.drawn[-1]


def drawn_for(options, x):
    recording = Recording(**options)
    recording.drawn = []
    return recording(x, rng=np.random.default_rng(1))[0], recording.drawn


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_all_frames_of_a_clip_get_one_transform(data_format):
    options = BUSY | {
        "channel_shift_range": 20.0,
        "data_format": data_format,
        "preprocessing_function": np.negative,
    }
    clips = noise(3, 4, 10, 10, 3) if data_format == "channels_last" else noise(3, 4, 3, 10, 10)
    by_subclass, drawn = drawn_for(options, clips)
    x, y = ImageDataGenerator(**options)(clips, "labels", rng=np.random.default_rng(1))
    with quietly():
        move = original().ImageDataGenerator(**options).apply_transform
        expected = [
            [-move(frame.astype("float32"), p) for frame in clip]
            for clip, p in zip(clips, drawn, strict=True)
        ]
    assert len({parameters["theta"] for parameters in drawn}) == 3 and y == "labels"
    assert_same(x, np.array(expected), TOLERANCE)
    assert_same(by_subclass, x)


@pytest.mark.parametrize("fill_mode", FILL_MODES)
@pytest.mark.parametrize(
    ("shape", "masks"),
    [
        ((3, 9, 9, 3), (3, 9, 9)),
        ((3, 9, 9), (3, 9, 9, 2)),
        ((3, 2, 9, 9, 1), (3, 2, 9, 9)),
        ((3, 2, 9, 9, 1), (3, 9, 9, 1)),
    ],
)
def test_masks_get_the_geometry_alone_and_keep_their_values(shape, masks, fill_mode):
    options = BUSY | {"brightness_range": (0.5, 0.9), "fill_mode": fill_mode, "cval": 9}
    x, y = noise(*shape), noise(*masks, dtype="int32") % 4 * 100
    expected_x, drawn = drawn_for(options, x)
    found = ImageDataGenerator(**options).with_mask(x, y, np.arange(3), rng=np.random.default_rng(1))
    with quietly():
        move = original().ImageDataGenerator(fill_mode=fill_mode, interpolation_order=0).apply_transform
        frames = y.reshape(3, -1, 9, 9, 1 if masks[-1] == 9 else masks[-1])
        expected_y = [
            [move(f, p | {"brightness": None}) for f in own] for own, p in zip(frames, drawn, strict=True)
        ]
    assert_same(found, (expected_x, np.reshape(expected_y, masks), np.arange(3)))


def test_images_among_several_inputs_move_together_and_the_others_stay():
    x = {"audio": noise(2, 5, 7), "left": noise(2, 8, 8, 3), "right": noise(2, 8, 8, 3)}
    (found,) = ImageDataGenerator(**BUSY)(x, rng=np.random.default_rng(0))
    assert found["audio"] is x["audio"]
    assert_same(found["left"], found["right"])
    assert not np.array_equal(found["left"], x["left"])


def test_a_loader_gives_the_same_batches_on_processes():
    x, y, generator = noise(10, 2, 8, 8, 3), noise(10, 2, 8, 8) % 3, ImageDataGenerator(**BUSY)
    plain = kbd.Loader(x, y, batch_size=4, augment=generator.with_mask)
    with plain.with_options(workers=2, use_multiprocessing=True) as parallel:
        assert_same(list(parallel), list(plain))
    assert not np.array_equal(plain[0][1], y[plain.indices(0)])


def test_scaling_that_validation_would_miss_gets_a_warning():
    with pytest.warns(UserWarning, match="only in training.*rescale"):
        (x,) = ImageDataGenerator(rescale=0.5)(np.full((1, 2, 2, 1), 8), rng=np.random.default_rng(0))
    assert x.tolist() == np.full((1, 2, 2, 1), 4).tolist()


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((noise(2, 8), noise(2, 8)), "must hold images"),
        ((noise(2, 8, 8, 3),), "give the masks as y"),
        ((noise(2, 8, 8, 3), noise(2)), "needs masks as y"),
        ((noise(2, 8, 8, 3), noise(2, 4, 4)), "do not have the rows and columns"),
        (((noise(2, 8, 8, 3), noise(2, 4, 4, 3)), noise(2, 8, 8)), "each must be 8x8"),
    ],
)
def test_a_batch_of_the_wrong_shape_is_refused(batch, message):
    with pytest.raises(ValueError, match=message):
        ImageDataGenerator().with_mask(*batch, rng=np.random.default_rng(0))
