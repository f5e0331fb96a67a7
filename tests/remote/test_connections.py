"""Redirects, TLS, and connections that the server has closed."""

import ssl
import subprocess
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import keras_bigdata as kbd
from benchmarks.remote.server import Server
from keras_bigdata.storage.remote import connections, stores
from tests.remote.data import rows_of

X = rows_of(64, 64)


@contextmanager
def serving(root, tls=None):
    with Server(root) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def test_a_redirect_is_followed_and_takes_no_secret_to_another_host(web, server):
    np.save(web.folder / "caf\u00e9 1.npy", X)
    with serving(server.root) as other:
        server.judge = lambda method, url, headers: other.url + url if headers["X-Api-Key"] == "hush" else 401
        other.judge = lambda method, url, headers: 400 if "hush" in str(headers) else None
        url = f"{web.url.replace('//', '//me:hush@')}/caf\u00e9 1.npy"
        np.testing.assert_array_equal(
            kbd.open_array(url, storage_options={"X-Api-Key": "hush"})[[9, 2]], X[[9, 2]]
        )


def test_endless_redirects_are_an_error(web, server):
    server.judge = lambda method, url, headers: server.url + url
    with pytest.raises(kbd.DataError, match=r"x\.npy .*302"):
        kbd.open_array(f"{web.url}/x.npy")


def test_a_connection_that_was_closed_while_idle_costs_no_retry(web, server, monkeypatch):
    np.save(web.folder / "x.npy", X)
    array = kbd.open_array(f"{web.url}/x.npy")
    monkeypatch.setattr(stores, "PAUSES_S", ())
    server.faults.append("drop")
    np.testing.assert_array_equal(array[:], X)
    assert not server.faults


def test_https_is_read_only_from_a_server_with_a_trusted_certificate(web, server, tmp_path, monkeypatch):
    np.save(web.folder / "x.npy", X)
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=tests "
        "-addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    monkeypatch.setattr(connections, "_tls", ssl.create_default_context)
    with serving(server.root, tls) as secure:
        url = f"{secure.url.replace('http', 'https')}/bucket/x.npy"
        with pytest.raises(kbd.DataError, match="CERTIFICATE_VERIFY_FAILED"):
            kbd.open_array(url)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        np.testing.assert_array_equal(kbd.open_array(url)[:], X)
