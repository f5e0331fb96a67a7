"""How much memory is in use and allowed, leaving out the page cache, which the system can take back."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from keras_bigdata.base.arguments import format_bytes

_LIST_WORKERS_EVERY_S = 1.0


@dataclass(frozen=True)
class Usage:
    holder: str
    used: int
    limit: int

    def __str__(self) -> str:
        return f"{format_bytes(self.used)} of {format_bytes(self.limit)} are in use by {self.holder}"


class Family:
    """This process and its descendants, under a limit of the user's."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._process = psutil.Process()
        self._workers: list[psutil.Process] = []
        self._readings, self._listed = 0, 0.0

    def usage(self, *, exact: bool = False) -> Usage:
        """The quick reading counts pages that a forked worker shares with us twice; `exact` does not."""
        self._readings += 1
        # Listing scans every process of the machine. Workers mostly start in the first few steps.
        if (
            exact
            or self._readings.bit_count() == 1
            or time.monotonic() - self._listed > _LIST_WORKERS_EVERY_S
        ):
            self._workers, self._listed = self._process.children(recursive=True), time.monotonic()
        used = _held(self._process, exact, shared=True)
        for worker in self._workers:
            with suppress(psutil.Error):
                used += _held(worker, exact, shared=False)
        return Usage("this process and its workers", used, self._limit)


def _held(process: psutil.Process, exact: bool, *, shared: bool) -> int:
    """Resident memory without mapped files. Shared memory is counted in the parent, which maps all of it."""
    try:
        status = _numbers(Path(f"/proc/{process.pid}/status"))
        private = status["RssAnon"]
    except (OSError, KeyError):
        info = process.memory_info()
        return int(getattr(info, "private", info.rss - getattr(info, "shared", 0)))
    if exact:
        with suppress(OSError, KeyError):
            private = _numbers(Path(f"/proc/{process.pid}/smaps_rollup"))["Pss_Anon"]
    return 1024 * (private + (status.get("RssShmem", 0) if shared else 0))


class Machine:
    """The machine's RAM. Every program on it counts, since any of them can use it up."""

    def usage(self, *, exact: bool = False) -> Usage:
        memory = psutil.virtual_memory()
        return Usage("the programs on this machine", memory.total - memory.available, memory.total)


@dataclass(frozen=True)
class ControlGroup:
    """A Linux control group with a memory limit."""

    current: Path
    limit: int

    def usage(self, *, exact: bool = False) -> Usage:
        stat = _numbers(self.current.with_name("memory.stat"))
        names = ("active_file", "inactive_file", "slab_reclaimable")
        # Version 1 counts the groups below this one only under the prefix.
        cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in names)
        return Usage("this container", int(self.current.read_text()) - cache, self.limit)


def containers(root: Path = Path("/")) -> Iterator[ControlGroup]:
    """The control groups that limit this process: its own, and those above it."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers:
            mount, limit_name, current_name = root / "sys/fs/cgroup", "memory.max", "memory.current"
        elif "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup/memory"
            limit_name, current_name = "memory.limit_in_bytes", "memory.usage_in_bytes"
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (mount / group for group in (own, *own.parents)):
            try:
                found = ControlGroup(folder / current_name, int((folder / limit_name).read_text()))
                found.usage()
            except (OSError, ValueError):
                continue
            if found.limit < psutil.virtual_memory().total:
                yield found


def free_memory() -> int:
    """The bytes that the page cache could grow to without pushing out any program's memory."""
    holders: list[Machine | ControlGroup] = [Machine(), *containers()]
    usages = [holder.usage() for holder in holders]
    return min(usage.limit - usage.used for usage in usages)


def _numbers(path: Path) -> dict[str, int]:
    """The lines of a kernel file that are a name and a number."""
    lines = (line.split() for line in path.read_text(errors="replace").splitlines())
    return {words[0].rstrip(":"): int(words[1]) for words in lines if len(words) > 1 and words[1].isdecimal()}
