"""Parses the command line. A subcommand's module is imported only when it runs, so `--help` answers at once."""

import argparse
import importlib
import os
import sys
from pathlib import Path

from data_pipeline.errors import InputError, Stopped

from ..monitoring.noise import quiet_libraries
from .arguments import positive
from .bench_options import add_workload_options
from .evaluation_options import add_evaluation_commands


def run(words: list[str]) -> None:
    parser = _parser()
    arguments, rest = parser.parse_known_args(words)
    # argparse takes overrides only in one run, so it leaves those that come after an option.
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.overrides = [*getattr(arguments, "overrides", []), *rest]
    if getattr(arguments, "nodes", None) or getattr(arguments, "gpus", None):
        arguments.overrides.append("parallel.dp=null")  # they replace it, so the batch need not divide by it
    from .checks import check_arguments  # after `--help`, which needs nothing

    check_arguments(arguments)
    module, function = arguments.run.split(":")
    getattr(importlib.import_module(f".{module}", __package__), function)(arguments)


def main() -> int:
    quiet_libraries()
    try:
        run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except Stopped as stopped:
        print(f"{stopped}. The same command goes on from there.", file=sys.stderr)
        return Stopped.STATUS
    except KeyboardInterrupt:
        print("\nInterrupted. The same command goes on from what was last saved.", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("foresight", description="Pretrain language models that look ahead.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_data(commands.add_parser("data", help="train a tokenizer, pack text into rows, or look at them"))

    train = commands.add_parser("train", parents=[_recipe()], help="train a recipe, or resume it")
    train.add_argument("--only", choices=["teacher", "student"], help="end after this phase, and export nothing")
    train.add_argument("--evaluate-with", metavar="SCRIPT", type=Path, help="an sbatch script, for chosen checkpoints")
    train.set_defaults(run="train:train")

    estimating = argparse.ArgumentParser(add_help=False, parents=[_recipe()])
    add = estimating.add_argument
    add("--gpus", metavar="N", type=positive, help="default: as many as the recipe's layout has")
    add("--gpu", metavar="NAME_OR_FILE", default="h100", help="h100 (the default), h200, a100, or a measured table")
    add("--gpu-gb", metavar="GB", type=positive, help="a GPU's memory; default: the table's")
    add("--vocab-size", metavar="N", type=positive, help="default: from the data or its recipe")
    add("--seq-len", metavar="N", type=positive, help="default: from the data or its recipe")
    plan = commands.add_parser("plan", parents=[estimating], help="estimate time, memory and disk, and rank layouts")
    plan.add_argument("--tflops", metavar="N", type=positive, help="scale the table's rates to this peak")
    plan.add_argument(
        "--mfu", "--utilisation", metavar="PERCENT", type=positive, help="take GPU-hours from this MFU instead"
    )
    plan.add_argument("--layouts", metavar="N", type=int, default=8, help="how many to list; default: 8")
    plan.set_defaults(run="plan:plan")
    rehearse = commands.add_parser("rehearse", parents=[estimating], help="trace one step at full size, with no GPU")
    rehearse.add_argument("--json", action="store_true", help="print the student's figures and every collective")
    rehearse.set_defaults(run="rehearse:rehearse")

    slurm = argparse.ArgumentParser(add_help=False)
    slurm.add_argument("--site", metavar="FILE", type=Path, help="default: ~/.config/foresight/site.yaml, if it exists")
    slurm.add_argument(
        "--nodes", metavar="N", type=positive, help="fill them, with the best layout that the recipe allows"
    )
    slurm.add_argument("--dry-run", action="store_true", help="write the scripts, and queue nothing")
    submit = commands.add_parser("submit", parents=[_recipe(), slurm], help="queue a recipe's jobs with Slurm")
    submit.set_defaults(run="submit:submit")

    study = commands.add_parser("study", parents=[_recipe(), slurm], help="sweep objectives x seeds x data budgets")
    study.add_argument("--submit", dest="run", action="store_const", const="submit:submit_a_study", help="to Slurm")
    study.set_defaults(run="study:study")

    export = commands.add_parser("export", help="write a checkpoint as a Hugging Face Llama")
    export.add_argument("source", metavar="RUN", type=Path, help="a run (for its latest checkpoint), or a checkpoint")
    export.add_argument("--out", metavar="DIR", type=Path, help="default: the run's own hf/")
    export.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="default: the run's precision")
    export.set_defaults(run="export:export_checkpoint")

    add_evaluation_commands(commands)

    bench = commands.add_parser("bench", help="time the loss pass, a stage and a whole step, on synthetic tokens")
    bench.add_argument("levels", metavar="LEVEL", nargs="*", help="loss, stage or step; default: all three")
    bench.add_argument("--objectives", metavar="A,B+C", help="default: each by itself")
    add_workload_options(bench)
    bench.set_defaults(run="bench:bench")
    return parser


def _recipe() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a shipped name such as quickstart or tiny")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as train.steps=100")
    return parser


