"""Opens a file that may be compressed, by what it holds and not by its name."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".lzma", ".zst", ".zstd")
UNREADABLE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
READ_BYTES = 1 << 18
LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # for `zstd --long=31`
DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2Decompressor,
    rb"\xfd7zXZ\0|\]\0\0": lzma.LZMADecompressor,
    rb"\(\xb5/\xfd|[P-_]\*M\x18": partial(zstd.ZstdDecompressor, options=LONG_WINDOW),  # pzstd starts with the second
}


class _Streams(io.RawIOBase):
    """Reads joined streams. Python's own readers end in silence at padding between two, or at a damaged one."""

    def __init__(self, file: BinaryIO, decompressor: Callable[[], Any]) -> None:
        self.file, self.new, self.current = file, decompressor, decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            if self.current.eof:
                packed = self.current.unused_data
                while not (packed := packed.lstrip(b"\0")):
                    if not (packed := self.file.read(READ_BYTES)):
                        return 0
                self.current = self.new()
            elif not self.current.needs_input:
                packed = b""
            elif not (packed := self.file.read(READ_BYTES)):
                raise EOFError("it is cut short")
            if content := self.current.decompress(packed, len(buffer)):
                buffer[: len(content)] = content
                return len(content)

    def close(self) -> None:
        self.file.close()
        super().close()


def open_text(path: Path) -> io.TextIOWrapper:
    """Open UTF-8 text with its line endings as they are. Halves of surrogate pairs are left for the reader to mend."""
    file: Any = path.open("rb")
    start = file.peek(10)
    if start.startswith(b"\x1f\x8b"):
        file.close()
        file = gzip.open(path)  # noqa: SIM115
    elif found := [each for magic, each in DECOMPRESSORS.items() if re.match(magic, start)]:
        file = io.BufferedReader(_Streams(file, found[0]), READ_BYTES)
    return io.TextIOWrapper(file, "utf-8-sig", "surrogatepass", newline="")
