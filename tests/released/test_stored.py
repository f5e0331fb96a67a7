"""What the release wrote to disk still opens, and today's code writes the same."""

import pickle
import shutil

import keras
import numpy as np
import pytest

import keras_bigdata as kbd
from tests.released import flows, stored
from tests.released.fixture_files import FIXTURES, read


def unpickled(name):
    return pickle.loads((FIXTURES / "pickles" / f"{name}.pkl").read_bytes())


@pytest.mark.parametrize("name", stored.FITS)
def test_a_released_checkpoint_goes_on_to_the_released_result(name, tmp_path):
    (tmp_path / "run").mkdir()
    path = shutil.copy(FIXTURES / "checkpoints" / f"{name}.kbd", tmp_path / "run" / "checkpoint-000001.kbd")
    done = stored.checkpoint_state(path)["progress"]["total"]
    # Another seed, so that only the checkpoint can lead to the released batches.
    resumed, unbroken = stored.fit(name, tmp_path, tmp_path / "run", seed=1), read("unbroken_fits")[name]
    assert done > 0 and resumed["steps"] == unbroken["steps"][done:]
    assert resumed["loss"] == pytest.approx(unbroken["loss"], rel=1e-3)
    assert resumed["weights"] == pytest.approx(unbroken["weights"], rel=1e-3)


@pytest.mark.parametrize("name", stored.FITS)
def test_a_checkpoint_records_its_place_as_the_release_did(name, tmp_path):
    today = stored.checkpoint_state(stored.interrupted_fit(name, tmp_path, tmp_path / "run"))
    released = stored.checkpoint_state(FIXTURES / "checkpoints" / f"{name}.kbd")
    assert today.keys() >= released.keys()
    for key in ("version", "progress", "data"):
        assert today[key] == released[key]


def test_the_accumulating_optimizer_keeps_its_config():
    released = read("optimizer")
    loaded = keras.optimizers.deserialize(released)
    assert type(loaded) is kbd.GradientAccumulation
    assert (loaded.steps, float(loaded.learning_rate), loaded.loss_scale) == (4, 0.125, False)
    today = keras.optimizers.serialize(stored.optimizer())
    assert today["registered_name"] == released["registered_name"]
    # The inner optimizer's config is Keras's own.
    assert today["config"] | {"optimizer": None} == released["config"] | {"optimizer": None}


@pytest.mark.parametrize("name", stored.PREDICTIONS)
def test_predictions_that_the_release_began_are_taken_up(name, tmp_path):
    folder = shutil.copytree(FIXTURES / "predictions" / name.replace(".", "_"), tmp_path / "out")
    expected = [row + stored.MARK * (4 <= row < 8) for row in range(24)]
    assert stored.predict(name, tmp_path, folder, interrupt=False) == expected
    assert [path.name for path in folder.iterdir()] == [name]


@pytest.mark.parametrize("name", stored.TABLES)
def test_a_released_split_table_is_still_written_and_read(name, tmp_path):
    released, rows = FIXTURES / "tables" / name, read("table_rows")[name]
    assert stored.save_table(name, tmp_path, tmp_path) == rows
    assert (tmp_path / name).read_text("utf-8") == released.read_text("utf-8")
    assert stored.rows_of(stored.table_loader(name, tmp_path).split_by(released)) == rows


@pytest.mark.parametrize("name", ["generator", "zca_generator"])
def test_a_pickled_generator_works_as_one_fitted_today(name):
    def batches(generator):
        images = flows.IMAGES[:, :2, :2]
        with generator.flow(images, batch_size=4, seed=1, subset="training") as flow:
            return [next(flow), generator.random_transform(images[0], seed=2), generator.mean]

    loaded = unpickled(name)
    assert type(loaded) is kbd.image.ImageDataGenerator
    for old, new in zip(batches(loaded), batches(stored.OBJECTS[name]()), strict=True):
        np.testing.assert_allclose(old, new, atol=1e-3)
    # Warnings and augment= use attributes that a flow does not.
    with pytest.warns(UserWarning, match="augment"):
        loaded(flows.IMAGES[:, :2, :2], rng=np.random.default_rng(0))


def test_pickled_statistics_keep_their_values():
    loaded, pixels = unpickled("statistics"), flows.IMAGES.reshape(-1, 3)
    assert type(loaded) is type(stored.OBJECTS["statistics"]()) and loaded.count == len(pixels)
    for name, oracle in {
        "mean": np.mean,
        "variance": np.var,
        "std": np.std,
        "min": np.min,
        "max": np.max,
    }.items():
        np.testing.assert_allclose(getattr(loaded, name), oracle(pixels, axis=0))
