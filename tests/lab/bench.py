"""Runs `coppice bench --json` on a host. Arguments: the engine, then any for the benchmark."""

import os
import shlex
import shutil
import socket
import sys
import threading
import time
from pathlib import Path

from .machine import machine
from .node import Node


def keep_awake(address: str) -> None:
    """A test host that nothing talks to can sleep through its timers, until a packet comes."""
    with socket.socket(type=socket.SOCK_DGRAM) as knock:
        while True:
            time.sleep(5)
            knock.sendto(b"", (address, 9))


engine, *arguments = sys.argv[1:]
tools = filter(
    None, map(shutil.which, ["fio", "qemu-img", "qemu-storage-daemon", "nginx", "wrk", "crun"])
)
with machine(engine, extra=[Path(tool) for tool in tools]) as host:
    threading.Thread(target=keep_awake, args=[host.address], daemon=True).start()
    node = Node(host)
    command = f"{host.coppice} bench --json {node.flags} {node.size} {shlex.join(arguments)}"
    log = f"COPPICE_LOG={os.environ.get('LAB_LOG', 'warn')}"
    done = host.attempt(f"{log} {command}", timeout=4 * 3600)
sys.stderr.write(done.err)
sys.stdout.write(done.out)
sys.exit(done.status)
