"""Files in an S3 bucket."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from keras_bigdata.storage.remote import connections, http
from keras_bigdata.storage.remote.http import Status
from keras_bigdata.storage.remote.stores import Store, http_status

_SIGNED_S = 3600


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
                if http_status(error) not in (301, 400, 401, 403) and "CERTIFICATE_VERIFY" not in str(error):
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
