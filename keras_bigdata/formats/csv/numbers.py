"""Numbers as spreadsheets write them, with a point or a comma for the decimal mark."""

import re
import unicodedata

#: What people and programs write for a value that they lack.
MISSING = frozenset({"na", "n/a", "n.a.", "null", "none", "-", "--", "?", ".", "<na>", "\u2013", "\u2014"})

_SPACES = " '\u2019\u00a0\u202f\u2009"


def _pattern(mark: str, group: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{2,3}})*[{group}{_SPACES}]\d{{3}}"
    digits = rf"(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+"
    return re.compile(
        rf"[-+\u2212]?(?:(?:{digits})(?:e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII
    )


# (1,2) is more likely a pair, and (1) a name.
_IN_BRACKETS = re.compile(r"\([\d., ]*\d[.,]\d\d+\)|\([\d,]+\.\d\)")
_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_PLAIN = {
    ".": str.maketrans("\u2212", "-", "," + _SPACES),
    ",": str.maketrans("\u2212,", "-.", "." + _SPACES),
}


def marks_of(cell: str) -> str:
    """The decimal marks under which `cell` is a number: "", ".", "," or both."""
    cell = _usual(cell)
    return "".join(mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(cell))


def plain(cell: str, mark: str) -> str:
    """`cell` as Python writes a number."""
    return _usual(cell).translate(_PLAIN[mark])


def _usual(cell: str) -> str:
    """Without full-width digits, and with the (2.5) or 2.5- of accounts as -2.5."""
    if not cell.isascii() and not any(unicodedata.category(sign) == "No" for sign in cell):
        cell = unicodedata.normalize("NFKC", cell)
    if _IN_BRACKETS.fullmatch(cell):
        return f"-{cell[1:-1]}"
    # 2- is more likely a grade.
    return f"-{cell[:-1]}" if cell.endswith("-") and not cell[:-1].isdigit() else cell


def is_missing(cell: str) -> bool:
    # Spreadsheets write their errors as #N/A, #DIV/0! and the like.
    return cell.lower() in MISSING or (cell.startswith("#") and cell.endswith(("!", "?", "/A")))
