"""Runs `coppice bench --json` on a host. Arguments: the engine, then any for the benchmark."""

import shlex
import sys

from .machine import machine
from .node import Node

engine, *arguments = sys.argv[1:]
with machine(engine) as host:
    node = Node(host)
    command = f"{host.coppice} bench --json {node.flags} {node.size} {shlex.join(arguments)}"
    done = host.attempt(command, timeout=4 * 3600)
sys.stderr.write(done.err)
sys.stdout.write(done.out)
sys.exit(done.status)
