"""GradientAccumulation beside Keras's gradient_accumulation_steps: time for a step, extra state, and drift.

    KERAS_BACKEND=jax python benchmarks/accumulation.py [speed] [state] [drift]

For peak memory against batch 32, run accumulation_check.py.
"""

import argparse
import os
import time

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras
import numpy as np
from accumulation_check import MICRO, STEPS, gpu_peak, video_model
from keras import optimizers

import keras_bigdata as kbd


def mlp(width, depth, **options):
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(width, "tanh", **options) for _ in range(depth)]
    return keras.Sequential([keras.Input((width,)), *hidden, keras.layers.Dense(4)])


# Where the cost lies: in calling many small operations, in moving weights, and in the model itself.
MODELS = {
    "12 small layers": lambda: mlp(16, 12),
    "3 million weights": lambda: mlp(1024, 3),
    "video": lambda: video_model((2, 32, 32, 3)),
}


class Stopwatch(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.start = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self.seconds = time.perf_counter() - self.start


def speed(rounds=40, steps=STEPS):
    print(f"\nms a micro-batch in fit, Adam, {MICRO} x {STEPS}, medians of {rounds} paired groups")
    print(f"{'':20}{'built-in':>10}{'ours':>10}{'ratio':>8}  quartiles")
    for name, make in MODELS.items():
        builtin, ours = make(), make()
        builtin.compile(optimizers.Adam(gradient_accumulation_steps=STEPS), "mse")
        ours.compile(kbd.GradientAccumulation("adam", STEPS), "mse")
        rng = np.random.default_rng(0)
        x = rng.random((MICRO * steps, *ours.input_shape[1:]), "float32")
        y = rng.random((len(x), 4), "float32")
        runs = [(builtin, [], []), (ours, [kbd.callbacks.ExactAccumulation()], [])]
        for turn in range(1 + rounds):
            for model, callbacks, times in runs[:: -1 if turn % 2 else 1]:
                watch = Stopwatch()
                model.fit(x, y, batch_size=MICRO, shuffle=False, verbose=0, callbacks=[*callbacks, watch])
                times.append(1000 * watch.seconds / steps)
        theirs, mine = (np.array(times[1:]) for _, _, times in runs)
        # Ratios of neighbours cancel the drift of a shared machine.
        low, ratio, high = np.percentile(mine / theirs, [25, 50, 75])
        print(
            f"{name:20}{np.median(theirs):10.2f}{np.median(mine):10.2f}{ratio:8.2f}  {low:.2f} to {high:.2f}"
        )


def state():
    def size(variables):
        return sum(variable.numpy().nbytes for variable in variables)

    weights = MODELS["3 million weights"]().trainable_variables
    bare = optimizers.Adam()
    bare.build(weights)
    print("\nstate beyond Adam's own, in copies of the trainable weights")
    for name, optimizer in {
        "built-in": optimizers.Adam(gradient_accumulation_steps=STEPS),
        "ours": kbd.GradientAccumulation("adam", STEPS),
    }.items():
        optimizer.build(weights)
        print(f"{name:20}{(size(optimizer.variables) - size(bare.variables)) / size(weights):10.5f}")


DRIFT_CASES = {
    "plain": {},
    "learning-rate schedule": {"sgd": {"learning_rate": optimizers.schedules.ExponentialDecay(0.1, 4, 0.5)}},
    "use_ema": {"sgd": {"use_ema": True, "ema_momentum": 0.8}},
    "weight constraint": {"layer": {"kernel_constraint": keras.constraints.MaxNorm(0.5)}},
    "short last micro-batch": {"rows": 61},
    "epoch not a multiple of steps": {"rows": 56},
    "loss scaling, an overflow": {"overflow": True},
}


def trained_weights(kind, *, sgd=None, layer=None, rows=64, overflow=False):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(rows, 8)).astype("float32"), rng.normal(size=(rows, 4)).astype("float32")
    builtin = {"gradient_accumulation_steps": 4} if kind == "built-in" else {}
    optimizer = optimizers.SGD(**{"learning_rate": 0.1, "momentum": 0.9, **(sgd or {}), **builtin})
    if overflow:
        y[21], optimizer = np.inf, optimizers.LossScaleOptimizer(optimizer)
    callbacks = []
    if kind == "ours":
        optimizer, callbacks = kbd.GradientAccumulation(optimizer, 4), [kbd.callbacks.ExactAccumulation()]
    model = mlp(8, 1, **(layer or {}))
    model.compile(optimizer, "mse")
    batch_size = 16 if kind == "big" else 4
    model.fit(x, y, batch_size=batch_size, epochs=3, shuffle=False, verbose=0, callbacks=callbacks)
    return np.concatenate([w.ravel() for w in model.get_weights()])


def drift():
    print("\nlargest difference in a weight from batch 16, after 3 epochs of 4 x 4, SGD with momentum")
    print(f"{'':32}{'built-in':>10}{'ours':>10}")
    for name, case in DRIFT_CASES.items():
        big = trained_weights("big", **case)
        theirs, mine = (np.abs(trained_weights(kind, **case) - big).max() for kind in ("built-in", "ours"))
        print(f"{name:32}{theirs:10.1e}{mine:10.1e}")


def main():
    parts = {"speed": speed, "state": state, "drift": drift}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(parts)}")
    gpu = gpu_peak()
    device = f"GPU ({gpu[0]})" if gpu else f"CPU ({os.cpu_count()} cores)"
    print(f"Keras {keras.__version__}, {keras.backend.backend()}, on {device}")
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
