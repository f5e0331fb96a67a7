"""Files on a web server, and folders from its index pages."""

import re
from collections.abc import Mapping
from html import unescape
from typing import Any
from urllib.parse import quote, unquote, urljoin

from keras_bigdata.storage.remote import connections, http
from keras_bigdata.storage.remote.http import RangeIgnored, Status
from keras_bigdata.storage.remote.stores import Store, require_package, status_from_info

_LINK = re.compile(r"""<a\s[^>]*?href=(["'])(.*?)\1""", re.IGNORECASE)


class WebStore(Store):
    """A web server. As in pandas, an option that is spelt like a header is sent as one."""

    def __init__(self, origin: str, options: Mapping[str, Any]) -> None:
        super().__init__(origin, options)
        named = {name: value for name, value in options.items() if name[0].isupper() or "-" in name}
        self._headers = {**named, **options.get("headers", {})}
        self._others = {name: value for name, value in options.items() if name not in (*named, "headers")}

    def _client_options(self) -> dict[str, Any]:
        timeout = require_package("aiohttp", self.origin).ClientTimeout(
            sock_connect=connections.CONNECT_S, sock_read=connections.SILENCE_S
        )
        client = {"timeout": timeout, **self._others.get("client_kwargs", {})}
        return {**self._others, "client_kwargs": client, "headers": self._headers}

    def child(self, url: str, name: str) -> str:
        base, mark, query = url.partition("?")
        return super().child(base, quote(name)) + mark + query

    def confirm(self, url: str, expected: Status) -> None:
        if self._others:
            self.check(url, expected)

    def _status(self, url: str) -> Status:
        if not self._others:
            return http.status_of(url, self._headers)
        try:
            info = self.system.info(url)
        except FileNotFoundError as error:
            # fsspec says this of any failure.
            raise error.__cause__ or error from None
        if info.get("size") is None and info.get("mimetype") != "text/html":
            raise RangeIgnored
        return status_from_info(
            {**info, "type": "directory"} if info.get("mimetype") == "text/html" else info
        )

    def _entries(self, url: str, deep: bool) -> dict[str, Status | None]:
        """The links of the folder's index page."""
        page, found = self.child(url, ""), dict[str, Status | None]()
        base = page.partition("?")[0]
        # fsspec's own listing finds nothing where the page's URL has a query, such as a token.
        for _, target in _LINK.findall(self.system.cat_file(page).decode(errors="replace")):
            link = urljoin(base, unescape(target))
            name = unquote(link.removeprefix(base))
            if not link.startswith(base) or not re.fullmatch(r"[^/?#.][^/?]*/?", name):
                continue
            if not name.endswith("/"):
                found[name] = None
            elif deep:
                found |= {name + inner: None for inner in self._entries(self.child(url, name[:-1]), True)}
            else:
                found[name[:-1]] = Status(True)
        return found

    def _read(self, url: str, offset: int, view: memoryview, expected: Status | None) -> None:
        # Options for aiohttp, such as a proxy or a certificate, need aiohttp.
        if self._others:
            super()._read(url, offset, view, expected)
        else:
            http.read(url, self._headers, offset, view, expected)
