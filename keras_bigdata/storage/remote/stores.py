"""One bucket or web server: its listings and its bytes, with retries, and with errors that name their cause."""

import errno
import random
import re
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from html import unescape
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

from keras_bigdata.base.errors import DataError, require
from keras_bigdata.base.forks import Lock, after_fork
from keras_bigdata.storage.remote import connections, http
from keras_bigdata.storage.remote.http import RangeIgnored, Replaced, Status
from keras_bigdata.storage.remote.redaction import has_broken_login, is_web, origin_of, redacted, scrubbed
from keras_bigdata.storage.retries import ReadFault, retrying
from keras_bigdata.storage.source import changed

T = TypeVar("T")

PAUSES_S = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 6.4, 6.4)
#: No try begins later than this, and sooner where the host has never answered.
_PATIENCE_S, _FIRST_PATIENCE_S = 20.0, 4.0
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs",
             "abfss": "adlfs", "hf": "huggingface_hub", "http": "aiohttp", "https": "aiohttp"}  # fmt: skip
#: The fields in which the stores give a file's version, the most telling first.
_VERSION_FIELDS = ("generation", "etag", "blob_id", "sha", "mtime", "last_modified", "lastmodified")
_SIGNED_S = 3600
_LINK = re.compile(r"""<a\s[^>]*?href=(["'])(.*?)\1""", re.IGNORECASE)


class Store:
    """Reaches any store that fsspec knows. A file is known by its whole URL, secrets and all."""

    def __init__(self, origin: str, options: Mapping[str, Any]) -> None:
        self.origin, self.options = origin, options
        self._inherited: list[Any] = []
        self._system: Any = None
        self._lock = Lock()
        self._has_answered = False
        self._gave_up_at = -_PATIENCE_S
        after_fork(self)

    def _after_fork(self) -> None:
        # The parent's client is dead here, and would try to close the parent's connections if it were dropped.
        self._inherited.append(self._system)
        self._system = None

    def __reduce__(self) -> tuple[Any, ...]:
        return store_of, (self.origin, self.options)

    def _client_options(self) -> dict[str, Any]:
        return dict(self.options)

    def _new_system(self) -> Any:
        return _file_system(self.origin, self._client_options())

    @property
    def system(self) -> Any:
        """fsspec's file system."""
        with self._lock:
            if self._system is None:
                self._system = self._new_system()
            return self._system

    def _path(self, url: str) -> str:
        return self.system._strip_protocol(url.rpartition("::")[2])  # noqa: SLF001 - fsspec documents it

    # What callers use. Each gives its result or raises DataError.

    def status(self, url: str) -> Status | None:
        """None if there is no such file or folder."""
        return self._call(url, lambda: _unless_missing(lambda: self._status(url)))

    def entries(self, url: str, *, deep: bool = False) -> dict[str, Status | None]:
        """What a folder holds, by name from there; None where a listing gives only the name."""
        return self._call(url, lambda: _unless_missing(lambda: self._entries(url, deep)) or {})

    def read(self, url: str, offset: int, view: memoryview, expected: Status | None) -> None:
        """Fill `view`. The bytes count only once `confirm` has passed."""
        self._call(url, lambda: self._read(url, offset, view, expected))

    def confirm(self, url: str, expected: Status) -> None:
        """After some reads: raise if they may have come from another version of the file."""
        self.check(url, expected)

    def check(self, url: str, expected: Status) -> None:
        if (now := self.status(url)) is None:
            raise _missing(url)
        if now.differs_from(expected):
            raise _replaced(url)

    def download(self, url: str, path: str) -> None:
        self._call(url, lambda: self.system.get_file(self._path(url), path))

    def upload(self, path: str, url: str) -> None:
        self._call(url, lambda: self.system.put_file(path, self._path(url)), "written")

    def delete(self, url: str) -> None:
        self._call(url, lambda: _unless_missing(lambda: self.system.rm_file(self._path(url))), "deleted")

    def child(self, url: str, name: str) -> str:
        return f"{url if url.endswith('://') else url.rstrip('/') + '/'}{name}"

    def _call(self, url: str, action: Callable[[], T], verb: str = "read") -> T:
        """Run a request about `url`, again after each fault that may pass."""

        def attempt() -> T:
            try:
                result = action()
            except (DataError, ImportError):
                raise
            except Exception as error:
                fault = self._explained(url, error)
            else:
                self._has_answered, self._gave_up_at = True, -_PATIENCE_S
                return result
            # Raised out here, so that no traceback shows the first error, which may quote a signed URL.
            raise fault

        try:
            return retrying(redacted(url), attempt, pauses=self._pauses(time.monotonic()), verb=verb)
        except ReadFault:
            self._gave_up_at = time.monotonic()
            raise

    def _pauses(self, began: float) -> Iterator[float]:
        for pause in PAUSES_S:
            now = time.monotonic()
            # Once one request has waited in vain, those queued behind it must not each do the same.
            if began < self._gave_up_at + 1 or now + pause > began + (
                _PATIENCE_S if self._has_answered else _FIRST_PATIENCE_S
            ):
                return
            yield pause * (1 + _jitter.random()) / 2

    def _explained(self, url: str, error: Exception) -> Exception:
        """A DataError where trying again is of no use, and otherwise an OSError that `retrying` takes up."""
        status = _http_status(error)
        if isinstance(error, Replaced) or status == 416:
            return _replaced(url)
        if isinstance(error, RangeIgnored):
            return DataError(
                f"{redacted(url)} cannot be read in parts: its server ignores the Range header. Serve it from one "
                "that honours it, as object stores and nginx do, or download it and give its path."
            )
        text = scrubbed(f"{type(error).__name__}: {error}".removeprefix("Refusal: "), self.options)
        if _is_missing(error):
            return _missing(url)
        if (
            isinstance(error, PermissionError)
            or status in (401, 403)
            or re.search("Credential|Authenticat", text)
        ):
            return DataError(
                f"Access to {redacted(url)} was refused ({text}). Check your credentials, which storage_options= "
                "can give, and that they have not expired. For a public bucket, pass storage_options={'anon': True}."
            )
        if (
            isinstance(error, TypeError | ValueError | NotImplementedError)
            or "CERTIFICATE_VERIFY" in text
            or (status is not None and status < 500 and status not in (408, 429))
        ):
            return DataError(
                f"{redacted(url)} cannot be reached ({text}). Check the URL and storage_options."
            )
        self._has_answered |= status is not None
        return OSError(errno.EIO, text)

    # One try at each

    def _status(self, url: str) -> Status:
        self.system.invalidate_cache(path := self._path(url))
        return _status_of(self.system.info(path))

    def _entries(self, url: str, deep: bool) -> dict[str, Status | None]:
        self.system.invalidate_cache()
        path = self._path(url).rstrip("/")
        found = self.system.find(path, detail=True).values() if deep else self.system.ls(path, detail=True)
        inside = (each for each in found if each["name"].startswith(path + "/"))
        named = ((each["name"][len(path) :].strip("/"), each) for each in inside)
        return {name: _status_of(each) for name, each in named if name}

    def _read(self, url: str, offset: int, view: memoryview, expected: Status | None) -> None:
        data = self.system.cat_file(self._path(url), start=offset, end=offset + view.nbytes)
        if len(data) != view.nbytes:
            if expected is not None and self._status(url).differs_from(expected):
                raise Replaced
            raise (
                RangeIgnored if len(data) > view.nbytes else ConnectionResetError("the answer was cut short")
            )
        view[:] = data


