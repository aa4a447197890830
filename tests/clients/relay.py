"""Watches a client from outside: what it sends to the server, and whether it tries to reach anything else."""

import http.client
import json
import sys
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Exchange:
    path: str
    body: dict
    status: int
    is_streamed: bool
    ignored: str | None


class Handler(BaseHTTPRequestHandler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with closing(http.client.HTTPConnection(self.server.target)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            is_streamed = response.getheader("Content-Type", "").startswith("text/event-stream")
            ignored = response.getheader("X-Sconce-Ignored")
            exchange = Exchange(self.path, json.loads(body or "{}"), response.status, is_streamed, ignored)
            self.server.exchanges.append(exchange)
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                # This is HTTP/1.0, where a stream ends with its connection.
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            while chunk := response.read1():
                self.wfile.write(chunk)

    do_GET = do_POST = relay


@contextmanager
def relay(address):
    """A proxy that changes nothing. It has its own `address`, and lists what passes in `exchanges`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.address = f"http://127.0.0.1:{server.server_port}"
        server.target, server.exchanges = urlsplit(address).netloc, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def confined_to(*addresses):
    """Keeps this process from looking up or reaching any other address, and fails at the end if it has tried to.

    Clients swallow the errors of their telemetry, so to refuse it would not be enough.
    """
    peers = [(url.hostname, url.port) for url in map(urlsplit, addresses)]
    hosts, refused = [name for host, _ in peers for name in (host, host.encode())], []

    def audit(event, arguments):
        if not peers:
            return
        if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
            target, allowed = arguments[1], [None, *peers]
        elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
            target, allowed = arguments[0], hosts
        else:
            return
        if target not in allowed:
            refused.append(target)
            raise PermissionError(f"the tests refuse {target}")

    sys.addaudithook(audit)
    try:
        yield
    finally:
        # A hook cannot be removed.
        peers.clear()
    assert not refused, f"a client tried to reach {refused}"
