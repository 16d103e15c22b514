"""Computes pass@k: draws n samples for each problem, saves them as they come, and then judges them."""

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

from data_pipeline.errors import InputError
from data_pipeline.processes import cores
from megatron_ext.config.recipe import Evaluation
from megatron_ext.model.initialize import seed_for

from ..scores import Items, Score, pass_at
from .problems import Doc, ProblemSet, normalised_code
from .sandbox import Sandbox
from .tasks import Benchmark

GENERATIONS = "generations.jsonl"
NEW_TOKENS = 512  # where the harness's task does not say
EXAMPLES = 3


def sample(lm: Any, benchmark: Benchmark, settings: Evaluation, temperature: float, file: Path, chunk: int) -> int:
    """Generate the samples that the file lacks, about `chunk` at a time. Return how many prompts are cut."""
    task, saved, wanted = benchmark.task, read_samples(file), settings.samples_at(temperature)
    defaults = task.config.generation_kwargs
    new_tokens = settings.max_new_tokens or min(defaults.get("max_gen_toks", NEW_TOKENS), lm.max_length // 2)
    if new_tokens >= lm.max_length:
        raise InputError(f"--max-new-tokens: the model's context has only {lm.max_length:,} tokens; set it lower")
    options = {"until": defaults["until"], "max_gen_toks": new_tokens}
    options |= {"do_sample": temperature > 0, "temperature": temperature}
    if temperature and settings.backend == "hf" and not settings.served_by:
        options |= {"top_k": 0, "top_p": 1.0}  # transformers would keep only the likeliest 50

    def request(problem: int, number: int) -> Instance:
        """Give vLLM a seed per request: torch's does not reach it, so its replicas would all draw the same."""
        seed = seed_for(settings.seed, benchmark.name, problem, number) % 2**31
        seeded = options | ({"seed": seed} if settings.backend == "vllm" and not settings.served_by else {})
        return Instance("generate_until", docs[problem], (prompts[problem], seeded), 0)

    task.set_fewshot_seed(1234)  # the harness's own
    docs = _docs(benchmark, settings)
    prompts = [task.fewshot_context(doc, task.config.num_fewshot) for doc in docs]
    missing = [(problem, number) for problem in range(len(docs)) for number in range(len(saved[problem]), wanted)]
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("ab") as out, tqdm(desc=benchmark.name, total=len(missing), unit=" samples", disable=None) as bar:
        for start in range(0, len(missing), chunk):
            part = missing[start : start + chunk]
            torch.manual_seed(seed_for(settings.seed, benchmark.name, *part[0]))
            requests = [request(problem, number) for problem, number in part]
            for (problem, _), text in zip(part, lm.sample(requests), strict=True):
                out.write(json.dumps({"problem": problem, "text": text}).encode() + b"\n")
            out.flush()
            bar.update(len(part))
    return sum(len(lm.tok_encode(prompt)) > lm.max_length - new_tokens for prompt in prompts)


def read_samples(file: Path) -> dict[int, list[str]]:
    """Return the saved samples by problem, and truncate the partial last line that a killed process may leave."""
    saved: dict[int, list[str]] = defaultdict(list)
    if file.exists():
        with file.open("r+b") as lines:
            content = lines.read()
            lines.truncate(whole := content.rfind(b"\n") + 1)
        try:
            for line in map(json.loads, content[:whole].splitlines()):
                saved[line["problem"]].append(line["text"])
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{file} is damaged; remove it, and evaluate again") from None
    return saved


def verdicts(problems: ProblemSet, answers: list[tuple[Doc, str]], sandbox: Sandbox) -> list[tuple[bool, str]]:
    """Return for each problem and text whether it is right, and its answer in a form comparable with others."""
    if problems.judge:
        return [problems.judge(doc, text) for doc, text in tqdm(answers, "judging", disable=None, leave=False)]
    assert problems.program
    programs = [problems.program(doc, text) for doc, text in answers]
    distinct = list(dict.fromkeys(programs))
    with ThreadPoolExecutor(cores()) as threads:
        runs = threads.map(sandbox.passes, map("\n".join, distinct))
        passed = dict(zip(distinct, tqdm(runs, "running", len(distinct), disable=None, leave=False), strict=True))
    return [(passed[program], normalised_code(program[0])) for program in programs]


def judge(benchmark: Benchmark, settings: Evaluation, temperature: float, file: Path) -> Score:
    assert benchmark.problems
    docs, saved, n = _docs(benchmark, settings), read_samples(file), settings.samples_at(temperature)
    answers = [(doc, text) for problem, doc in enumerate(docs) for text in saved[problem][:n]]
    judged = verdicts(benchmark.problems, answers, Sandbox(settings.code_seconds))
    by_problem = [judged[start : start + n] for start in range(0, len(judged), n)]
    right = [sum(passed for passed, _ in each) for each in by_problem]
    metrics = {f"pass@{k}": fmean(pass_at(k, n, each) for each in right) for k in range(1, n + 1)}
    metrics["diversity"] = fmean(len({answer for _, answer in each}) / n for each in by_problem)
    items = Items(kind="mean", values=[pass_at(n, n, each) for each in right])
    examples = [(saved[problem][0], each[0][0]) for problem, each in enumerate(by_problem[:EXAMPLES])]
    return benchmark.score(metrics=metrics, headline=f"pass@{n}", items=items, examples=examples)


def _docs(benchmark: Benchmark, settings: Evaluation) -> list[Doc]:
    docs, limit = list(benchmark.task.eval_docs), settings.limit
    return docs[: math.ceil(limit * len(docs) if limit < 1 else limit)] if limit else docs
