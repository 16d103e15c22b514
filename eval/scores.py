"""Defines the files that evaluations write and reports read. docs/formats.md describes the formats."""

import json
import math
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from data_pipeline.atomic import write_file
from data_pipeline.errors import InputError
from megatron_ext.checkpoint.store import SCORE

FORMAT = 1
DECODING, ANALYSIS, STREET_MAP = "decoding.json", "analysis.json", "street-map.json"
PROBES = "Linear probes"  # the title of a plot


class Stored(BaseModel):
    format: int = FORMAT

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            fields = json.loads(file.read_bytes())
            if fields["format"] > FORMAT:
                raise InputError(f"{file} has format {fields['format']}, which needs a newer Foresight")
            return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{file} is damaged; remove it, and evaluate again") from None


class Items(BaseModel):
    """This holds the headline metric for each document, so that two models can be compared on the same ones."""

    kind: Literal["mean", "perplexity"]
    values: list[float]
    weights: list[float] | None = None

    def over(self, counts: NDArray[Any]) -> NDArray[np.float64]:
        """Return the metric, with each document counted `counts` [..., documents] times."""
        mean = counts @ np.array(self.values) / (counts @ np.array(self.weights) if self.weights else counts.sum(-1))
        return np.asarray(mean if self.kind == "mean" else np.exp(-mean))


class Score(Stored):
    model: str = ""
    weights: str = ""
    step: int | None = None
    task: str
    fingerprint: str  # of the task's definition and documents
    settings: dict[str, Any]  # the choices that move the result
    metrics: dict[str, float | None]
    headline: str
    items: Items | None = None
    cut: int = 0  # how many documents' prompts lost their start, since the model's context is too short
    examples: list[tuple[str, bool]] = []  # generated text, and whether it was right

    @property
    def caution(self) -> str:
        return f"{self.cut:,} prompts of {self.task} lose their start in {self.model}'s context" * bool(self.cut)

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_file(folder / SCORE, self.model_dump_json().encode())


class DecodingRow(BaseModel):
    temperature: float
    prompts: str  # their kind
    decoder: str
    tokens_per_second: float
    speed_up: float  # over our plain decoder
    accepted: float  # drafts a step, without the ordinary next token
    by_depth: list[float]  # the share that was accepted, where all before it were


class Decoding(Stored):
    model: str
    weights: str = ""
    step: int | None
    drafter: str | None
    hardware: str
    rows: list[DecodingRow]


class Plot(BaseModel):
    title: str
    across: str
    up: str
    curves: dict[str, dict[int, float]]


class Analysis(Stored):
    weights: str = ""
    step: int
    plots: list[Plot]


class StreetMap(Stored):
    """Each street is stored as the x and y of its start, then of its end."""

    used: list[list[float]]
    unused: list[list[float]]
    impossible: list[list[float]]


def pass_at(k: int, samples: int, right: int) -> float:
    """Return the probability that k of the samples, drawn without replacement, include a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)
