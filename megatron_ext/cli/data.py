"""Runs the subcommands of `foresight data`."""

import json
import sys
from argparse import Namespace

from data_pipeline.errors import InputError
from data_pipeline.load.dataset import Dataset
from data_pipeline.load.loader import Loader
from data_pipeline.prepare.formats import ReadOptions, with_escapes
from data_pipeline.prepare.preparation import Preparation
from data_pipeline.prepare.sources import find_units
from data_pipeline.prepare.tokenizer_training import train_tokenizer

from ..config.recipe import Data
from ..jobs.datasets import pending_data
from ..jobs.recipes import load_base
from ..runs.directory import RunDirectory
from ..runs.lineage import Lineage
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
    preparation = Preparation(
        *inputs, arguments.out, arguments.val_fraction, options, arguments.workers, shard_bytes, dedup=arguments.dedup
    )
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
    separator = separator and with_escapes(separator)
    return ReadOptions(
        arguments.text_column,
        separator,
        arguments.format,
        arguments.config,
        arguments.split,
        getattr(arguments, "chat", False),
    )


def make(arguments: Namespace) -> None:
    rank, ranks = arguments.rank, arguments.ranks
    check_share(rank, ranks)
    for dataset in pending_data(load_base(arguments.recipe, arguments.overrides)):
        dataset.make(rank, ranks or 1)
    print("The recipe's data is ready." if rank is None else "When every rank is done, run this once more without one.")


def show(arguments: Namespace) -> None:
    run = RunDirectory(arguments.location)
    if run.exists != bool(arguments.step) or (arguments.step and arguments.documents):
        raise InputError("give a run with --step N, or a dataset with or without --documents")
    if arguments.step:
        _show_batch(run, arguments.step)
    elif arguments.documents:
        for text in Dataset.open(arguments.location, Data().cache).documents(arguments.split):
            _print({"text": text})
    else:
        _show_statistics(Dataset.open(arguments.location, Data().cache))


def _show_statistics(dataset: Dataset) -> None:
    dataset.check()
    manifest, tokenizer = dataset.manifest, dataset.manifest.tokenizer
    print(f"dataset    {dataset.location} (format {manifest.format}, id {manifest.id})")
    print(
        f"tokenizer  {tokenizer.name} ({tokenizer.vocab_size:,} tokens, fingerprint {dataset.tokenizer().fingerprint})"
    )
    print(f"document   {manifest.document}, with BOS {tokenizer.bos} and EOS {tokenizer.eos}")
    print(f"row        {manifest.seq_len:,} tokens; {manifest.rows_per_shard:,} rows a shard")
    for split, counts in manifest.splits.items():
        print(
            f"{split:10} {counts.documents:,} documents, {counts.tokens:,} tokens "
            f"({counts.tokens / max(1, counts.documents):,.1f} a document), {counts.rows:,} rows, "
            f"{counts.rows * manifest.seq_len - counts.tokens:,} of padding"
        )
    if dataset.chat_template():
        targets = dataset.frequencies().targets
        print(
            f"scored     {int(targets @ range(len(targets))):,} tokens of the training split, in the assistant's turns"
        )
    occurrences, decode = dataset.frequencies().tokens, dataset.tokenizer().decode
    top, total = occurrences.argsort()[:-9:-1], occurrences.sum()
    commonest = [f"{decode([int(token)])!r} {occurrences[token] / total:.1%}" for token in top]
    print(f"in use     {(occurrences > 0).sum():,} tokens, most often {', '.join(commonest)}")


def _show_batch(run: RunDirectory, step: int) -> None:
    import torch

    from ..checkpoint.store import Checkpoint
    from ..model.batch import Batch
    from ..training.run import count_steps, open_mixture

    recipe = run.recipe()
    mixture = open_mixture(recipe.data, recipe.validation.rows)
    lineage = Lineage()
    if run.checkpoint_folders():
        described = Checkpoint.latest(run.path).record.run
        ids, lineage = [each for each, _ in described.experiment["data.path"]], described.lineage
        for source, trained_on in zip(mixture.sources, ids, strict=True):
            if source.dataset.manifest.id != trained_on:
                raise InputError(f"{source.dataset.location} no longer holds the data that this run read; restore it")
    if step > (last_step := count_steps(recipe.train, mixture.seq_len, mixture.rows, lineage)):
        raise InputError(f"--step: the run ends at step {last_step}")
    if step <= lineage.step:
        raise InputError(f"--step: up to step {lineage.step}, the run's parent read other data; show that run")
    order = mixture.order(recipe.train.global_batch, recipe.seed, recipe.train.skip_batches, lineage.stretches)
    decode = mixture.sources[0].dataset.tokenizer().decode
    loader = Loader(mixture, order, range(order.slots), step)
    batch = Batch.unpack(torch.from_numpy(loader.train(step).ints))
    texts = [row.tolist() for row in batch.tokens]
    batch = batch.flipped() if recipe.data.reverse else batch
    for slot in range(order.slots):
        number, index = order.pick(step, slot)
        source = mixture.sources[number]
        row, text = source.train[index], decode(texts[slot])
        line = {"step": step, "slot": slot, "source": source.name, "row": row, "text": text}
        _print(line | {key: getattr(batch, key)[slot].tolist() for key in ("tokens", "positions", "labels")})


def _print(line: dict[str, object]) -> None:
    """Print a JSON line: Unicode for a terminal, and ASCII for a pipe, so that no reader splits it at U+2028."""
    print(json.dumps(line, ensure_ascii=not sys.stdout.isatty()))
