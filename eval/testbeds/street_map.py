"""The map that a model's rides imply."""

import numpy as np
from scipy import sparse

from data_pipeline.testbeds.streets import COMPASS, Streets

from ..scores import StreetMap
from .rides import follow


def implied_map(graph: Streets, rides: list[list[str]]) -> StreetMap:
    """Each ride is followed along the true streets, up to its first turn into one that does not exist."""
    places, used, impossible = _places(graph), set[tuple[str, str]](), set[tuple[str, str]]()
    for _, origin, _, *turns in rides:
        corners = follow(graph, origin, turns)
        used |= set(zip(corners[:-1], turns, strict=False))
        impossible |= {(corners[-1], turn) for turn in turns[len(corners) - 1 : len(corners)] if turn in COMPASS}

    def segment(corner: str, turn: str) -> list[float]:
        end = places[graph[corner][turn]] if turn in graph[corner] else places[corner] + 0.7 * np.array(COMPASS[turn])
        return np.round([*places[corner], *end], 2).tolist()

    unused = {(corner, turn) for corner, turns in graph.items() for turn in turns} - used
    drawn = [[segment(*street) for street in sorted(streets)] for streets in (used, unused, impossible)]
    return StreetMap(used=drawn[0], unused=drawn[1], impossible=drawn[2])


def _places(graph: Streets) -> dict[str, np.typing.NDArray[np.float64]]:
    """A street graph has no coordinates. These make each street one step in its direction, as nearly as can be."""
    numbers = {corner: number for number, corner in enumerate(graph)}
    streets = [
        (numbers[source], numbers[target], COMPASS[turn])
        for source, turns in graph.items()
        for turn, target in turns.items()
    ]
    sources, targets, steps = map(np.array, zip(*streets, strict=True))
    corners = sparse.identity(len(graph), format="csr")
    axes = [sparse.linalg.lsqr(corners[targets] - corners[sources], steps[:, axis].astype(float))[0] for axis in (0, 1)]
    return dict(zip(graph, np.stack(axes, axis=1), strict=True))
