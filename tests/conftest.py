import os
from pathlib import Path

import numpy as np
import pytest
from harness import Job, save_jsonl, train, words
from hypothesis import settings

from data_pipeline.prepare.formats import ReadOptions
from data_pipeline.prepare.preparation import Preparation
from data_pipeline.prepare.sources import find_units
from data_pipeline.prepare.tokenizer_training import train_tokenizer
from data_pipeline.rows import Row
from data_pipeline.tokenizer import Tokenizer
from data_pipeline.writing import write_dataset

os.environ.update(
    DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false"
)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

VOCABULARY = 307  # prime, so that no tensor split is even
SEQ_LEN = 16
# Each row's documents as (length, prompt). Rows 4 to 7 give micro-batches of 0, 1, 7 and 15 targets.
SHAPES = [
    [(1, 0), (2, 0), (3, 0), (7, 0), (3, 0)],
    [(7, 3), (3, 1), (2, 2), (1, 0)],
    [(9, 5), (7, 0)],
    [(3, 0), (12, 2), (1, 0)],
    [(1, 0), (5, 5)],
    [(2, 0)],
    [(8, 0)],
    [(16, 0)],
]


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return save_jsonl(tmp_path_factory.mktemp("corpus") / "corpus.jsonl", words(300))


@pytest.fixture(scope="session")
def tokenizer_dir(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("tokenizer")
    train_tokenizer(find_units([str(corpus)], ReadOptions()), VOCABULARY, folder)
    return folder


@pytest.fixture(scope="session")
def tokenizer(tokenizer_dir):
    return Tokenizer.from_saved(tokenizer_dir)


@pytest.fixture(scope="session")
def text_data(tmp_path_factory, corpus, tokenizer_dir):
    folder = tmp_path_factory.mktemp("text")
    Preparation([str(corpus)], str(tokenizer_dir), SEQ_LEN, folder, 0.1, workers=1, shard_bytes=2048).run()
    return folder


@pytest.fixture(scope="session")
def rows():
    generator = np.random.default_rng(0)
    # Few distinct tokens, from all over the vocabulary, so that bags hold repeats.
    alphabet = np.array([0, 5, 100, 152, 153, 154, 200, 305, 306])
    return [Row(generator.choice(alphabet, SEQ_LEN), *np.array(shape).T) for shape in SHAPES]


@pytest.fixture(scope="session")
def row_data(tmp_path_factory, tokenizer, rows):
    """Exactly one global batch, so that a reference needs to know nothing of the data order."""
    folder = tmp_path_factory.mktemp("rows")
    write_dataset(folder, tokenizer, rows, rows[:5])
    return folder


@pytest.fixture(scope="session")
def teacher_run(tmp_path_factory, row_data):
    """Narrower and shallower than its students."""
    job = Job(tmp_path_factory.mktemp("teacher"), row_data, "data.reverse=true model.dim=16 model.layers=2")
    train(job)
    return job.folder


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("FORESIGHT_TEST_DATA", "unset"))
    if not folder.is_dir():
        pytest.skip("FORESIGHT_TEST_DATA names no folder")
    return folder


@pytest.fixture(scope="session")
def smollm():
    """A real pretrained Llama."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "model.safetensors"]))
    except OSError as error:
        pytest.skip(f"SmolLM2-135M cannot be downloaded: {error}")


def pytest_collection_modifyitems(items):
    """Start with the slowest files, so that no worker idles at the end while the other waits for Slurm."""
    slowest = ["exactness", "slurm", "command", "eval", "study", "survival", "resume", "plan", "zero"]
    order = {f"test_{name}": number for number, name in enumerate(slowest)}
    items.sort(key=lambda item: order.get(item.path.stem, len(order)))
