"""HTTP connections that are kept open between requests.

They are the standard library's, whose answers read straight into a buffer. Other clients copy each byte twice more.
"""

import atexit
import functools
import ssl
import time
from base64 import b64encode
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from string import punctuation
from threading import BoundedSemaphore
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from keras_bigdata.base.forks import after_fork

CONNECT_S, SILENCE_S = 5.0, 10.0
#: A router may drop an idle connection without a word, and the next request on it would wait out the silence.
_IDLE_S = 30.0
#: The most requests that a process has in flight.
CONNECTIONS = 64
_REDIRECTS, _MOST_REDIRECTS = (301, 302, 303, 307, 308), 10


class _Pool:
    def __init__(self) -> None:
        #: By scheme and host, each with the time of its last use.
        self._idle: defaultdict[tuple[str, str], deque[tuple[HTTPConnection, float]]] = defaultdict(deque)
        self._after_fork()
        after_fork(self)
        atexit.register(self.close)

    def _after_fork(self) -> None:
        # A connection that two processes read from would give each the other's bytes.
        self.close()
        self._slots = BoundedSemaphore(CONNECTIONS)

    def close(self) -> None:
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    idle.pop()[0].close()

    def _take(self, scheme: str, host: str) -> HTTPConnection:
        try:
            connection, used = self._idle[scheme, host].pop()
        except IndexError:
            return HTTPSConnection(host, context=_tls()) if scheme == "https" else HTTPConnection(host)
        if time.monotonic() > used + _IDLE_S:
            connection.close()
        return connection

    @contextmanager
    def exchange(self, method: str, url: SplitResult, headers: Mapping[str, str]) -> Iterator[HTTPResponse]:
        login, _, host = url.netloc.rpartition("@")
        if login:
            name, _, password = map(unquote, login.partition(":"))
            headers = {
                "Authorization": f"Basic {b64encode(f'{name}:{password}'.encode()).decode()}",
                **headers,
            }
        target = quote(f"{url.path or '/'}?{url.query}".removesuffix("?"), punctuation)
        with self._slots:
            connection, is_clean = self._take(url.scheme, host), False
            try:
                with _ask(connection, method, target, headers) as answer:
                    yield answer
                    is_clean = answer.length == 0
            finally:
                if is_clean:
                    self._idle[url.scheme, host].append((connection, time.monotonic()))
                else:
                    connection.close()


def _ask(connection: HTTPConnection, method: str, target: str, headers: Mapping[str, str]) -> HTTPResponse:
    if connection.sock is not None:
        # A server may close a connection that lies idle, which shows only now.
        with suppress(ConnectionError, ssl.SSLError):
            connection.sock.settimeout(SILENCE_S)
            connection.request(method, target, headers=headers)
            return connection.getresponse()
        connection.close()
    connection.timeout = CONNECT_S
    connection.connect()
    connection.sock.settimeout(SILENCE_S)
    connection.request(method, target, headers=headers)
    return connection.getresponse()


_tls = functools.cache(ssl.create_default_context)
_pool = _Pool()


@contextmanager
def request(method: str, url: str, headers: Mapping[str, str]) -> Iterator[HTTPResponse]:
    """The answer, after any redirects, with its body still to be read."""
    for left in reversed(range(_MOST_REDIRECTS)):
        parts = urlsplit(url)
        with _pool.exchange(method, parts, {"User-Agent": "keras_bigdata", **headers}) as answer:
            if not (left and answer.status in _REDIRECTS and (place := answer.getheader("location"))):
                yield answer
                return
        url = urljoin(url, place)
        # The user's headers may be secrets, meant for the first host alone.
        if urlsplit(url)[:2] != parts[:2]:
            headers = {name: value for name, value in headers.items() if name == "Range"}
