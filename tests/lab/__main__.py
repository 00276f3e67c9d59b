"""Boots a host, runs a shell script on it, and exits with the script's status."""

import argparse
import sys
from pathlib import Path

from .machine import machine


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/testhost", description=__doc__)
    parser.add_argument("--kernel", type=Path, help="a Debian kernel package; default: the assets'")
    parser.add_argument("--program", type=Path, action="append", default=[], help="put on PATH")
    parser.add_argument("--file", type=Path, action="append", default=[], help="put in /srv")
    parser.add_argument("--timeout", type=float, default=600, help="seconds")
    parser.add_argument("script")
    args = parser.parse_args()
    with machine("firecracker", args.kernel, args.program) as host:
        for file in args.file:
            host.put(f"{host.home}/{file.name}", file.read_bytes())
        done = host.attempt(f"cd {host.home}\n{args.script}", timeout=args.timeout)
    sys.stdout.write(done.out)
    sys.stderr.write(done.err)
    return done.status


sys.exit(main())
