"""The progress bar of long passes over the data."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

_REDRAW_S = 0.1


@contextmanager
def progress(title: str, total: int, *, done: int = 0, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Give a function that counts rows towards `total`. The bar is on stderr; a log gets one line."""
    if not show:
        yield lambda rows: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    # In a notebook, rich can draw only through ipywidgets, and warns without it.
    console = Console(stderr=True, force_jupyter=None if find_spec("ipywidgets") else False)
    # A title may be a key or a path, whose braces and brackets are no markup.
    name = TextColumn("{task.description}", markup=False)
    columns = (name, BarColumn(), MofNCompleteColumn(), "{task.percentage:3.0f}%")
    bar = Progress(
        *columns,
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task, drawn = bar.add_task(title, total=total, completed=done), time.monotonic()

    def advance(rows: int) -> None:
        nonlocal drawn
        bar.advance(task, rows)
        if time.monotonic() - drawn > _REDRAW_S:
            bar.refresh()
            drawn = time.monotonic()

    with bar:
        yield advance
