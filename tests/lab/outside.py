"""The stand-in internet: servers in the tests' own namespace, which is the hosts' router."""

import socket
import socketserver
import struct
import threading
from http.server import BaseHTTPRequestHandler

from .host import OUTSIDE
from .util import call

NAME = "www.outside.test"
ECHO_PORT = 7
# One in each range that guests must not reach. The HTTP server answers on all of them.
PRIVATE = ["10.77.0.1", "172.16.77.1", "192.168.77.1", "100.64.77.1", "169.254.77.1"]


class WhoAsks(BaseHTTPRequestHandler):
    """Answers with the address that the request came from."""

    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.client_address[0].encode())


class Echo(socketserver.DatagramRequestHandler):
    def handle(self) -> None:
        self.wfile.write(self.rfile.read())


class Dns(socketserver.DatagramRequestHandler):
    """Knows the address of NAME, and no other name."""

    def handle(self) -> None:
        query = self.rfile.read()
        question = query[12 : query.index(0, 12) + 5]
        labels = b"".join(bytes([len(label)]) + label for label in NAME.encode().split(b"."))
        known = question[:-5].lower() == labels
        answers = int(known and question[-4:-2] == b"\0\1")
        flags = 0x8180 if known else 0x8183
        self.wfile.write(query[:2] + struct.pack(">5H", flags, 1, answers, 0, 0) + question)
        if answers:
            self.wfile.write(struct.pack(">3HIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(OUTSIDE))


def serve() -> None:
    """Runs until the process ends."""
    for address in PRIVATE:
        call("ip", "address", "add", f"{address}/32", "dev", "lo")
    for server in (
        socketserver.ThreadingTCPServer(("0.0.0.0", 80), WhoAsks),
        socketserver.UDPServer((OUTSIDE, ECHO_PORT), Echo),
        socketserver.UDPServer((OUTSIDE, 53), Dns),
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
