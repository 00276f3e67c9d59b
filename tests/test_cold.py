"""Sandboxes straight from images, and in other sizes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from lab import images
from lab.guest import connect, create, fork, mounted_at, sh
from lab.util import until

pytestmark = [pytest.mark.boots, pytest.mark.usefixtures("building", "registry")]
SMALL = {"cpuCount": 1, "memoryMB": 256}
SIZE = "nproc; free -m | awk '/Mem/ { print int($2 / 128) + 1 }'"


@pytest.fixture(scope="module")
def image(host):
    return images.publish(host, "cold", images.busybox_layer({}), Env=["KIND=cold"])


def cold(node, **fields):
    return connect(
        node.api("POST", "/sandboxes-cold", {**SMALL, **fields}, status=201)["sandboxID"]
    )


def count(node, operation):
    """How many VMs the node has started in this way since it started itself."""
    return node.scrape()["coppice_stage_seconds_count", operation, "envd"]


@pytest.mark.slow
def test_a_size_boots_once_even_if_its_client_gives_up(node, image):
    request, boots = {"image": image, "diskSizeMB": 300, **SMALL}, count(node, "boot")
    with suppress(httpx.ReadTimeout):
        node.request("POST", "/sandboxes-cold", request, timeout=1)
    with ThreadPoolExecutor() as pool:
        sandboxes = list(pool.map(lambda _: cold(node, **request), range(3)))
    sandboxes.append(cold(node, **request))
    assert count(node, "boot") == boots + 1
    until("only those that were waited for", lambda: len(node.states()) == 4)
    free = "df -m / | awk 'END { print int($4 / 300) }'"
    assert sh(sandboxes[0], f"echo $KIND; {SIZE}; {free}").split() == ["cold", "1", "2", "1"]


def test_a_new_image_needs_no_boot_and_stores_little(node, host, image):
    earlier = cold(node, image=image)
    new = images.publish(host, "new", images.busybox_layer({"name": b"new"}))
    node.cli(f"image convert {new}")
    boots, layers, templates = count(node, "boot"), node.layers(), node.templates()
    began = int(host.run("date +%s"))
    sandbox = connect(node.cli(f"start -q {new} --cpus 1 --memory 256").strip())
    assert sh(sandbox, "cat /name") == "new"
    # Firecracker reads scattered pages one at a time, which would be 8 sectors a request.
    reads, _, sectors, *_ = map(int, sandbox.files.read("/sys/block/vda/stat").split())
    assert sectors >= 24 * reads
    assert (count(node, "boot"), node.templates()) == (boots, templates)
    assert sum(node.layers_since(layers).values()) < 8 << 20
    # What envd adds to the image has today's date, and not the generic guest's.
    assert int(sh(sandbox, "stat -c %Y /etc/passwd")) >= began - 1
    unique = "cat /proc/sys/kernel/random/boot_id; head -c 16 /dev/urandom | md5sum; hostname"
    assert not set(sh(sandbox, unique).splitlines()) & set(sh(earlier, unique).splitlines())

    sh(sandbox, "echo disk >own; echo memory >/dev/shm/own")
    snapshot = sandbox.create_snapshot().snapshot_id
    (child,) = fork(sandbox, 1)
    sandbox.pause()
    for each in (child, create(snapshot), connect(sandbox.sandbox_id)):
        assert sh(each, "cat own /dev/shm/own /name").split() == ["disk", "memory", "new"]


@pytest.mark.slow
def test_a_damaged_generic_guest_is_replaced(node, host, image):
    before = node.layers()
    cold(node, image=image, memoryMB=192).kill()
    new = node.layers_since(before)
    with node.stopped():
        memory = f"{node.data}/layers/{max(new, key=new.get)}"
        host.run(f"dd if=/dev/urandom of={memory} bs=1M seek=1 count=8 conv=notrunc")
    assert sh(cold(node, image=image, memoryMB=192), "echo $KIND") == "cold"


@pytest.mark.slow
def test_a_hot_image_gets_a_snapshot_of_its_own(node, host):
    hot = images.publish(host, "hot", images.busybox_layer({"name": b"hot"}))

    def start():
        sandbox = cold(node, image=hot)
        assert sh(sandbox, "cat /name") == "hot"
        date = mounted_at(sandbox)
        sandbox.kill()
        return date

    assert start() != start()
    for _ in range(18):
        cold(node, image=hot).kill()
    until("two sandboxes to be clones", lambda: start() == start())


def test_metadata_names_an_image_and_a_size(node, image):
    # The size is that of the test above, so that it need not boot again.
    with node.configured("--size-class small=1:256:300"):
        sandbox = create(metadata={"image": image, "size": "small"})
        assert sh(sandbox, f"echo $KIND; {SIZE}").split() == ["cold", "1", "2"]
        request = {"templateID": "base", "metadata": {"size": "huge"}}
        assert "small" in node.error(400, "POST", "/v2/sandboxes", request)


def test_a_size_at_create_is_honoured(node):
    first, second = (create(cpu_count=1, memory_mb=384) for _ in range(2))
    assert (sh(first, SIZE).split(), first.get_info().memory_mb) == (["1", "3"], 384)
    assert mounted_at(first) == mounted_at(second)
    first.pause()
    path = f"/v2/sandboxes/{first.sandbox_id}/connect"
    assert "memory: false" in node.error(400, "POST", path, {"memoryMB": 256})
    node.api("POST", path, {"memoryMB": 256, "memory": False}, status=201)
    assert sh(first, SIZE).split() == ["1", "2"]


def test_attached_drives(node, host, image):
    drives = [
        {
            "driveID": name,
            "source": {"image": images.publish(host, name, images.layer({"name": name.encode()}))},
            "readOnly": name != "c",
        }
        for name in "abc"
    ]
    sandbox = cold(node, image=image, attachedDrives=drives)
    script = """
        cat /mnt/?/name; echo; touch /mnt/a/x 2>/dev/null || echo refused
        echo $NEW >>/mnt/c/log; cat /mnt/c/log
    """
    assert sh(sandbox, script, user="root", envs={"NEW": "1"}).split() == ["abc", "refused", "1"]
    (child,) = fork(sandbox, 1)
    sandbox.pause(keep_memory=False)
    for each, new in ((child, "2"), (connect(sandbox.sandbox_id), "3")):
        assert sh(each, script, user="root", envs={"NEW": new}).split() == [
            "abc",
            "refused",
            "1",
            new,
        ]


def test_bad_images_and_drives(node, image):
    drive = {"image": image, "mountPath": "/data"}
    for status, fields, cause in (
        (404, {"image": f"{images.REGISTRY}/absent"}, "absent"),
        (424, {"image": "127.0.0.1:1/absent"}, "127.0.0.1:1"),
        (400, {"image": "oci:/etc"}, "local"),
        (400, {"image": image, "attachedDrives": [drive] * 9}, "8"),
        (400, {"templateID": "base", "attachedDrives": [drive] * 2}, "two drives"),
        (
            400,
            {"templateID": "base", "attachedDrives": [{**drive, "mountPath": "/etc/passwd"}]},
            "/etc/passwd",
        ),
    ):
        assert cause in node.error(status, "POST", "/sandboxes-cold", fields)
    assert not node.states()


def test_an_image_has_its_own_init(node, host):
    files = {"etc/inittab": b"::respawn:/bin/httpd -f -h /www\n", "www/index.html": b"served"}
    image = images.publish(host, "init", images.busybox_layer(files))
    sandbox = cold(node, image=image, init="/bin/init")
    until("its service", lambda: sh(sandbox, "wget -qO- 127.0.0.1; :") == "served")
    assert sh(sandbox, "cat /proc/1/comm") == "init"
    absent = {**SMALL, "image": image, "init": "/absent"}
    assert "/absent" in node.error(400, "POST", "/sandboxes-cold", absent)
