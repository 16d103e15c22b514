"""Opens, checks and reads a prepared dataset, local or remote."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..chat import CHAT, ChatTemplate
from ..errors import InputError
from ..hugging_face import TOKENIZER_FILES
from ..manifest import FREQUENCIES, MANIFEST, SPLITS, TOKENIZER, Frequencies, Manifest, checksum, damaged
from ..rows import Row
from ..tokenizer import Tokenizer
from .shards import Shards
from .storage import Cache, is_remote, read_bytes

FULL_CHECK_BYTES = 4 << 30  # past this, a shard's contents are checked only when it is first read


@dataclass(frozen=True)
class Dataset:
    location: str
    manifest: Manifest
    cache: Cache | None  # only a remote dataset has one

    @classmethod
    def open(cls, location: str, cache: Cache | None = None) -> "Dataset":
        if is_remote(location):
            location = location.rstrip("/")
            if cache is None:
                raise InputError(f"dataset {location} is remote, and needs a cache")
        else:
            cache = None
            if (Path(location) / "unfinished").is_dir() and not (Path(location) / MANIFEST).exists():
                raise InputError(f"dataset {location} is unfinished; run the same `foresight data prepare` again")
            if not (Path(location) / MANIFEST).is_file():
                cause = f"it has no {MANIFEST}" if Path(location).exists() else "there is no such folder"
                raise InputError(f"{location} is not a dataset: {cause}; make one with `foresight data prepare`")
        return cls(location, Manifest.parse(read_bytes(location, MANIFEST), location), cache)

    def read(self, name: str) -> bytes:
        try:
            content = read_bytes(self.location, name)
        except FileNotFoundError:
            raise damaged(self.location, f"{name} is missing") from None
        if checksum(content) != self.manifest.checksums.get(name):
            raise damaged(self.location, f"{name} does not match its checksum")
        return content

    def shards(self, split: str) -> Shards:
        folder = self.cache.folder_for(self.manifest.id) / split if self.cache else None
        return Shards(f"{self.location}/{split}", self.read(f"{split}/index.json"), self.cache, folder)

    def frequencies(self) -> Frequencies:
        return Frequencies.from_bytes(self.read(FREQUENCIES))

    def tokenizer(self) -> Tokenizer:
        with tempfile.TemporaryDirectory() as folder:
            for name in TOKENIZER_FILES:
                (Path(folder) / name).write_bytes(self.read(f"{TOKENIZER}/{name}"))
            return Tokenizer.from_saved(Path(folder))

    def chat_template(self) -> ChatTemplate | None:
        return ChatTemplate.model_validate_json(self.read(CHAT)) if CHAT in self.manifest.checksums else None

    def check(self) -> None:
        """Raise if the dataset is damaged. Remote shards are checked later, as they are downloaded."""
        manifest = self.manifest
        if len(self.frequencies().targets) != manifest.seq_len + 1:
            raise damaged(self.location, f"its manifest and {FREQUENCIES} disagree on the length of a row")
        if self.tokenizer().info(manifest.tokenizer.name) != manifest.tokenizer:
            raise damaged(self.location, "its tokenizer is not the one that its manifest names")
        for split in SPLITS:
            shards = self.shards(split)
            rows = [entry["samples"] for entry in shards.entries]
            if sum(rows) != manifest.splits[split].rows or set(rows[:-1]) - {manifest.rows_per_shard}:
                raise damaged(self.location, f"its manifest and {split}/index.json disagree on the number of rows")
            if self.cache is None:
                shards.check(contents=sum(map(shards.size_of, range(len(shards.entries)))) <= FULL_CHECK_BYTES)

    def documents(self, split: str = "train") -> Iterator[str]:
        """Yield the documents in their stored order, rejoined across rows and decoded."""
        tokenizer, shards = self.tokenizer(), self.shards(split)
        ids: list[int] = []
        for number in range(self.manifest.splits[split].rows):
            row = Row(**shards[number])
            pieces = row.documents()
            if CHAT in self.manifest.checksums:  # each is whole, and is shown as its template gave it
                yield from (tokenizer.decode(piece.tolist()) for piece in pieces)
                continue
            for index, piece in enumerate(pieces, 1):
                ids += piece.tolist()
                ended = len(ids) > 1 and ids[-1] == tokenizer.eos
                # Only a document that fills its row to the end can go on in the next.
                if ended or index < len(pieces) or row.lengths.sum() < len(row.tokens):
                    yield tokenizer.decode(ids[ids[0] == tokenizer.bos : len(ids) - ended])
                    ids = []
        if ids:
            yield tokenizer.decode(ids)
