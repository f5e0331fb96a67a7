import argparse
import json
import os
import statistics
import warnings

from benchmarks.reading import contenders, fitting
from benchmarks.reading.cases import CASES
from benchmarks.reading.data import ROOT
from benchmarks.reading.measuring import in_child, rate, shuffle_quality

FIT_CASES = ("video", "npy", "pictures", "floats", "few")


def interleaved(case, runs, rounds):
    """Each run's median speed and largest RSS, with the runs taking turns."""
    results = {name: [] for name in runs}
    if not case.cold:
        case.data.warm()
    for _ in range(rounds):
        for name, run in runs.items():
            if case.cold:
                case.data.chill()
            results[name].append(in_child(*run))
    return {
        name: {"rate": statistics.median(r["rate"] for r in found), "rss": max(r["rss"] for r in found)}
        for name, found in results.items()
    }


def quality(case):
    loader = contenders.ours(case)
    return {"quality": shuffle_quality(loader, case.data.labels) if "window" in repr(loader) else None}


def measure(case, arguments):
    seconds = arguments.seconds
    if arguments.fit:
        runs = {
            name: (fitting.fit_rate, case, feed, seconds, arguments.step, arguments.torch_threads)
            for name, feed in fitting.feeds(case).items()
        }
        runs["loader alone"] = (rate, case, contenders.CONTENDERS["ours"], seconds)
    else:
        runs = {name: (rate, case, contenders.CONTENDERS[name], seconds) for name in ("ours", *case.peers)}
        runs["limit"] = (lambda: {"rate": contenders.limit(case, seconds / 2)},)
    if arguments.only:
        runs = {name: run for name, run in runs.items() if any(map(name.startswith, arguments.only))}
    return {"title": case.title, "runs": interleaved(case, runs, arguments.rounds), **in_child(quality, case)}


def report(result, case):
    runs = result["runs"]
    mixing = f" (shuffle quality {result['quality']:.2f})" if result["quality"] else ""
    print(f"{case.title}, memory={case.memory / 1e6:.0f}MB{mixing}")
    for name, run in runs.items():
        ratio = f"{runs['ours']['rate'] / run['rate']:8.2f}x" if "ours" in runs else ""
        rss = "" if name == "limit" else f"{run['rss']:7,.0f} MB"
        print(f"  {name:18}{run['rate']:14,.0f} /s{ratio}{rss}", flush=True)
    if {"ours", "loader alone", "step alone"} <= runs.keys():
        print(f"  {fitting.share(runs):.0%} of the slower of the loader alone and the step alone", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description="Samples a second, our speed over each other's, and peak RSS."
    )
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--fit", choices=fitting.BACKENDS, help="measure inside fit on this backend")
    parser.add_argument(
        "--step",
        choices=fitting.STEPS,
        default="free",
        help="in fit: a tiny model, wide dense layers, or a tiny model and a 20 ms sleep",
    )
    parser.add_argument("--torch-threads", type=int, help="in fit, call torch.set_num_threads with this")
    parser.add_argument("--only", nargs="+", help="the contenders whose names start so")
    parser.add_argument("--seconds", type=float, default=2, help="the length of each timed run")
    parser.add_argument("--rounds", type=int, default=3, help="how many runs each contender has")
    arguments = parser.parse_args()
    os.environ.update(KERAS_BACKEND=arguments.fit or "jax", TF_CPP_MIN_LOG_LEVEL="3")
    warnings.simplefilter("ignore")
    # Imported once here, and first used in the children.
    for module in ("keras", "torch", "tensorflow", "grain") if arguments.fit or not arguments.only else ():
        __import__(module)
    for name in arguments.cases or (FIT_CASES if arguments.fit else CASES):
        case = CASES[name]
        case.data.build()
        result = measure(case, arguments)
        report(result, case)
        where = f"{arguments.fit}-{arguments.step}" if arguments.fit else "alone"
        where += f"-{arguments.torch_threads}" if arguments.torch_threads else ""
        # The tables need every contender.
        if not arguments.only:
            (ROOT / f"result.{where}.{name}.json").write_text(json.dumps(result))


main()
