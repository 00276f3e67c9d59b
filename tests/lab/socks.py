"""A SOCKS5 proxy that asks for a password, and notes where it was sent."""

import select
import socket
import socketserver
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from .outside import NAMES

USERNAME, PASSWORD = "lab", "the-proxys-password"
# Each destination, as the client named it.
asked: list[str] = []


class Socks(socketserver.BaseRequestHandler):
    def take(self, count: int | None = None) -> bytes:
        """So many bytes, or as many as the next one says."""
        data, count = b"", self.take(1)[0] if count is None else count
        while len(data) < count:
            data += self.request.recv(count - len(data)) or bytes(count)
        return data

    def handle(self) -> None:
        client = self.request
        _version, _methods = self.take(1), self.take()
        client.sendall(b"\5\2")
        _version, *login = self.take(1), self.take().decode(), self.take().decode()
        if login != [USERNAME, PASSWORD]:
            client.sendall(b"\1\1")
            return
        client.sendall(b"\1\0")
        host = self.take().decode() if self.take(4)[3] == 3 else socket.inet_ntoa(self.take(4))
        port = int.from_bytes(self.take(2))
        asked.append(f"{host}:{port}")
        address = next((it for end, it in NAMES.items() if host.endswith(end)), host)
        with socket.create_connection((address, port)) as server:
            client.sendall(b"\5\0\0\1" + bytes(6))
            while ready := select.select([client, server], [], [])[0]:
                if not (data := ready[0].recv(1 << 16)):
                    break
                (server if ready[0] is client else client).sendall(data)


@contextmanager
def proxy(tls: ssl.SSLContext | None = None) -> Iterator[int]:
    """Yields its port."""
    with socketserver.ThreadingTCPServer(("0.0.0.0", 0), Socks) as server:
        server.daemon_threads = True
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address[1]
        server.shutdown()
