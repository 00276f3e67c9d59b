"""These tests bring their own nodes."""

import pytest

from lab import outside
from lab.host import connect_lab
from lab.util import LOGS


@pytest.fixture(autouse=True)
def tidy() -> None:
    """Replaces the suite's fixture, which would start a node outside any container."""


@pytest.fixture(scope="session", autouse=True)
def lab(tmp_path_factory: pytest.TempPathFactory) -> None:
    LOGS.mkdir(parents=True, exist_ok=True)
    connect_lab()
    outside.serve(tmp_path_factory.mktemp("outside"))
