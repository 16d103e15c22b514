"""`data prepare` against its tokenizer alone, its memory at ten times the corpus, and the loader's rate.

python benchmarks/data_rates.py TEXT_FILE --tokenizer NAME_OR_DIR [--megabytes 10]
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from data_pipeline.load.dataset import Dataset
from data_pipeline.load.loader import Loader
from data_pipeline.load.mixture import Mixture
from data_pipeline.tokenizer import load_tokenizer

DOCUMENT = 4000  # characters, as on the web


def documents(text, megabytes):
    """The text is repeated as needed."""
    starts = itertools.islice(itertools.cycle(range(0, len(text), DOCUMENT)), megabytes * 10**6 // DOCUMENT)
    return [text[start : start + DOCUMENT] for start in starts]


def prepare(texts, tokenizer, out):
    """The whole command's seconds, and the peak of its processes' resident memory taken together."""
    corpus = out.with_suffix(".jsonl")
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    command = ["data", "prepare", corpus, "--tokenizer", tokenizer, "--seq-len", "8192", "--out", out]
    began, peak = time.perf_counter(), 0
    process = psutil.Popen(
        [sys.executable, "-m", "megatron_ext", *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children()]))
        time.sleep(0.2)
    assert process.returncode == 0
    return time.perf_counter() - began, peak


def tokenize(texts, tokenizer):
    backend, began, tokens = load_tokenizer(tokenizer).backend, time.perf_counter(), 0
    for start in range(0, len(texts), 1000):
        batch = backend.encode_batch_fast(texts[start : start + 1000], add_special_tokens=False)
        tokens += sum(len(encoding.ids) for encoding in batch)
    return time.perf_counter() - began, tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--megabytes", type=int, default=10, help="of the smaller corpus")
    parser.add_argument("--repeats", type=int, default=3, help="the best time of each counts")
    arguments = parser.parse_args()
    text = arguments.text.read_text(errors="replace")
    small, large = documents(text, arguments.megabytes), documents(text, 10 * arguments.megabytes)

    with tempfile.TemporaryDirectory() as name:
        _, small_peak = prepare(small, arguments.tokenizer, Path(name) / "small")
        seconds = alone = float("inf")
        for _ in range(arguments.repeats):
            shutil.rmtree(Path(name) / "large", ignore_errors=True)
            taken, large_peak = prepare(large, arguments.tokenizer, Path(name) / "large")
            taken_alone, tokens = tokenize(large, arguments.tokenizer)
            seconds, alone = min(seconds, taken), min(alone, taken_alone)
        print(f"tokenizer alone {tokens / alone:12,.0f} tokens/s, in batches on every core")
        print(f"data prepare    {tokens / seconds:12,.0f} tokens/s: {alone / seconds:.0%} of that, start to finish")
        print(f"peak memory     {small_peak / 1e6:,.0f} MB, at ten times the corpus {large_peak / small_peak - 1:+.1%}")

        mixture = Mixture.of({"main": (Dataset.open(f"{name}/large"), 1)})
        loader, steps = Loader(mixture, mixture.order(512, 0), range(8), 10**6), 500
        loader.train(1)  # imports mosaicml-streaming
        began = time.perf_counter()
        for step in range(2, steps + 2):
            loader.train(step)
        print(f"loader          {steps * 8 * 8192 / (time.perf_counter() - began):12,.0f} tokens/s to one rank")
        loader.close()


if __name__ == "__main__":
    main()
