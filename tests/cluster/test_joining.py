"""The ways in which a cluster begins or gains a node, on the host of the spare gateway."""

import ssl

import httpx
import pytest

from lab import outside
from lab.guest import connect, create, mark, marks, sh
from lab.node import NO_DOWNLOAD, Node
from lab.repository import AWS
from lab.util import until


@pytest.fixture
def loner(cluster, request):
    """A node that has not started, with a copy of the seed, and a database of its own."""
    host, name = cluster.gateways[1].host, request.node.name[:40]
    node = Node(host, name)
    node.port = 8001
    host.run(f"mkdir {node.data} && cd {host.home}/seed && cp -a layers catalog.db* {node.data}")
    host.run(f"ln -s {host.home}/seed/assets {node.data}")
    cluster.postgres.sql(f"CREATE DATABASE {name}")
    node.catalog = f"--catalog {cluster.postgres.url.removesuffix('postgres')}{name}"
    yield node
    node.stop()


def command(node, line):
    return node.host.attempt(f"{AWS} {NO_DOWNLOAD} {node.host.coppice} {line} {node.flags}")


@pytest.mark.long("it runs the whole of setup")
def test_setup_founds_a_cluster(loner):
    loner.host.run(f"cd {loner.data} && rm -r layers catalog.db*")
    assert "--store" in command(loner, f"setup {loner.catalog}").err
    assert "cannot be reached" in command(loner, "setup --catalog postgres://127.0.0.1:1/x").err
    done = command(loner, f"setup {loner.catalog} --store {loner.data}-store --memory 256")
    assert done.status == 0, done
    loner.more = (f"{loner.catalog} --advertise {loner.url}", "")
    loner.start()
    sandbox = create()
    made, (member,) = mark(sandbox), loner.cli_json("nodes")
    # With nowhere to go, it waits in the repository.
    assert loner.cli_json(f"drain {member['nodeID']}")["moved"] == [sandbox.sandbox_id]
    loner.await_exit()
    loner.start()
    assert marks(sandbox) == made
    assert loner.cli_json("drain")["paused"] == [sandbox.sandbox_id]
    loner.await_exit()
    loner.start()
    assert marks(connect(sandbox.sandbox_id)) == made
    loner.restart()
    assert marks(sandbox) == made
    sandbox.kill()


def test_a_new_cluster_takes_a_repository_over(loner):
    store = f"--store {loner.data}-store"
    loner.more = (store, "")
    loner.start()
    key = loner.key
    loner.cli("drain")
    loner.await_exit()
    files = f"find {loner.data}-store -type f -exec stat -c '%n %i' {{}} +"
    before = loner.host.run(files)
    assert command(loner, f"migrate {loner.catalog} {store}").status == 0
    assert loner.host.run(files) == before
    loner.host.run(f"cd {loner.data} && rm -r layers api-key")
    loner.more = (f"{loner.catalog} --advertise {loner.url}", "")
    loner.start()
    sandbox = create()
    assert (loner.key, sh(sandbox, "echo on"), sandbox.kill()) == (key, "on", True)


def test_a_node_moves_into_a_working_cluster_unless_names_clash(cluster, loner):
    loner.start()
    sandbox = create()
    made = mark(sandbox)
    sandbox.create_snapshot(name="newcomer")
    loner.cli("key create old")
    loner.stop()
    migrate = f"migrate --catalog {cluster.postgres.url} --node-name d"
    assert "drain it first" in command(loner, migrate).err
    loner.start()
    loner.cli("drain")
    loner.await_exit()
    assert "key old" in command(loner, migrate).err
    assert sandbox.sandbox_id not in cluster.front.states()
    loner.start()
    loner.cli("key revoke old")
    loner.stop()
    assert command(loner, migrate).status == 0
    cluster.front.point_sdk()
    if cluster.nodes[0].host.engine == "qemu":
        assert marks(connect(sandbox.sandbox_id)) == marks(create("newcomer")) == made
    else:
        path = f"/sandboxes/{sandbox.sandbox_id}/connect"
        assert "it ran on qemu" in cluster.front.error(409, "POST", path)
        assert "it ran on qemu" in cluster.front.error(
            409, "POST", "/sandboxes", {"templateID": "newcomer"}
        )


def test_a_gateway_serves_tls_and_refuses_a_later_catalog(cluster):
    host, catalog = cluster.gateways[1].host, f"--catalog {cluster.postgres.url}"
    chain, key = outside.self_signed(host.scratch, "gateway.test")
    flags = f"{catalog} --listen 127.0.0.1:0 --tls-listen 0.0.0.0:8443"
    assert "need each other" in host.attempt(f"{host.coppice} gateway {flags}").err
    line = f"{host.coppice} gateway {flags} --tls-cert {chain} --tls-key {key}"
    pid, trust = host.spawn(line, f"{host.home}/tls.log"), ssl.create_default_context(cafile=chain)
    trust.check_hostname = False
    until("it to listen", lambda: "listening" in host.run(f"cat {host.home}/tls.log"))
    with httpx.Client(verify=trust, http2=True, trust_env=False) as client:
        url = f"https://{host.address}:8443"
        link = client.get(f"{url}/templates/x/files/a", headers={"X-API-Key": cluster.front.key})
        assert (link.http_version, link.json()["url"].startswith(url)) == ("HTTP/2", True)
        assert client.put(link.json()["url"], content=b"tar").is_success
    host.run(f"kill {pid}")
    cluster.postgres.sql("INSERT INTO migrations VALUES ('infinity')")
    error = host.attempt(f"{host.coppice} gateway {catalog}").err
    cluster.postgres.sql("DELETE FROM migrations WHERE at = 'infinity'")
    assert "upgrade Coppice" in error