class WebStore(Store):
    """A web server. As in pandas, an option that is spelt like a header is sent as one."""

    def __init__(self, origin: str, options: Mapping[str, Any]) -> None:
        super().__init__(origin, options)
        named = {name: value for name, value in options.items() if name[0].isupper() or "-" in name}
        self._headers = {**named, **options.get("headers", {})}
        self._others = {name: value for name, value in options.items() if name not in (*named, "headers")}

    def _client_options(self) -> dict[str, Any]:
        timeout = _package("aiohttp", self.origin).ClientTimeout(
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
        return _status_of({**info, "type": "directory"} if info.get("mimetype") == "text/html" else info)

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


class S3Store(Store):
    """s3fs signs a URL for each file, and plain HTTP fetches the ranges. If that is refused, s3fs does all."""

    def __init__(self, origin: str, options: Mapping[str, Any]) -> None:
        super().__init__(origin, options)
        self._signed: dict[str, tuple[str, float]] = {}
        self._is_direct = not (options.get("config_kwargs") or {}).get("proxies")

    def _client_options(self) -> dict[str, Any]:
        # With botocore's retries inside ours, a host that is down would take minutes to report.
        config = {"retries": {"total_max_attempts": 1}, "max_pool_connections": connections.CONNECTIONS}
        if not self.options.get("anon"):
            config["signature_version"] = "s3v4"
        return {**self.options, "config_kwargs": {**config, **(self.options.get("config_kwargs") or {})}}

    def _new_system(self) -> Any:
        system = super()._new_system()
        # The same goes for those of s3fs.
        system.retries = 1
        return system

    @contextmanager
    def _retrying_parts(self) -> Iterator[None]:
        """A whole file may take longer than our patience lasts, so s3fs tries each part again itself."""
        self.system.retries = type(self.system).retries
        try:
            yield
        finally:
            self.system.retries = 1

    def download(self, url: str, path: str) -> None:
        with self._retrying_parts():
            super().download(url, path)

    def upload(self, path: str, url: str) -> None:
        with self._retrying_parts():
            super().upload(path, url)

    def confirm(self, url: str, expected: Status) -> None:
        if not self._is_direct:
            self.check(url, expected)

    def _read(self, url: str, offset: int, view: memoryview, expected: Status | None) -> None:
        # Temporary credentials may run out before a signature does, so a refused one is made again once.
        for _ in range(2):
            signed = self._signed_url(url)
            if not self._is_direct:
                break
            try:
                return http.read(signed, {}, offset, view, expected)
            except Exception as error:
                if _http_status(error) not in (301, 400, 401, 403) and "CERTIFICATE_VERIFY" not in str(error):
                    raise
            self._signed.pop(url, None)
        # Another region, a requester who pays, a private certificate or a policy against signed URLs.
        super()._read(url, offset, view, expected)
        self._is_direct = False

    def _signed_url(self, url: str) -> str:
        signed, when = self._signed.get(url, ("", 0.0))
        if self._is_direct and time.time() > when + _SIGNED_S / 4:
            if len(self._signed) > 4096:
                self._signed.clear()
            signed = self.system.sign(self._path(url), expiration=_SIGNED_S)
            self._signed[url] = signed, time.time()
            parts = urlsplit(signed)
            if parts.scheme in getproxies() and not proxy_bypass(parts.netloc):
                self._is_direct = False
        return signed


# Not the global generator, whose state belongs to the user's run.
_jitter = random.Random()
_stores: "weakref.WeakValueDictionary[tuple[str, str], Store]" = weakref.WeakValueDictionary()


def store_of(url: str, options: Mapping[str, Any]) -> Store:
    """The store that holds `url`. Files with the same bucket or host, and the same options, share one."""
    if has_broken_login(url):
        raise DataError(
            "The password in a URL has a /, ? or # in it, so the URL is not shown here. Write those as %2F, %3F "
            "and %23, or give the login in storage_options=."
        )
    origin = origin_of(url)
    key = origin, repr(sorted(options.items()))
    if (store := _stores.get(key)) is None:
        kind = WebStore if is_web(url) else S3Store if url.startswith(("s3://", "s3a://")) else Store
        store = _stores[key] = kind(origin, options)
    return store


def _file_system(origin: str, options: dict[str, Any]) -> Any:
    fsspec = require("fsspec", extra="remote", purpose="Reading from a URL")
    scheme = origin.partition("://")[0].rpartition("::")[2]
    if scheme in _PACKAGES and scheme not in fsspec.registry:
        _package(_PACKAGES[scheme], origin)
    if scheme not in (*fsspec.available_protocols(), *fsspec.registry):
        raise DataError(
            f"fsspec knows no store for {scheme}:// URLs. Check the spelling of {redacted(origin)}."
        )
    return fsspec.core.url_to_fs(origin, **options)[0]


def _package(name: str, origin: str) -> Any:
    extra = {"s3fs": "s3", "gcsfs": "gcs", "adlfs": "azure", "huggingface_hub": "hf"}.get(name, "remote")
    return require(name, extra=extra, purpose=f"Reading from {redacted(origin)}")


def _status_of(info: Mapping[str, Any]) -> Status:
    fields = {name.lower(): value for name, value in info.items() if value}
    versions = ((name, str(fields[name]).strip('"')) for name in _VERSION_FIELDS if name in fields)
    return Status(info["type"] == "directory", int(info.get("size") or 0), next(versions, None))


def _http_status(error: BaseException) -> int | None:
    """As we, aiohttp, gcsfs, Azure, and botocore under s3fs give it."""
    for each in (error, error.__cause__):
        response = getattr(each, "response", None)
        given = [
            getattr(place, name, None)
            for place in (each, response)
            for name in ("status", "status_code", "code")
        ]
        if isinstance(response, dict):
            given.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        if found := [status for status in given if isinstance(status, int) and status >= 300]:
            return found[0]
    return None


def _unless_missing(action: Callable[[], T]) -> T | None:
    try:
        return action()
    except Exception as error:
        if not _is_missing(error):
            raise
        return None


def _is_missing(error: Exception) -> bool:
    return isinstance(error, FileNotFoundError) or _http_status(error) in (404, 410)


def _missing(url: str) -> DataError:
    return DataError(
        f"{redacted(url)} does not exist. Check the URL, and that the file has not been deleted."
    )


def _replaced(url: str) -> DataError:
    return changed(redacted(url), "after it was opened: it was replaced")
