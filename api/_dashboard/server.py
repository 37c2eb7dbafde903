"""The dashboard's HTTP server. It only reads, only on loopback, and only for whoever has its secret."""

from __future__ import annotations

import contextlib
import errno
import hmac
import os
import re
import secrets
import socket
import socketserver
import sys
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

from farhand.protos import errors

MAX_CONNECTIONS = 64
_LOOPBACK = "127.0.0.1"
# A site that points its own name at loopback still sends that name. Any port will do, since a tunnel changes it.
_HOSTS = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_OWN_FILES = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("words", "charts", "page")},
}


def _files(secret: str) -> dict[str, tuple[bytes, str]]:
    """By path, with their types. No path from a request ever reaches the disk."""
    try:
        from xstatic.pkg import d3
    except ImportError:
        raise errors.FailedPreconditionError("the dashboard draws with D3. Run: pip install XStatic-D3") from None
    folder = resources.files(__package__)
    files = {
        path: (folder.joinpath(name).read_bytes().replace(b"{token}", secret.encode()), kind)
        for path, (name, kind) in _OWN_FILES.items()
    }
    return files | {"/d3.js": (Path(d3.BASE_DIR, "d3.js").read_bytes(), "text/javascript")}


class Server(socketserver.ThreadingTCPServer):
    """It serves from the moment that it is made."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, look: Callable[[], bytes], port: int) -> None:
        """`look` gives the present state, as JSON."""
        self.look, self.secret = look, secrets.token_urlsafe(32)
        self.files = _files(self.secret)
        self._connections: dict[Any, None] = {}  # Oldest first.
        try:
            super().__init__((_LOOPBACK, port), _Handler)
        except OSError as error:
            kind = errors.AlreadyExistsError if error.errno == errno.EADDRINUSE else errors.InvalidArgumentError
            problem = f"cannot serve the dashboard on {_LOOPBACK}:{port}: {os.strerror(error.errno or 0)}"
            raise kind(f"{problem}. Choose another port, or 0 for any") from None
        self.port = self.server_address[1]
        self.url = f"http://{_LOOPBACK}:{self.port}/?token={self.secret}"
        self._thread = threading.Thread(target=self.serve_forever, name="farhand-dashboard", daemon=True)
        self._thread.start()

    def close(self) -> None:
        _hang_up(self.socket)  # On Linux this wakes the thread.
        self.shutdown()
        self.server_close()
        self._thread.join()
        for connection in self._connections.copy():
            _hang_up(connection)

    def process_request(self, request: Any, client_address: Any) -> None:
        """The oldest give way, so that connections which say nothing can neither pile up nor shut the user out."""
        self._connections[request] = None
        for connection in list(self._connections.copy())[:-MAX_CONNECTIONS]:
            _hang_up(connection)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        self._connections.pop(request, None)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # A browser may hang up at any time.
            super().handle_error(request, client_address)


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    timeout = 30
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        hosts, given = self.headers.get_all("Host", []), parse_qs(query).get("token", [""])[0]
        if len(hosts) != 1 or not _HOSTS.fullmatch(hosts[0].strip()):
            self.send_error(HTTPStatus.FORBIDDEN, explain="Open the dashboard as 127.0.0.1 or localhost")
        elif not hmac.compare_digest(given.encode(), self.server.secret.encode()):
            self.send_error(HTTPStatus.FORBIDDEN, explain="Open the whole URL that farhand gave, with its token")
        elif self.command not in ("GET", "HEAD"):
            self.send_error(HTTPStatus.METHOD_NOT_ALLOWED, explain="The dashboard is read-only")
        elif path == "/state":
            self._reply(HTTPStatus.OK, self.server.look(), "application/json")
        elif path in self.server.files:
            self._reply(HTTPStatus.OK, *self.server.files[path])
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = do_GET

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        """It repeats nothing of the request."""
        self.close_connection = True
        self._reply(code, f"{explain or HTTPStatus(code).phrase}.\n".encode(), "text/plain")

    def log_message(self, format: str, *args: Any) -> None:
        """A request's line holds the secret."""

    def _reply(self, code: int, body: bytes, kind: str) -> None:
        self.send_response_only(code)
        own = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body)), "Allow": "GET, HEAD"}
        for name, value in (_HEADERS | own | ({"Connection": "close"} if self.close_connection else {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