def _add_data(data: argparse.ArgumentParser) -> None:
    commands = data.add_subparsers(required=True, metavar="COMMAND")
    reading = argparse.ArgumentParser(add_help=False)
    reading.add_argument(
        "sources", metavar="SOURCE", nargs="+", help="a file, a folder, a quoted glob, hf:HUB_DATASET or python-stdlib"
    )
    reading.add_argument("--out", metavar="DIR", type=Path, required=True)
    reading.add_argument("--text-column", metavar="NAME", default="text", help="default: text")
    reading.add_argument(
        "--separator", metavar="TEXT", help=r"splits text files into documents; \n, \r and \t are understood"
    )
    formats = ["text", "jsonl", "csv", "csv-semicolon", "tsv", "tsv-plain", "parquet"]
    reading.add_argument("--format", choices=formats, help="default: by suffix")
    reading.add_argument("--config", metavar="NAME", help="of a hub dataset")
    reading.add_argument("--split", metavar="NAME", default="train", help="of a hub dataset; default: train")

    tokenizer = commands.add_parser("tokenizer", parents=[reading], help="train a lossless sentencepiece tokenizer")
    tokenizer.add_argument("--vocab-size", metavar="N", type=positive, required=True)
    tokenizer.set_defaults(run="data:tokenizer")

    prepare = commands.add_parser("prepare", parents=[reading], help="tokenize text and pack it into shards")
    prepare.add_argument(
        "--tokenizer", metavar="NAME_OR_DIR", required=True, help="a folder, a sentencepiece model file or a hub name"
    )
    prepare.add_argument("--seq-len", metavar="N", type=positive, required=True, help="tokens in a row")
    prepare.add_argument("--val-fraction", metavar="F", type=float, default=0.01, help="of documents; default: 0.01")
    prepare.add_argument("--workers", metavar="N", type=positive, help="default: every core")
    prepare.add_argument("--shard-mb", metavar="MB", type=float, default=32, help="a shard's tokens; default: 32")
    prepare.add_argument("--rank", metavar="R", type=int, help="tokenize only share R, from 0, of --ranks")
    prepare.add_argument("--ranks", metavar="N", type=positive)
    prepare.add_argument("--merge", action="store_true", help="pack what the ranks tokenized")
    prepare.set_defaults(run="data:prepare")

    make = commands.add_parser("make", parents=[_recipe()], help="prepare the datasets that a recipe describes")
    make.add_argument("--rank", metavar="R", type=int, help="tokenize only share R, from 0, of --ranks")
    make.add_argument("--ranks", metavar="N", type=positive)
    make.set_defaults(run="make:make")

    show = commands.add_parser("show", help="a dataset's statistics or documents, or a run's batch")
    show.add_argument("location", metavar="DIR", help="a dataset or a run")
    show.add_argument("--documents", action="store_true", help='decode the documents, one {"text": ...} a line')
    show.add_argument("--split", choices=["train", "val"], default="train", help="for --documents; default: train")
    show.add_argument("--step", metavar="N", type=positive, help="print the run's batch at this step, a row a line")
    show.set_defaults(run="show:show")
