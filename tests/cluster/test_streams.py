"""Streams through a gateway."""

from lab.guest import create
from lab.stalls import bytes_after_a_stall


def test_a_reader_that_stalls_loses_nothing(cluster, scale):
    size = scale(1_500_000, 40_000_000)
    arrived = bytes_after_a_stall(cluster.front, create(), size, seconds=scale(2, 75))
    assert arrived == dict.fromkeys(arrived, size)
