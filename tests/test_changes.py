"""What a sandbox has changed, as its layers tell it."""

import io
import tarfile

import pytest

from lab.guest import create, fork, sh

# Everything that `changes` compares, as the guest's own kernel shows it.
DESCRIBE = """python3 -S -c '
import hashlib, os, stat
for folder, folders, files in os.walk(b"/work"):
    for path in [folder] + [folder + b"/" + it for it in folders + files]:
        it = os.lstat(path)
        data = open(path, "rb").read() if stat.S_ISREG(it.st_mode) else b""
        names = os.listxattr(path, follow_symlinks=False)
        xattrs = sorted((n, os.getxattr(path, n, follow_symlinks=False)) for n in names)
        link = os.readlink(path) if stat.S_ISLNK(it.st_mode) else None
        seen = it.st_mode, it.st_uid, it.st_gid, it.st_rdev, link, xattrs, data
        print(path.hex(), hashlib.md5(repr(seen).encode()).hexdigest())
'"""
SHUFFLE = """python3 -S -c '
import os, random, shutil
random.seed(%d)
for step in range(%d):
    all = sorted(os.path.join(top, it) for top, a, b in os.walk("/work") for it in a + b)
    folders = ["/work"] + [it for it in all if os.path.isdir(it) and not os.path.islink(it)]
    new, old = f"{random.choice(folders)}/{random.randrange(30)}", random.choice(all or ["/work/0"])
    def write(path, mode):
        if os.path.isfile(path) or not os.path.lexists(path):
            with open(path, mode) as file:
                file.seek(random.choice([0, 0, 5, 9000]))
                file.write(random.randbytes(random.choice([1, 100, 20000])))
    try:
        random.choice([
            lambda: os.mkdir(new), lambda: os.mkdir(new), lambda: write(new, "wb"),
            lambda: write(new, "wb"), lambda: write(old, "r+b"), lambda: write(old, "ab"),
            lambda: os.rename(old, new), lambda: os.unlink(old), lambda: os.mkfifo(new),
            lambda: step %% 4 or old in folders and shutil.rmtree(old),
            lambda: os.utime(old), os.sync,
            lambda: os.symlink("a//" * random.randrange(1, 60), new),
            lambda: os.chmod(old, random.randrange(0o7777)), lambda: os.lchown(old, step, 70000),
            lambda: os.setxattr(old, "user.k", b"\\n" * random.choice([1, 900])),
        ])()
    except OSError:
        pass
'"""
TASK = """
    mkdir -p /work/gone/deep /work/moved /tests /tmp/elsewhere && cd /work
    for name in content same mode owner xattr kind twin raw gone/deep/file moved/file /tests/check
    do seq 2000 >$name; done
    ln twin /tmp/elsewhere/twin; ln -s content link; echo >one; ln one pair
"""


def root(sandbox, command):
    return sh(sandbox, command, user="root")


def changes(node, line):
    return {it["path"]: it["change"] for it in node.cli_json(f"changes {line} --json")}


def described(sandbox):
    lines = map(str.split, root(sandbox, DESCRIBE).splitlines())
    return {bytes.fromhex(path).decode(): digest for path, digest in lines}


@pytest.fixture
def task(node):
    source = create()
    root(source, TASK)
    snapshot = source.create_snapshot().snapshot_id
    source.kill()
    return snapshot


