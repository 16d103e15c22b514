"""Runs `foresight data make`."""

from argparse import Namespace

from ..jobs.datasets import pending_data
from ..jobs.recipes import load_base
from .arguments import check_share


def make(arguments: Namespace) -> None:
    rank, ranks = arguments.rank, arguments.ranks
    check_share(rank, ranks)
    for dataset in pending_data(load_base(arguments.recipe, arguments.overrides)):
        dataset.make(rank, ranks or 1)
    print("The recipe's data is ready." if rank is None else "When every rank is done, run this once more without one.")
