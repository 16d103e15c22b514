"""Defines every key of a recipe. docs/recipes.md describes them."""

import os
import re
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, field_validator

from data_pipeline.load.storage import Cache, is_remote
from data_pipeline.prepare.formats import FileFormat, ReadOptions, with_escapes
from data_pipeline.testbeds import BY_NAME, AnyTestbed

from .layout import PipelineLayout
from .model import PerformanceConfig, Precision, TransformerConfig
from .section import Amount, Count, Few, Fraction, Positive, Section, Size, Width, refuse_unknown_keys

CHECKPOINTS = "checkpoints"
LENGTHS = ("steps", "epochs", "tokens")


def resolved(path: str | Path) -> Path:
    """Return the path with its links followed, but for a run's link to its checkpoints on another disk."""
    path = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111, since pathlib's raises for an unknown user
    if path.is_symlink() and (target := path.parent / path.readlink()).parent.name == CHECKPOINTS:
        path = target
    if path.parent.name == CHECKPOINTS and not path.is_symlink() and re.fullmatch(r"step-\d+", path.name):
        return resolved(path.parent.parent) / CHECKPOINTS / path.name
    return Path(os.path.realpath(path))


# A resolved recipe must mean the same from any working directory.
Location = Annotated[str, AfterValidator(lambda path: path if is_remote(path) else str(resolved(path)))]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
DEFAULT_VOCABULARY = 32_000


class Model(TransformerConfig):
    init_std: Positive = 0.02
    init_from: str | None = None
    frozen: bool = False


class Prepare(Section):
    sources: Annotated[list[str], Field(min_length=1)]
    seq_len: Annotated[Size, Field(ge=2, le=1 << 24)]
    tokenizer: str | None = None
    vocab_size: Width = DEFAULT_VOCABULARY
    val_fraction: BelowOne = 0.01
    dedup: bool = False
    chat: bool = False
    text_column: str = "text"
    separator: Annotated[str, AfterValidator(with_escapes)] | None = None
    format: FileFormat | None = None
    config: str | None = None
    split: str = "train"

    @property
    def options(self) -> ReadOptions:
        return ReadOptions(self.text_column, self.separator, self.format, self.config, self.split, self.chat)


class MixtureSource(Section):
    path: Location
    weight: Positive = 1.0
    prepare: Prepare | None = None  # how to make the dataset, if `path` does not hold it yet


class Data(Section):
    path: Location | None = None
    mixture: dict[str, MixtureSource] = {}
    prepare: Prepare | None = None
    testbed: AnyTestbed | None = None
    unique_tokens: Size | None = None
    subset_seed: Count = 0
    reverse: bool = False
    cache_dir: str | None = None
    cache_limit: ByteSize = ByteSize(50 * 10**9)

    @field_validator("mixture", mode="before")
    @classmethod
    def _without_null_sources(cls, given: Any) -> Any:
        return {name: each for name, each in given.items() if each is not None} if isinstance(given, dict) else given

    @field_validator("testbed", mode="before")
    @classmethod
    def _chosen_by_name(cls, given: Any) -> Any:
        """Validate the testbed that `name` selects. The union would too, but its errors put the name among the keys."""
        if not isinstance(given, dict):
            return given
        if (kind := BY_NAME.get(str(given.get("name")))) is None:
            raise ValueError(f"its name must be one of {', '.join(BY_NAME)}")
        refuse_unknown_keys(given, kind)
        return kind.model_validate(given)

    @property
    def cache(self) -> Cache:
        if self.cache_dir is None:
            return Cache.on_this_node(self.cache_limit)
        return Cache(Path(self.cache_dir).expanduser(), self.cache_limit)


class Parallel(Section):
    dp: Width | None = None
    tp: Few = 1
    pp: Few = 1
    zero: Annotated[Size, Field(le=3)] = 1
    schedule: Literal["1f1b", "dualpipev"] = "1f1b"
    sequence: bool = False
    split: list[Size] | None = None  # each stage's number of layers
    device: Literal["auto", "cpu", "cuda"] = "auto"

    @property
    def replicas(self) -> int:
        return self.dp or 1

    @property
    def pipeline(self) -> PipelineLayout:
        """Return the layout of the first pipeline rank."""
        return PipelineLayout(0, self.pp, self.schedule == "dualpipev")

    @property
    def ranks(self) -> int:
        return self.replicas * self.tp * self.pp


def _in_pairs(value: Any) -> Any:
    if not (isinstance(value, list) and all(isinstance(each, list | tuple) and len(each) == 2 for each in value)):
        raise ValueError("it must be a list of pairs, as in [[150, 200]]")
    return value


