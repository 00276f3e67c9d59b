"""The stand-in internet: servers in the tests' own namespace, which is the hosts' router."""

import socket
import socketserver
import ssl
import struct
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from .host import ADDRESS, BRIDGE, OUTSIDE
from .util import call

NAME = "www.outside.test"
ECHO_PORT = 7
# One in each range that guests must not reach. The HTTP server answers on all of them.
PRIVATE = ["10.77.0.1", "172.16.77.1", "192.168.77.1", "100.64.77.1", "169.254.77.1"]
# Stand-ins for a Service of a GKE cluster, and for two of a cluster with a range of its own choice.
GKE_SERVICE, KUBERNETES_API, SERVICE = "34.118.230.77", "198.51.100.1", "198.51.100.77"
# A second public address.
SECOND = "203.0.113.3"
# Of `mirror`.
MIRROR = "203.0.113.100"
DOMAIN = "sandbox.test"
# By how a name ends. The first that matches counts.
NAMES = {
    NAME: OUTSIDE,
    "neighbour.outside.test": OUTSIDE,
    "private.wild.test": PRIVATE[0],
    ".wild.test": SECOND,
    "mirror.test": MIRROR,
    f".{DOMAIN}": ADDRESS,
}
# Every name that the name server was asked for.
queries: list[str] = []
# The headers and body of every POST.
posts: list[tuple[dict[str, str], bytes]] = []
# What the HTTP server has, by path.
files: dict[str, bytes] = {}


class WhoAsks(BaseHTTPRequestHandler):
    """Answers with a file, or else the address that the request came from."""

    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(files.get(self.path, self.client_address[0].encode()))

    def do_POST(self) -> None:
        posts.append((dict(self.headers), self.rfile.read(int(self.headers["Content-Length"]))))
        self.do_GET()


class Greeter(socketserver.StreamRequestHandler):
    """Speaks first, then echoes lines."""

    def handle(self) -> None:
        self.wfile.write(b"hello\n")
        self.wfile.writelines(self.rfile)


class Echo(socketserver.DatagramRequestHandler):
    def handle(self) -> None:
        self.wfile.write(self.rfile.read())


class Dns(socketserver.DatagramRequestHandler):
    """Knows NAMES, and no other."""

    def handle(self) -> None:
        query = self.rfile.read()
        question = query[12 : query.index(0, 12) + 5]
        labels, rest = [], question
        while size := rest[0]:
            labels.append(rest[1 : size + 1].decode().lower())
            rest = rest[size + 1 :]
        queries.append(name := ".".join(labels))
        known = next((address for end, address in NAMES.items() if name.endswith(end)), "")
        answers = int(bool(known) and question[-4:-2] == b"\0\1")
        flags = 0x8180 if known else 0x8183
        self.wfile.write(query[:2] + struct.pack(">5H", flags, 1, answers, 0, 0) + question)
        if answers:
            self.wfile.write(struct.pack(">3HIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(known))


def self_signed(folder: Path, name: str) -> tuple[Path, Path]:
    """A certificate and its key."""
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    kind = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}"]
    call("openssl", "req", "-x509", *kind, *names, "-out", certificate, "-keyout", key)
    return certificate, key


def serve(scratch: Path) -> None:
    """Runs until the process ends."""
    socketserver.ThreadingTCPServer.daemon_threads = True
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*self_signed(scratch, NAME))
    https = socketserver.ThreadingTCPServer(("0.0.0.0", 443), WhoAsks)
    https.socket = tls.wrap_socket(https.socket, server_side=True, do_handshake_on_connect=False)
    call("ip", "address", "add", f"{SECOND}/24", "dev", BRIDGE)
    for address in (*PRIVATE, GKE_SERVICE, KUBERNETES_API, SERVICE):
        call("ip", "address", "add", f"{address}/32", "dev", "lo")
    for server in (
        socketserver.ThreadingTCPServer(("0.0.0.0", 80), WhoAsks),
        https,
        socketserver.ThreadingTCPServer(("0.0.0.0", 8000), WhoAsks),
        socketserver.ThreadingTCPServer(("0.0.0.0", ECHO_PORT), Greeter),
        socketserver.UDPServer((OUTSIDE, ECHO_PORT), Echo),
        socketserver.UDPServer((OUTSIDE, 53), Dns),
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
