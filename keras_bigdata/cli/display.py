"""Drawing reports with rich, which is imported only when one is drawn."""

from collections.abc import Iterable, Sequence
from typing import Any


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class Display:
    """Everything is printed as plain text, since names from a file may look like markup."""

    def __init__(self) -> None:
        from rich.console import Console

        self._console = Console(markup=False, emoji=False, highlight=False)
        if not self._console.is_terminal:
            self._console.width = max(self._console.width, 200)

    def line(self, text: str = "", style: str | None = None) -> None:
        # Never folded, so that a path or a line of Python can be copied whole.
        self._console.print(printable(text), style=style, soft_wrap=True)

    def heading(self, dataset: dict[str, Any]) -> None:
        about = (
            f" ({dataset['format']}, {counted(len(dataset['files']), 'file')})" if dataset["format"] else ""
        )
        self.line(f"{dataset['name']}{about}", "bold")

    def notes(self, errors: Iterable[str | None], warnings: Iterable[str] = ()) -> None:
        for error in filter(None, errors):
            self.line(f"  error: {error}", "red")
        for warning in warnings:
            self.line(f"  warning: {warning}", "yellow")

    def table(self, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        from rich import box
        from rich.table import Table

        table = Table(box=box.SIMPLE_HEAD, header_style="dim")
        for column in columns:
            table.add_column(column, overflow="fold")
        for row in rows:
            table.add_row(*map(printable, row))
        if table.row_count:
            self._console.print(table)


def printable(text: str) -> str:
    """Without control characters, through which a file could drive the terminal."""
    return "".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in text)
