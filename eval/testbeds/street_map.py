"""Reconstructs the street map that a model's rides imply."""

import numpy as np
from scipy import sparse

from data_pipeline.testbeds.manhattan import COMPASS, Streets

from ..scores import StreetMap
from .rides import follow


def implied_map(graph: Streets, rides: list[list[str]]) -> StreetMap:
    """Follow each ride along the true streets, up to its first turn into one that does not exist."""
    places, used, impossible = _coordinates(graph), set[tuple[str, str]](), set[tuple[str, str]]()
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


def _coordinates(graph: Streets) -> dict[str, np.typing.NDArray[np.float64]]:
    """Fit coordinates, which the graph lacks, so that each street is close to one step in its direction."""
    numbers = {corner: number for number, corner in enumerate(graph)}
    streets = [(source, turn, target) for source, turns in graph.items() for turn, target in turns.items()]
    edges = [(numbers[source], numbers[target], COMPASS[turn]) for source, turn, target in streets]
    sources, targets, steps = map(np.array, zip(*edges, strict=True))
    corners = sparse.identity(len(graph), format="csr")
    axes = [sparse.linalg.lsqr(corners[targets] - corners[sources], steps[:, axis].astype(float))[0] for axis in (0, 1)]
    return dict(zip(graph, np.stack(axes, axis=1), strict=True))
