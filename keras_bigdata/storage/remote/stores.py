"""One bucket or web server: its listings and its bytes, with retries, and with errors that name their cause."""

import errno
import random
import re
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from keras_bigdata.base.errors import DataError, require
from keras_bigdata.base.forks import Lock, after_fork
from keras_bigdata.storage.remote.http import RangeIgnored, Replaced, Status
from keras_bigdata.storage.remote.redaction import redacted, scrubbed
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

    @classmethod
    def shared(cls, origin: str, options: Mapping[str, Any]) -> "Store":
        """Files with the same bucket or host, and the same options, share one store."""
        key = origin, repr(sorted(options.items()))
        if (store := _stores.get(key)) is None:
            store = _stores[key] = cls(origin, options)
        return store

    def _after_fork(self) -> None:
        # The parent's client is dead here, and would try to close the parent's connections if it were dropped.
        self._inherited.append(self._system)
        self._system = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).shared, (self.origin, self.options)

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
        status = http_status(error)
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
        return status_from_info(self.system.info(path))

    def _entries(self, url: str, deep: bool) -> dict[str, Status | None]:
        self.system.invalidate_cache()
        path = self._path(url).rstrip("/")
        found = self.system.find(path, detail=True).values() if deep else self.system.ls(path, detail=True)
        inside = (each for each in found if each["name"].startswith(path + "/"))
        named = ((each["name"][len(path) :].strip("/"), each) for each in inside)
        return {name: status_from_info(each) for name, each in named if name}

    def _read(self, url: str, offset: int, view: memoryview, expected: Status | None) -> None:
        data = self.system.cat_file(self._path(url), start=offset, end=offset + view.nbytes)
        if len(data) != view.nbytes:
            if expected is not None and self._status(url).differs_from(expected):
                raise Replaced
            raise (
                RangeIgnored if len(data) > view.nbytes else ConnectionResetError("the answer was cut short")
            )
        view[:] = data


# Not the global generator, whose state belongs to the user's run.
_jitter = random.Random()
_stores: "weakref.WeakValueDictionary[tuple[str, str], Store]" = weakref.WeakValueDictionary()


def _file_system(origin: str, options: dict[str, Any]) -> Any:
    fsspec = require("fsspec", extra="remote", purpose="Reading from a URL")
    scheme = origin.partition("://")[0].rpartition("::")[2]
    if scheme in _PACKAGES and scheme not in fsspec.registry:
        require_package(_PACKAGES[scheme], origin)
    if scheme not in (*fsspec.available_protocols(), *fsspec.registry):
        raise DataError(
            f"fsspec knows no store for {scheme}:// URLs. Check the spelling of {redacted(origin)}."
        )
    return fsspec.core.url_to_fs(origin, **options)[0]


def require_package(name: str, origin: str) -> Any:
    extra = {"s3fs": "s3", "gcsfs": "gcs", "adlfs": "azure", "huggingface_hub": "hf"}.get(name, "remote")
    return require(name, extra=extra, purpose=f"Reading from {redacted(origin)}")


def status_from_info(info: Mapping[str, Any]) -> Status:
    fields = {name.lower(): value for name, value in info.items() if value}
    versions = ((name, str(fields[name]).strip('"')) for name in _VERSION_FIELDS if name in fields)
    return Status(info["type"] == "directory", int(info.get("size") or 0), next(versions, None))


def http_status(error: BaseException) -> int | None:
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
    return isinstance(error, FileNotFoundError) or http_status(error) in (404, 410)


def _missing(url: str) -> DataError:
    return DataError(
        f"{redacted(url)} does not exist. Check the URL, and that the file has not been deleted."
    )


def _replaced(url: str) -> DataError:
    return changed(redacted(url), "after it was opened: it was replaced")
