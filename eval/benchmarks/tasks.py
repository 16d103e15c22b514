"""Turns task names into lm-evaluation-harness tasks, with their data loaded."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import datasets
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from data_pipeline.errors import InputError
from data_pipeline.manifest import checksum, file_checksum
from megatron_ext.config.recipe import Evaluation
from megatron_ext.config.section import suggest

from ..records import local_splits
from ..scores import Score
from .availability import SUITES, missing_data, task_names
from .problems import PROBLEM_SETS, ProblemSet

SPLIT_KEYS = ("training_split", "validation_split", "test_split", "fewshot_split")


@dataclass(frozen=True)
class Benchmark:
    """This is a harness task or group. With `problems`, the harness gives only its prompts, and we sample."""

    name: str
    task: Any
    problems: ProblemSet | None = None

    @cached_property
    def fingerprint(self) -> str:
        """Hash the definition and the documents, regardless of where they are stored."""
        contents: list[Any] = [getattr(self.task, "aggregate_metric_list", None)]
        for task in self.task.get_all_tasks() if hasattr(self.task, "get_all_tasks") else [self.task]:
            places = ("dataset_path", "dataset_kwargs", "custom_dataset", "metadata")
            definition = {key: value for key, value in vars(task.config).items() if key not in places}
            examples = task.fewshot_docs() if task.config.num_fewshot else []
            contents.append([definition, list(task.eval_docs), list(examples)])
        return checksum(json.dumps(contents, default=_by_content).encode())

    def score(self, **results: Any) -> Score:
        return Score(task=self.name, fingerprint=self.fingerprint, settings={}, **results)


def _by_content(value: Any) -> Any:
    """Serialise a value for hashing: a function by its name and any source file, never by its address."""
    if is_dataclass(value):
        return vars(value)
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if code := getattr(value, "__code__", None):
        return code.co_name, file_checksum(file) if (file := Path(code.co_filename)).is_file() else None
    return re.sub(r" at 0x\w+", "", repr(value))


def sampled_names(settings: Evaluation) -> dict[str, bool]:
    """Map each requested task to whether we sample it. By itself, gsm8k is the harness's greedy task."""
    sampling = bool(settings.samples or settings.temperatures or "fsp" in settings.tasks)
    return {name: name in PROBLEM_SETS and (sampling or name != "gsm8k") for name in task_names(settings)}


def load_benchmarks(settings: Evaluation) -> list[Benchmark]:
    names, benchmarks = sampled_names(settings), []
    if unused := {key.partition(":")[0] for key in settings.data} - set(names):
        raise InputError(f"--data: {min(unused)} is not among --tasks; name it there by itself, not by its group")
    manager = _manager(settings, [name for name, sampled in names.items() if not sampled])
    for name, sampled in names.items():
        if sampled:
            problems = PROBLEM_SETS[name]
            config = problems.prompt_config(name)
            config |= _local_data(name, config, settings) or {"custom_dataset": problems.download}
            with _loading(name, settings):
                task = ConfigurableTask(config=config | _fewshot(config, settings))
                problems.check(task.eval_docs)
            benchmarks.append(Benchmark(name, task, problems))
        else:
            benchmarks += _harness_benchmarks(name, manager, settings)
    return benchmarks


def _manager(settings: Evaluation, names: list[str]) -> TaskManager:
    if settings.include_path and not Path(settings.include_path).is_dir():
        raise InputError(f"--include-path: {settings.include_path} is not a folder")
    own = TaskManager(include_path=settings.include_path, include_defaults=False)
    # Listing the harness's thousands of tasks takes many seconds.
    return own if set(names) <= set(own.all_subtasks) else TaskManager(include_path=settings.include_path)


def _harness_benchmarks(name: str, manager: TaskManager, settings: Evaluation) -> list[Benchmark]:
    if name not in manager.task_index:
        hint = suggest(name, [*SUITES, *PROBLEM_SETS, *manager.all_tasks])
        raise InputError(f"--tasks: {name} is unknown; {hint if hint.startswith('did') else 'see `lm_eval ls tasks`'}")
    config = manager.task_index[name].cfg or {}
    unguarded = InputError(f"--tasks: {name} would run code with no sandbox; use humaneval, humaneval_plus or mbpp")
    if config.get("unsafe_code"):  # before it is loaded, which already runs some
        raise unguarded
    local = _local_data(name, config, settings)
    if local and name not in manager.all_subtasks:
        raise InputError(f"--data: {name} is a group; name its tasks")
    with _loading(name, settings):
        if local:  # the index holds the task's functions only by name
            config = load_yaml(manager.task_index[name].yaml_path)
        loaded = manager.load([config | local | {"task": name} if local else name])
    for task in loaded["tasks"].values():
        if task.config.unsafe_code:
            raise unguarded
        for key, value in _fewshot(task.dump_config(), settings).items():
            task.set_config(key, value)
    units = {name: loaded["groups"][name]} if name in loaded["groups"] else loaded["tasks"]
    return [Benchmark(*unit) for unit in units.items()]


def _fewshot(config: dict[str, Any], settings: Evaluation) -> dict[str, int]:
    """Return the task's `num_fewshot` setting. As in the harness, a task that says 0 keeps it."""
    own = config.get("num_fewshot")
    return {"num_fewshot": own or 0 if settings.num_fewshot is None or own == 0 else settings.num_fewshot}


def _local_data(name: str, config: dict[str, Any], settings: Evaluation) -> dict[str, Any]:
    """Return the config changes that point a task at local files, if it has any."""
    scored = config.get("test_split") or config.get("validation_split") or "test"
    if not (splits := local_splits(settings.data, name, scored)):
        return {}
    if name in PROBLEM_SETS and scored in splits:
        splits[scored] = PROBLEM_SETS[name].test_part(splits[scored])
    needed = [scored]
    if _fewshot(config, settings)["num_fewshot"] and not (config.get("fewshot_config") or {}).get("samples"):
        needed.append(config.get("fewshot_split") or config.get("training_split") or scored)
    for split in needed:
        if split not in splits:
            raise InputError(f"--data: {name} also needs its {split} split; add --data {name}:{split}=FILE")

    def load(**_: Any) -> datasets.DatasetDict:
        return datasets.DatasetDict({split: datasets.Dataset.from_list(rows) for split, rows in splits.items()})

    return {"custom_dataset": load, **{key: None for key in SPLIT_KEYS if config.get(key) not in splits}}


@contextmanager
def _loading(name: str, settings: Evaluation) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # datasets, the hub and the task's templates raise a dozen kinds
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        if files := [file for key, file in settings.data.items() if key.partition(":")[0] == name]:
            raise InputError(f"--data: {', '.join(files)} does not have the columns of {name} ({cause})") from None
        raise missing_data(name, error) from None
