"""Writes, reads and trims a run's `metrics.jsonl`."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any

from data_pipeline.errors import InputError

HOST = "speed/slowest_host"  # the one metric that is no number
TAIL_BYTES = 1 << 18


def read_history(file: Path, containing: bytes = b"") -> Iterator[dict[str, Any]]:
    """Yield each step's line. The last line of a run that is going on may be half written, and is left out."""
    for number, text in enumerate(file.read_bytes().split(b"\n")[:-1] if file.exists() else (), 1):
        if containing in text:
            yield _parse(text, file, number)


def latest_lines(file: Path) -> list[dict[str, Any]]:
    """Return the last few hundred steps, in a time that does not grow with the run."""
    lines = []
    with suppress(FileNotFoundError), file.open("rb") as history:
        start = history.seek(max(0, file.stat().st_size - TAIL_BYTES))
        for text in history.read().split(b"\n")[bool(start) : -1]:
            with suppress(InputError):
                lines.append(_parse(text, file, 0))
    return lines


def step_tokens(lines: Sequence[Mapping[str, Any]]) -> list[float]:
    """Return the tokens that each line's step took, which a branch may have changed."""
    totals = [(0, 0), *((line["step"], line["tokens"]) for line in lines)]
    return [(tokens - before) / max(1, step - earlier) for (earlier, before), (step, tokens) in pairwise(totals)]


def latest_value(file: Path, key: str) -> float | None:
    """Return the last value of a metric that few steps have. The search runs backwards from the end."""
    with (
        suppress(OSError, ValueError),
        file.open("rb") as history,
        mmap(history.fileno(), 0, access=ACCESS_READ) as text,
    ):
        at = text.rfind(label := f'"{key}": '.encode(), max(0, len(text) - 64 * TAIL_BYTES))
        return float(re.split(b"[,}]", text[at + len(label) : at + len(label) + 40])[0]) if at >= 0 else None
    return None


def _parse(text: bytes, file: Path, number: int) -> dict[str, Any]:
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        line = json.loads(text)
        numbers = all(value is None or isinstance(value, int | float) for key, value in line.items() if key != HOST)
        if numbers and isinstance(line["step"], int) and line["step"] > 0 and line["tokens"] > 0:
            return line
    raise InputError(f"{file}, line {number}: it is damaged; remove the line")


def drop_steps_after(path: Path, step: int) -> None:
    """Drop the lines after `step`, since those steps run again, and any half line that a kill left."""
    if path.exists():
        with path.open("r+b") as file:
            kept = 0
            for number, line in enumerate(file if step else (), 1):
                if not line.endswith(b"\n") or (found := _parse(line, path, number)["step"]) > step:
                    break
                kept += len(line)
                if found == step:
                    break
            file.truncate(kept)


class MetricsLogger:
    def __init__(self, path: Path, resumed_step: int) -> None:
        drop_steps_after(path, resumed_step)
        self.file = path.open("a", buffering=1)

    def log(self, metrics: Mapping[str, float]) -> dict[str, float | None]:
        """Append a step's line, and return it. JSON has no NaN, so that becomes null."""
        line = {key: value if key == HOST or math.isfinite(value) else None for key, value in metrics.items()}
        self.file.write(json.dumps(line) + "\n")
        return line

    def close(self) -> None:
        self.file.close()
