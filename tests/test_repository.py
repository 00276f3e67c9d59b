"""Nodes whose disks are only a cache of S3. Each test has a new one, which shares the catalog."""

import hashlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import CommandExitException

from lab.census import vmm
from lab.guest import MIB, connect, create, detach, mark, marks, sh
from lab.repository import AWS, KEY, await_uploads, empty_node, s3
from lab.util import until

PARTS = 5
PART = [random.Random(number).randbytes(8 * MIB) for number in range(PARTS)]
PORTS = iter(range(8100, 8200))


def read_part(sandbox, number):
    digest = sh(sandbox, f"set -o pipefail; dd if=part{number} iflag=direct bs=1M | md5sum")
    assert digest.split()[0] == hashlib.md5(PART[number]).hexdigest()


def cache_memory(host, sandbox):
    """Or a guest could stop at any page that its template's first start did not read."""
    host.run(f"dd if=/proc/{vmm(host, sandbox.sandbox_id)}/root/memory of=/dev/null bs=1M")


def objects(host):
    return {path.name for path in (host.scratch / "s3/lab/nodes/layers").glob("*/*")}


@pytest.fixture(scope="module")
def link(node, host):
    """The way to a repository that has `base`, and the snapshot `parts` with its files."""
    with s3(host.scratch / "s3") as relay:
        source = create()
        for number, content in enumerate(PART):
            source.files.write(f"part{number}", content)
        sh(source, "sync; echo 3 >/proc/sys/vm/drop_caches", user="root")
        source.create_snapshot(name="parts")
        source.kill()
        store = f"--store 's3://lab/nodes?endpoint=http://{relay.address}'"
        with empty_node(node, "first", next(PORTS), f"{store} {shared(host)}") as first:
            with node.stopped():
                host.run(f"cp -a {node.data}/layers {first.data}")
                host.run(f"cp {node.data}/catalog.db {host.home}/shared.db")
                host.attempt(f"cp {node.data}/catalog.db-wal {host.home}/shared.db-wal")
            node.clear()
            first.start()
            until("the first uploads", lambda: first.listing("/snapshots")[0]["inRepository"], 900)
        yield relay
    host.run(f"rm {host.home}/shared.db*")


def shared(host):
    return f"--catalog {host.home}/shared.db"


@pytest.fixture
def fresh(node, host, link):
    """The catalog remembers the repository."""
    link.takes_uploads, link.lies = True, 0
    with empty_node(node, "fresh", next(PORTS), shared(host)) as fresh:
        yield fresh


def start(node, flags=""):
    node.stop()
    node.more = (f"{shared(node.host)} {flags}", AWS)
    node.start()


def refusal(node, flags):
    done = node.host.attempt(
        f"{AWS} {node.host.coppice} serve --listen 127.0.0.1:0 {node.flags} {flags}"
    )
    assert done.status == 1
    return done.err


def test_a_pause_resumes_on_a_node_with_an_empty_disk(node, host, link):
    with empty_node(node, "one", next(PORTS), shared(host)) as one:
        one.start()
        sandbox = create("parts")
        pid, written = detach(sandbox, "sleep 9999"), mark(sandbox)
        with empty_node(node, "rival", 0, "") as rival:
            assert "another node is using" in refusal(rival, shared(host))
        assert one.api("POST", "/node/drain")["paused"] == [sandbox.sandbox_id]
        one.await_exit()
    with empty_node(node, "two", next(PORTS), shared(host)) as two:
        two.start()
        assert two.api("GET", f"/sandboxes/{sandbox.sandbox_id}")["inRepository"]
        moved = connect(sandbox.sandbox_id)
        assert marks(moved) == written
        assert pid in [process.pid for process in moved.commands.list()]
        read_part(moved, 0)
        storage = two.cli_json("df")
        assert 0 < storage["cache"]["bytes"] < storage["repository"]["layerBytes"] / 2
        assert storage["repository"]["storedBytes"] < storage["repository"]["layerBytes"]


def test_a_first_start_with_a_profile_that_may_not_list_the_bucket(node, host, link):
    keys = f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {KEY}\n"
    host.put(f"{host.home}/account/.aws/credentials", keys.encode())
    # If the profile were passed over, the search for a role must stay on this host.
    env = f"HOME={host.home}/account AWS_PROFILE=lab AWS_METADATA_ENDPOINT=http://127.0.0.1:1"
    store = f"--store 's3://lab/unlisted?endpoint=http://{link.address}'"
    link.hides_absence = True
    try:
        with empty_node(node, "unlisted", next(PORTS), store, env) as unlisted:
            unlisted.start()
    finally:
        link.hides_absence = False
    assert (host.scratch / "s3/lab/unlisted/repository.json").exists()


def test_an_outage_delays_only_what_is_not_cached(fresh, host, link):
    start(fresh)
    waiting, cached, doomed, paused = (create("parts") for _ in range(4))
    cache_memory(host, paused)
    written = mark(paused)
    for sandbox in (waiting, doomed):
        read_part(sandbox, 0)
    with ThreadPoolExecutor() as pool, link.outage():
        read = pool.submit(read_part, waiting, 3)
        doomed.commands.run("dd if=part3 iflag=direct bs=1M | md5sum", background=True)
        until("a read to fail", lambda: "cannot fetch a layer yet" in fresh.log_tail())
        read_part(cached, 0)
        assert doomed.kill()
        paused.pause()
        info = f"/sandboxes/{paused.sandbox_id}"
        until("an upload to fail", lambda: fresh.cli_json("df")["repository"]["error"])
        assert fresh.api("GET", info)["inRepository"] is False
        assert not read.done()
        link.is_down = False
        read.result()
    until("the upload to catch up", lambda: fresh.api("GET", info)["inRepository"])
    assert marks(connect(paused.sandbox_id)) == written


