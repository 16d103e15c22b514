"""Deals a step's rows to the replicas, so that none waits long for the one with the longest documents."""

import numpy as np
from numpy.typing import NDArray


def deal(costs: NDArray[np.float64], replicas: int) -> NDArray[np.intp]:
    """Given each row's cost, return the rows [replicas, rows of each] that each replica takes, in order.

    Rows go out in rounds, the costliest first, and in each round the costliest goes to the replica that has the least
    so far. So the totals are even, and the micro-batches that run at the same time are alike.
    """
    rounds = np.argsort(-costs, kind="stable").reshape(-1, replicas)
    hands, totals = np.empty_like(rounds), np.zeros(replicas)
    for hand, rows in zip(hands, rounds, strict=True):
        hand[totals.argsort(kind="stable")] = rows
        totals += costs[hand]
    return hands.T
