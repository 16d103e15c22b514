"""Files as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow.parquet
import pytest

from data_pipeline import compression
from data_pipeline.errors import InputError
from data_pipeline.prepare import formats
from data_pipeline.prepare.formats import ReadOptions
from data_pipeline.prepare.sources import find_units

TEXTS = ["def f():\r\n\treturn 1\n", "2020-01-02", "NA", "null", "007", ' "quoted", 🙂 日本語\u2028\x85', "</s>"]
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
BOM = "\ufeff"


def table(rows, **dialect):
    csv.writer(buffer := io.StringIO(), **dialect).writerows(rows)
    return buffer.getvalue()


def parquet(columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def zstd_with_a_long_window(content):
    """As `zstd --long=31` writes from a pipe."""
    packer = compression.zstd.ZstdCompressor(options={compression.zstd.CompressionParameter.window_log: 31})
    return packer.compress(content) + packer.flush()


def read(*sources, **options):
    units = find_units([str(source) for source in sources], ReadOptions(**options))
    return [text for unit in units for text in unit.documents() if text]


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


SAME = {
    "clean.jsonl": JSONL,
    "windows.JSONL": BOM + JSONL.replace("\n", "\r\n"),
    "blank lines.jsonl": "\n" + JSONL.replace("\n", "\n \n").rstrip(),
    "empty texts.jsonl": '{"text": ""}\n' + JSONL + BOM + '{"text": null}\n',
    "columns.ndjson": "".join(json.dumps({f"extra{n}": [n], "text": text}) + "\n" for n, text in enumerate(TEXTS)),
    "données [1]/é.json.gz": gzip.compress(JSONL.encode()),
    "two frames.jsonl.zst": zstd(JSONL[:40].encode()) + zstd(JSONL[40:].encode()),
    "AA/wiki_00": JSONL,
    "AA/wiki_00.bz2": bz2.compress(JSONL.encode()),
    "misnamed.jsonl": gzip.compress(JSONL.encode()),
    "padded.jsonl.xz": lzma.compress(JSONL[:40].encode()) + bytes(4) + lzma.compress(JSONL[40:].encode()),
    "old.jsonl.lzma": lzma.compress(JSONL.encode(), lzma.FORMAT_ALONE),
    "pzstd.jsonl.zst": b"P*M\x18\4\0\0\0size" + zstd(JSONL.encode()),
    "long.jsonl.zst": zstd_with_a_long_window(JSONL.encode()),
    "clean.csv": table([["text"], *([text] for text in TEXTS)]),
    "excel.csv": BOM + table([[], ["id", " text", ""], *([n, text, ""] for n, text in enumerate(TEXTS)), ["", "", ""]]),
    "tabs.tsv": table([["text", "id"], *([text, 1] for text in TEXTS)], delimiter="\t"),
    "table.parquet": parquet({"id": range(8), "text": [None, *TEXTS]}),
}


@pytest.mark.parametrize("name", SAME)
def test_every_form_gives_the_same_documents(tmp_path, name):
    assert read(save(tmp_path / name, SAME[name])) == TEXTS


BROKEN = {
    "cut.jsonl": ('{"text": "a"}\n{"text": "b', "line 2: not valid JSON"),
    "column.jsonl": ('{"text": "a"}\n\n{"body": "b"}', r"line 3: no column 'text', only \['body'\]"),
    "number.jsonl": ('{"text": 3}', "line 1: column 'text' holds a value of type int"),
    "array.json": ('[{"text": "a"}]', "line 1: expected an object"),
    "latin.txt": ("café".encode("latin-1"), "is not UTF-8"),
    "wide.txt": ("abc".encode("utf-16-le"), "is not UTF-8"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-20], "cannot be read"),
    "cut.jsonl.zst": (zstd(JSONL.encode() * 9000)[:-20], "cannot be read"),
    "second.jsonl.xz": (lzma.compress(JSONL.encode()) + b"!" + lzma.compress(JSONL.encode())[1:], "cannot be read"),
    "wiki_00": ('{"body": "a"}\n{"body": "b"}', "no column 'text'"),
    "semicolons.csv": ("id;text\n1;a", "first row, 'id;text', is no header"),
    "comma.csv": ("text\none, two", "line 2: 2 cells under a header of 1"),
    "quote.csv": ('text\n"one\ntwo', "line 3: unexpected end of data"),
    "column.parquet": (parquet({"body": ["a"]}), r"no column 'text', only \['body'\]"),
    "fake.parquet": ("text", "is not a valid Parquet file"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_cause(tmp_path, name):
    content, cause = BROKEN[name]
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read(save(tmp_path / name, content))


def test_a_text_file_is_one_document_unless_a_separator_is_given(tmp_path):
    path = save(tmp_path / "book.txt", BOM + "one\r\n\r\ntwo\n\n\tthree\r\n")
    assert read(path) == ["one\r\n\r\ntwo\n\n\tthree\r\n"]
    assert read(path, separator="\n\n") == ["one", "two", "\tthree\r\n"]
    long = ["x" * (2**20 - 2), "y" * 2**21, "z"]  # the first separator straddles two reads
    assert read(save(path, "<.*|>".join(long)), separator="<.*|>") == long


def test_folders_and_globs(tmp_path):
    for name in ["b/2.py", "a.txt", ".git/hidden", "b/1.py"]:
        save(tmp_path / "[x]" / name, name)
    assert read(tmp_path / "[x]") == ["a.txt", "b/1.py", "b/2.py"]
    assert read(tmp_path / "*" / "**" / "*.py") == ["b/1.py", "b/2.py"]
    with pytest.raises(InputError, match=r"a\.txt is named twice"):
        read(tmp_path / "[x]", tmp_path / "[x]" / "a.txt")
    with pytest.raises(InputError, match="no such file"):
        read(tmp_path / "absent")
    save(tmp_path / "[x]" / "rows.jsonl", '{"body": "b"}')
    assert read(tmp_path / "[x]" / "rows.jsonl", column="body") == ["b"]
    with pytest.raises(InputError, match="holds both tables"):
        read(tmp_path / "[x]")
    assert len(read(tmp_path / "[x]", format="text")) == 4


@pytest.mark.parametrize("name", ["long.txt.gz", "long.jsonl.gz"])
def test_a_document_past_the_limit_is_refused(tmp_path, name):
    path = save(tmp_path / name, gzip.compress(json.dumps({"text": "x" * (formats.MAX_DOCUMENT + 1)}).encode(), 1))
    with pytest.raises(InputError, match=f"{name}.* over the limit of 50,000,000 characters"):
        read(path)


def test_a_dataset_repository_streams_by_config_and_split(tmp_path, monkeypatch):
    """`datasets` opens a local copy of a repository as it opens one on the hub."""
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    for name, texts in {
        "en/test-0": TEXTS[:3],
        "en/test-1": TEXTS[3:],
        "en/train-0": ["no"],
        "fr/test-0": ["non"],
    }.items():
        save(tmp_path / f"{name}.parquet", parquet({"body": texts}))
    save(
        tmp_path / "README.md",
        "---\nconfigs:\n- {config_name: en, data_dir: en}\n- {config_name: fr, data_dir: fr}\n---\n",
    )
    assert read(f"hf:{tmp_path}", column="body", hub_config="en", hub_split="test") == TEXTS
    with pytest.raises(InputError, match="cannot be opened"):
        read(f"hf:{tmp_path}", hub_config="de")


def documents_in(source, **options):
    return [text for unit in find_units([str(source)], ReadOptions(**options)) for text in unit.documents()]


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.tsv", 'id\ttext\n1\t"opens\n2\tis 5"\n', {"format": "tsv-plain"}, ['"opens', 'is 5"']),
        ("a.csv", 'id;text\n1;"a; b"\n', {"format": "csv-semicolon"}, ["a; b"]),
        ("a.csv", 'id, text\n1, "a, b"\n', {}, ["a, b"]),
        ("a.csv", "id,text\n1, indented\n", {}, [" indented"]),
        ("a.jsonl.00", '{"text": "a"}\n', {}, ["a"]),
        ("a.txt", "a<|end|>b<|end|>\n", {"separator": "<|end|>"}, ["a", "b"]),
        ("a.txt", "a\r\n\r\nb\n\nc", {"separator": "\r\n\r\n"}, ["a", "b", "c"]),
    ],
)
def test_dialects(tmp_path, name, content, options, expected):
    (tmp_path / name).write_bytes(content.encode())
    assert documents_in(tmp_path / name, **options) == expected


def test_text_that_would_be_lost_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("id,text,source\n1,Hello, world,\n")
    with pytest.raises(InputError, match="4 cells under a header of 3"):
        documents_in(tmp_path)
    (tmp_path / "b.csv").symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match=r"b\.csv cannot be read"):
        documents_in(tmp_path)


def test_a_hub_datasets_text_is_not_reinterpreted(tmp_path):
    (tmp_path / "train.csv").write_text("text\nNA\nnull\n2020-01-02\n")
    assert documents_in(f"hf:{tmp_path}") == ["NA", "null", "2020-01-02"]


def test_a_saved_dataset_is_read_by_its_split_and_without_its_caches(tmp_path):
    import datasets

    splits = {"train": datasets.Dataset.from_dict({"text": TEXTS}), "test": datasets.Dataset.from_dict({"text": ["a"]})}
    datasets.DatasetDict(splits).save_to_disk(tmp_path, num_shards={"train": 3})
    save(tmp_path / "train/cache-0.arrow", "no rows of its own")
    assert read(tmp_path) == read(tmp_path / "train") == TEXTS and read(tmp_path, hub_split="test") == ["a"]


def test_a_loop_of_links_is_refused(tmp_path):
    for name in "ab":
        (tmp_path / name).symlink_to(tmp_path)
    for source in (tmp_path, tmp_path / "**/*.txt"):
        with pytest.raises(InputError, match="is the same folder as"):
            read(source)
