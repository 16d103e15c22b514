import json
import random
import shutil
import subprocess

import numpy as np
import psutil
import pytest
import tokenizers
from harness import FORESIGHT, Job, gone, save_jsonl, wait_until, words
from hypothesis import given
from hypothesis import strategies as st
from test_sources import SAME, TEXTS, save

from data_pipeline.errors import InputError
from data_pipeline.load.dataset import Dataset
from data_pipeline.mds import write_index, write_shard
from data_pipeline.prepare import sources
from data_pipeline.prepare.preparation import Preparation
from data_pipeline.rows import Row, expand, pack
from data_pipeline.tokenizer import Tokenizer


def contents(folder):
    files = [file for file in folder.rglob("*") if file.is_file() and file.name != "origin.json"]
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def preparation(source, tokenizer_dir, out, val_fraction=0.1, workers=1):
    return Preparation([str(source)], str(tokenizer_dir), 16, out, val_fraction, workers=workers, shard_bytes=2048)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=10), st.integers(2, 12))
def test_packing_keeps_every_token_and_restarts_positions_at_documents_and_rows(lengths, seq_len):
    tokens, ends = np.arange(1, sum(lengths) + 1), np.cumsum(lengths)
    rows = list(pack(tokens, ends, seq_len, 0))
    assert {len(row.tokens) for row in rows} == {seq_len} and len(rows) == -(-len(tokens) // seq_len)
    assert np.concatenate([piece for row in rows for piece in row.documents()]).tolist() == tokens.tolist()
    _, positions, labels = np.concatenate(expand(rows), axis=1)
    for t in range(len(positions)):
        starts = t in ends or t % seq_len == 0 or t >= len(tokens)
        assert positions[t] == (0 if starts else positions[t - 1] + 1)
        assert labels[t - 1] == (-1 if starts else tokens[t])


@st.composite
def any_row(draw):
    """Of 12 tokens, with or without prompts and labels, in the types that shards hold."""
    lengths = np.array(draw(st.lists(st.integers(1, 4), max_size=3)), np.uint32)
    prompts = np.array([draw(st.integers(0, int(length))) for length in lengths], np.uint32)
    tokens, labels = (draw(st.lists(st.integers(least, 9), min_size=12, max_size=12)) for least in (0, -1))
    optional = (np.array(each) if draw(st.booleans()) else None for each in (prompts, labels))
    return Row(np.array(tokens, np.uint16), lengths, *optional)


@given(st.lists(any_row(), min_size=1, max_size=5))
def test_rows_expanded_together_get_their_own_positions_and_labels(rows):
    for row, found in zip(rows, expand(rows), strict=True):
        positions, labels = [], []
        for document, length in enumerate(row.lengths.tolist()):
            for position in range(length):
                t, prompt = len(positions), 0 if row.prompts is None else row.prompts[document]
                following = row.tokens[t + 1] if position + 1 < length else -1
                labels.append(-1 if position + 1 < prompt else following if row.labels is None else row.labels[t])
                positions.append(position)
        padding = 12 - len(positions)
        assert found.tolist() == [row.tokens.tolist(), positions + [0] * padding, labels + [-1] * padding]


def test_documents_come_back_exactly_and_untidy_files_give_the_same_shards(tmp_path, tokenizer_dir, capsys):
    made = []
    for name in ["clean.jsonl", "windows.JSONL", "empty texts.jsonl", "données [1]/é.json.gz", "excel.csv"]:
        out = tmp_path / f"out {len(made)}"
        preparation(save(tmp_path / name, SAME[name]), tokenizer_dir, out, 0).run()
        made.append(contents(out))
    assert all(each == made[0] for each in made)
    assert list(Dataset.open(str(out)).documents()) == TEXTS
    assert "Skipped 2 empty documents" in capsys.readouterr().err


def test_workers_ranks_and_file_boundaries_do_not_change_the_shards(tmp_path, tokenizer_dir, text_data, monkeypatch):
    monkeypatch.setattr(sources, "UNIT_BYTES", 1)
    monkeypatch.setattr("data_pipeline.prepare.packing.READ_TOKENS", 40)
    for number, (start, stop) in enumerate([(0, 1), (1, 1), (1, 170), (170, 300)]):
        save_jsonl(save(tmp_path / "in" / f"{number}.jsonl", ""), words(300)[start:stop])
    job = preparation(tmp_path / "in", tokenizer_dir, tmp_path / "out", workers=2)
    job.tokenize(1, 2)
    with pytest.raises(InputError, match="part 1 of 4 is not tokenized"):
        job.merge()
    with pytest.raises(InputError, match="is unfinished"):
        Dataset.open(str(tmp_path / "out"))
    job.tokenize(0, 2)
    job.merge()
    assert contents(tmp_path / "out") == contents(text_data)


def test_a_killed_preparation_leaves_no_worker_and_resumes(tmp_path, tokenizer_dir):
    corpus = save_jsonl(tmp_path / "corpus.jsonl", words(8000))
    command = ["data", "prepare", corpus, "--tokenizer", tokenizer_dir, "--seq-len", 512, "--shard-mb", 2**-8, "--out"]
    Preparation([str(corpus)], str(tokenizer_dir), 512, tmp_path / "whole", shard_bytes=2**12).run()
    out = tmp_path / "killed"
    for sign in ("unfinished/*/progress", "train/shard.00001.mds.json"):
        process = subprocess.Popen([FORESIGHT, *map(str, command), out], stderr=subprocess.PIPE, text=True)
        wait_until(lambda: list(out.glob(sign)))  # noqa: B023
        workers = psutil.Process(process.pid).children()
        process.kill()
        wait_until(lambda: all(map(gone, workers)), 10)  # noqa: B023
        assert not (out / "manifest.json").exists()
    assert "documents were already read" in process.stderr.read()
    Preparation([str(corpus)], str(tokenizer_dir), 512, out, workers=1, shard_bytes=2**12).run()
    assert contents(out) == contents(tmp_path / "whole")


def test_a_broken_file_leaves_nothing_finished_and_a_mended_one_starts_afresh(tmp_path, tokenizer_dir, text_data):
    corpus = save_jsonl(tmp_path / "corpus.jsonl", words(12_000, seed=5))
    corpus.write_text(corpus.read_text() + "{oops")
    with pytest.raises(InputError, match="line 12001"):
        preparation(corpus, tokenizer_dir, tmp_path / "out").run()
    with pytest.raises(InputError, match="is unfinished"):
        Dataset.open(str(tmp_path / "out"))
    preparation(save_jsonl(corpus, words(300)), tokenizer_dir, tmp_path / "out").run()
    assert contents(tmp_path / "out") == contents(text_data)
    for taken in (tmp_path / "out", tmp_path, corpus):
        with pytest.raises(InputError, match="already"):
            preparation(corpus, tokenizer_dir, taken)


def test_a_duplicate_cannot_land_on_both_sides(tmp_path, tokenizer_dir):
    preparation(save_jsonl(tmp_path / "in.jsonl", words(200) * 2), tokenizer_dir, tmp_path / "out", 0.3).run()
    train, val = (list(Dataset.open(str(tmp_path / "out")).documents(split)) for split in ("train", "val"))
    assert sorted(train + val) == sorted(words(200) * 2) and not set(train) & set(val) and 80 < len(val) < 160


def test_the_manifests_counts_are_those_of_the_rows(text_data, tokenizer):
    dataset = Dataset.open(str(text_data))
    documents = [[tokenizer.bos, *ids, tokenizer.eos] for ids in tokenizer.encode(list(dataset.documents()))]
    counts, frequencies, shards = dataset.manifest.splits["train"], dataset.frequencies(), dataset.shards("train")
    assert (counts.documents, counts.tokens) == (len(documents), sum(map(len, documents)))
    assert frequencies.tokens.tolist() == [sum(ids.count(token) for ids in documents) for token in range(307)]
    assert frequencies.documents.tolist() == [sum(token in ids for ids in documents) for token in range(307)]
    lengths = np.concatenate([shards[row]["lengths"] for row in range(counts.rows)])
    assert frequencies.targets.tolist() == np.bincount(lengths - 1, minlength=17).tolist()


def test_our_writer_gives_the_bytes_of_mosaicml_streamings(tmp_path):
    from streaming import MDSWriter

    samples = [{"b": np.arange(n, dtype="uint32"), "a": np.ones((3, n), "float16")} for n in (1, 255, 256, 65_536)]
    columns = {"b": "ndarray:uint32", "a": "ndarray:float16"}
    with MDSWriter(out=str(tmp_path / "theirs"), columns=columns, hashes=["xxh64"], size_limit=None) as writer:
        for sample in samples:
            writer.write(sample)
    write_shard(tmp_path / "ours", 0, len(samples), samples)
    write_index(tmp_path / "ours", 1)
    assert contents(tmp_path / "ours") == contents(tmp_path / "theirs")


def test_mosaicml_streaming_itself_reads_the_shards(text_data):
    from streaming import LocalDataset

    theirs, ours = LocalDataset(str(text_data), "train"), Dataset.open(str(text_data))
    assert len(theirs) == ours.manifest.splits["train"].rows > 200
    assert theirs[200]["tokens"].tolist() == ours.shards("train")[200]["tokens"].tolist()


@pytest.mark.parametrize("vocab_size", [65_536, 65_537])
def test_the_largest_id_survives(tmp_path, vocab_size):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(vocab_size)}, "w0"))
    Tokenizer(backend, 1, 1).save(tmp_path / "tokenizer")
    texts = [f"w{vocab_size - 1}"] * 6  # the sixth is cut after its BOS, which is also the EOS
    preparation(save_jsonl(tmp_path / "in.jsonl", texts), tmp_path / "tokenizer", tmp_path / "out", 0).run()
    dataset = Dataset.open(str(tmp_path / "out"))
    assert expand([Row(**dataset.shards("train")[0])])[0, 0, :3].tolist() == [1, vocab_size - 1, 1]
    assert list(dataset.documents()) == texts


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("train/shard.00001.mds", None, "shard.00001.mds is missing"),
        ("train/shard.00001.mds", lambda content: content[:-1], "shard.00001.mds has .* bytes"),
        ("val/shard.00000.mds", lambda content: content[:-1] + b"\x7f", "shard.00000.mds does not match its checksum"),
        ("train/index.json", lambda content: b"{}", "index.json does not match"),
        ("tokenizer/tokenizer.json", lambda content: content.replace(b"<s>", b"<b>"), "tokenizer.json does not match"),
        ("manifest.json", lambda content: content[:50], "manifest.json cannot be read"),
        (
            "manifest.json",
            lambda content: json.dumps(json.loads(content) | {"format": 2}).encode(),
            "a newer Foresight",
        ),
    ],
)
def test_a_damaged_dataset_is_refused_by_name_before_training(tmp_path, text_data, name, damage, message):
    file = shutil.copytree(text_data, tmp_path / "copy") / name
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(InputError, match=f"dataset {tmp_path / 'copy'}.* {message}|/{message}"):
        Job(tmp_path / "run", tmp_path / "copy").plan()


