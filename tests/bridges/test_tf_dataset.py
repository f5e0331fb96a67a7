from itertools import islice

import h5py
import numpy as np
import pytest
import tensorflow as tf

import keras_bigdata as kbd
from tests.bridges.helpers import jitter, listed, numbered
from tests.training.engines.problem import EPOCHS, RATE, descend, flat, problem


@pytest.mark.parametrize(("drop", "size", "steps"), [(False, None, 6), (True, 4, 5)])
def test_each_iteration_gives_the_loaders_next_epoch_under_a_full_spec(tmp_path, drop, size, steps):
    options = {"augment": jitter, "drop_remainder": drop}
    with numbered(tmp_path, **options) as loader, numbered(tmp_path, **options) as twin:
        dataset = loader.to_tf()
        assert dataset.element_spec == (tf.TensorSpec((size, 3, 2)), tf.TensorSpec((size,), tf.int64))
        assert dataset.cardinality() == steps
        epochs = [listed(dataset) for _ in range(3)]
        assert epochs == [listed(twin) for _ in range(3)]
        assert epochs[0] != epochs[1]


def test_a_peek_costs_nothing_and_a_resumed_epoch_is_just_shorter(tmp_path):
    with numbered(tmp_path, batch_size=12) as first, numbered(tmp_path, batch_size=12) as second:
        expected = listed(second) + listed(second)
        assert listed(islice(first.to_tf(), 1)) == expected[:1]
        second.load_state_dict(first.state_dict())
        assert listed(first.to_tf()) == expected[:2]
        dataset = second.to_tf()
        assert listed(dataset) + listed(dataset) == expected[1:]


def test_later_stages_and_a_lone_x_keep_the_order_and_the_length():
    with kbd.Loader(np.arange(40), batch_size=2) as loader, loader.with_options() as twin:
        dataset = loader.to_tf().map(tf.negative).prefetch(3).repeat(2)
        assert dataset.cardinality() == 40
        assert [(-x).numpy().tolist() for x in dataset] == [x.tolist() for _ in range(2) for (x,) in twin]


def test_dicts_text_weights_and_padded_axes(tmp_path):
    with h5py.File(tmp_path / "uneven.h5", "w") as file:
        tokens = file.create_dataset("tokens", (6,), h5py.vlen_dtype("int32"))
        for row, length in enumerate([5, 5, 5, 5, 7, 2]):
            tokens[row] = np.arange(1, length + 1)
    x = {"wide": np.ones((6, 5)), "tokens": kbd.open_array(tmp_path / "uneven.h5")}
    weights = np.arange(6, dtype="float32")
    with kbd.Loader(
        x, np.array(list("abcdéf")), weights, batch_size=2, shuffle=False, pad_to="longest"
    ) as loader:
        dataset = loader.to_tf()
        *_, (inputs, text, weight) = dataset
    assert dataset.element_spec == (
        {"wide": tf.TensorSpec((None, 5), tf.float64), "tokens": tf.TensorSpec((None, None), tf.int32)},
        tf.TensorSpec((None,), tf.string),
        tf.TensorSpec((None,)),
    )
    assert inputs["tokens"].numpy().tolist() == [[1, 2, 3, 4, 5, 6, 7], [1, 2, 0, 0, 0, 0, 0]]
    assert [each.decode() for each in text.numpy()] == ["é", "f"]
    assert weight.numpy().tolist() == [4, 5]


def test_an_axis_that_a_transform_varies_is_left_open_or_is_a_clear_error(tmp_path):
    def narrow_at(row):
        return numbered(tmp_path, shuffle=False, transform=lambda x, y: (x[:, :1] if row in y else x, y))

    with narrow_at(22) as loader:
        assert [x.shape[1] for x, _ in loader.to_tf()] == [3, 3, 3, 3, 3, 1]
    with narrow_at(16) as loader, pytest.raises(tf.errors.OpError, match="Return one shape and dtype"):
        list(loader.to_tf())


def test_a_dtype_that_tensorflow_lacks_is_refused_at_once():
    with kbd.Loader(np.zeros(4, "i4,f4")) as loader, pytest.raises(TypeError, match="one field at a time"):
        loader.to_tf()


def test_tf_distribute_does_not_shard_a_shard_again(tmp_path):
    policy = tf.data.experimental.AutoShardPolicy
    with numbered(tmp_path) as loader:
        assert loader.to_tf().options().experimental_distribute.auto_shard_policy == policy.AUTO
        assert loader.shard(1, 2).to_tf().options().experimental_distribute.auto_shard_policy == policy.OFF


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_fit_gives_the_weights_of_plain_sgd_on_the_loaders_batches(tmp_path, library):
    keras = pytest.importorskip(library)
    x, y = problem()
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(RATE), "mse")
    with kbd.Loader(x, y, batch_size=8) as loader:
        model.fit(loader.to_tf(), epochs=EPOCHS, shuffle=False, verbose=0)
    np.testing.assert_allclose(flat(model.get_weights()), descend(batch_size=8), atol=1e-5)
