"""Parses the command line. A subcommand's module is imported only when it runs, so `--help` answers at once."""

import argparse
import importlib
import os
import sys
from pathlib import Path

from data_pipeline.errors import InputError, Stopped

from ..monitoring.noise import quiet_libraries
from .arguments import add_command, add_evaluation_commands, add_workload_options, positive


def run(words: list[str]) -> None:
    parser = _parser()
    arguments, rest = parser.parse_known_args(words)
    # argparse takes only consecutive overrides, so those that follow an option are left over.
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.overrides = [*getattr(arguments, "overrides", []), *rest]
    if getattr(arguments, "nodes", None) or getattr(arguments, "gpus", None):
        arguments.overrides.append("parallel.dp=null")  # --nodes or --gpus sets dp, so the old one must not be checked
    module, function = arguments.run.split(":")
    if module not in (
        "bench",
        "status",
    ):  # the first runs with little but torch installed, and the second is in a hurry
        from .checks import check_arguments  # after `--help`, which needs nothing

        check_arguments(arguments)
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
    recipe = argparse.ArgumentParser(add_help=False)
    recipe.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a shipped name such as quickstart or tiny")
    recipe.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as train.steps=100")
    _add_data(commands.add_parser("data", help="train a tokenizer, pack text into rows, or look at them"), recipe)

    add = add_command(commands, "train", "train:train", "train a recipe, or resume it", recipe)
    add("--only", choices=["teacher", "student"], help="end after this phase, and export nothing")
    add("--evaluate-with", metavar="SCRIPT", type=Path, help="an sbatch script, for chosen checkpoints")

    estimating = argparse.ArgumentParser(add_help=False, parents=[recipe])
    add = estimating.add_argument
    add("--gpus", metavar="N", type=positive, help="default: as many as the recipe's layout has")
    add("--gpu", metavar="NAME_OR_FILE", default="h100", help="h100 (the default), h200, a100, or a measured table")
    add("--gpu-gb", metavar="GB", type=positive, help="a GPU's memory; default: the table's")
    add("--vocab-size", metavar="N", type=positive, help="default: from the data or its recipe")
    add("--seq-len", metavar="N", type=positive, help="default: from the data or its recipe")

    add = add_command(commands, "plan", "plan:plan", "estimate time, memory and disk, and rank layouts", estimating)
    add("--tflops", metavar="N", type=positive, help="scale the table's rates to this peak")
    add("--mfu", "--utilisation", metavar="PERCENT", type=positive, help="take GPU-hours from this MFU instead")
    add("--layouts", metavar="N", type=int, default=8, help="how many to list; default: 8")

    add = add_command(commands, "rehearse", "plan:rehearse", "trace one step at full size, with no GPU", estimating)
    add("--json", action="store_true", help="print the student's figures and every collective")

    slurm = argparse.ArgumentParser(add_help=False)
    add = slurm.add_argument
    add("--site", metavar="FILE", type=Path, help="default: ~/.config/foresight/site.yaml, if it exists")
    add("--nodes", metavar="N", type=positive, help="fill them, with the best layout that the recipe allows")
    add("--dry-run", action="store_true", help="write the scripts, and queue nothing")
    add_command(commands, "submit", "train:submit", "queue a recipe's jobs with Slurm", recipe, slurm)

    add = add_command(commands, "study", "train:study", "sweep objectives, seeds and any key", recipe, slurm)
    add("--submit", dest="run", action="store_const", const="train:submit_a_study", help="to Slurm")

    add = add_command(commands, "doctor", "doctor:doctor", "check in a minute what would fail later")
    add("recipe", metavar="RECIPE", nargs="?", help="also check its data, access and disk space")
    add("overrides", metavar="key=value", nargs="*", default=[])

    add = add_command(commands, "status", "status:status", "say how a run or a study is going")
    add("folder", metavar="RUN", type=Path, help="a run or a study")
    add("--json", action="store_true")

    add = add_command(commands, "export", "export:export_checkpoint", "write a checkpoint as a Hugging Face Llama")
    add("source", metavar="RUN", type=Path, help="a run (for its latest checkpoint), or a checkpoint")
    add("--out", metavar="DIR", type=Path, help="default: the run's own hf/")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: the run's precision")

    add_evaluation_commands(commands)

    summary = "time the loss pass, a stage and a whole step, on synthetic tokens"
    add = add_command(commands, "bench", "bench:bench", summary)
    add("levels", metavar="LEVEL", nargs="*", help="loss, stage or step; default: all three")
    add("--objectives", metavar="A,B+C", help="default: each by itself")
    add_workload_options(commands.choices["bench"])
    return parser


def _add_data(data: argparse.ArgumentParser, recipe: argparse.ArgumentParser) -> None:
    commands = data.add_subparsers(required=True, metavar="COMMAND")
    reading = argparse.ArgumentParser(add_help=False)
    add = reading.add_argument
    add("sources", metavar="SOURCE", nargs="+", help="a file, a folder, a quoted glob, hf:HUB_DATASET or python-stdlib")
    add("--out", metavar="DIR", type=Path, required=True)
    add("--text-column", metavar="NAME", default="text", help="default: text")
    add("--separator", metavar="TEXT", help=r"splits text files into documents; \n, \r and \t are understood")
    formats = ["text", "jsonl", "csv", "csv-semicolon", "tsv", "tsv-plain", "parquet", "arrow"]
    add("--format", choices=formats, help="default: by suffix")
    add("--config", metavar="NAME", help="of a hub dataset")
    add("--split", metavar="NAME", default="train", help="of a hub dataset or a saved one; default: train")

    add = add_command(commands, "tokenizer", "data:tokenizer", "train a lossless sentencepiece tokenizer", reading)
    add("--vocab-size", metavar="N", type=positive, required=True)

    add = add_command(commands, "prepare", "data:prepare", "tokenize text and pack it into shards", reading)
    add(
        "--tokenizer", metavar="NAME_OR_DIR", required=True, help="a folder, a run, a sentencepiece model or a hub name"
    )
    add("--seq-len", metavar="N", type=positive, required=True, help="tokens in a row")
    add("--val-fraction", metavar="F", type=float, default=0.01, help="of documents; default: 0.01")
    add(
        "--chat", action="store_true", help="read `messages`, or `prompt` and `completion`; score the assistant's turns"
    )
    add("--dedup", action="store_true", help="drop documents whose text came before")
    add("--workers", metavar="N", type=positive, help="default: every core")
    add("--shard-mb", metavar="MB", type=float, default=32, help="a shard's tokens; default: 32")
    add("--rank", metavar="R", type=int, help="tokenize only share R, from 0, of --ranks")
    add("--ranks", metavar="N", type=positive)
    add("--merge", action="store_true", help="pack what the ranks tokenized")

    add = add_command(commands, "make", "data:make", "prepare the datasets that a recipe describes", recipe)
    add("--rank", metavar="R", type=int, help="tokenize only share R, from 0, of --ranks")
    add("--ranks", metavar="N", type=positive)

    add = add_command(commands, "show", "data:show", "a dataset's statistics or documents, or a run's batch")
    add("location", metavar="DIR", help="a dataset or a run")
    add("--documents", action="store_true", help='decode the documents, one {"text": ...} a line')
    add("--split", choices=["train", "val"], default="train", help="for --documents; default: train")
    add("--step", metavar="N", type=positive, help="print the run's batch at this step, a row a line")
