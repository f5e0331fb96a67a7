"""What a process holds, as the operating system tells it."""

import os
import threading
import time
from pathlib import Path

import psutil


def children():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def segments():
    """The sizes of this process's shared mappings."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "memfd:keras_bigdata" in line]
    return [int(end, 16) - int(start, 16) for start, end in spans]


def holdings():
    process = psutil.Process()
    return {
        "processes": children(),
        "threads": {thread.ident for thread in threading.enumerate()},
        "descriptors": set(range(process.num_fds())),
        "segments": set(range(sum(segments()) // 4096)),
        "named segments": {name for name in os.listdir("/dev/shm") if "keras_bigdata" in name},
    }


def gained(before):
    return {kind: len(now - before[kind]) for kind, now in holdings().items() if now - before[kind]}


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
