"""A real S3 server behind a relay that can fail, and more nodes to use it."""

import os
import re
import shutil
import socket
import socketserver
import ssl
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from .host import OUTSIDE
from .node import Node
from .util import until

S3_PORT = 9000
KEY = "lab-secret"
AWS = f"AWS_ACCESS_KEY_ID={KEY} AWS_SECRET_ACCESS_KEY={KEY}"


class Relay(socketserver.ThreadingTCPServer):
    """Carries connections to `target`, perhaps from TLS."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target: tuple[str, int], tls: ssl.SSLContext | None = None) -> None:
        super().__init__((OUTSIDE, 0), socketserver.BaseRequestHandler)
        self.address = f"{OUTSIDE}:{self.server_address[1]}"
        self.target, self.tls = target, tls
        self.is_down = False
        self.takes_uploads = True
        # Says 403 for 404, as S3 does to a caller who may not list the bucket.
        self.hides_absence = False
        # How many more large pieces of answers get a bit flipped.
        self.lies = 0
        self.answered_bytes = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket)
        with suppress(OSError), socket.create_connection(self.target) as server:
            client = self.tls.wrap_socket(request, server_side=True) if self.tls else request
            threading.Thread(target=self.carry, args=(client, server, False), daemon=True).start()
            self.carry(server, client, True)

    def carry(self, source: socket.socket, sink: socket.socket, is_answer: bool) -> None:
        with suppress(OSError):
            while (piece := bytearray(source.recv(1 << 18))) and not self.is_down:
                if not self.takes_uploads and re.match(rb"PUT /|POST \S+\?uploads", piece):
                    break
                # Some servers lack the request that deletes many objects.
                if re.match(rb"POST \S+\?delete", piece):
                    break
                if self.hides_absence and piece.startswith(b"HTTP/1.1 404"):
                    piece[9:12] = b"403"
                if is_answer and self.lies and len(piece) > 8192:
                    self.lies -= 1
                    piece[-4096] ^= 1
                self.answered_bytes += len(piece) * is_answer
                sink.sendall(piece)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def outage(self) -> Iterator[None]:
        self.is_down = True
        try:
            yield
        finally:
            self.is_down = False


@contextmanager
def s3(folder: Path) -> Iterator[Relay]:
    """MinIO, with the bucket `lab` in `folder`."""
    if not shutil.which("minio"):
        pytest.skip("there is no `minio` on PATH: docs/testing.md says how to get it")
    (folder / "lab").mkdir(parents=True)
    env = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": KEY, "MINIO_UPDATE": "off"}
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{S3_PORT}"]
    command += ["--certs-dir", f"{folder}-certs", str(folder)]

    def ready() -> bool:
        with suppress(httpx.TransportError):
            url = f"http://127.0.0.1:{S3_PORT}/minio/health/cluster"
            return httpx.get(url, trust_env=False).is_success
        return False

    with subprocess.Popen(command, env={**os.environ, **env, "MINIO_BROWSER": "off"}) as server:
        try:
            until("MinIO", ready)
            yield Relay(("127.0.0.1", S3_PORT))
        finally:
            server.kill()


@contextmanager
def empty_node(usual: Node, name: str, port: int, flags: str, env: str = AWS) -> Iterator[Node]:
    """A node that has not started, and whose folder has nothing but assets."""
    node = Node(usual.host, name)
    node.port, node.more = port, (flags, env)
    usual.host.run(f"mkdir {node.data} && ln -s {usual.data}/assets {node.data}/assets")
    try:
        yield node
    finally:
        if node.healthy():
            for sandbox, state in node.states().items():
                if state == "running":
                    node.request("DELETE", f"/sandboxes/{sandbox}")
        node.stop()
        usual.host.run(f"rm -rf {node.data}")
        usual.point_sdk()


def await_uploads(node: Node) -> None:
    until("the uploads", lambda: not node.api("GET", "/node/storage")["repository"]["unsentLayers"])