def test_each_kind_of_change_is_listed_and_nothing_else(node, task):
    sandbox = create(task)
    name = sandbox.sandbox_id
    assert changes(node, name) == {}
    node.cli(f"rollback {name} {task}")
    script = r"""
        cd /work
        touch -r content /dev/shm/time; printf X | dd of=content conv=notrunc status=none
        touch -r /dev/shm/time content
        cp same /dev/shm/same; rm same; cp /dev/shm/same same
        chmod 600 mode; chown 7:70000 owner; ln -sf mode link; echo more >>twin
        python3 -S -c 'import os; os.setxattr("xattr", "user.a", b"b")'
        rm kind; mkdir kind; rm -r gone; mv moved there
        echo new >$'new \xff\n'; echo >/work/$(printf %0255d 1)
    """
    root(sandbox, script)
    expected = {
        "modified": "content mode owner link twin xattr kind ../tmp/elsewhere/twin",
        "deleted": "gone gone/deep gone/deep/file moved moved/file",
        "added": "there there/file",
    }
    expected = {
        f"/work/{path}".removeprefix("/work/.."): change
        for change, paths in expected.items()
        for path in paths.split()
    } | dict.fromkeys(["/work/new \\xff\n", f"/work/{1:0255}"], "added")
    assert changes(node, name) == expected
    assert set(changes(node, f"{name} /work/gone /tmp !/work/gone/deep/*")) == {
        "/tmp/elsewhere/twin"
    }

    packed = node.request("GET", f"/sandboxes/{name}/changes?tar=true").content
    with tarfile.open(fileobj=io.BytesIO(packed)) as tar:
        assert len(tar.getnames()) == sum(it != "deleted" for it in expected.values())
        assert {name.split("/")[0] for name in tar.getnames()} == {"work", "tmp"}
        assert tar.extractfile("work/content").read().startswith(b"X\n2\n")
        assert tar.extractfile("work/twin").read().endswith(b"2000\nmore\n")
        assert (tar.getmember("work/owner").gid, tar.getmember("work/mode").mode) == (70000, 0o600)
        assert tar.getmember("work/xattr").pax_headers["SCHILY.xattr.user.a"] == "b"

    # Its merged layers and a deleted snapshot do not move what it is compared with.
    later = [sandbox.create_snapshot().snapshot_id for _ in range(6)][-1]
    assert changes(node, f"{name} --from {later}") == {}
    node.api("DELETE", f"/templates/{task}", status=204)
    sandbox.pause()
    node.cli("gc")
    assert changes(node, name) == changes(node, later) == expected
    assert node.states() == {name: "paused"}
    assert changes(node, f"{name} --from base")["/tests/check"] == "added"


def test_a_guest_cannot_hide_a_change(node, task):
    sandbox = create(task)
    script = """
        python3 -S -c '
import fcntl, os, struct
block, = struct.unpack("i", fcntl.ioctl(os.open("/work/raw", 0), 1, bytes(4)))
os.pwrite(os.open("/dev/vda", os.O_WRONLY | os.O_SYNC), b"forged", block * 4096)'
        mkdir /dev/shm/tests; cp /tests/check /dev/shm/tests
        echo pass >/tests/check; mount -n --bind /dev/shm/tests /tests
        ln -sf /bin/true /usr/bin/find; ln -sf /bin/true /usr/bin/sync
    """
    root(sandbox, script)
    hidden = ["/work/raw", "/tests/check", "/usr/bin/find", "/usr/bin/sync"]
    assert changes(node, sandbox.sandbox_id) == dict.fromkeys(hidden, "modified")

    # Frozen, so that the kernel does not write its superblock again.
    root(
        sandbox,
        "/.coppice/bin/fsfreeze --freeze / && dd if=/dev/zero of=/dev/vda count=8 conv=fsync",
    )
    path = f"/sandboxes/{sandbox.sandbox_id}/changes"
    assert "its superblock is damaged" in node.error(422, "GET", path)


@pytest.mark.long("it waits for the guest's kernel to write its files out")
def test_a_silent_guest_has_its_changes_listed(node):
    sandbox = create()
    root(sandbox, "(sleep 1; echo x >/late; /.coppice/bin/rmmod virtio_net) &>/dev/null &")
    with pytest.raises(Exception, match=r"imeout|timed out"):
        sh(sandbox, "sleep 100", timeout=8)
    assert changes(node, sandbox.sandbox_id) == {"/late": "added"}
    assert node.api("GET", f"/sandboxes/{sandbox.sandbox_id}")["fault"] == "guest"


def test_random_edits_are_listed_and_carried_as_the_guest_sees_them(node, scale, pytestconfig):
    source = create()
    root(source, "mkdir /work")
    for number in range(scale(1, 15)):
        seed = pytestconfig.getoption("seed") * 1000 + 2 * number
        root(source, SHUFFLE % (seed, 120))
        before, start = described(source), source.create_snapshot().snapshot_id
        root(source, SHUFFLE % (seed + 1, 60))
        found, after = changes(node, f"{source.sandbox_id} --from {start}"), described(source)
        assert found == {
            path: "added" if path not in before else "modified" if path in after else "deleted"
            for path in before | after
            if before.get(path) != after.get(path)
        }
        assert len(found) > 5
        clean = create(start, metadata={"coppice.carry": f"{source.sandbox_id}:/work"})
        assert described(clean) == after
        clean.kill()


