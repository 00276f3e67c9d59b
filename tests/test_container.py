"""A sandbox against a container: the same probes, on the same image, under crun and in a guest.

The container is configured as `docker run` does it. Moby has the mounts and capabilities in
oci/defaults.go, the files in daemon/initlayer, and the sysctls in daemon/oci_linux.go.
crun runs in a second sandbox, so the kernel is the same and this machine's setup plays no part.
"""

import json

import pytest

from lab import borrowed
from lab.guest import create, sh

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
NAME = "0123456789ab"
FILES = {
    "hostname": f"{NAME}\n",
    "resolv.conf": "nameserver 203.0.113.1\n",
    "hosts": f"""127.0.0.1 localhost
::1 localhost ip6-localhost ip6-loopback
fe00::0 ip6-localnet
ff00::0 ip6-mcastprefix
ff02::1 ip6-allnodes
ff02::2 ip6-allrouters
172.17.0.2 {NAME}
""",
}
CAPABILITIES = """CHOWN DAC_OVERRIDE FSETID FOWNER MKNOD NET_RAW SETGID SETUID SETFCAP SETPCAP
    NET_BIND_SERVICE SYS_CHROOT KILL AUDIT_WRITE"""
NAMESPACES = ["mount", "network", "uts", "pid", "ipc", "cgroup"]
MOUNTS = [
    ("/proc", "proc", "nosuid noexec nodev"),
    ("/dev", "tmpfs", "nosuid strictatime mode=755 size=65536k"),
    ("/dev/pts", "devpts", "nosuid noexec newinstance ptmxmode=0666 mode=0620 gid=5"),
    ("/sys", "sysfs", "nosuid noexec nodev ro"),
    ("/sys/fs/cgroup", "cgroup", "nosuid noexec nodev ro"),
    ("/dev/mqueue", "mqueue", "nosuid noexec nodev"),
    ("/dev/shm", "tmpfs", "nosuid noexec nodev mode=1777 size=65536k"),
]
# What the daemon's systemd unit passes on.
LIMITS = {"NOFILE": 1 << 20, "NPROC": (1 << 64) - 1, "CORE": (1 << 64) - 1}

HELPERS = """
    can() { if "$@" >/dev/null 2>&1; then echo yes; else echo no; fi; }
    as_user() { setpriv --reuid 1000 --regid 1000 --clear-groups "$@"; }
    has() { grep -q "^[^ ]* $1 [^ ]* [^ ]*$2" /proc/mounts; }
"""
SOCKETS = """
import socket
socket.create_server(("", 80))
socket.create_server(("::1", 443), family=socket.AF_INET6)
socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP)
"""
# Each has its command, and the answer that both must give.
SAME = {
    "host name": (
        'can test "$(</etc/hostname) $(printenv HOSTNAME)" = "$(uname -n) $(uname -n)"',
        "yes",
    ),
    "own address": ("hostname -i | grep -vc ^127", "1"),
    "usual hosts": ("getent hosts localhost ip6-loopback ip6-allnodes ip6-localnet | wc -l", "4"),
    "name server": ("grep -c ^nameserver /etc/resolv.conf", "1"),
    "hosts can grow": ("can sh -c 'echo 127.0.0.9 db >>/etc/hosts && getent hosts db'", "yes"),
    "bound files": ("can rm /etc/hosts; can rm /etc/hostname", "no no"),
    "modes in /etc": ("stat -c %a /etc/{hosts,hostname,resolv.conf}", "644 644 644"),
    "mtab": ("readlink /etc/mtab", "/proc/mounts"),
    "dockerenv": ("can test -f /.dockerenv", "yes"),
    "machine ID": ("can test -e /etc/machine-id", "no"),
    "on the root": ("stat -c %m /run /var/run/ /tmp /var/tmp", "/ / / /"),
    "scratch modes": ("stat -c %a /tmp /run/lock /dev/shm /dev/mqueue", "1777 1777 1777 1777"),
    "mounts": (
        "stat -fc %T /proc /sys /dev/{.,pts,shm,mqueue}",
        "proc sysfs tmpfs devpts tmpfs mqueue",
    ),
    "cgroup version": ("stat -fc %T /sys/fs/cgroup", "cgroup2fs"),
    "devices": (
        "stat -Lc %t:%T:%a /dev/{null,zero,full,random,urandom,tty,ptmx}",
        "1:3:666 1:5:666 1:7:666 1:8:666 1:9:666 5:0:666 5:2:666",
    ),
    "links": (
        "readlink /dev/{fd,stdin,stdout,stderr}",
        "/proc/self/fd /proc/self/fd/0 /proc/self/fd/1 /proc/self/fd/2",
    ),
    "terminals": ("as_user script -qc 'stat -c %u:%g $(tty)' /dev/null", "1000:5"),
    "low ports and ping": (f"can as_user python3 -S -c '{SOCKETS}'", "yes"),
    "sysctls": (
        "cat /proc/sys/net/{ipv4/{ip_local_port_range,ping_group_range},core/somaxconn}",
        "32768 60999 0 2147483647 4096",
    ),
    "limits": (
        "ulimit -u; ulimit -Hn; ulimit -Hc; ulimit -f",
        "unlimited 1048576 unlimited unlimited",
    ),
    "umask and priority": ("umask; nice", "0022 0"),
    "signals": ("grep SigBlk /proc/self/status", "SigBlk: 0000000000000000"),
    "descriptors": ("ls /proc/self/fd", "0 1 2 3"),
    "variables": ("echo $HOME $PATH", f"/root {PATH}"),
    "shared memory": ("can fallocate -l 63M /dev/shm/room; rm /dev/shm/room", "yes"),
    "inodes": ("can test $(stat -fc %d /) -gt 500000", "yes"),
    "set-user-ID": ("as_user sudo id -u", "0"),
}
# Each has its command, the container's answer and the sandbox's. docs/guest.md lists them too.
DIFFERENT = {
    # The VM is the boundary, so root may do all that it may under `docker run --privileged`.
    "mounting": ("can unshare --mount true", "no", "yes"),
    "writable kernel settings": (
        "can has /sys rw; can test -w /proc/sys/vm/swappiness",
        "no no",
        "yes yes",
    ),
    "more devices": ("can ls /dev/{fuse,net/tun,loop0,kmsg}", "no", "yes"),
    "masked files": ("can test -s /proc/kcore", "no", "yes"),
    # Docker forbids these two, and no task can depend on that.
    "programs in /dev/shm": ("can has /dev/shm noexec", "yes", "no"),
    "replacing resolv.conf": ("can sed -i s/x/x/ /etc/resolv.conf", "no", "yes"),
    # A guest has its own kernel, whose first process reaps orphans as `docker run --init` does.
    "first process": ("cat /proc/1/comm", "bash", "init"),
    "kernel threads": ("can pgrep kthreadd", "no", "yes"),
    # Commands see the whole tree, in which a Docker daemon or systemd can make cgroups.
    "cgroup": ("cat /proc/self/cgroup", "0::/", "0::/commands"),
    # Programs that close every possible descriptor would take a million system calls to start.
    "soft limit on files": ("ulimit -Sn", "1048576", "65536"),
    # Most of Docker's hosts hand core dumps to a service, so none appears beside a task's files.
    "soft limit on core dumps": ("ulimit -Sc", "unlimited", "0"),
    # The E2B SDKs' users expect them.
    "account variables": ("echo ${USER-none} ${LOGNAME-none}", "none none", "root root"),
    "guest tools": ("can test -d /.coppice/bin", "no", "yes"),
}


