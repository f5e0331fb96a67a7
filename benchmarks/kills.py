"""SIGKILL a training script at random moments, and check that it still ends bit for bit as it should.

python benchmarks/kills.py --kills 100 --backend jax
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from itertools import cycle, pairwise
from pathlib import Path

DATA = ["sequence", "flow", "subclass", "unseeded flow"]
EPOCHS = 8


@contextmanager
def launcher(backend, scratch):
    """Gives a function that starts the script in a process of its own, and returns its exit status."""
    root = Path(__file__).resolve().parents[1]
    environment = {
        **os.environ,
        "KERAS_BACKEND": backend,
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(root)])),
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "JAX_COMPILATION_CACHE_DIR": str(Path(scratch, "compiled")),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
    }
    command = [sys.executable, root / "benchmarks" / "kills_job.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as server:
        if not server.stdout.readline():
            raise RuntimeError("kills_job.py did not start; its error is above.")

        def start(folder, **job):
            folder.mkdir(exist_ok=True)
            (folder / "steps.log").write_text("")
            print(json.dumps({"folder": str(folder), **job}), file=server.stdin, flush=True)
            return int(server.stdout.readline())

        yield start


def result(folder):
    return json.loads((folder / "result.json").read_text())


def steps(folder):
    """(epoch, batch, time) of each step that the last start began."""
    lines = map(str.split, (folder / "steps.log").read_text().splitlines())
    return [(int(epoch), int(batch), float(moment)) for epoch, batch, moment in lines]


def draw_script(rng, data):
    return {
        "data": data,
        "steps_to": rng.choice([None, "fit"] if "flow" in data else [None, "fit", "sequence"]),
        "bare": rng.random() < 0.25,
        "fits": rng.choice([1, 2]),
        "normalize": rng.choice([False, True]),
    }


def kill_at_random(start, folder, job, rng, step_s, *, most):
    """Start `job` until it ends, with at most `most` kills. Gives its status, the kills, and those in a write."""
    kills = torn = 0
    while True:
        # Counting steps first keeps the kills from all landing in the seconds that compiling takes.
        moment, longest = (["count", rng.randint(1, 16)], 3 * step_s + 0.02)
        if rng.random() < 0.1:
            moment, longest = ["start"], 1.0
        kill = {"moment": moment, "delay": rng.uniform(0, longest)} if kills < most else {}
        if (status := start(folder, **job, **kill)) != -signal.SIGKILL:
            return status, kills, torn
        kills += 1
        torn += any(folder.glob("run*/.*.partial"))


def step_seconds(folder):
    return statistics.median(b[2] - a[2] for a, b in pairwise(steps(folder)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--backend", default="jax", choices=["jax", "tensorflow", "torch"])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    kills = torn = runs = identical = 0
    with tempfile.TemporaryDirectory() as scratch, launcher(options.backend, scratch) as start:
        for data in cycle(DATA):
            if kills >= options.kills:
                break
            script = {"epochs": EPOCHS, **draw_script(rng, data)}
            reference, folder = Path(scratch, f"reference-{runs}"), Path(scratch, f"run-{runs}")
            if start(reference, **script):
                sys.exit("The run with no kills failed.")
            job = {"every": rng.choice([1, 1, 2, 5, "epoch", "20ms"]), **script}
            status, killed, cut = kill_at_random(
                start, folder, job, rng, step_seconds(reference), most=options.kills - kills
            )
            kills, torn = kills + killed, torn + cut
            runs += 1
            same = status == 0 and result(folder) == result(reference)
            identical += same
            print(
                f"run {runs}: {job}, {kills} kills so far, {'identical' if same else 'DIFFERENT'}", flush=True
            )
    print(
        f"{options.backend}: {kills} kills ({torn} left a half-written file); {identical} of {runs} runs identical"
    )
    sys.exit(identical != runs)


if __name__ == "__main__":
    main()
