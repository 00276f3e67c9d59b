"""A site that the egress gateway can be pointed at: nginx with a CA of its own, for files and
package indexes, before a small application, git and a WebSocket server."""

import itertools
import json
import os
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs

from websockets.sync.server import ServerConnection, serve

from .host import BRIDGE
from .outside import MIRROR
from .util import call, program, until

HOST = "mirror.test"
URL = f"https://{HOST}"
# The same server under another name.
FILES = f"files.{HOST}"
PLAIN_PORT, TLS_PORT, APP_PORT, SOCKET_PORT = 8180, 8143, 8101, 8102

CONFIG = """
daemon off; master_process off; user root; pid nginx.pid; error_log error.log;
events {}
http {
    log_format short '$server_protocol $host $request_uri';
    access_log access.log short;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    uwsgi_temp_path tmp; scgi_temp_path tmp;
    map $http_accept $form { default html; ~json json; }
    server {
        listen %(plain)d; listen %(tls)d ssl http2;
        ssl_certificate site.pem; ssl_certificate_key site.key;
        root www;
        gzip on; gzip_types *; gzip_min_length 1;
        types { application/json json; text/html html; }
        default_type application/octet-stream;
        location /simple/ {
            types { application/vnd.pypi.simple.v1+json json; text/html html; }
            try_files $uri/index.$form $uri/index.html =404;
        }
        location /npm/ { try_files $uri $uri/index.json =404; }
        location /app/ {
            proxy_pass http://127.0.0.1:%(app)d; proxy_set_header Host $host; proxy_buffering off;
            client_max_body_size 0;
        }
        location /socket {
            proxy_pass http://127.0.0.1:%(socket)d; proxy_http_version 1.1;
            proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade;
        }
    }
}
"""
# The stand-in internet has the usual ports on every address.
USUAL_PORTS = f"""table ip mirror {{ chain in {{
    type nat hook prerouting priority -100
    ip daddr {MIRROR} tcp dport 80 dnat to :{PLAIN_PORT}
    ip daddr {MIRROR} tcp dport 443 dnat to :{TLS_PORT}
}}; }}
"""


class App(BaseHTTPRequestHandler):
    """Under /app: `echo`, `count`, `redirect?to=URL`, `git/`, and `cut`, which breaks off."""

    site: "Mirror"

    def do_GET(self) -> None:
        path, _, query = self.path.removeprefix("/app/").partition("?")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        seen = {name.lower(): value for name, value in self.headers.items()}
        self.site.seen.append(seen)
        status, headers, answer = 200, {"Set-Cookie": "session=handed-out; Path=/"}, b""
        if path.startswith("git/"):
            headers, answer = self.git(path.removeprefix("git"), query, body)
        elif path == "count":
            answer = b"%d" % next(self.site.counter)
        elif path == "redirect":
            to, signed = (parse_qs(query).get(name, [""])[0] for name in ("to", "signed"))
            status, headers = 302, {"Location": f"{to}?signature=handed-out{signed}"}
        elif path == "cut":
            headers, answer = {"Content-Length": "100000"}, b"only this"
        else:
            headers["X-Echo"] = seen.get("authorization", "")
            answer = json.dumps({**seen, "body": body.decode(errors="replace")[:200]}).encode()
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer)

    def do_POST(self) -> None:
        self.do_GET()

    def git(self, path: str, query: str, body: bytes) -> tuple[dict[str, str], bytes]:
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.site.folder / "git"),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        argv = ["git", "http-backend"]
        done = subprocess.run(argv, input=body, env=env, capture_output=True, check=True)
        head, _, answer = done.stdout.partition(b"\r\n\r\n")
        return dict(line.split(": ", 1) for line in head.decode().split("\r\n")), answer

    def log_message(self, *_: object) -> None:
        """nginx has the log."""


def echo(connection: ServerConnection) -> None:
    assert connection.request
    for message in connection:
        connection.send(f"{message!s} {connection.request.headers.get('Authorization')}")


class Mirror:
    """There is one for all of a run."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.www, self.ca = folder, folder / "www", folder / "ca.pem"
        # The headers of each request that reached the application.
        self.seen: list[dict[str, str]] = []
        self.counter = itertools.count(1)
        self._nginx: subprocess.Popen[bytes] | None = None
        self.www.mkdir(parents=True)
        new = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        call(*new, "-nodes", "-subj", "/CN=lab", "-out", "ca.pem", "-keyout", "ca.key", cwd=folder)
        signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
        names = ["-subj", "/CN=site", "-addext", f"subjectAltName=DNS:{HOST},DNS:*.{HOST}"]
        call(*new, *signed, *names, "-nodes", "-out", "site.pem", "-keyout", "site.key", cwd=folder)
        ports = {"plain": PLAIN_PORT, "tls": TLS_PORT, "app": APP_PORT, "socket": SOCKET_PORT}
        (folder / "nginx.conf").write_text(CONFIG % ports)
        call("ip", "address", "add", f"{MIRROR}/24", "dev", BRIDGE)
        call("nft", "-f", "/dev/stdin", stdin=USUAL_PORTS.encode())
        App.site = self
        app = ThreadingHTTPServer(("127.0.0.1", APP_PORT), App)
        for run in (app.serve_forever, serve(echo, "127.0.0.1", SOCKET_PORT).serve_forever):
            threading.Thread(target=run, daemon=True).start()

    def start(self) -> None:
        (self.folder / "nginx.pid").unlink(missing_ok=True)
        options = ["-p", str(self.folder), "-c", "nginx.conf", "-e", "error.log"]
        self._nginx = subprocess.Popen([program("nginx"), *options])
        until("nginx", (self.folder / "nginx.pid").exists)

    def stop(self) -> None:
        if self._nginx:
            self._nginx.terminate()
            self._nginx.wait()

    @contextmanager
    def stopped(self) -> Iterator[None]:
        self.stop()
        try:
            yield
        finally:
            self.start()

    def put(self, path: str, content: bytes | str, modified: float | None = None) -> None:
        file = self.www / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        if modified:
            os.utime(file, (modified, modified))

    def log(self) -> list[str]:
        """The protocol, host and path of each request so far."""
        return (self.folder / "access.log").read_text().splitlines()

    def add_repository(self, name: str, files: dict[str, str]) -> str:
        """Returns the URL that git clones it from."""
        folder = self.folder / "git" / name
        folder.mkdir(parents=True)
        for path, text in files.items():
            (folder / path).write_text(text)
        who = ["-c", "user.name=lab", "-c", "user.email=lab@mirror.test"]
        for step in (["init", "-q"], ["add", "."], [*who, "commit", "-qm", "Begin"]):
            call("git", *step, cwd=folder)
        return f"{URL}/app/git/{name}"
