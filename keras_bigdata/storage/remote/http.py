"""Plain HTTP requests for a range of bytes, which cost a fifth of the CPU time of a cloud library's.

The headers of an answer are looked at before its body is read. So a server that ignores `Range`, or a file that
was replaced, costs no download.
"""

import re
from collections.abc import Mapping
from http.client import HTTPResponse
from typing import NamedTuple

from keras_bigdata.storage.remote.connections import request


class Status(NamedTuple):
    """What a store says of a name. The version is the name of a field, such as "etag", and its value."""

    is_folder: bool
    size: int = 0
    version: tuple[str, str] | None = None

    def differs_from(self, other: "Status") -> bool:
        comparable = self.version and other.version and self.version[0] == other.version[0]
        return self.size != other.size or bool(comparable and self.version != other.version)


class Refusal(OSError):
    """An answer that is not a success."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(f"HTTP {status} {reason}")
        self.status = status


class RangeIgnored(Exception):
    """The server sent other bytes than it was asked for."""


class Replaced(Exception):
    """The file is not the one that was opened."""


def status_of(url: str, headers: Mapping[str, str]) -> Status:
    with request("HEAD", url, headers) as answer:
        if answer.status == 200 and "content-length" in answer.headers:
            return _status(answer, int(answer.headers["content-length"]))
        if answer.status in (404, 429) or answer.status > 501:
            raise Refusal(answer.status, answer.reason)
    # A URL that is signed for GET is refused any other method.
    with request("GET", url, {**headers, "Range": "bytes=0-0"}) as answer:
        if answer.status == 416:
            return _status(answer, 0)
        if answer.status == 200 and _is_page(answer):
            return Status(True)
        return _status(answer, _range_of(answer)[1])


def read(
    url: str, headers: Mapping[str, str], offset: int, view: memoryview, expected: Status | None
) -> None:
    """Fill `view` from `offset` on, if the file is still as `expected`."""
    wanted = f"bytes={offset}-{offset + view.nbytes - 1}"
    with request("GET", url, {**headers, "Range": wanted}) as answer:
        start, size = _range_of(answer)
        if expected is not None and _status(answer, size).differs_from(expected):
            raise Replaced
        if start != offset or answer.length not in (None, view.nbytes):
            raise RangeIgnored
        if answer.status == 200 and size != view.nbytes:
            raise RangeIgnored
        while view.nbytes:
            if not (count := answer.readinto(view)):
                raise ConnectionResetError("the answer was cut short")
            view = view[count:]


def _range_of(answer: HTTPResponse) -> tuple[int, int]:
    """Where the body starts, and the size of the whole file."""
    if answer.status >= 300:
        raise Refusal(answer.status, answer.reason)
    if found := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", answer.headers.get("content-range", "")):
        return int(found[1]), int(found[2])
    if answer.status != 200 or answer.length is None:
        raise RangeIgnored
    return 0, answer.length


def _is_page(answer: HTTPResponse) -> bool:
    return answer.headers.get("content-type", "").startswith("text/html")


def _status(answer: HTTPResponse, size: int) -> Status:
    fields = (
        (name, answer.headers[name].strip('"'))
        for name in ("etag", "last-modified")
        if name in answer.headers
    )
    return Status(_is_page(answer), size, next(fields, None))
