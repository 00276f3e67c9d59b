"""`coppice build`, and the code interpreter's template."""

import base64
import hashlib
import json

import pytest
from e2b import TimeoutException
from e2b_code_interpreter import Sandbox as Interpreter

from lab import images, outside
from lab.guest import create, proxied, sh
from lab.host import OUTSIDE
from lab.util import PATIENCE, REPO, call

pytestmark = pytest.mark.usefixtures("building")
SMALL = "--cpus 1 --memory 256"

DOCKERFILE = r"""ARG BASE
FROM ${BASE} AS maker
ARG WORD=default
WORKDIR /out
RUN --mount=type=secret,id=key --mount=type=secret,id=key,env=KEY \
    # A comment inside.
    --mount=type=bind,source=src/a.txt,target=/in \
    echo "$WORD $(stat -c %a:%s /run/secrets/key) ${#KEY} $(cat /in)" >made && ln -s made link
RUN touch .hidden
RUN cat <<EOF >first && cat <<'END' >second
$WORD
EOF
$WORD
END
FROM scratch AS unused
COPY absent /
FROM --platform=linux/$TARGETARCH $BASE AS parent
ARG INHERITED=1000
FROM parent
RUN echo app:x:$INHERITED:0::/:/bin/sh >>/etc/passwd && mkdir /run/app
ENV A="one two" PATH=/tools:$PATH
SHELL ["/bin/bash", "-c"]
WORKDIR /app
COPY . .
COPY --from=maker --chown=7:8 /out/ /from/
COPY --from=0 /out/link /followed
COPY --from=0 /out/* /globbed/
COPY --chmod=755 <<EOF /tools/hello
#!/bin/sh
echo $A \$0
EOF
ADD pack.tar.gz /unpacked
ADD --checksum=CHECKSUM URL /downloaded
RUN <<EOF
#!/bin/sh
echo script >/script
EOF
RUN --mount=type=cache,target=/root/.cache touch /root/.cache/x && [[ -n $BASH ]]
LABEL a=b
HEALTHCHECK --interval=5s CMD test -e /tmp/ready
CMD sleep 1; httpd -p 8080 -h /app/src; id -un >/tmp/ready
"""


@pytest.mark.boots
@pytest.mark.usefixtures("registry")
def test_a_real_dockerfile_as_any_editor_saves_it(node, host, tmp_path):
    context = tmp_path / "context"
    (context / "src").mkdir(parents=True)
    for name in ("src/a.txt", "src/b.log", "keep.log"):
        (context / name).write_text(name)
    call("tar", "czf", "pack.tar.gz", "src", cwd=context)
    (context / ".dockerignore").write_bytes(
        b"\xef\xbb\xbf**/*.log\r\n!keep.log\r\n.dockerignore\r\n"
    )
    (tmp_path / "key").write_text("hunter2!")
    outside.files["/file"] = b"from-url"
    text = DOCKERFILE.replace("URL", f"http://{OUTSIDE}/file")
    text = text.replace("CHECKSUM", "sha256:" + hashlib.sha256(b"from-url").hexdigest())
    base = images.publish(host, "busybox", images.busybox_layer({}))

    def build(text):
        (tmp_path / "Dockerfile").write_bytes(text.encode())
        arguments = (
            f"--build-arg BASE={base} --build-arg WORD=given --secret id=key,src={tmp_path}/key"
        )
        done = node.try_cli(
            f"build {context} -f {tmp_path}/Dockerfile --name real {arguments} {SMALL}"
        )
        assert done.status == 0, done.err
        assert json.loads(done.out)["names"] == ["real"]
        return done.err.count("CACHED")

    assert build(text) == 0
    sandbox = create("real")
    assert proxied(node, sandbox.sandbox_id, "/a.txt").text == "src/a.txt"
    facts = {
        "echo $(id -un) $PWD $WORD; hello": "user /app one two /tools/hello",
        "cat /tmp/ready; id -u app; ls /run; ls /globbed/.h*": "root 1000 app /globbed/.hidden",
        "find . -type f | sort": "./keep.log ./pack.tar.gz ./src/a.txt",
        "cat /followed": "given 400:8 8 src/a.txt",
        "cat /from/first /from/second /script": "given $WORD script",
        "stat -c %u:%g /from/made; readlink /from/link; ls /unpacked/src": "7:8 made a.txt b.log",
    }
    for command, expected in facts.items():
        assert sh(sandbox, command).split() == expected.split()
    assert (
        sh(sandbox, "cat /downloaded; ls -A /root; ls -d /.coppice-* 2>/dev/null; :", user="root")
        == "from-url"
    )
    assert (
        host.attempt(f"find {node.data}/layers -size -65536 -type f | xargs grep -l hunter2").out
        == ""
    )

    for word in ("FROM", "RUN", "COPY", "ENV", "WORKDIR"):
        text = text.replace(f"\n{word} ", f"\n{word.lower()} ")
    assert build("\ufeff" + text.replace("\n", "\r\n")) == 15


def test_errors_name_their_line(node, tmp_path):
    for text, cause in (
        ("FROM base\n\nONBUILD RUN true", "line 3: the instruction ONBUILD is not supported"),
        ("FROM base\nCOPY absent /", "line 2: absent is not in the build context"),
        (f"FROM base\nADD http://{outside.PRIVATE[0]}/file /", "private address"),
    ):
        (tmp_path / "Dockerfile").write_text(text)
        done = node.try_cli(f"build {tmp_path} --name bad")
        assert (done.status, cause in done.err) == (1, True), done.err
    assert "bad" not in node.templates()


@pytest.mark.boots
def test_the_code_interpreter(node):
    """tests/frameworks has the same template with Matplotlib."""
    assert "coppice build" in node.error(
        404, "POST", "/v2/sandboxes", {"templateID": "code-interpreter-v1"}
    )
    node.cli(
        f"build {REPO}/templates/code-interpreter --name code-interpreter-v1 "
        f"--build-arg PACKAGES= {SMALL}"
    )
    sandbox = Interpreter.create(envs={"SHARED": "s"}, timeout=3600, request_timeout=PATIENCE)
    run = sandbox.run_code

    run("import os, random; x = 6")
    done = run(
        "print(os.environ['SHARED'], os.environ['OWN']); os.system('echo e >&2'); x * 7",
        envs={"OWN": "o"},
    )
    assert (done.text, done.logs.stdout, done.logs.stderr) == ("42", ["s o\n"], ["e\n"])
    error = run("def f():\n    return 1 / 0\nf()").error
    assert (error.name, "return 1 / 0" in error.traceback) == ("ZeroDivisionError", True)
    picture = run("class P:\n    def _repr_png_(self): return b'\\x89PNG'\nP()")
    assert base64.b64decode(picture.results[0].png) == b"\x89PNG"
    with pytest.raises(TimeoutException):
        run("while True: pass", timeout=2)
    assert run("x, 'OWN' in os.environ").text == "(6, False)"

    context = sandbox.create_code_context(cwd="/tmp")
    assert run("x", context=context).error.name == "NameError"
    assert run("import os; os._exit(1)", context=context).error.name == "KernelDied"
    assert run("!pwd", context=context).logs.stdout == ["/tmp\n"]
    sandbox.remove_code_context(context)
    assert run("echo $SHARED", language="bash").logs.stdout == ["s\n"]
    other = Interpreter.create(request_timeout=PATIENCE)
    assert other.run_code("import random; random.random()").text != run("random.random()").text
