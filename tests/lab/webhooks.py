"""A receiver of webhooks that can fail."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from .host import OUTSIDE


class Receiver(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__((OUTSIDE, 0), Handler)
        self.flag = f"--webhook http://{OUTSIDE}:{self.server_address[1]}/"
        self.status: Callable[[Any], int] = lambda _: 200
        # Each notice that came, with the status that it got.
        self.attempts: list[tuple[Any, int]] = []

    def taken(self) -> list[Any]:
        """In order, and once for each ID."""
        return list({it["id"]: it for it, status in list(self.attempts) if status == 200}.values())

    def steps(self, sandbox_id: str) -> list[str]:
        return [it["type"] for it in self.taken() if it["sandbox"]["sandboxID"] == sandbox_id]


class Handler(BaseHTTPRequestHandler):
    server: Receiver

    def do_POST(self) -> None:
        notice = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.status(notice)
        self.server.attempts.append((notice, status))
        self.send_response(status)
        self.end_headers()


@contextmanager
def receiver() -> Iterator[Receiver]:
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
