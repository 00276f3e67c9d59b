"""The test host: an emulated PC that has KVM, ublk and cgroup v2 on any machine."""

import lzma
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .host import ADDRESS, AGENT, AGENT_PORT, BRIDGE, OUTSIDE, Host, copy_seed
from .util import COPPICE, SEED, asset, call, program

DISK = "24G"
# Emulated AMD-V does not tell KVM which register sets a guest turns on. With only SSE, a guest
# then uses XSAVE and loses its vector registers. With protection keys left on, it finds its XSAVE
# sizes wrong and does without. AVX needs XSAVE, so it must not be offered. Without the leaves up
# to 0x8000001e, a guest reads nonsense for the size of its cache lines.
CPU = "max,avx=off,avx2=off,fma=off,f16c=off,vaes=off,xlevel=0x8000001e"
KERNEL_ARGS = "console=ttyS0 loglevel=5 panic=-1 mitigations=off tsc=reliable"
PROGRAMS = ["nft", "docker-registry"]
MODULES = [
    *("virtio_blk", "virtio_net", "kvm-amd", "ublk_drv", "tun", "veth", "sch_tbf"),
    *("nf_tables", "nft_chain_nat", "nft_ct", "nft_masq", "nft_nat", "nft_redir", "nft_limit"),
    *("nft_reject_inet", "nft_reject_ipv4", "nft_fib_inet", "nf_conntrack_netlink"),
    *("nft_log", "nfnetlink_log", "nft_connlimit"),
]

EARLY_INIT = """#!/bin/busybox sh
set -e
/bin/busybox mount -t devtmpfs dev /dev
for module in /modules/*; do /bin/busybox insmod $module; done
/bin/busybox mount -t ext4 -o noatime,noinit_itable /dev/vda /root
exec /bin/busybox switch_root /root /init
"""

INIT = f"""#!/bin/sh
export PATH=/usr/local/bin:/bin HOME=/root AGENT_DIR=/run
mount -t devtmpfs dev /dev
mkdir -p /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t cgroup2 cgroup /sys/fs/cgroup
mount -t fusectl fusectl /sys/fs/fuse/connections
mount -t tmpfs run /run
mount -t tmpfs shm /dev/shm
ip link set lo up
ip link set eth0 up
ip address add $ADDRESS/24 dev eth0
ip route add default via {OUTSIDE}
nc -ll -p {AGENT_PORT} -e /bin/sh /agent.sh &
wait
"""

ETC = {
    "passwd": "root:x:0:0::/root:/bin/sh\n",
    "group": "root:x:0:\n",
    "hosts": "127.0.0.1 localhost\n",
    "resolv.conf": f"nameserver {OUTSIDE}\n",
}


def place(path: Path, content: bytes, mode: int = 0o755) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(mode)


def install(binary: Path, root: Path, name: str) -> None:
    """Copies a program, and the libraries that it loads."""
    place(root / "usr/local/bin" / name, binary.read_bytes())
    # ldd fails on a static program, which has nothing to list.
    listed = subprocess.run(["ldd", binary], capture_output=True, text=True, check=False).stdout
    for library in re.findall(r"(/\S+) \(0x", listed):
        place(root / library[1:], Path(library).read_bytes())


def load_order(kernel: Path) -> list[bytes]:
    """The modules, each after those it depends on."""
    files = {p.name.split(".")[0].replace("-", "_"): p for p in kernel.rglob("*.ko.xz")}
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        name = name.replace("-", "_")
        if name and name not in ordered:
            module = lzma.decompress(files[name].read_bytes())
            for names in re.findall(rb"\0depends=([\w,-]*)\0", module):
                for dependency in names.decode().split(","):
                    add(dependency)
            ordered[name] = module

    for name in MODULES:
        add(name)
    return list(ordered.values())