def _steps_rise(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    if any(step > length for step, length in pairs) or any(a[0] >= b[0] for a, b in pairwise(pairs)):
        raise ValueError("its steps must rise, each within its length, as in [[150, 200], [400, 400]]")
    return pairs


Pairs = Annotated[list[tuple[Size, Size]], BeforeValidator(_in_pairs)]
# Each pair is a step, and the length of the schedule that the steps up to it follow.
EarlierLengths = Annotated[Pairs, AfterValidator(_steps_rise)]


class Train(Section):
    steps: Annotated[Count, Field(le=10**12)] | None = None
    epochs: Annotated[Positive, Field(le=10**6)] | None = None
    tokens: Size | None = None
    earlier_lengths: EarlierLengths = []
    global_batch: Width
    micro_batch: Width = 1
    precision: Precision = "bf16"
    clip: Amount | None = 1.0
    z_loss: Amount = 0.0
    spike_factor: Annotated[float, Field(gt=1)] | None = None
    max_skipped: Count = 10
    skip_batches: Pairs = []
    max_minutes: Positive | None = None
    hang_minutes: Positive | None = None

    @field_validator("skip_batches")
    @classmethod
    def _ranges_rise(cls, ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
        if any(first > last for first, last in ranges) or any(a[1] >= b[0] for a, b in pairwise(ranges)):
            raise ValueError("its ranges must rise and not overlap, as in [[1200, 1250], [4000, 4000]]")
        return ranges


class Optimizer(Section):
    name: Literal["adamw", "muon"] = "adamw"
    lr: Amount = 3e-4
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    eps: Positive = 1e-8
    weight_decay: Amount = 0.1
    schedule: Literal["cosine", "wsd", "constant"] = "cosine"
    warmup_steps: Count = 0
    decay_fraction: Fraction = 0.1
    decay_steps: Size | None = None  # in place of the fraction
    final_ratio: Fraction = 0.1


class Validation(Section):
    every: Count = 1000
    rows: Annotated[Count, Field(le=10**7)] = 512


class Checkpointing(Section):
    every: Count = 1000
    keep: Size = 2
    keep_every: Count = 0


class Wandb(Section):
    project: str | None = None  # naming one switches it on
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    offline: bool = False


class Evaluation(Section):
    """Configures evaluation during a run, and holds the options of `foresight eval`."""

    MEANS: ClassVar = ("device", "batch_size", "server", "server_command")  # these say how, and not what

    tasks: list[str] = []
    every: Count = 0  # by default only the last step
    data: dict[str, Location] = {}
    include_path: Location | None = None
    num_fewshot: Count | None = None
    limit: Annotated[Positive, AfterValidator(lambda limit: limit if limit < 1 else int(limit))] | None = None
    batch_size: Size | Literal["auto"] = 8
    device: str | None = None
    backend: Literal["hf", "vllm"] = "hf"
    server: str | None = None  # the URL of an OpenAI-compatible one that has the model
    server_command: str | None = None  # starts one, given $MODEL and $PORT
    samples: Annotated[Size, Field(le=10_000)] | None = None
    temperatures: list[Amount] = []
    max_new_tokens: Size | None = None
    seed: Count = 0
    allow_code: bool = False
    code_seconds: Size = 20

    @field_validator("tasks", mode="before")
    @classmethod
    def _with_commas(cls, given: Any) -> Any:
        return [name.strip() for name in given.split(",") if name.strip()] if isinstance(given, str) else given

    @property
    def served_by(self) -> str | None:
        return self.server or self.server_command

    def samples_at(self, temperature: float) -> int:
        return (self.samples or 16) if temperature else 1


class Teacher(Section):
    path: Location | None = None
    layer: Size | None = None
    states: Literal["online", "stored"] = "online"
    states_path: Location | None = None
    earlier_lengths: EarlierLengths = []  # the teacher phase ends at the last of their steps
    # The teacher phase's recipe is the student's with these changes.
    seed: Count | None = None
    model: dict[str, Any] = {}
    data: dict[str, Any] = {}
    train: dict[str, Any] = {}
    optimizer: dict[str, Any] = {}
    parallel: dict[str, Any] = {}

    @property
    def has_own_length(self) -> bool:
        return any(self.train.get(key) is not None for key in LENGTHS)


def ntp_weight(objectives: dict[str, dict[str, Any]]) -> float:
    """Return NTP's weight, from an `objectives` section whose keys have been checked."""
    return float(objectives.get("ntp", {}).get("weight", 1))


def not_a_llama(objectives: dict[str, dict[str, Any]], frozen: bool) -> str | None:
    """Say why a model with these objectives cannot predict as a plain Llama, if it cannot."""
    if ntp_weight(objectives) or frozen:
        return None
    return "with objectives.ntp.weight=0, the model does not learn to predict as a plain Llama"


class Recipe(Section):
    run_dir: Location
    seed: Count = 0
    branch_from: Location | None = None
    model: Model
    data: Data
    train: Train
    optimizer: Optimizer = Optimizer()
    parallel: Parallel = Parallel()
    speed: PerformanceConfig = PerformanceConfig()
    validation: Validation = Validation()
    checkpoint: Checkpointing = Checkpointing()
    evaluation: Evaluation = Evaluation()
    wandb: Wandb = Wandb()
    plugins: list[Location] = []
    objectives: dict[str, dict[str, Any]] = {}  # each checked by its objective's own Config
    teacher: Teacher = Teacher()

    @property
    def added_objectives(self) -> list[str]:
        """Name the objectives besides NTP, which is listed only where its keys are changed."""
        return [name for name in self.objectives if name != "ntp"]

    def changed(self, **sections: dict[str, Any]) -> "Recipe":
        """Return a copy with other values for some keys of these sections. They are not checked."""
        update = {name: getattr(self, name).model_copy(update=keys) for name, keys in sections.items()}
        return self.model_copy(update=update)
