"""A folder served on loopback as S3 and as a web site, with delays and faults to order. The tests use it too.

Each folder in the root is a bucket. No signature is checked.

    python -m benchmarks.remote.server ROOT    # prints its port; GET /?counts gives the counters and clears them
"""

import json
import os
import sys
import threading
import time
from collections import Counter
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit

_SLICE_BYTES = 1 << 20
_CODES = {403: "AccessDenied", 404: "NoSuchKey", 416: "InvalidRange", 429: "SlowDown", 503: "SlowDown"}


class Server(ThreadingHTTPServer):
    """`faults` are dealt to the next requests: a status, a URL to go to, "drop", "stall", or "cut" (half a body)."""

    request_queue_size = 512

    def __init__(self, root, latency=0.0, rate=float("inf")):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.latency, self.rate = Path(root), latency, rate
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults, self.counts, self.lock = [], Counter(), threading.Lock()
        self.honours_range = self.gives_versions = True
        #: Given the method, the URL and the headers of a request, a fault for it or None.
        self.judge = lambda method, url, headers: None
        self.in_flight = self.most_in_flight = 0

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def answer(self):
        server, url = self.server, urlsplit(self.path)
        self.query, name = dict(parse_qsl(url.query, keep_blank_values=True)), unquote(url.path).strip("/")
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        if len(body) < size:
            raise ConnectionResetError
        with server.lock:
            if "counts" in self.query:
                counts, server.counts = server.counts, Counter()
                return self.text(200, json.dumps(counts))
            server.counts["LIST" if "list-type" in self.query else self.command] += 1
            self.fault = (
                server.faults.pop(0) if server.faults else server.judge(self.command, self.path, self.headers)
            )
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        time.sleep(1 if self.fault == "stall" else server.latency)
        with server.lock:
            server.in_flight -= 1
        if self.fault in ("drop", "stall"):
            self.close_connection = True
        elif str(self.fault).startswith("http"):
            self.text(302, "", Location=self.fault)
        elif isinstance(self.fault, int) or ".." in Path(name).parts:
            self.refuse(self.fault or 403)
        else:
            self.serve(server.root / name, body)

    do_GET = do_HEAD = do_PUT = do_DELETE = answer

    def serve(self, path, body):
        from_s3_client = "Signature" in self.headers.get("Authorization", "")
        if self.command == "PUT":
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(body)
            self.text(200, "", ETag=_etag(path.stat()))
        elif self.command == "DELETE":
            path.unlink(missing_ok=True)
            self.text(204, "")
        elif path.is_file():
            self.send_file(path)
        elif path.is_dir() and "list-type" in self.query:
            self.text(200, _listing(path, self.query))
        elif path.is_dir() and (path.parent == self.server.root or not from_s3_client):
            names = sorted(each.name + "/" * each.is_dir() for each in path.iterdir())
            links = "".join(f'<a href="{quote(each)}">{escape(each)}</a>' for each in names)
            self.text(
                200, f'<a href="../">up</a><a href="?C=N">sort</a>{links}', **{"Content-Type": "text/html"}
            )
        else:
            self.refuse(404)

    def send_file(self, path):
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            start, stop, code = 0, status.st_size, 200
            headers = {"ETag": _etag(status)} if self.server.gives_versions else {}
            if self.server.honours_range and (wanted := self.headers.get("Range")):
                first, last = wanted.removeprefix("bytes=").split("-")
                start, stop, code = int(first), min(int(last or stop) + 1, stop), 206
                if start >= stop:
                    return self.refuse(416)
                headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
            self.begin(code, stop - start, headers)
            if self.fault == "cut":
                stop, self.close_connection = (start + stop) // 2, True
            began = time.monotonic()
            for at in range(start, stop, _SLICE_BYTES) if self.command == "GET" else ():
                count = min(_SLICE_BYTES, stop - at)
                if (early := began + (at + count - start) / self.server.rate - time.monotonic()) > 0:
                    time.sleep(early)
                with self.server.lock:
                    self.server.counts["bytes"] += count
                self.connection.sendfile(file, at, count)

    def begin(self, code, size, headers):
        self.send_response_only(code)
        for name, value in {**headers, "Content-Length": size}.items():
            self.send_header(name, value)
        self.end_headers()

    def text(self, code, text, **headers):
        self.begin(code, len(text.encode()), headers)
        if self.command != "HEAD":
            self.wfile.write(text.encode())

    def refuse(self, code):
        name = _CODES.get(code, "InternalError")
        self.text(code, f"<Error><Code>{name}</Code><Message>{name}</Message></Error>")


def _etag(status):
    return f'"{status.st_size}-{status.st_mtime_ns}"'


def _listing(bucket, query):
    """ListObjectsV2, in one page."""
    prefix, items = query.get("prefix", ""), []
    folder = bucket / prefix.rpartition("/")[0]
    for path in sorted(folder.glob("*" if query.get("delimiter") else "**/*")):
        if not (key := path.relative_to(bucket).as_posix()).startswith(prefix):
            continue
        if path.is_file():
            facts = f"<Size>{path.stat().st_size}</Size><ETag>{_etag(path.stat())}</ETag>"
            items.append(f"<Contents><Key>{escape(key)}</Key>{facts}</Contents>")
        elif query.get("delimiter"):
            items.append(f"<CommonPrefixes><Prefix>{escape(key)}/</Prefix></CommonPrefixes>")
    return f"<ListBucketResult><KeyCount>{len(items)}</KeyCount>{''.join(items)}</ListBucketResult>"


if __name__ == "__main__":
    with Server(sys.argv[1], latency=0.03, rate=80e6) as running:
        print(running.server_port, flush=True)
        running.serve_forever()
