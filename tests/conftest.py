"""One host and one node serve the whole run. Each test leaves the node up, and empty."""

from collections.abc import Callable, Generator, Iterator

import pytest
from e2b import CommandExitException, Sandbox

from lab import images, outside, packages
from lab.guest import create
from lab.host import Host
from lab.machine import machine
from lab.mirror import PLAIN_PORT, Mirror
from lab.node import Node, running_node
from lab.testhost import TestHost

NODE = pytest.StashKey[Node]()
# An emulated guest fills memory slowly, so there must be little of it.
SOAK_HOST_MIB = 640


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--engine", choices=["qemu", "firecracker"], default="qemu")
    parser.addoption("--long", action="store_true", help="use the full counts and sizes")
    parser.addoption("--brief", action="store_true", help="skip the tests that are marked slow")
    parser.addoption("--frameworks", action="store_true", help="scripts/frameworks has been run")
    parser.addoption("--soak", type=float, default=0, help="the minutes of the soak test")
    parser.addoption("--seed", type=int, default=1, help="for the tests that choose at random")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "testhost(why): needs the test host")
    config.addinivalue_line("markers", "ublk: needs the test host, with its disks on ublk")
    config.addinivalue_line("markers", "boots: in the test host, runs only with --long")
    config.addinivalue_line("markers", "long(why): runs only with --long")
    config.addinivalue_line("markers", "slow: does not run with --brief")
    config.addinivalue_line("markers", "frameworks: runs only with --frameworks")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    is_long = config.getoption("long") or config.getoption("soak")
    has_ublk = config.getoption("engine") == "firecracker" and TestHost.block == "ublk"
    for item in items:
        item.add_marker(pytest.mark.timeout(4 * 3600 if is_long else 900))
        if (needs := item.get_closest_marker("testhost")) and config.getoption("engine") == "qemu":
            item.add_marker(pytest.mark.skip(f"runs only in the test host: {needs.args[0]}"))
        if item.get_closest_marker("ublk") and not has_ublk:
            item.add_marker(pytest.mark.skip("runs only in the test host, on ublk"))
        if (long := item.get_closest_marker("long")) and not config.getoption("long"):
            item.add_marker(pytest.mark.skip(f"{long.args[0]}: make test-long runs it"))
        if item.get_closest_marker("slow") and config.getoption("brief"):
            item.add_marker(pytest.mark.skip("it is slow: make test-qemu or test-cluster runs it"))
        is_slow = config.getoption("engine") == "firecracker" and not config.getoption("long")
        if item.get_closest_marker("boots") and is_slow:
            item.add_marker(pytest.mark.skip("the test host boots slowly: make test-long runs it"))
        if item.get_closest_marker("frameworks") and not config.getoption("frameworks"):
            item.add_marker(pytest.mark.skip("it needs large downloads: make test-frameworks"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if call.excinfo and isinstance(ended := call.excinfo.value, CommandExitException):
        # The SDK's message leaves out the signal that ended a command.
        report.sections.append(("command", f"{ended.error}\n{ended.stdout[-2000:]}"))
    if report.failed and NODE in item.config.stash:
        try:
            log = item.config.stash[NODE].log_tail(12)
        except (OSError, ValueError) as error:
            log = f"the host does not answer: {error}"
        report.sections.append(("node log", log))
    return report


@pytest.fixture(scope="session")
def host(pytestconfig: pytest.Config) -> Iterator[Host]:
    if pytestconfig.getoption("soak"):
        TestHost.memory_mib = SOAK_HOST_MIB
    with machine(pytestconfig.getoption("engine")) as host:
        outside.serve(host.scratch)
        yield host


@pytest.fixture(scope="session")
def node(pytestconfig: pytest.Config, host: Host) -> Iterator[Node]:
    is_small = pytestconfig.getoption("soak") and host.engine == "firecracker"
    with running_node(host, "--memory 512" if is_small else "") as node:
        pytestconfig.stash[NODE] = node
        yield node


@pytest.fixture(autouse=True)
def tidy(node: Node) -> Iterator[None]:
    shared = frozenset(node.states())
    yield
    if not node.healthy():
        node.restart("KILL")
    node.clear(keep=shared)


@pytest.fixture(scope="module")
def sandbox(node: Node) -> Iterator[Sandbox]:
    """Shared by the tests of a file, which must leave it running."""
    shared = create(envs={"FROM_CREATE": "yes"})
    yield shared
    shared.kill()


@pytest.fixture(scope="module")
def building(node: Node) -> Iterator[None]:
    """For files that leave templates and cached steps behind."""
    yield
    node.forget_builds()


@pytest.fixture(scope="module")
def registry(host: Host) -> Iterator[None]:
    """One that needs no credentials, on the host's loopback."""
    with images.registry(host, is_private=False):
        yield


@pytest.fixture(scope="session")
def site(host: Host) -> Iterator[Mirror]:
    site = Mirror(host.scratch / "mirror")
    packages.publish(site)
    site.start()
    yield site
    site.stop()


@pytest.fixture(scope="module")
def mirror(node: Node, site: Mirror) -> Iterator[Mirror]:
    """The site, with a node that trusts it and has opened it at a private address too."""
    ca = f"{node.host.home}/mirror.pem"
    node.host.put(ca, site.ca.read_bytes())
    opened = f"--open {outside.PRIVATE[0]}:{PLAIN_PORT}"
    with node.configured(f"--egress-ca {ca} --apt-snapshot '{packages.APT_SNAPSHOT}' {opened}"):
        yield site
        node.clear()
        for recording in node.listing("/recordings"):
            node.api("DELETE", f"/recordings/{recording['name']}", status=204)
        node.cli("gc --unused-for 0")


@pytest.fixture(scope="session")
def scale(pytestconfig: pytest.Config) -> Callable[[int, int], int]:
    """`scale(usual, long)` picks a count by --long."""
    return lambda usual, long: long if pytestconfig.getoption("long") else usual