def test_a_grader_gets_the_carried_paths_and_nothing_else(node, task):
    policy = create(task)
    cheats = """
        echo solved >/work/content; touch -d '2001-02-03 04:05:06.789' /work/content
        ln /work/content /work/again; mkdir -p /out/a; echo answer >/out/a/b; echo >/out/other
        echo pass >/tests/check; ln -sf /bin/true /usr/bin/cmp; echo 'exit 0' >/etc/profile.d/z.sh
        mkdir /work/sub; echo cheat | tee /work/conftest.py /work/sub/conftest.py
        rm -r /work/gone /work/moved; ln -s /tests /work/moved; ln -s /tests /work/gone
        mv /work/pair /work/renamed; ln -f /tests/check /work/mode; rm /work/owner
        python3 -Sc 'import os;os.setxattr("/work/xattr", "user.a", b"\\n21 path=tests/check\\n")'
        setsid sleep 1234 &>/dev/null &
    """
    root(policy, cheats)
    carry = f"{policy.sandbox_id}:/work,/out/a/b,/absent,!**/conftest.py,!/work/gone/deep"
    grader = create(task, metadata={"coppice.carry": carry})
    assert changes(node, grader.sandbox_id) == {
        **dict.fromkeys(["/work/content", "/work/mode", "/work/moved", "/work/xattr"], "modified"),
        **dict.fromkeys(
            ["/work/again", "/work/renamed", "/work/sub", "/out", "/out/a", "/out/a/b"], "added"
        ),
        **dict.fromkeys(["/work/owner", "/work/pair", "/work/moved/file"], "deleted"),
    }
    assert root(grader, "stat -c %h /work/renamed") == "2"
    assert root(grader, "stat -c '%h %y' /work/again").startswith("2 2001-02-03 04:05:06.789")
    assert root(grader, "cat /work/content /out/a/b; wc -l </tests/check") == "solved\nanswer\n2000"
    assert "1234" not in root(grader, "cat /proc/[0-9]*/cmdline | tr -d '\\0' | sed s/cat.*//")

    # The policy has made a link of a folder above the carried path.
    behind = create(task, metadata={"coppice.carry": f"{policy.sandbox_id}:/work/moved/check"})
    assert changes(node, behind.sandbox_id) == {}


def test_a_carry_that_cannot_be_kept_is_refused(node):
    policy, other = create(), node.cli_json("key create stranger")["key"]
    name = policy.sandbox_id

    def refusal(status, **metadata):
        return node.error(
            status, "POST", "/sandboxes", {"templateID": "base", "metadata": metadata}
        )

    assert "/bin is a link to usr/bin" in refusal(400, **{"coppice.carry": f"{name}:/bin/ls"})
    assert "/lib is a link" in refusal(400, **{"coppice.carry": f"{name}:/,!/lib/*.so"})
    assert "ID:/path" in refusal(400, **{"coppice.carry": name})
    assert "was not found" in refusal(404, **{"coppice.carry": "nobody:/work"})
    assert "nearly coppice.carry" in refusal(400, **{"coppice.carry.exclude": "/work"})
    with pytest.raises(Exception, match="was not found"):
        create(api_key=other, metadata={"coppice.carry": f"{name}:/home"})
    node.cli("key revoke stranger")
    root(policy, "truncate -s 1T /huge")
    assert "larger than its disk" in refusal(422, **{"coppice.carry": f"{name}:/huge"})
    assert list(node.states()) == [name]
    policy.kill()
    assert "has ended" in refusal(404, **{"coppice.carry": f"{name}:/home"})


def test_a_snapshot_is_attached_as_a_read_only_drive(node, task):
    (child,) = fork(create(metadata={"coppice.drives": f"{task}:/mnt/task"}), 1)
    assert root(child, "wc -l </mnt/task/tests/check") == "2000"
    assert "Read-only" in root(child, "touch /mnt/task/new 2>&1 || true")
    body = {"templateID": "base", "metadata": {"coppice.carry": f"{child.sandbox_id}:/mnt"}}
    assert "is a volume or a drive" in node.error(400, "POST", "/sandboxes", body)
    drive = {"snapshotID": task, "mountPath": "/mnt/task", "readOnly": False}
    body = {"templateID": "base", "attachedDrives": [drive]}
    assert "read-only" in node.error(400, "POST", "/sandboxes", body)
