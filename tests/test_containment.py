"""What one guest can do to itself, to its neighbours and to the node."""

import os
import time
from contextlib import suppress

import pytest
from e2b import CommandExitException, Volume

from lab import outside
from lab.census import cgroups, status, vmm
from lab.guest import MIB, create, detach, proxied, route, sh, start_server
from lab.host import OUTSIDE
from lab.util import until


def test_a_vmm_has_limits_also_after_a_restart(node, host):
    sandbox = create()
    cpus = sandbox.get_info().cpu_count
    node.restart("KILL")
    folders = cgroups(host, sandbox.sandbox_id)

    def limit(*names):
        files = " ".join(f"{folder}/{name}" for folder in folders for name in names)
        return int(host.attempt(f"cat {files}").out.split()[0])

    for folder in folders:
        assert int(host.run(f"cat {folder}/cgroup.procs").split()[0]) == vmm(
            host, sandbox.sandbox_id
        )
    assert 1024 * MIB < limit("memory.max", "memory.limit_in_bytes") < 2560 * MIB
    assert limit("cpu.max", "cpu.cfs_quota_us") == cpus * 100_000 + 50_000
    assert limit("pids.max") == cpus + 128
    sandbox.kill()
    until("its cgroup to go", lambda: not cgroups(host, sandbox.sandbox_id))


def test_envd_answers_through_a_fork_bomb(scale):
    sandbox = create()
    # The usual limit takes an emulated guest minutes to reach.
    if most := scale(150, 0):
        sh(sandbox, f"echo {most} >/sys/fs/cgroup/commands/pids.max", user="root")
    bomb = "import os\nwhile True:\n  try: os.fork()\n  except OSError: pass"
    pid = detach(sandbox, 'exec python3 -Sc "$BOMB"', envs={"BOMB": bomb})
    events = "/sys/fs/cgroup/commands/pids.events", "/sys/fs/cgroup/commands/memory.events"

    def at_a_limit():
        lines = "".join(map(sandbox.files.read, events)).splitlines()
        return any(line.startswith("max ") and line != "max 0" for line in lines)

    until("the bomb to meet a limit", at_a_limit, timeout=scale(180, 3600))
    sandbox.files.write("note", "alive")
    assert (sandbox.files.read("note"), sandbox.is_running()) == ("alive", True)
    assert sandbox.commands.kill(pid)
    until("it to end", lambda: int(sandbox.files.read("/sys/fs/cgroup/commands/pids.current")) < 9)
    assert sh(sandbox, "pgrep -c python3 || true") == "0"


def test_envd_answers_without_memory_and_without_disk(host, scale):
    sandbox = create()
    # The test host takes minutes to fill a whole guest.
    if host.engine == "firecracker" and scale(1, 0):
        sh(sandbox, "echo 48M >/sys/fs/cgroup/commands/memory.max", user="root")
    # Memory that belongs to no process, so that no kill frees it.
    fill = "mount -o remount,size=200% /dev/shm; cat /dev/zero >/dev/shm/all"
    with pytest.raises(CommandExitException):
        sh(sandbox, fill, user="root", timeout=900)
    assert sandbox.files.get_info("/dev/shm/all").size > 32 * MIB
    sandbox.files.remove("/dev/shm/all")
    with suppress(CommandExitException):
        sh(sandbox, "fallocate -l 1T /all; cat /dev/zero >/rest", user="root")
    assert int(sh(sandbox, "df --output=avail / | tail -n 1")) < 1024
    sandbox.files.remove("/all")
    sandbox.files.write("note", "alive")
    assert sh(sandbox, "cat note") == "alive"


def test_a_kill_ends_the_group_and_spares_a_new_session(sandbox):
    pid = detach(sandbox, "sleep 7001 & setsid sleep 7002 & wait")

    def sleepers():
        return sh(sandbox, "pgrep -ax sleep | cut -d ' ' -f 3 | sort").split()

    until("both to start", lambda: sleepers() == ["7001", "7002"])
    assert sandbox.commands.kill(pid)
    until("only the session to be left", lambda: sleepers() == ["7002"])


def test_floods_from_a_guest_do_not_grow_the_node(node, host, sandbox, scale):
    flooder = create()
    start_server(node, flooder)

    def node_mib():
        return int(status(host, node.pid)["RssAnon"].split()[0]) >> 10

    before, logged = node_mib(), len(node.log_tail(100_000))
    floods = [
        "yes >/dev/console",
        "yes >/dev/udp/169.254.0.1/53",
        "while :; do yes >/dev/tcp/169.254.0.1/53; done",
        "while :; do echo >/dev/udp/10.77.0.1/9; done",
    ]
    for flood in floods:
        detach(flooder, f"exec 2>/dev/null; {flood}", user="root")
    # An answer without end, which nobody reads.
    with node.http.stream("GET", f"{node.url}/events", headers=route(flooder.sandbox_id, 8080)):
        time.sleep(scale(4, 8))
        assert node_mib() < before + 16
    assert len(node.log_tail(100_000)) < logged + 4096
    assert sh(sandbox, f"curl -sS http://{outside.NAME}/") == host.address
    assert proxied(node, flooder.sandbox_id, "/name").is_success


@pytest.mark.long("it waits for limited transfers")
def test_rates_are_limited(node):
    """A limit is a least time, which no slow machine can break."""

    def seconds(sandbox, command):
        start = time.monotonic()
        sh(sandbox, command)
        return time.monotonic() - start

    outside.files["/large"] = bytes(5 * MIB)
    with node.configured("--disk-rate 2 --disk-iops 100 --network-rate 1"):
        limited = create()
        direct = "dd if=/dev/zero of=file oflag=direct status=none"
        assert seconds(limited, f"{direct} bs=1M count=8") > 3.5
        assert seconds(limited, f"{direct} bs=4K count=400") > 3.5
        assert seconds(limited, f"curl -sSo /dev/shm/large http://{OUTSIDE}/large") > 4
        assert seconds(limited, f"curl -sSH Expect: -T /dev/shm/large -X POST {OUTSIDE}/up") > 4
        limited.kill()
    outside.posts.clear()


def test_a_guest_is_not_offered_nested_virtualisation():
    assert not {"vmx", "svm"} & set(create().files.read("/proc/cpuinfo").split())


@pytest.mark.ublk
def test_every_drive_bypasses_the_page_cache(node, host, scale):
    """With many vCPUs, Firecracker opens its drives after more than 64 other files."""
    volume = Volume.create("direct")
    mounts = [{"name": volume.name, "path": "/data"}]
    wanted = {"templateID": "base", "cpuCount": scale(1, 8), "volumeMounts": mounts}
    pid = vmm(host, node.api("POST", "/v2/sandboxes", wanted, status=201)["sandboxID"])
    flags = host.run(
        f"cd /proc/{pid}; for fd in $(ls fd); do [ ! -b fd/$fd ] || grep ^flags fdinfo/$fd; done"
    )
    assert [int(line.split()[1], 8) & os.O_DIRECT for line in flags.splitlines()] == [
        os.O_DIRECT
    ] * 2
    node.clear()
    assert Volume.destroy(volume.volume_id)
