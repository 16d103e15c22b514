"""Defines the sampled maths and code benchmarks, which use the harness's prompts and our judges."""

import ast
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
from lm_eval.tasks._yaml_loader import load_yaml

from ..records import Records

Doc = dict[str, Any]
DEFINITIONS = Path(lm_eval.tasks.__file__).parent
PROMPT_KEYS = (
    *("output_type", "training_split", "fewshot_split", "test_split", "doc_to_text", "doc_to_target"),
    *("target_delimiter", "num_fewshot", "generation_kwargs"),
)
MATH_SUBJECTS = (
    *("algebra", "counting_and_prob", "geometry", "intermediate_algebra", "num_theory", "prealgebra", "precalc"),
)


@dataclass(frozen=True)
class ProblemSet:
    definitions: tuple[str, ...]  # the harness's files; several differ only in their data
    columns: tuple[str, ...]
    judge: Callable[[Doc, str], tuple[bool, str]] | None = None  # for maths: whether it is right, and its answer
    program: Callable[[Doc, str], tuple[str, str]] | None = None  # for code: the solution, and its tests
    test_ids: range | None = None

    def prompt_config(self, name: str) -> dict[str, Any]:
        """Return the task's config without importing its Python: for the code tasks, that alone would run code."""
        file = DEFINITIONS / self.definitions[0]
        definition = load_yaml(file, resolve_func=False)
        config = {key: definition[key] for key in PROMPT_KEYS if key in definition} | {"task": name, "metric_list": []}
        if "fewshot_config" in definition:
            config["fewshot_config"] = definition["fewshot_config"] | {"samples": _examples(file.with_name("utils.py"))}
        if "{{" not in config["doc_to_text"]:  # the harness has a function for the maths prompt
            config |= {"doc_to_text": "Problem:\n{{problem}}\n\nSolution:", "doc_to_target": "solution"}
        return config

    def download(self, **_: Any) -> datasets.DatasetDict:
        configs = [load_yaml(DEFINITIONS / file, resolve_func=False) for file in self.definitions]
        parts = [datasets.load_dataset(config["dataset_path"], config.get("dataset_name")) for config in configs]
        splits = {split: datasets.concatenate_datasets([each[split] for each in parts]) for split in parts[0]}
        return datasets.DatasetDict(splits)

    def test_part(self, records: Records) -> Records:
        """Keep only the test problems, since MBPP's authors publish all its splits in one file."""
        ids = self.test_ids
        return [each for each in records if ids is None or each.get("task_id", ids[0]) in ids]

    def check(self, docs: Iterable[Doc]) -> None:
        for number, doc in enumerate(docs, 1):
            if missing := [column for column in self.columns if doc.get(column) is None]:
                raise LookupError(f"problem {number} has no {missing[0]}")


def _examples(file: Path) -> Any:
    """Read the list that the file's `list_fewshot_samples` returns, without running any of it."""
    module = ast.parse(file.read_text())
    (function,) = (node for node in module.body if getattr(node, "name", "") == "list_fewshot_samples")
    return ast.literal_eval(next(node for node in ast.walk(function) if isinstance(node, ast.List)))


def _same_answer(gold: str, text: str) -> tuple[bool, str]:
    from math_verify import parse, verify

    answer = parse(text)
    return bool(verify(parse(gold), answer)), str(answer[0]) if answer else ""


def _judge_gsm8k(doc: Doc, text: str) -> tuple[bool, str]:
    """Judge the rest of the line after the first ####, as in the prompt's examples, or else the last number."""
    marked, numbers = re.search(r"####(.*)", text), re.findall(r"-?\d[\d,]*(?:\.\d+)?", text)
    answer = marked[1] if marked else numbers[-1] if numbers else ""
    return _same_answer(doc["answer"].rpartition("####")[2].replace(",", ""), answer.replace(",", ""))


def _judge_math(doc: Doc, text: str) -> tuple[bool, str]:
    return _same_answer(_last_box(doc["solution"]), _last_box(text))


def _last_box(text: str) -> str:
    """Return the last \\boxed{...}, or all the text if it has none."""
    start, depth = max(text.rfind("\\boxed{"), text.rfind("\\fbox{")), 0
    for brace in re.finditer(r"\\.|[{}]", text[start:]) if start >= 0 else ():
        depth += (brace[0] == "{") - (brace[0] == "}")
        if brace[0] == "}" and not depth:
            return f"${text[start : start + brace.end()]}$"
    return text


def _humaneval(doc: Doc, text: str) -> tuple[str, str]:
    # The hub's HumanEval+ unpacks problem 32's root as if it were the arguments, which fails every solution.
    tests = doc["test"].replace("_poly(*candidate(*inp), inp)", "abs(_poly(*inp, candidate(*inp)))")
    return doc["prompt"] + text, f"{tests}\ncheck({doc['entry_point']})"


def _mbpp(doc: Doc, text: str) -> tuple[str, str]:
    return text, "\n".join([doc.get("test_setup_code") or "", *doc["test_list"]])


def normalised_code(source: str) -> str:
    """Return a form that is equal for two programs that differ only in layout and comments."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.unparse(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return source.strip()


MATH_FILES = tuple(f"minerva_math/minerva_math_{subject}.yaml" for subject in MATH_SUBJECTS)
HUMANEVAL_COLUMNS = ("prompt", "test", "entry_point")
PROBLEM_SETS = {
    "gsm8k": ProblemSet(("gsm8k/gsm8k.yaml",), ("question", "answer"), judge=_judge_gsm8k),
    "math": ProblemSet(MATH_FILES, ("problem", "solution"), judge=_judge_math),
    "mbpp": ProblemSet(("mbpp/mbpp.yaml",), ("text", "test_list"), program=_mbpp, test_ids=range(11, 511)),
    "humaneval": ProblemSet(("humaneval/humaneval.yaml",), HUMANEVAL_COLUMNS, program=_humaneval),
    "humaneval_plus": ProblemSet(("humaneval/humaneval_plus.yaml",), HUMANEVAL_COLUMNS, program=_humaneval),
}
