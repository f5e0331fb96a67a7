"""What a GPU would show, seen on a CPU: the memory that stays in use, and counters kept on the host."""

import gc

import keras
import numpy as np
import pytest

import keras_bigdata as kbd
from tests.training.accumulation.helpers import (
    BACKEND,
    MICRO,
    accumulating,
    big_batch,
    data,
    dense,
    distance,
    hand_step,
    network,
    train,
    updates,
)

pytestmark = [pytest.mark.keras]
on_jax = pytest.mark.skipif(BACKEND != "jax", reason="only JAX replaces arrays instead of writing into them")
WIDTH = 61
# Nine steps an epoch, so that each ends with an open group.
X = np.zeros((18, WIDTH), "float32")


class Copies(keras.callbacks.Callback):
    """The most arrays of the kernel's shape that were alive at any hook."""

    def __init__(self):
        super().__init__()
        gc.collect()
        self.most = 0

    def look(self, *_, **__):
        import jax

        alive = {a.unsafe_buffer_pointer() for a in jax.live_arrays() if a.shape == (WIDTH, WIDTH)}
        self.most = max(self.most, len(alive))

    on_train_batch_begin = on_test_batch_begin = on_epoch_end = on_train_end = look


def square(optimizer, **options):
    model = keras.Sequential([keras.Input((WIDTH,)), dense(WIDTH)])
    model.compile(optimizer, "mse", **options)
    return model


@on_jax
@pytest.mark.fit
@pytest.mark.parametrize("case", ["arrays", "arrays and the wrapper alone", "a sequence and all callbacks"])
def test_closing_an_open_group_keeps_one_training_state(case, tmp_path):
    callbacks = [] if "alone" in case else [kbd.callbacks.ExactAccumulation()]
    source = {"x": X, "y": X, "batch_size": 2, "validation_data": (X, X)}
    if "sequence" in case:
        source = {name: kbd.ArraySequence(X, X, batch_size=2) for name in ("x", "validation_data")}
        callbacks += [kbd.callbacks.Checkpoint(tmp_path, source["x"], every=2), kbd.callbacks.MemoryGuard()]
    copies, model = Copies(), square(accumulating(keras.optimizers.Adam()))
    model.fit(**source, epochs=3, callbacks=[*callbacks, copies], verbose=0)
    # The weights, Adam's two moments and the sums.
    assert copies.most == 4
    assert updates(model.optimizer) == (7 if "alone" in case else 9)


@on_jax
@pytest.mark.fit
def test_a_sequence_keeps_no_state_of_an_earlier_step(tmp_path):
    # Uncompiled steps leave their inputs whole, so any reference to those shows.
    copies, model = Copies(), square("adam", jit_compile=False)
    sequence = kbd.ArraySequence(X[:6], X[:6], batch_size=2)
    checkpoint = kbd.callbacks.Checkpoint(tmp_path, sequence, every=2)
    model.fit(sequence, epochs=2, callbacks=[checkpoint, copies], verbose=0)
    assert copies.most == 3


@on_jax
def test_a_flush_outside_fit_leaves_the_callers_arrays_usable():
    model, optimizer = network(), accumulating()
    hand_step(model, optimizer, *data(MICRO))
    held, before = model.weights[0].value, model.weights[0].numpy()
    optimizer.flush()
    np.testing.assert_array_equal(held, before)
    assert not np.array_equal(model.weights[0].numpy(), before)


@pytest.mark.skipif(BACKEND != "torch", reason="only torch keeps the counters on the host")
def test_model_parallel_closes_groups_though_it_copies_host_tensors(tmp_path, monkeypatch):
    import torch
    import torch.distributed as dist
    from keras.src.backend.torch.ops import core

    optimizer, promote = accumulating(), core._promote_tensor_args
    plain = (torch.Tensor, torch.nn.Parameter)
    counters = {"window_count", "window_weight", "window_unit", "window_reached"}

    def as_on_a_gpu(args, kwargs, sharded):
        on_host = {v.value.data_ptr() for v in optimizer.variables if v.name in counters}
        moved = keras.tree.map_structure(
            lambda v: v.clone() if type(v) in plain and v.data_ptr() in on_host else v, (args, kwargs)
        )
        return promote(*moved, sharded)

    expected = big_batch(48)
    monkeypatch.setattr(core, "_promote_tensor_args", as_on_a_gpu)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/ranks", rank=0, world_size=1)
    try:
        mesh = keras.distribution.DeviceMesh((1, 1), ["batch", "model"], keras.distribution.list_devices())
        layouts = keras.distribution.LayoutMap(mesh)
        layouts[".*kernel"] = (None, "model")
        with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
            model = train(optimizer, MICRO)
            assert counters <= {v.name for v in optimizer.variables}
            assert (updates(optimizer), optimizer.pending) == (6, 0)
            assert distance(model, expected) < 1e-5
    finally:
        dist.destroy_process_group()
