"""A real PostgreSQL server, on the lab's bridge, and PgBouncer in front of it."""

import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .host import OUTSIDE
from .util import LOGS, call, program, until

# It refuses to run as root.
NOBODY = 65534
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
PASSWORD = "lab-secret"
POOLER_PORT = 6432
POOLER = f"""
[databases]
* = host={OUTSIDE}
[pgbouncer]
listen_addr = {OUTSIDE}
listen_port = {POOLER_PORT}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
"""


class Postgres:
    url = f"postgres://coppice:{PASSWORD}@{OUTSIDE}/postgres"

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.server: subprocess.Popen[bytes] | None = None
        # Debian keeps them off PATH.
        found = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
        self.programs = (found or program("initdb")).parent
        shutil.chown(folder, NOBODY)
        (folder / "password").write_text(PASSWORD)
        login = ["-U", "coppice", "-A", "scram-sha-256", "--pwfile=password"]
        rest = ["-D", "data", "-E", "UTF8", "--locale=C", "--no-sync"]
        call(*AS_NOBODY, self.programs / "initdb", *login, *rest, cwd=folder)
        (folder / "data/pg_hba.conf").write_text("host all all all scram-sha-256\n")

    def start(self) -> None:
        command = [*AS_NOBODY, f"{self.programs}/postgres", "-D", "data", "-h", OUTSIDE, "-k", ""]
        with (LOGS / "postgres.log").open("ab") as log:
            self.server = subprocess.Popen(command, cwd=self.folder, stderr=log)
        ready = [f"{self.programs}/pg_isready", "-q", "-d", self.url]
        until("PostgreSQL", lambda: subprocess.run(ready, check=False).returncode == 0)

    def crash(self) -> None:
        """Ends it with no checkpoint, so that its next start has to recover."""
        if self.server:
            self.server.send_signal(signal.SIGQUIT)
            self.server.wait()
            self.server = None

    def sql(self, statement: str, url: str = url) -> list[str]:
        answer = call(self.programs / "psql", "-XqAt", "-d", url, "-c", statement)
        return answer.decode().splitlines()

    @contextmanager
    def pooled(self) -> Iterator[str]:
        """The URL of a PgBouncer that gives each transaction to another of three sessions."""
        (self.folder / "users").write_text(f'"coppice" "{PASSWORD}"\n')
        (self.folder / "pgbouncer.ini").write_text(POOLER)
        command = [*AS_NOBODY, shutil.which("pgbouncer") or "/usr/sbin/pgbouncer", "pgbouncer.ini"]

        def listens() -> bool:
            with socket.socket() as probe:
                return probe.connect_ex((OUTSIDE, POOLER_PORT)) == 0

        with (
            (LOGS / "pgbouncer.log").open("wb") as log,
            subprocess.Popen(command, cwd=self.folder, stderr=log) as pooler,
        ):
            try:
                until("PgBouncer", listens)
                yield self.url.replace(OUTSIDE, f"{OUTSIDE}:{POOLER_PORT}")
            finally:
                pooler.kill()


@contextmanager
def postgres() -> Iterator[Postgres]:
    (LOGS / "postgres.log").unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="coppice-", dir="/var/tmp") as folder:
        server = Postgres(Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.crash()
