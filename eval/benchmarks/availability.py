"""Detects at once that a task's data is missing, which the harness takes many seconds to find."""

import os
import re
from glob import escape
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub import HfApi, constants

from data_pipeline.errors import InputError
from megatron_ext.config.recipe import Evaluation

SUITES = {
    "fsp": ["arc_easy", "arc_challenge", "gsm8k", "math", "mbpp", "humaneval_plus"],
    "nextlat": [
        *("hellaswag", "piqa", "winogrande", "arc_easy", "arc_challenge", "sciq", "social_iqa", "lambada_openai"),
        "wikitext",
    ],
}


def task_names(settings: Evaluation) -> list[str]:
    return [each for name in settings.tasks for each in SUITES.get(name, [name])]


def check_data_is_there(settings: Evaluation) -> None:
    """Refuse what is certainly missing. Groups, and tasks of the user's own, are left to the harness."""
    for file in settings.data.values():
        if not Path(file).is_file():
            raise InputError(f"{file}: there is no such file")
    local = {key.partition(":")[0] for key in settings.data}
    for name in [] if settings.include_path else task_names(settings):
        if name not in local and (dataset := _hub_dataset(name)) and not _is_cached(dataset):
            try:
                HfApi().dataset_info(dataset, timeout=10)
            except (OSError, ValueError) as error:
                raise missing_data(name, error) from None


def missing_data(task: str, error: Exception) -> InputError:
    cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return InputError(
        f"the data of {task} is missing or unusable ({cause}); on a machine with internet run "
        f"`foresight eval --fetch --tasks {task}`, or give --data {task}=FILE"
    )


def _hub_dataset(task: str) -> str | None:
    """Find the task's dataset name in the text of the harness's YAML file for it, or of a file that this includes."""
    spec = find_spec("lm_eval")
    folder, task = Path(str(spec and spec.origin)).with_name("tasks"), {"math": "minerva_math_algebra"}.get(task, task)
    for file in folder.glob(f"*/{escape(task)}.yaml"):
        text = file.read_text()
        if re.search(rf"^task: *{re.escape(task)} *$", text, re.M):
            for included in re.findall(r"^include: *([\w.]+) *$", text, re.M):
                text += "\n" + file.with_name(included).read_text()
            return next(iter(re.findall(r"^dataset_path: *([\w.-]+/[\w.-]+) *$", text, re.M)), None)
    return None


def _is_cached(dataset: str) -> bool:
    cache = Path(os.environ.get("HF_DATASETS_CACHE") or Path(constants.HF_HOME) / "datasets").expanduser()
    name = re.sub(r"[\W_]", "", dataset).lower()  # `datasets` respells it
    return any(re.sub(r"[\W_]", "", folder.name).lower() == name for folder in cache.glob("*"))
