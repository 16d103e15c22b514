"""Runs `foresight data tokenizer` and `foresight data prepare`."""

from argparse import Namespace

from data_pipeline.errors import InputError
from data_pipeline.prepare.formats import ReadOptions
from data_pipeline.prepare.preparation import Preparation
from data_pipeline.prepare.sources import find_units
from data_pipeline.prepare.tokenizer_training import train_tokenizer

from .arguments import check_share


def tokenizer(arguments: Namespace) -> None:
    units = find_units(arguments.sources, _options(arguments), exclude=arguments.out)
    trained = train_tokenizer(units, arguments.vocab_size, arguments.out)
    print(f"Wrote a tokenizer of {trained.vocab_size:,} tokens to {arguments.out}")


def prepare(arguments: Namespace) -> None:
    rank, ranks = arguments.rank, arguments.ranks
    if not arguments.merge:
        check_share(rank, ranks)
    if not 0 < arguments.shard_mb <= 1024:
        raise InputError("--shard-mb must be above 0 and at most 1024")
    options, shard_bytes = _options(arguments), round(arguments.shard_mb * 2**20)
    inputs = arguments.sources, arguments.tokenizer, arguments.seq_len
    preparation = Preparation(*inputs, arguments.out, arguments.val_fraction, options, arguments.workers, shard_bytes)
    if ranks and not arguments.merge:
        preparation.tokenize(rank, ranks)
        print(f"Rank {rank} of {ranks} is done. When all are, run the command once more with --merge.")
        return
    manifest = preparation.merge() if arguments.merge else preparation.run()
    for split, counts in manifest.splits.items():
        print(f"{split}: {counts.documents:,} documents, {counts.tokens:,} tokens, {counts.rows:,} rows")
    if arguments.val_fraction and not manifest.splits["val"].rows:
        print("No document fell to validation; for some, raise --val-fraction, or split files with --separator.")
    print(f"Wrote the dataset to {arguments.out}")


def _options(arguments: Namespace) -> ReadOptions:
    separator = arguments.separator
    if separator == "":
        raise InputError(r"--separator is empty; for blank lines, use '\n\n'")
    separator = separator and separator.replace(r"\n", "\n").replace(r"\r", "\r").replace(r"\t", "\t")
    return ReadOptions(arguments.text_column, separator, arguments.format, arguments.config, arguments.split)
