"""A node's memory over time: sampling it, and drawing it as SVG."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .memory import memory
from .node import Node

WIDTH, HEIGHT, LEFT, GAP = 860, 150, 60, 60
COLOURS = ["#1b6ca8", "#c0392b", "#2e8b57"]
Samples = list[dict[str, Any]]


@contextmanager
def sampled(node: Node) -> Iterator[Samples]:
    """`GET /node/memory` every other second, with the time."""
    samples: Samples = []
    ended, start = threading.Event(), time.monotonic()

    def sample() -> None:
        while not ended.wait(2):
            seen = memory(node)
            used = seen["totalMiB"] - seen["availableMiB"]
            samples.append({**seen, "usedMiB": used, "minutes": (time.monotonic() - start) / 60})

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        ended.set()
        thread.join()


def panel(samples: Samples, top: int, unit: str, series: dict[str, str]) -> list[str]:
    most = max(1, *(sample[key] for sample in samples for key in series))
    end, bottom = samples[-1]["minutes"], top + HEIGHT
    parts = [f'<path d="M{LEFT} {top}V{bottom}h{WIDTH}" fill="none" stroke="#888"/>']
    for quarter in range(5):
        x, y = LEFT + WIDTH * quarter / 4, bottom - HEIGHT * quarter / 4
        parts += [
            f'<text x="{LEFT - 6}" y="{y + 4}" text-anchor="end">{most * quarter / 4:.0f}</text>',
            f'<text x="{x - 16}" y="{bottom + 16}">{end * quarter / 4:.1f} min</text>',
        ]
    parts.append(f'<text x="{LEFT}" y="{top - 12}" font-weight="bold">{unit}</text>')
    for index, (key, label) in enumerate(series.items()):
        points = " ".join(
            f"{LEFT + WIDTH * it['minutes'] / end:.0f},{bottom - HEIGHT * it[key] / most:.0f}"
            for it in samples
        )
        colour, x = COLOURS[index], LEFT + 200 + 170 * index
        parts += [
            f'<polyline points="{points}" fill="none" stroke="{colour}"/>',
            f'<text x="{x}" y="{top - 12}" fill="{colour}">{label}</text>',
        ]
    return parts


def draw(samples: Samples, path: Path) -> None:
    panels = {
        "Host memory, MiB": {"usedMiB": "not reclaimable", "totalMiB": "all"},
        "Sandboxes": {"awake": "awake", "waiting": "waiting to start", "hibernated": "hibernated"},
    }
    size = f'width="{LEFT + WIDTH + 40}" height="{len(panels) * (HEIGHT + GAP) + 10}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        f'<rect {size} fill="white"/>',
    ]
    for index, (unit, series) in enumerate(panels.items()):
        parts += panel(samples, 35 + index * (HEIGHT + GAP), unit, series)
    path.write_text("\n".join([*parts, "</svg>\n"]))
