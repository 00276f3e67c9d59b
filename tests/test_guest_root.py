"""What a guest's root may do: load kernel modules, and wreck its machine without harming envd."""

import re
from pathlib import Path

import pytest
from e2b import PtySize

from lab import borrowed
from lab.guest import connect, create, fork, proxied, sh, start_server
from lab.util import PATIENCE


def root(sandbox, script):
    return sh(sandbox, f"set -e\n{borrowed.RUN}\n{script}", user="root")


@pytest.fixture
def machine():
    """A sandbox with firewall tools."""
    sandbox = create(envs={"XTABLES_LIBDIR": "/opt/xtables"})
    extensions = list(Path("/usr/lib").glob("*/xtables"))
    borrowed.install(sandbox, ["iptables-restore", "iptables-legacy", "nft"], extensions)
    return sandbox


def test_modules_load_on_demand(machine):
    rules = """
        *filter
        -A OUTPUT -p tcp -m multiport --dports 80,81 -m owner --uid-owner 0 -j LOG
        -A OUTPUT -p tcp --dport 81 -j REJECT
        COMMIT
        *nat
        -A OUTPUT -p tcp --dport 82 -j REDIRECT --to-ports 49983
        COMMIT
    """
    machine.files.write("/tmp/rules", re.sub(r"(?m)^ +", "", rules))
    script = """
        run iptables-restore </tmp/rules
        curl -so /dev/null -w '%{http_code}\n' 127.0.0.1:82/health
        curl -s 127.0.0.1:81 || dmesg | grep -o -m1 DPT=81
        ip tuntap add mode tun dev t0
        tc qdisc add dev t0 root netem delay 5ms
        cd /tmp && truncate -s 2M disk && /.coppice/bin/mkdosfs disk >/dev/null
        mount -t vfat $(losetup --find --show disk) /mnt && stat -fc %T /mnt
        mount -t binfmt_misc none /proc/sys/fs/binfmt_misc && cat /proc/sys/fs/binfmt_misc/status
    """
    assert root(machine, script).split() == ["204", "DPT=81", "msdos", "enabled"]
    # `base` has no programs for these two, so they are asked for as the kernel would.
    names = "for name in fs-squashfs ip_set_hash:ip; do /.coppice/modules/load -q -- $name; done"
    # This is how iptables-legacy asks.
    loaded = root(machine, f"{names}; /.coppice/modules/load ip6_tables -q; ls /sys/module")
    assert {"squashfs", "ip_set_hash_ip", "ip6_tables"} <= set(loaded.split())
    assert "no module 'nope'" in root(machine, "! /.coppice/modules/load nope 2>&1")


def test_a_user_namespace_can_mount_proc():
    assert sh(create(), "unshare -Urpf --mount-proc sh -c 'echo $$'") == "1"


def check(sandbox):
    """Commands, terminals, files and metrics all work."""
    assert sh(sandbox, "echo $UID; read -r line </dev/shm/kept; echo $line").split() == [
        "1000",
        "work",
    ]
    assert sh(sandbox, "echo $UID", user="root") == "0"
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=PATIENCE)
    sandbox.pty.send_stdin(terminal.pid, b"exit 0\n")
    assert terminal.wait().exit_code == 0
    assert sandbox.files.read("result") == "work\n"
    assert sandbox.get_metrics()[-1].mem_total > 0


def test_nothing_that_root_does_to_its_machine_stops_envd(node, machine):
    sh(machine, "echo work | tee result /dev/shm/kept")
    start_server(node, machine)
    root(machine, "ip link set eth0 down; ip link set eth0 up")
    assert proxied(node, machine.sandbox_id, "/name").text == machine.sandbox_id
    for damage in [
        "run iptables-legacy -P INPUT DROP; run iptables-legacy -P OUTPUT DROP",
        "run nft 'table inet t { chain c { type filter hook input priority 0; policy drop; }; }'",
        "ip route flush table all; ip address flush eth0; ip link set lo down; ip link del eth0",
        "rm /etc/passwd /etc/group; umount /etc/hosts; rm /etc/hosts",
        "umount -l /sys/fs/cgroup /sys /dev/pts /.coppice; mount -o remount,ro /",
        "rm /dev/{urandom,random,null,ptmx}; umount -l /proc",
    ]:
        root(machine, damage)
    check(machine)
    machine.pause()
    check(connect(machine.sandbox_id))
    (child,) = fork(machine, 1)
    check(child)
    assert sh(child, "/.coppice/bin/hostname") == child.sandbox_id


@pytest.mark.boots
def test_a_wrecked_guest_with_a_stuck_mount_leaves_a_disk_that_boots():
    sandbox = create()
    # What is written to the inner file system can never reach its file on the frozen outer one.
    script = """
        cd /tmp
        for size in 16M 4M; do
            truncate -s $size disk && /.coppice/bin/mke2fs -F disk >/dev/null
            mkdir inside && mount -o loop -t ext4 disk inside && cd inside
        done
        fsfreeze --freeze /tmp/inside && echo stuck >file
        echo work >/run/web.pid && chown user /run/web.pid
        rm /etc/passwd /etc/resolv.conf
        # FS_IOC_SETFLAGS with FS_IMMUTABLE_FL, as `chattr +i` does.
        python3 -Sc 'import fcntl; fcntl.ioctl(3, 0x40086602, bytes([16, 0, 8, 0]))' 3</etc
    """
    root(sandbox, script)
    clone = create(sandbox.create_snapshot(mode="filesystem").snapshot_id)
    assert sh(clone, "cat /run/web.pid; ls /etc/passwd || :", user="root") == "work"
    assert sh(clone, "echo $USER $UID") == "user 1000"
