"""pass@k: n samples for each problem, kept as they come, then judged."""

import json
import math
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from lm_eval.api.instance import Instance
from tqdm import tqdm

from data_pipeline.processes import cores
from megatron_ext.config.recipe import Evaluation
from megatron_ext.model.initialize import seed_for
from megatron_ext.monitoring.progress import warn

from ..scores import Items, Score, pass_at
from .problems import Doc, ProblemSet, normalised_code
from .sandbox import Sandbox
from .tasks import Benchmark

GENERATIONS = "generations.jsonl"
NEW_TOKENS = 512  # where the harness's task does not say
EXAMPLES = 3


def sample(lm: Any, benchmark: Benchmark, settings: Evaluation, temperature: float, file: Path, turn: int) -> None:
    """Add the samples that the file lacks, about `turn` at a time."""
    task, kept, wanted = benchmark.task, read_samples(file), settings.samples_at(temperature)
    theirs = task.config.generation_kwargs
    new_tokens = min(settings.max_new_tokens or theirs.get("max_gen_toks", NEW_TOKENS), lm.max_length // 2)
    options = {
        "until": theirs["until"],
        "max_gen_toks": new_tokens,
        "do_sample": temperature > 0,
        "temperature": temperature,
    }
    if temperature and settings.backend == "hf":
        options |= {"top_k": 0, "top_p": 1.0}  # transformers would keep only the likeliest 50

    def seeded(problem: int, number: int) -> dict[str, Any]:
        """torch's seed does not reach vLLM, whose replicas would all draw the same."""
        seed = seed_for(settings.seed, benchmark.name, problem, number) % 2**31
        return options | ({"seed": seed} if settings.backend == "vllm" else {})

    task.set_fewshot_seed(1234)  # the harness's own
    docs = _docs(benchmark, settings)
    prompts = [task.fewshot_context(doc, task.config.num_fewshot) for doc in docs]
    if cut := sum(len(lm.tok_encode(prompt)) > lm.max_length - new_tokens for prompt in prompts):
        warn(f"{cut} prompts of {benchmark.name} lose their start, since the model reads only {lm.max_length} tokens")
    missing = [(problem, number) for problem in range(len(docs)) for number in range(len(kept[problem]), wanted)]
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("ab") as out, tqdm(desc=benchmark.name, total=len(missing), unit=" samples", disable=None) as bar:
        for start in range(0, len(missing), turn):
            part = missing[start : start + turn]
            torch.manual_seed(seed_for(settings.seed, benchmark.name, *part[0]))
            requests = [
                Instance("generate_until", docs[each[0]], (prompts[each[0]], seeded(*each)), 0) for each in part
            ]
            for (problem, _), text in zip(part, lm.sample(requests), strict=True):
                out.write(json.dumps({"problem": problem, "text": text}).encode() + b"\n")
            out.flush()
            bar.update(len(part))


def read_samples(file: Path) -> dict[int, list[str]]:
    """By problem. Half a line, which a kill may leave, is cut off."""
    kept: dict[int, list[str]] = defaultdict(list)
    if file.exists():
        with file.open("r+b") as lines:
            content = lines.read()
            lines.truncate(whole := content.rfind(b"\n") + 1)
        for line in map(json.loads, content[:whole].splitlines()):
            kept[line["problem"]].append(line["text"])
    return kept


def verdicts(problems: ProblemSet, answers: list[tuple[Doc, str]], sandbox: Sandbox) -> list[tuple[bool, str]]:
    """For each problem and text: whether it is right, and its answer in a form that can be compared with others."""
    if problems.judge:
        return [
            problems.judge(doc, text)
            for doc, text in tqdm(answers, "judging", disable=None, reduce_from_tp_region=False)
        ]
    assert problems.program
    programs = [problems.program(doc, text) for doc, text in answers]
    distinct = list(dict.fromkeys(programs))
    with ThreadPoolExecutor(cores()) as threads:
        runs = threads.map(sandbox.passes, map("\n".join, distinct))
        passed = dict(
            zip(distinct, tqdm(runs, "running", len(distinct), disable=None, reduce_from_tp_region=False), strict=True)
        )
    return [(passed[program], normalised_code(program[0])) for program in programs]


def judge(benchmark: Benchmark, settings: Evaluation, temperature: float, file: Path) -> Score:
    assert benchmark.problems
    docs, kept, n = _docs(benchmark, settings), read_samples(file), settings.samples_at(temperature)
    answers = [(doc, text) for problem, doc in enumerate(docs) for text in kept[problem][:n]]
    judged = verdicts(benchmark.problems, answers, Sandbox(settings.code_seconds))
    by_problem = [judged[start : start + n] for start in range(0, len(judged), n)]
    right = [sum(passed for passed, _ in each) for each in by_problem]
    metrics: dict[str, float | None] = {
        f"pass@{k}": fmean(pass_at(k, n, each) for each in right) for k in range(1, n + 1)
    }
    metrics["diversity"] = fmean(len({answer for _, answer in each}) / n for each in by_problem)
    return Score(
        task=benchmark.name,
        fingerprint=benchmark.fingerprint,
        settings={},
        metrics=metrics,
        headline=f"pass@{n}",
        items=Items(kind="mean", values=[pass_at(n, n, each) for each in right]),
        examples=[(kept[problem][0], each[0][0]) for problem, each in enumerate(by_problem[:EXAMPLES])],
    )


def _docs(benchmark: Benchmark, settings: Evaluation) -> list[Doc]:
    docs, limit = list(benchmark.task.eval_docs), settings.limit
    return docs[: math.ceil(limit * len(docs) if limit < 1 else limit)] if limit else docs
