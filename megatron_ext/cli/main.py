"""Parses the command line. A subcommand's module is imported only when it runs, so `--help` answers at once."""

import argparse
import importlib
import os
import sys
from pathlib import Path

from data_pipeline.errors import InputError


def main() -> int:
    arguments = _parser().parse_args()
    module, function = arguments.run.split(":")
    try:
        getattr(importlib.import_module(f".{module}", __package__), function)(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nInterrupted. The same command goes on from what was last saved.", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("foresight", description="Pretrain language models that look ahead.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_data(commands.add_parser("data", help="train a tokenizer, pack text into rows, or look at them"))

    train = commands.add_parser("train", help="train a recipe, or resume it")
    train.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a shipped name such as quickstart or tiny")
    train.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as train.steps=100")
    train.set_defaults(run="train:train")

    export = commands.add_parser("export", help="write a checkpoint as a Hugging Face Llama")
    export.add_argument("source", metavar="RUN", type=Path, help="a run (for its latest checkpoint), or a checkpoint")
    export.add_argument("--out", metavar="DIR", type=Path, required=True)
    export.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="default: the run's precision")
    export.set_defaults(run="export:export_checkpoint")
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
        "--separator", metavar="TEXT", help=r"splits text files into documents; \n and \t are understood"
    )
    reading.add_argument("--format", choices=["text", "jsonl", "csv", "tsv", "parquet"], help="default: by suffix")
    reading.add_argument("--config", metavar="NAME", help="of a hub dataset")
    reading.add_argument("--split", metavar="NAME", default="train", help="of a hub dataset; default: train")

    tokenizer = commands.add_parser("tokenizer", parents=[reading], help="train a lossless sentencepiece tokenizer")
    tokenizer.add_argument("--vocab-size", metavar="N", type=_positive, required=True)
    tokenizer.set_defaults(run="data:tokenizer")

    prepare = commands.add_parser("prepare", parents=[reading], help="tokenize text and pack it into shards")
    prepare.add_argument(
        "--tokenizer", metavar="NAME_OR_DIR", required=True, help="a folder, a sentencepiece model file or a hub name"
    )
    prepare.add_argument("--seq-len", metavar="N", type=_positive, required=True, help="tokens in a row")
    prepare.add_argument("--val-fraction", metavar="F", type=float, default=0.01, help="of documents; default: 0.01")
    prepare.add_argument("--workers", metavar="N", type=_positive, help="default: every core")
    prepare.add_argument("--shard-mb", metavar="MB", type=float, default=32, help="a shard's tokens; default: 32")
    prepare.add_argument("--rank", metavar="R", type=int, help="tokenize only share R, from 0, of --ranks")
    prepare.add_argument("--ranks", metavar="N", type=_positive)
    prepare.add_argument("--merge", action="store_true", help="pack what the ranks tokenized")
    prepare.set_defaults(run="data:prepare")

    show = commands.add_parser("show", help="a dataset's statistics or documents, or a run's batch")
    show.add_argument("location", metavar="DIR", help="a dataset or a run")
    show.add_argument("--documents", action="store_true", help='decode the documents, one {"text": ...} a line')
    show.add_argument("--split", choices=["train", "val"], default="train", help="for --documents; default: train")
    show.add_argument("--step", metavar="N", type=_positive, help="print the run's batch at this step, a row a line")
    show.set_defaults(run="show:show")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"it should be a whole number from 1 up, not {text!r}")
    return int(text)