def script():
    probes = {name: probe[0] for name, probe in (SAME | DIFFERENT).items()}
    lines = (f"echo '{name}'=$({{ {command}; }} 2>&1)" for name, command in probes.items())
    return "\n".join([HELPERS, *lines])


def answers(output):
    return {name: " ".join(text.split()) for name, text in (line.split("=", 1) for line in output)}


@pytest.fixture
def container():
    """What the probes print under crun."""
    machine = create()
    borrowed.install(machine, ["crun"], [])
    mounts = [
        {"destination": to, "type": kind, "source": kind, "options": options.split()}
        for to, kind, options in MOUNTS
    ]
    for name, text in FILES.items():
        source = f"/opt/{name}"
        machine.files.write(source, text, user="root")
        mounts.append({"destination": f"/etc/{name}", "source": source, "options": ["rbind"]})
    capabilities = [f"CAP_{name}" for name in CAPABILITIES.split()]
    config = {
        "ociVersion": "1.0.0",
        "root": {"path": "rootfs"},
        "hostname": NAME,
        "mounts": mounts,
        "process": {
            "args": ["/bin/bash", "-c", script()],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "env": [f"PATH={PATH}", f"HOSTNAME={NAME}"],
            "capabilities": dict.fromkeys(("bounding", "permitted", "effective"), capabilities),
            "rlimits": [{"type": f"RLIMIT_{k}", "soft": v, "hard": v} for k, v in LIMITS.items()],
        },
        "linux": {
            "namespaces": [{"type": kind} for kind in NAMESPACES],
            "maskedPaths": ["/proc/kcore", "/proc/keys", "/proc/timer_list", "/sys/firmware"],
            "readonlyPaths": ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys"],
            "sysctl": {
                "net.ipv4.ip_unprivileged_port_start": "0",
                "net.ipv4.ping_group_range": "0 2147483647",
            },
        },
    }
    machine.files.write("/opt/config.json", json.dumps(config), user="root")
    # A plain bind holds the image's files, and none of the sandbox's mounts.
    start = f"""
        set -e; {borrowed.RUN}
        cd /opt; mkdir rootfs; mount --bind / rootfs
        touch rootfs/.dockerenv; ln -sf /proc/mounts rootfs/etc/mtab
        run crun run {NAME}
    """
    return answers(sh(machine, start, user="root").splitlines())


def test_a_sandbox_differs_from_a_container_only_as_listed(container):
    same = {name: answer for name, (_, answer) in SAME.items()}
    assert container == same | {name: answer for name, (_, answer, _) in DIFFERENT.items()}
    # The SDK's login shell has put a folder of the user's in front.
    guest = answers(sh(create(), f"PATH=${{PATH#*:}}\n{script()}", user="root").splitlines())
    assert guest == same | {name: answer for name, (_, _, answer) in DIFFERENT.items()}