def test_a_read_fails_after_the_fetch_time_and_a_restart_loses_no_upload(fresh, host, link):
    start(fresh)
    sandbox = create("parts")
    cache_memory(host, sandbox)
    read_part(sandbox, 0)
    with link.outage():
        snapshot = fresh.api("POST", f"/sandboxes/{sandbox.sandbox_id}/snapshots", {}, status=201)
        assert not snapshot["inRepository"]
        fresh.stop("KILL")
        start(fresh, "--fetch-time 2")
        with pytest.raises(CommandExitException, match="Input/output error"):
            read_part(connect(sandbox.sandbox_id), 3)
    read_part(sandbox, 3)
    await_uploads(fresh)
    assert all(each["inRepository"] for each in fresh.listing("/snapshots"))


def test_corrupt_blocks_are_fetched_again(fresh, host, link):
    link.lies = 3
    start(fresh)
    sandbox = create("parts")
    assert link.lies == 0
    link.lies = 2
    read_part(sandbox, 1)
    assert link.lies == 0
    # Every cached MiB of the disk layer that holds the files goes bad.
    sizes = host.run(f"cd {fresh.data}/layers && stat -c '%s %n' * | sort -n").splitlines()
    name = next(line.split()[1] for line in sizes if int(line.split()[0]) > PARTS * 8 * MIB)
    host.run(
        f"for at in $(seq {PARTS * 8}); do echo bad |"
        f" dd of={fresh.data}/layers/{name} bs=1M seek=$at conv=notrunc; done"
    )
    read_part(sandbox, 1)
    assert "is fetched again" in fresh.log_tail(200)


@pytest.mark.slow
def test_the_cache_keeps_its_bound_through_a_crash(fresh, link):
    start(fresh, "--cache-size 64M")
    sandbox = create("parts")
    written = mark(sandbox)
    for number in range(PARTS):
        read_part(sandbox, number)
        assert sum(fresh.layers().values()) <= 65 * MIB
        if number == 2:
            fresh.restart("KILL")
    assert marks(sandbox) == written
    link.takes_uploads = False
    before = fresh.layers()
    sandbox.pause()
    only_copies = fresh.layers_since(before)
    until("an upload to fail", lambda: fresh.cli_json("df")["repository"]["error"])
    fresh.cli("gc")
    read_part(create("parts"), 0)
    assert only_copies
    assert only_copies.items() <= fresh.layers().items()
    assert marks(connect(sandbox.sandbox_id)) == written
    link.takes_uploads = True
    await_uploads(fresh)


def test_objects_go_with_their_last_user(fresh, host, link):
    start(fresh)
    fresh.cli("gc")
    before, sandbox = objects(host), create("parts")
    written = mark(sandbox)
    snapshot = sandbox.create_snapshot().snapshot_id
    await_uploads(fresh)
    assert len(objects(host) - before) == 2
    child = create(snapshot)
    sandbox.kill()
    fresh.cli(f"snapshot rm {snapshot}")
    assert fresh.cli_json("gc")["objects"] == 0
    assert marks(child) == written
    with link.outage():
        child.kill()
        until("gc to fail", lambda: "the repository s3://lab" in fresh.try_cli("gc").err)
    until("the background collector", lambda: objects(host) == before)


def test_a_full_disk_gives_an_error_and_loses_nothing(fresh, host):
    with host.fillable(fresh.data):
        try:
            start(fresh, "--fetch-time 2")
            free = f"$(df -k {fresh.data} | awk 'END {{print $4}}')"
            host.run(f"fallocate -l $(({free} - 512))k {fresh.data}/filler")
            refused = fresh.request("POST", "/v2/sandboxes", {"templateID": "parts"})
            assert refused.is_server_error
            assert any(word in refused.text.lower() for word in ("space", "full")), refused.text
        finally:
            host.run(f"rm -f {fresh.data}/filler")
        start(fresh)
        sandbox = create("parts")
        read_part(sandbox, 4)
        sandbox.kill()
        fresh.stop()


def test_a_change_that_would_lose_layers_is_refused(fresh, node, host, link):
    assert "copied there first" in refusal(fresh, f"{shared(host)} --store {host.home}/new")
    assert "belongs to the catalog" in refusal(fresh, f"--catalog {node.data}/catalog.db")
    host.run(f"rm {fresh.data}/catalog.db; touch {fresh.data}/layers/{'0' * 32}")
    for flags in ("", shared(host)):
        assert "lacks the catalog that knows them" in refusal(fresh, flags)
    host.run(f"rm {fresh.data}/layers/*")
    store = f"--store 's3://lab/nodes?endpoint=http://{link.address}'"
    assert "another catalog" in refusal(fresh, store)
    assert node.cli_json("df")["repository"] is None
