"""Resolves the command line's MODEL argument to the weights that it names."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from data_pipeline.errors import InputError
from data_pipeline.hugging_face import CONFIG, ModelFolder
from data_pipeline.manifest import checksum, file_checksum
from megatron_ext.checkpoint.export import check_export, export, is_exported
from megatron_ext.checkpoint.store import Checkpoint
from megatron_ext.config.recipe import resolved
from megatron_ext.runs.directory import RunDirectory


@dataclass(frozen=True)
class Model:
    name: str
    folder: Path  # a checkpoint's, or one in Hugging Face's format
    checkpoint: Checkpoint | None = None

    @classmethod
    def named(cls, name: str) -> "Model":
        """Resolve a run (to its latest checkpoint), a checkpoint, a Hugging Face folder or a hub name."""
        path = Path(name).expanduser()
        if Checkpoint.is_named_by(path):
            checkpoint = Checkpoint.latest(resolved(path))
            model, reverse = cls(name, checkpoint.folder, checkpoint), checkpoint.record.run.reverse
        else:
            model = cls(name, path.resolve() if path.exists() else ModelFolder.locate(name, weights=True).path)
            if not (model.folder / CONFIG).is_file():
                raise InputError(f"{name} is no run, checkpoint or Hugging Face model: it has no {CONFIG}")
            about = check_export(model.folder)
            reverse = bool(about and about.reverse)
        if reverse:
            raise InputError(f"{name} is a reverse model, which reads right to left; name its student")
        return model

    @property
    def run(self) -> RunDirectory | None:
        return self.checkpoint.run if self.checkpoint and self.checkpoint.run.exists else None

    @cached_property
    def weights(self) -> str:
        """Identify the weights by content, so that other weights at the same path are not mistaken for them."""
        if self.checkpoint:
            return self.checkpoint.id
        files = sorted(file for file in self.folder.iterdir() if file.is_file())
        return checksum("".join(map(file_checksum, files)).encode())

    @contextmanager
    def exported(self, scratch: Path | None = None) -> Iterator[Path]:
        """Yield a folder for transformers. A checkpoint that has no whole export gets one under `scratch`."""
        with ExitStack() as stack:
            if self.checkpoint is None:
                folder = self.folder
            elif is_exported(self.checkpoint, contents=True):
                folder = self.checkpoint.run.export
            else:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".export-", dir=scratch)), "hf")
                export(self.checkpoint, folder)
            yield stack.enter_context(ModelFolder(folder).for_transformers())