def test_a_merge_with_fewer_sources_and_a_folder_of_the_users_are_refused(tmp_path, corpus, tokenizer_dir):
    sources = [str(corpus), str(save_jsonl(tmp_path / "more.jsonl", ["more"]))]
    Preparation(sources, str(tokenizer_dir), 16, tmp_path / "out", workers=1).tokenize()
    with pytest.raises(InputError, match="more sources than the merge"):
        Preparation(sources[:1], str(tokenizer_dir), 16, tmp_path / "out").merge()
    (tmp_path / "mine" / "unfinished").mkdir(parents=True)
    (tmp_path / "mine" / "unfinished" / "novel.txt").touch()
    with pytest.raises(InputError, match="already exists and is not empty"):
        Preparation(sources, str(tokenizer_dir), 16, tmp_path / "mine")


def test_lone_surrogates_and_documents_that_the_tokenizer_alters_are_counted(tmp_path, tokenizer, capsys):
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.normalizer = tokenizers.normalizers.Replace("rare", "odd")
    Tokenizer(backend, tokenizer.bos, tokenizer.eos).save(tmp_path / "tokenizer")
    corpus = save_jsonl(tmp_path / "in.jsonl", ["cut \ud83d", "rare", "so rare", "🙂"])
    preparation(corpus, tmp_path / "tokenizer", tmp_path / "out", 0).run()
    assert list(Dataset.open(str(tmp_path / "out")).documents()) == ["cut \ufffd", "odd", "so odd", "🙂"]
    said = capsys.readouterr().err
    assert "1 of 4 documents held half" in said and "alters 2 of 4" in said and tokenizer.lossless


def test_dropping_duplicates_gives_the_dataset_of_the_distinct_documents(tmp_path, tokenizer_dir, monkeypatch, capsys):
    monkeypatch.setattr(sources, "UNIT_BYTES", 1)
    monkeypatch.setattr("data_pipeline.prepare.duplicates.PASS_DOCUMENTS", 100)
    texts = random.Random(0).choices(words(150), k=300)
    parts = [
        str(save_jsonl(tmp_path / f"{n}.jsonl", each)) for n, each in enumerate([texts[:99], texts[:9], [], texts[99:]])
    ]
    Preparation(parts, str(tokenizer_dir), 16, tmp_path / "out", 0.1, workers=1, shard_bytes=2048, dedup=True).run()
    assert f"{309 - len(set(texts))} of 309 documents" in capsys.readouterr().err
    preparation(save_jsonl(tmp_path / "once.jsonl", dict.fromkeys(texts)), tokenizer_dir, tmp_path / "once").run()
    assert contents(tmp_path / "out") == contents(tmp_path / "once")
