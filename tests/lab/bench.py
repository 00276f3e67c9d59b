"""Runs `coppice bench --json` on a host. Arguments: the engine, then any for the benchmark."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from .machine import machine
from .node import Node

engine, *arguments = sys.argv[1:]
tools = filter(
    None, map(shutil.which, ["fio", "qemu-img", "qemu-storage-daemon", "nginx", "wrk", "crun"])
)
with machine(engine, extra=[Path(tool) for tool in tools]) as host:
    node = Node(host)
    command = f"{host.coppice} bench --json {node.flags} {node.size} {shlex.join(arguments)}"
    log = f"COPPICE_LOG={os.environ.get('LAB_LOG', 'warn')}"
    done = host.attempt(f"{log} {command}", timeout=4 * 3600)
sys.stderr.write(done.err)
sys.stdout.write(done.out)
sys.exit(done.status)
