"""The HTTP server that e2b-code-interpreter talks to. Each context is one kernel.py."""

import json
import queue
import signal
import subprocess
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

PORT, ENVD_PORT = 49999, 49983
LANGUAGES = ("python", "bash")
END = b'{"type": "end_of_execution"}\n'
# The SDKs skip a type that they do not know. Writing it shows whether the client is still there.
KEEPALIVE = b'{"type": "keepalive"}\n'
DIED = (
    b'{"type": "error", "name": "KernelDied", "traceback": "",'
    b' "value": "the kernel ended, and its state is lost"}\n'
)


class Context:
    def __init__(self, name: str, language: str, cwd: str) -> None:
        if language not in LANGUAGES:
            raise ValueError(f"this template runs {' and '.join(LANGUAGES)}, not {language}")
        self.info = {"id": name, "language": language, "cwd": cwd}
        self.turn = threading.Lock()
        self.start()

    def start(self) -> None:
        argv = [sys.executable, "-u", str(Path(__file__).with_name("kernel.py"))]
        pipe = subprocess.PIPE
        self.kernel = kernel = subprocess.Popen(argv, stdin=pipe, stdout=pipe, cwd=self.info["cwd"])
        lines = self.lines = queue.Queue[bytes](256)

        def pump() -> None:
            for line in kernel.stdout or ():
                lines.put(line)
            kernel.wait()
            lines.put(DIED)

        threading.Thread(target=pump, daemon=True).start()

    def restart(self) -> None:
        kernel = self.kernel
        kernel.kill()
        with self.turn:
            if self.kernel is kernel:
                self.start()

    def execute(self, request: dict[str, Any]) -> Iterator[bytes]:
        """Lines of the answer. The caller has the turn, and reads them all."""
        with suppress(BrokenPipeError):
            assert self.kernel.stdin
            self.kernel.stdin.write(json.dumps({**request, **self.info}).encode() + b"\n")
            self.kernel.stdin.flush()
        line = b""
        while line not in (END, DIED):
            try:
                line = self.lines.get(timeout=1)
            except queue.Empty:
                line = KEEPALIVE
            yield line
        if line == DIED and self in contexts.values():
            self.start()


contexts: dict[str, Context] = {}
making = threading.Lock()


def default_context(language: str) -> Context:
    with making:
        if language not in contexts:
            contexts[language] = Context(language, language, str(Path.home()))
        return contexts[language]


def sandbox_variables(token: str) -> Any:
    """This server was started when the template was built, so it lacks them."""
    envd = HTTPConnection("localhost", ENVD_PORT)
    envd.request("GET", "/envs", headers={"X-Access-Token": token})
    with envd.getresponse() as answer:
        if answer.status != 200:
            raise PermissionError("the access token is missing or wrong")
        return json.load(answer)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_: Any) -> None:
        pass

    def body(self) -> Any:
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        size = "Transfer-Encoding" in self.headers
        while size:
            chunk = self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]
            data, size = data + chunk, bool(chunk)
        return json.loads(data or "{}")

    def reply(self, status: int, value: Any) -> None:
        data = (value if isinstance(value, str) else json.dumps(value)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def route(self) -> None:
        try:
            body = self.body()
            match self.command, self.path.partition("?")[0].strip("/").split("/"):
                case "POST", ["execute"]:
                    self.execute(body)
                case "GET", ["health"]:
                    self.reply(200, "ok")
                case "GET", ["contexts"]:
                    self.reply(200, [context.info for context in contexts.values()])
                case "POST", ["contexts"]:
                    name, cwd = str(uuid.uuid4()), body.get("cwd") or str(Path.home())
                    contexts[name] = Context(name, body.get("language") or "python", cwd)
                    self.reply(200, contexts[name].info)
                case "POST", ["contexts", name, "restart"]:
                    contexts[name].restart()
                    self.reply(200, "")
                case "DELETE", ["contexts", name]:
                    contexts.pop(name).kernel.kill()
                    self.reply(200, "")
                case _:
                    raise KeyError(self.path)
        except KeyError as name:
            self.reply(404, f"{name} was not found")
        except PermissionError as error:
            self.reply(401, str(error))
        except (ValueError, OSError) as error:
            self.reply(400, str(error))

    do_GET = do_POST = do_DELETE = route

    def execute(self, body: dict[str, Any]) -> None:
        variables = sandbox_variables(self.headers.get("X-Access-Token", ""))
        name, language = body.get("context_id"), body.get("language")
        if name and language:
            raise ValueError("give context_id or language, not both")
        context = contexts[name] if name else default_context(language or "python")
        request = {"code": body.get("code", ""), "shared": variables, "own": body.get("env_vars")}
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        with context.turn:
            for line in context.execute(request):
                try:
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
                except OSError:
                    # That is how a client's time limit arrives.
                    context.kernel.send_signal(signal.SIGINT)
        with suppress(OSError):
            self.wfile.write(b"0\r\n\r\n")


if __name__ == "__main__":
    list(default_context("python").execute({"code": "", "warm": True}))
    ThreadingHTTPServer(("0.0.0.0", PORT), Handler).serve_forever()
