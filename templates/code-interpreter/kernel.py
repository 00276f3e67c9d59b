"""Runs cells in one namespace: a request a line on standard input, an event a line on output."""

import ast
import base64
import codecs
import importlib
import inspect
import io
import json
import linecache
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
import types
from contextlib import suppress
from typing import Any

FORMATS = ("html", "markdown", "svg", "png", "jpeg", "pdf", "latex", "json", "javascript")
# Written to standard output and error after a cell, to tell when all before it has been sent.
DRAINED = "\0drained\0"

requests, events = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
sending, drained = threading.Lock(), threading.Semaphore(0)
cell = types.ModuleType("__main__")


def send(kind: str, **fields: Any) -> None:
    line = json.dumps({"type": kind, **fields}, default=str)
    with sending:
        events.write(line + "\n")
        events.flush()


def forward(kind: str, pipe: int) -> None:
    """Reads the descriptor, so the output of child processes and C code is caught too."""
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    while chunk := os.read(pipe, 1 << 20):
        text = decode(chunk)
        if shown := text.replace(DRAINED, ""):
            send(kind, text=shown, timestamp=time.time_ns())
        if DRAINED in text:
            drained.release()


def display(value: Any, is_main: bool = False) -> None:
    forms: dict[str, Any] = {"text": repr(value)}
    for name in () if isinstance(value, type) else FORMATS:
        with suppress(Exception):
            form = getattr(value, f"_repr_{name}_")()
            forms[name] = form[0] if isinstance(form, tuple) else form
    if hasattr(value, "savefig") and not isinstance(value, type):
        value.savefig(picture := io.BytesIO(), format="png", bbox_inches="tight")
        forms["png"] = picture.getvalue()
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close(value)
    if isinstance(value, dict | list):
        with suppress(TypeError, ValueError):
            forms["json"] = json.loads(json.dumps(value, allow_nan=False))
    for name, form in forms.items():
        forms[name] = base64.b64encode(form).decode() if isinstance(form, bytes) else form
    send("result", is_main_result=is_main, **forms)


def show_figures(*_: Any, **__: Any) -> None:
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        for number in pyplot.get_fignums():
            display(pyplot.figure(number))


def evaluate(tree: ast.Module | ast.Expression, name: str) -> Any:
    mode = "eval" if isinstance(tree, ast.Expression) else "exec"
    code = compile(tree, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    value = eval(code, vars(cell))
    if code.co_flags & inspect.CO_COROUTINE:
        return importlib.import_module("asyncio").run(value)
    return value


def run_python(code: str, name: str) -> None:
    linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
    try:
        tree = ast.parse(code, name)
    except SyntaxError:
        # As in a notebook, `!` begins a shell command.
        shell = r"{}_ = __import__('os').system({!r})"
        tree = ast.parse(re.sub(r"(?m)^( *)!(.*)", lambda m: shell.format(*m.groups()), code), name)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    evaluate(tree, name)
    if isinstance(last, ast.Expr):
        value = evaluate(ast.Expression(last.value), name)
        if value is not None and not code.rstrip().endswith(";"):
            display(value, is_main=True)
    show_figures()


def execute(request: dict[str, Any], count: int) -> None:
    send("number_of_executions", execution_count=count)
    if count == 1:
        os.environ.update(request["shared"])
        # Every sandbox of the template has the state that these had when it was built.
        for module in (random, sys.modules.get("numpy.random")):
            if module:
                module.seed()
    own = request["own"] or {}
    before = {name: os.environ[name] for name in own if name in os.environ}
    try:
        os.environ.update(own)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            if request["language"] == "bash":
                subprocess.run(["bash", "-c", request["code"]], check=True)
            else:
                run_python(request["code"], f"<cell {count}>")
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
    except BaseException as error:
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [frame for frame in report.stack if frame.filename != __file__]
        trace = "".join(report.format())
        send("error", name=type(error).__name__, value=str(error), traceback=trace)
    for name in own:
        os.environ.pop(name, None)
    os.environ.update(before)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    pipes = []
    for number, kind in ((1, "stdout"), (2, "stderr")):
        source, sink = os.pipe()
        os.dup2(sink, number)
        pipes.append(sink)
        threading.Thread(target=forward, args=(kind, source), daemon=True).start()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)
    sys.path[0], sys.modules["__main__"], vars(cell)["display"] = "", cell, display
    with suppress(ImportError):
        vars(importlib.import_module("matplotlib.pyplot"))["show"] = show_figures
    count = 0
    for request in map(json.loads, requests):
        if request.get("warm"):
            with suppress(ImportError):
                importlib.import_module("pandas")
        else:
            execute(request, count := count + 1)
        for stream, pipe in zip((sys.stdout, sys.stderr), pipes, strict=True):
            with suppress(Exception):
                stream.flush()
            os.write(pipe, DRAINED.encode())
            drained.acquire()
        send("end_of_execution")


if __name__ == "__main__":
    main()
