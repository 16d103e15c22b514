"""Runs `foresight data show`."""

import json
import sys
from argparse import Namespace

from data_pipeline.errors import InputError
from data_pipeline.load.dataset import Dataset
from data_pipeline.load.loader import Loader

from ..config.recipe import Data
from ..runs.directory import RunDirectory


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
    print(f"tokenizer  {tokenizer.name} ({tokenizer.vocab_size:,} tokens, fingerprint {tokenizer.fingerprint})")
    print(f"document   {manifest.document}, with BOS {tokenizer.bos} and EOS {tokenizer.eos}")
    print(f"row        {manifest.seq_len:,} tokens; {manifest.rows_per_shard:,} rows a shard")
    for split, counts in manifest.splits.items():
        print(
            f"{split:10} {counts.documents:,} documents, {counts.tokens:,} tokens "
            f"({counts.tokens / max(1, counts.documents):,.1f} a document), {counts.rows:,} rows, "
            f"{counts.rows * manifest.seq_len - counts.tokens:,} of padding"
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
    if run.checkpoint_folders():
        ids = [each for each, _ in Checkpoint.latest(run.path).record.run.experiment["data.path"]]
        for source, trained_on in zip(mixture.sources, ids, strict=True):
            if source.dataset.manifest.id != trained_on:
                raise InputError(f"{source.dataset.location} no longer holds the data that this run read; restore it")
    if step > (last_step := count_steps(recipe.train, mixture.seq_len, mixture.rows)):
        raise InputError(f"--step: the run ends at step {last_step}")
    order = mixture.order(recipe.train.global_batch, recipe.seed, recipe.train.skip_batches)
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
