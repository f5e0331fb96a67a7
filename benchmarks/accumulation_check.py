"""Check on your own device that 2 x 16 trains as batch 32 does, and in how much memory.

    KERAS_BACKEND=torch python benchmarks/accumulation_check.py [--clip 16 112 112 3]

It uses the GPU if the backend finds one, and says so. It exits with status 1 if the weights differ.
"""

import argparse
import json
import os
import subprocess
import sys

import numpy as np

MICRO, STEPS = 2, 16
TOLERANCE = 1e-5
# TF32 rounds products to 10 bits, and differently for each batch size.
NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
RUNS = {"big": "batch 32", "ours": "2 x 16", "plain": "batch 2, no accumulation"}

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def video_model(clip):
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    stack = [keras.Input(clip), layers.Rescaling(1 / 127.5, -1)]
    for filters, strides in ((16, 1), (32, 2), (32, 2)):
        stack += [layers.Conv3D(filters, (1, 3, 3), strides, "same"), layers.GroupNormalization(4)]
        # ReLU's corner would turn a rounding error into another gradient.
        stack += [layers.Activation("silu")]
    return keras.Sequential([*stack, layers.GlobalAveragePooling3D(), layers.Dense(4, "softmax")])


def gpu_peak():
    """The GPU's name and the most bytes that tensors held on it, or None if training ran on the CPU."""
    import keras

    if keras.backend.backend() == "torch":
        import torch

        kind = keras.ops.zeros(1).device.type
        if kind == "mps":
            # MPS records no peak, but its allocator keeps what it has taken.
            return "Apple MPS", torch.mps.driver_allocated_memory()
        if kind != "cpu":
            return getattr(torch, kind).get_device_name(), getattr(torch, kind).max_memory_allocated()
    elif keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        for gpu in tf.config.list_physical_devices("GPU")[:1]:
            name = tf.config.experimental.get_device_details(gpu).get("device_name", gpu.name)
            return name, tf.config.experimental.get_memory_info("GPU:0")["peak"]
    else:
        import jax

        device = jax.local_devices()[0]
        if device.platform != "cpu":
            return device.device_kind, device.memory_stats()["peak_bytes_in_use"]
    return None


def peak_resident():
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def train(run, clip):
    import keras

    import keras_bigdata as kbd

    # Two full groups, then a short one that ends in a single clip.
    rows = 2 * MICRO * STEPS + 5
    rng = np.random.default_rng(0)
    clips, labels = rng.integers(0, 256, (rows, *clip), "uint8"), rng.integers(0, 4, rows)
    model, optimizer, callbacks = video_model(clip), keras.optimizers.SGD(0.02, momentum=0.9), []
    if run == "ours":
        optimizer, callbacks = kbd.GradientAccumulation(optimizer, STEPS), [kbd.callbacks.ExactAccumulation()]
    model.compile(optimizer, "sparse_categorical_crossentropy")
    before = peak_resident()
    batch_size = MICRO * STEPS if run == "big" else MICRO
    model.fit(clips, labels, batch_size=batch_size, shuffle=False, verbose=0, callbacks=callbacks)
    gpu = gpu_peak()
    return {
        "device": f"GPU ({gpu[0]}), peak of tensor memory" if gpu else "CPU, growth of peak resident memory",
        "bytes": gpu[1] if gpu else peak_resident() - before,
        "weights": np.concatenate([w.ravel() for w in model.get_weights()]).tolist(),
    }


def in_new_process(run, clip):
    """A peak cannot be reset everywhere, so each run has a process of its own."""
    command = [sys.executable, __file__, "--run", run, "--clip", *map(str, clip)]
    done = subprocess.run(command, env={**os.environ, **NO_TF32}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(
            f"{done.stderr}\nThe run '{RUNS[run]}' failed. If it ran out of memory, pass a smaller --clip."
        )
    return json.loads(done.stdout.splitlines()[-1])


def distance(one, other):
    """The largest difference between the weights of two runs; NaN if any weight is."""
    return float(np.abs(np.subtract(one["weights"], other["weights"])).max())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--clip", type=int, nargs=4, default=[8, 64, 64, 3], help="frames height width channels"
    )
    parser.add_argument("--run", choices=RUNS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    clip = tuple(arguments.clip)
    if arguments.run:
        print(json.dumps(train(arguments.run, clip)))
        return

    results = {run: in_new_process(run, clip) for run in RUNS}
    big = results["big"]
    print(f"{os.environ['KERAS_BACKEND']} on {big['device']}; clips of {clip}")
    differences = {}
    for run, result in results.items():
        differences[run] = distance(result, big)
        memory = f"{result['bytes'] / 2**20:8,.0f} MiB ({result['bytes'] / max(big['bytes'], 1):.2f}x)"
        print(f"{RUNS[run]:26}{memory}   weights differ by {differences[run]:.1e}")
    if not differences["ours"] <= TOLERANCE:
        sys.exit(f"FAILED: 2 x 16 is more than {TOLERANCE} from batch 32.")
    print(f"OK: 2 x 16 is within {TOLERANCE} of batch 32.")


if __name__ == "__main__":
    main()
