"""PostgreSQL as sites run it: behind a pooler, full, with other defaults, roles and TLS."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from lab import outside
from lab.guest import connect, sh
from lab.postgres import NOBODY, PASSWORD
from lab.util import REPO, until

# Makes each write of a table fail under the settings that `careless` gives the database.
STRICT = """
    CREATE FUNCTION strict() RETURNS TRIGGER LANGUAGE plpgsql AS $$ BEGIN
        ASSERT current_setting('synchronous_commit') = 'on';
        ASSERT current_setting('transaction_isolation') = 'read committed';
        RETURN NULL;
    END $$;
    CREATE TRIGGER strict AFTER INSERT OR UPDATE ON sandboxes EXECUTE FUNCTION strict();
"""


@pytest.fixture
def careless(cluster):
    sql = cluster.postgres.sql
    sql("ALTER DATABASE postgres SET synchronous_commit = off")
    sql(f"ALTER DATABASE postgres SET default_transaction_isolation = serializable; {STRICT}")
    yield
    sql("ALTER DATABASE postgres RESET ALL; DROP FUNCTION strict CASCADE")


@contextmanager
def through(cluster, node, url):
    usual = node.more
    node.more = (usual[0].replace(cluster.postgres.url, url), usual[1])
    try:
        node.restart()
        cluster.mend()
        yield
    finally:
        node.stop()
        node.more = usual


def gateway_says(cluster, url, env=""):
    """What a gateway prints until it listens or exits."""
    host = cluster.gateways[1].host
    log = f"{host.home}/trial.log"
    host.run(f": >{log}")
    pid = host.spawn(
        f"env {env} {host.coppice} gateway --catalog '{url}' --listen 127.0.0.1:0", log
    )
    until("its start", lambda: not host.alive(pid) or "listening" in host.run(f"cat {log}"))
    host.attempt(f"kill {pid}")
    return host.run(f"cat {log}")


def list_at_once(node, count):
    """Listings and look-ups side by side, which are statements of different shapes."""
    paths = ["/v2/sandboxes", "/v2/templates", "/records", "/keys"] * count
    with ThreadPoolExecutor(16) as pool:
        return {
            answer.status_code for answer in pool.map(lambda it: node.request("GET", it), paths)
        }


@pytest.mark.usefixtures("careless")
def test_a_node_works_through_pgbouncer_and_under_any_defaults(cluster, scale):
    a, b, _ = cluster.nodes
    with cluster.postgres.pooled() as url, through(cluster, b, url):
        sandbox = b.create(metadata={"pooled": "'\\\0"})
        assert list_at_once(b, scale(25, 1000)) == {200}
        sandbox.pause()
        a.resume(sandbox)
        assert (cluster.holder(sandbox), sh(connect(sandbox.sandbox_id), "echo on")) == ("a", "on")
        cluster.postgres.sql("CREATE DATABASE fresh")
        assert "listening" in gateway_says(cluster, url.removesuffix("postgres") + "fresh")


def test_a_node_keeps_its_lease_and_answers_when_the_server_takes_no_more(cluster):
    sql, b = cluster.postgres.sql, cluster.nodes[1]
    sql(f"CREATE ROLE few LOGIN PASSWORD '{PASSWORD}' CONNECTION LIMIT 2")
    # Enough to use the tables, and not to make any.
    sql("GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO few")
    lease = "SELECT until FROM nodes WHERE id = 'b'"
    with through(cluster, b, cluster.postgres.url.replace("coppice:", "few:")):
        renewals, deadline = set(), time.monotonic() + 120
        while len(renewals) < 4 and time.monotonic() < deadline:
            assert list_at_once(b, 8) == {200}
            renewals.update(sql(lease))
        assert (len(renewals), cluster.states()["b"]) == (4, "ready")


def test_the_first_format_is_upgraded_and_stays_open_to_its_programs(cluster):
    sql, url = cluster.postgres.sql, cluster.postgres.url.removesuffix("postgres") + "old"
    sql("CREATE DATABASE old")
    sql(f"CREATE ROLE lesser LOGIN PASSWORD '{PASSWORD}'")
    first = (REPO / "crates/catalog/migrations/postgres/1.sql").read_text()
    sql(
        f"""{first}; CREATE TABLE migrations AS SELECT now() AS at;
        INSERT INTO keys VALUES ('kept', 'hash', 1, 1);
        GRANT ALL ON ALL TABLES IN SCHEMA public TO lesser""",
        url,
    )
    lesser = url.replace("coppice:", "lesser:")
    assert "as the role that owns them" in gateway_says(cluster, lesser)
    assert all("listening" in gateway_says(cluster, each) for each in (url, lesser))
    counts = ", ".join(f"(SELECT count(*) FROM {it})" for it in ("migrations", "keys", "notices"))
    assert sql(f"SELECT {counts}", url) == ["1|1|0"]


def test_tls_is_as_strict_as_was_asked(cluster):
    server, host = cluster.postgres, cluster.gateways[1].host
    own, other = (outside.self_signed(server.folder, name) for name in ("db.test", "other.test"))
    for setting, path in zip(("ssl_cert_file", "ssl_key_file"), own, strict=True):
        shutil.chown(path, NOBODY)
        server.sql(f"ALTER SYSTEM SET {setting} = '{path}'")
    host.put(root := f"{host.home}/root.pem", other[0].read_bytes())
    required = f"{server.url}?sslmode=require"
    assert "does not support TLS" in gateway_says(cluster, required)
    try:
        server.sql("ALTER SYSTEM SET ssl = on")
        server.sql("SELECT pg_reload_conf()")
        until("TLS", lambda: server.sql("SHOW ssl") == ["on"])
        assert "listening" in gateway_says(cluster, required)
        assert "certificate" in gateway_says(cluster, f"{required}&sslrootcert={root}")
        assert "PGSSLMODE" in gateway_says(cluster, server.url, "PGSSLMODE=verify_full")
    finally:
        server.sql("ALTER SYSTEM RESET ALL")
        server.sql("SELECT pg_reload_conf()")
