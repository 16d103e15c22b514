"""Runs `foresight report`."""

from argparse import Namespace

from megatron_ext.eval.report.page import write_report


def report(arguments: Namespace) -> None:
    for caution in write_report(arguments.runs, arguments.out):
        print(f"Caution: {caution}")
    print(f"Wrote {arguments.out}, with its tables beside it as .md, .csv and .tex")