class TestHost(Host):
    """Its node runs Firecracker. `power_off` loses what was not yet on its disk."""

    __test__ = False
    engine = "firecracker"
    block = os.environ.get("LAB_BLOCK", "ublk")
    home = "/srv"
    memory_mib = 6144
    coppice = "/usr/local/bin/coppice"

    def __init__(
        self,
        scratch: Path,
        kernel: Path | None = None,
        extra: Iterable[Path] = (),
        address: str = ADDRESS,
    ) -> None:
        super().__init__(scratch, address)
        self.cgroup = "coppice"
        package = kernel or asset("debian", "kernel_package")
        if package is None:
            raise RuntimeError(f"no kernel package in {SEED}; `make seed` gets it")
        self._build_kernel(package)
        self._build_disk(extra)
        call("ip", "tuntap", "add", self.link, "mode", "tap")
        call("ip", "link", "set", self.link, "master", BRIDGE, "up")

    def _build_kernel(self, package: Path) -> None:
        kernel, early = self.scratch / "kernel", self.scratch / "early"
        call("dpkg-deb", "-x", package, kernel)
        next(kernel.rglob("vmlinuz*")).rename(self.scratch / "vmlinuz")
        place(early / "bin/busybox", program("busybox").read_bytes())
        place(early / "init", EARLY_INIT.encode())
        for index, module in enumerate(load_order(kernel)):
            place(early / f"modules/{index:02}.ko", module)
        for folder in ("dev", "root"):
            (early / folder).mkdir()
        names = call("find", ".", cwd=early)
        archive = call("busybox", "cpio", "-o", "-H", "newc", stdin=names, cwd=early)
        (self.scratch / "initramfs").write_bytes(archive)
        shutil.rmtree(kernel)
        shutil.rmtree(early)

    def _build_disk(self, extra: Iterable[Path]) -> None:
        root = self.scratch / "root"
        place(root / "bin/busybox", program("busybox").read_bytes())
        for applet in set(call("busybox", "--list").decode().split()) - {"busybox", *PROGRAMS}:
            (root / "bin" / applet).symlink_to("busybox")
        for binary in [*map(program, PROGRAMS), COPPICE, *extra]:
            if binary.exists():
                install(binary, root, binary.name)
        if vmm := shutil.which("firecracker") or asset("firecracker"):
            install(Path(vmm), root, "firecracker")
        place(root / "init", INIT.encode())
        place(root / "agent.sh", AGENT.read_bytes())
        for name, content in ETC.items():
            place(root / "etc" / name, content.encode(), 0o644)
        for folder in ("dev", "proc", "sys", "run", "tmp", "root", "mnt", "var/tmp"):
            (root / folder).mkdir(parents=True)
        copy_seed(root / "srv/seed")
        options = ["-q", "-t", "ext4", "-m", "0", "-N", "65536", "-E", "lazy_journal_init=1"]
        call("mke2fs", *options, "-d", root, self.scratch / "disk", DISK)
        shutil.rmtree(root)

    def boot(self) -> None:
        # One CPU: with two, the emulated kernel panics now and then while it patches its own code.
        self._launch(
            *("qemu-system-x86_64", "-M", "q35", "-accel", "tcg", "-cpu", CPU, "-smp", "1"),
            *("-m", str(self.memory_mib), "-nodefaults", "-display", "none", "-no-reboot"),
            *("-serial", "stdio", "-kernel", self.scratch / "vmlinuz"),
            *("-initrd", self.scratch / "initramfs"),
            *("-append", f"{KERNEL_ARGS} ADDRESS={self.address}"),
            *("-drive", f"file={self.scratch}/disk,format=raw,if=virtio,cache=unsafe"),
            *("-netdev", f"tap,id=lab,ifname={self.link},script=no,downscript=no"),
            *("-device", f"virtio-net-pci,netdev=lab,mac={self.mac},romfile="),
        )
        self._await_agent()

    @contextmanager
    def fillable(self, folder: str) -> Iterator[None]:
        """The disk is the test host's own, so any folder may be filled where it is."""
        yield
