"""Every kind of stream at once, each with a reader that stalls."""

import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import IO

from e2b import Sandbox

from .guest import detach, sh
from .node import Node
from .util import COPPICE, PATIENCE, until

# Reads nothing until the stall is over.
COUNT = "until [ -e go ]; do sleep 1; done; wc -c"


def bytes_after_a_stall(node: Node, sandbox: Sandbox, size: int, seconds: int) -> dict[str, int]:
    """Sends `size` bytes through each stream, and returns how many arrived."""
    name, zeros = sandbox.sandbox_id, f"head -c {size} /dev/zero"
    sandbox.files.write("count", f"#!/bin/sh\n{COUNT}\n")
    sh(sandbox, f"rm -f go; chmod +x count; truncate -s {size} zeros")
    detach(sandbox, "exec /.coppice/bin/nc -l -p 7002 -e ./count")
    until("the guest's server", lambda: sh(sandbox, "ss -Hltn sport = 7002"))
    with ThreadPoolExecutor() as pool, ExitStack() as stack:

        def cli(*words: str) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
            pipe = subprocess.PIPE
            process = subprocess.Popen(
                [COPPICE, *words], env=node.cli_env(), stdin=pipe, stdout=pipe
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            assert process.stdout
            return process, process.stdout

        def send_through_forward(port: int) -> int:
            with socket.create_connection(("127.0.0.1", port), seconds + PATIENCE) as stream:
                stream.sendall(bytes(size))
                stream.shutdown(socket.SHUT_WR)
                return int(stream.makefile().readline())

        readers = {
            "exec": cli("exec", name, "--", *zeros.split()),
            "terminal": cli("exec", name, "-t", "--", *zeros.split()),
            "download": cli("download", name, "zeros", "-"),
        }
        handle = sandbox.commands.run(zeros, background=True, timeout=0)
        counter, _ = cli("exec", name, "--", "./count")
        counted = pool.submit(counter.communicate, bytes(size))
        _, announcement = cli("port-forward", name, "0:7002")
        port = int(announcement.readline().split()[1].split(b":")[1])
        forwarded = pool.submit(send_through_forward, port)

        time.sleep(seconds)
        sandbox.files.write("go", "")
        arrived = {kind: len(output.read()) for kind, (_, output) in readers.items()}
        assert [process.wait() for process, _ in readers.values()] == [0] * len(readers)
        return arrived | {
            "sdk": len(handle.wait().stdout),
            "stdin": int(counted.result()[0]),
            "port-forward": forwarded.result(),
        }
