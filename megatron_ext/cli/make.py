"""`foresight data make`."""

from argparse import Namespace

from data_pipeline.errors import InputError

from ..config.loading import load_base
from ..training.preparing import pending_data


def make(arguments: Namespace) -> None:
    rank, ranks = arguments.rank, arguments.ranks
    if (rank, ranks) != (None, None) and rank not in range(ranks or 0):
        raise InputError("--rank goes with --ranks N, and runs from 0 to N - 1")
    for dataset in pending_data(load_base(arguments.recipe, arguments.overrides)):
        dataset.make(rank, ranks or 1)
    print("The recipe's data is ready." if rank is None else "When every rank is done, run this once more without one.")
