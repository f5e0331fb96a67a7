"""The generator and its array flow against the original, over seeded random configurations."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from keras_bigdata import image
from tests.image.helpers import (
    BUSY,
    FILL_MODES,
    TOLERANCE,
    assert_same,
    noise,
    original,
    quietly,
    random_options,
    take,
)


def both(action):
    with quietly():
        return action(image), action(original())


@pytest.mark.parametrize("seed", range(60))
def test_flow_gives_the_originals_batches(seed, engine):
    rng = np.random.default_rng(seed)
    options = random_options(rng)
    height, width = rng.choice([1, 2, 7, 12, 12, 20, 20, 70], 2)
    x = noise(
        7, height, width, rng.choice([1, 2, 3, 3, 4, 5]), dtype=rng.choice(["uint8", "float32", "float64"])
    )
    if options["data_format"] == "channels_first":
        x = np.moveaxis(x, 3, 1)
    shuffle, kept = bool(rng.integers(2)), x.copy()

    def batches(module):
        generator = module.ImageDataGenerator(**options)
        return take(generator.flow(x, np.arange(7), 3, shuffle, np.arange(7.0), seed), 5)

    for ours, theirs in zip(*both(batches), strict=True):
        assert_same(ours, theirs, TOLERANCE * (options["rescale"] or 1))
        assert ours[0].flags.c_contiguous and ours[0].flags.writeable
    np.testing.assert_array_equal(x, kept)


@pytest.mark.parametrize("seed", range(40))
def test_transform_parameters_are_equal_to_the_last_bit(seed):
    options = random_options(np.random.default_rng(seed)) | {"brightness_range": [None, (0.5, 1.5)][seed % 2]}

    def drawn(module):
        generator = module.ImageDataGenerator(**options)
        np.random.seed(seed)
        return [generator.get_random_transform((9, 14, 11), given) for given in (None, None, None, 5)]

    ours, theirs = both(drawn)
    assert ours == theirs


@pytest.mark.parametrize("fill_mode", FILL_MODES)
@pytest.mark.parametrize("size", [(224, 224), (430, 400), (700, 520)])
def test_large_black_and_white_noise_stays_within_the_tolerance(size, fill_mode, engine):
    x = (noise(2, *size, 1) > 127) * np.float32(255)
    options = BUSY | {"rotation_range": 180, "zoom_range": 0.4, "shear_range": 15, "fill_mode": fill_mode}
    assert_same(*both(lambda m: next(m.ImageDataGenerator(**options).flow(x, seed=size[0]))), TOLERANCE)


@pytest.mark.parametrize("fill_mode", [*FILL_MODES, "mirror"])
@pytest.mark.parametrize("order", [0, 1])
def test_points_that_land_exactly_on_an_edge_or_far_beyond_it(fill_mode, order, engine):
    cases = [{"theta": angle} for angle in (90, 180, 270, -90, 360, 45)]
    cases += [{"tx": tx, "ty": ty} for tx, ty in [(3, 0), (0, -8), (-8, 8), (0.5, -0.5), (1000, -999.25)]]
    cases += [{"zx": 2, "zy": 0.5}, {"zx": 40, "zy": -1}, {"zx": 0}, {"theta": 90, "flip_horizontal": True}]
    for x in (noise(9, 9, 3, dtype="float32"), noise(6, 9, 1, dtype="float32")):
        for case in cases:

            def moved(module, x=x, case=case):
                generator = module.ImageDataGenerator(fill_mode=fill_mode, cval=-5, interpolation_order=order)
                return generator.apply_transform(x, case)

            assert_same(*both(moved), TOLERANCE)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float64"])
def test_other_dtypes_are_kept_and_rounded_as_in_the_original(dtype):
    x = noise(4, 10, 10, 3, dtype=dtype)
    assert_same(*both(lambda m: m.ImageDataGenerator(**BUSY).random_transform(x[0], seed=3)), 1e-9)
    assert_same(*both(lambda m: next(m.ImageDataGenerator(**BUSY, dtype=dtype).flow(x, seed=3))), 1e-9)


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("scale", [1, 0.7, 3])
def test_brightness_is_exact(channels, scale):
    x = noise(6, 8, 8, channels, dtype="float32") * np.float32(scale) - (scale == 3)
    options = {"brightness_range": (0.2, 1.9), "vertical_flip": True, "channel_shift_range": 9.0}
    assert_same(*both(lambda m: next(m.ImageDataGenerator(**options).flow(x, seed=1))))


def test_brightness_after_a_warp_differs_by_one_level_at_most_and_seldom(engine):
    x = noise(4, 40, 40, 3)
    x[:, :20] = 100
    ours, theirs = both(
        lambda m: next(m.ImageDataGenerator(**BUSY, brightness_range=(0.5, 1)).flow(x, seed=1))
    )
    assert np.abs(ours - theirs).max() <= 1
    assert np.mean(ours != theirs) < 1e-3


@pytest.mark.parametrize("seed", [None, 4])
@pytest.mark.parametrize("shuffle", [False, True])
def test_any_mix_of_calls_keeps_the_order_and_the_counters(seed, shuffle):
    x, calls = (
        noise(10, 6, 6, 1),
        ["next", *np.random.default_rng(1).choice(["next", "get", "end", "reset"], 40)],
    )

    def story(module):
        np.random.seed(9)
        flow, told = module.ImageDataGenerator(**BUSY).flow(x, np.arange(10), 4, shuffle, seed=seed), []
        assert flow.index_array is None and len(flow) == 3 and iter(flow) is flow
        for step, call in enumerate(calls):
            act = {"next": flow.next, "end": flow.on_epoch_end, "reset": flow.reset}.get(call)
            batch = act() if act else flow[step % 3]
            told.append((batch, flow.batch_index, flow.total_batches_seen, flow.index_array.tolist()))
        return told

    for ours, theirs in zip(*both(story), strict=True):
        assert ours[1:] == theirs[1:]
        if theirs[0] is not None:
            assert_same(ours[0], theirs[0], TOLERANCE)


def sometimes_noisy(x):
    return x + np.random.normal() if x[0, 0, 0] == -1 or x.mean() > 150 else x


@pytest.mark.parametrize("workers", [None, 3])
@pytest.mark.parametrize("function", [np.sqrt, lambda x: x + np.random.normal(size=x.shape), sometimes_noisy])
def test_a_preprocessing_function_draws_what_it_drew_in_the_original(function, workers):
    x = noise(24, 6, 6, 3) // 2
    x[13] += 120
    options = BUSY | {"preprocessing_function": function, "rescale": 0.5}

    def batches(module):
        pool = {"workers": workers} if module is image else {}
        return take(
            module.ImageDataGenerator(**options).flow(x, batch_size=4, shuffle=False, seed=2, **pool), 14
        )

    for ours, theirs in zip(*both(batches), strict=True):
        assert_same(ours, theirs, TOLERANCE)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize("augment", [False, True])
@pytest.mark.parametrize(
    ("count", "option"),
    [(30, "featurewise_std_normalization"), (20, "zca_whitening"), (200, "zca_whitening")],
)
def test_fit_finds_the_same_statistics(count, option, augment, data_format, monkeypatch):
    monkeypatch.setattr("keras_bigdata.image.fitting._SLAB_VALUES", 48 * 7)
    x = noise(count, 4, 4, 3) // np.uint8([1, 2, 4])
    x = np.moveaxis(x, 3, 1) if data_format == "channels_first" else x

    def fitted(module):
        options = {option: True, "rescale": 1 / 255, "data_format": data_format, "rotation_range": 10}
        generator = module.ImageDataGenerator(**options, samplewise_std_normalization=augment)
        generator.fit(x, augment=augment, rounds=1 + (count > 20), seed=3)
        results = generator.mean, generator.std, generator.zca_whitening_matrix
        return *results, next(generator.flow(x, seed=1)), generator.standardize(x[:3].astype("float32"))

    for ours, theirs in zip(*both(fitted), strict=True):
        assert (ours is None) == (theirs is None)
        if theirs is not None:
            assert_same(ours, theirs, 2e-4 * np.abs(theirs).max())


@pytest.mark.parametrize("subset", ["training", "validation"])
def test_subsets_and_further_inputs(subset):
    x, others = noise(11, 5, 5, 3), [np.arange(11.0), noise(11, 2)]

    def batches(module):
        generator = module.ImageDataGenerator(validation_split=0.3, **BUSY)
        labelled = generator.flow((x, others), np.arange(11) % 2, 2, seed=1, subset=subset)
        unlabelled = generator.flow([x, others[0]], seed=1, subset=subset)
        return [*take(labelled, 5), next(unlabelled), labelled.x, labelled.y, labelled.x_misc, labelled.n]

    for ours, theirs in zip(*both(batches), strict=True):
        assert_same(ours, theirs, TOLERANCE)


@pytest.mark.parametrize("workers", [None, 2])
def test_save_to_dir_writes_the_same_files_and_none_for_batches_made_ahead(tmp_path, workers):
    def saved(module):
        folder = tmp_path / str(module is image)
        folder.mkdir()
        pool = {"workers": workers} if module is image else {}
        generator = module.ImageDataGenerator(horizontal_flip=True)
        take(
            generator.flow(noise(12, 5, 5, 3), None, 2, seed=1, save_to_dir=folder, save_prefix="p", **pool),
            3,
        )
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    ours, theirs = both(saved)
    assert ours == theirs and len(ours) == 6


def test_an_empty_flow_gives_empty_batches():
    assert_same(*both(lambda m: next(m.ImageDataGenerator(**BUSY).flow(np.zeros((0, 4, 4, 3)), np.zeros(0)))))


def test_keras_3s_private_copy_agrees_too():
    from keras.src.legacy.preprocessing.image import ImageDataGenerator

    x = noise(5, 12, 12, 3)
    with quietly():
        ours, theirs = (
            next(kind(**BUSY).flow(x, seed=1)) for kind in (image.ImageDataGenerator, ImageDataGenerator)
        )
    assert_same(ours, theirs, TOLERANCE)


@pytest.mark.parametrize("workers", [None, 2])
def test_indexing_from_a_pool_in_any_order_gives_the_originals_passes(workers):
    x = noise(12, 8, 8, 3)
    theirs = original().ImageDataGenerator(**BUSY).flow(x, batch_size=3, seed=1)
    wanted = [theirs[index] for _ in range(2) for index in range(4)]
    with quietly(), ThreadPoolExecutor(3) as pool:
        ours = image.ImageDataGenerator(**BUSY).flow(x, batch_size=3, seed=1, workers=workers)
        for number in [2, 0, 3, 1, 7, 4, 6, 5]:
            assert_same(pool.submit(ours.__getitem__, number % 4).result(), wanted[number], TOLERANCE)
    assert ours.total_batches_seen == 8


def test_an_unseeded_fit_with_nothing_to_find_still_takes_its_draws():
    def fit_then_draw(module):
        np.random.seed(0)
        module.ImageDataGenerator(**BUSY).fit(noise(5, 8, 8, 3), augment=True, rounds=2)
        return np.random.rand()

    ours, theirs = both(fit_then_draw)
    assert ours == theirs
