"""Writes `metrics.jsonl`."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

from ..runs.history import drop_steps_after


class MetricsLogger:
    def __init__(self, path: Path, resumed_step: int) -> None:
        drop_steps_after(path, resumed_step)
        self.file = path.open("a", buffering=1)

    def log(self, metrics: Mapping[str, float]) -> dict[str, float | None]:
        """Append a step's line, and return it. JSON has no NaN, so that becomes null."""
        line = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        self.file.write(json.dumps(line) + "\n")
        return line

    def close(self) -> None:
        self.file.close()
