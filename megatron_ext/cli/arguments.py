"""Checks command-line values, and declares subcommands and their options. It imports nothing heavy."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any

from data_pipeline.errors import InputError

ATTENTION = ["auto", "flash", "flash2", "flash3", "flash4", "varlen", "sdpa"]
MODEL = "a run, a checkpoint, a Hugging Face folder or a hub name"


def add_command(commands: Any, name: str, run: str, summary: str, *parents: ArgumentParser) -> Callable[..., Any]:
    """Add a subcommand that calls `run`, a `module:function` in this package, and return its `add_argument`."""
    parser = commands.add_parser(name, parents=parents, help=summary)
    parser.set_defaults(run=run)
    return parser.add_argument


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"it should be a whole number from 1 up, not {text!r}")
    return int(text)


def check_share(rank: int | None, ranks: int | None) -> None:
    if (rank, ranks) != (None, None) and rank not in range(ranks or 0):
        raise InputError("--rank goes with --ranks N, and runs from 0 to N - 1")


def add_workload_options(parser: ArgumentParser) -> None:
    """Declare the options that `foresight bench` shares with the scripts in benchmarks/."""
    parser.add_argument("--size", choices=["small", "1.3b", "8b"], help="default: small on a CPU, 1.3b on a GPU")
    for name in ("layers", "vocab-size", "rows", "seq-len"):
        parser.add_argument(f"--{name}", metavar="N", type=positive, help="default: the size's own")
    parser.add_argument("--horizon", metavar="N", type=positive, default=2, help="where there is one; default: 2")
    parser.add_argument("--micro-batches", metavar="N", type=positive, default=1, help="of a step; default: 1")
    parser.add_argument("--repeats", metavar="N", type=positive, default=3, help="the best counts; default: 3")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    parser.add_argument("--precision", choices=["bf16", "fp8", "fp32"], help="default: fp32 on a CPU, bf16 on a GPU")
    parser.add_argument("--attention", choices=ATTENTION, default="auto")
    parser.add_argument("--losses", choices=["auto", "triton", "torch"], default="auto")
    parser.add_argument("--recompute", choices=["none", "selective", "layer"], default="none")
    parser.add_argument("--compile", action="store_true")


def add_evaluation_commands(commands: Any) -> None:
    add = add_command(commands, "eval", "evaluate:evaluate", "score models with lm-evaluation-harness")
    add("models", metavar="MODEL", nargs="*", help=f"a study, {MODEL}")
    add("--tasks", metavar="A,B", type=_listed, help="the harness's tasks, or a suite such as fsp")
    add("--out", metavar="DIR", type=Path, help="default: the run's own eval/")
    add("--data", metavar="TASK[:SPLIT]=FILE", action="append", help="JSONL or Parquet in place of the hub's data")
    add("--fetch", action="store_true", help="only download the tasks' data, for nodes with no internet")
    add("--waiting", action="store_true", help="evaluate the checkpoints that the run's recipe chose, as it says")
    add("--include-path", "--include_path", metavar="DIR", help="task files of your own")
    add("--num-fewshot", "--num_fewshot", metavar="N", help="default: each task's own")
    add("--limit", metavar="N", help="only each task's first N documents; below 1, that share")
    add("--batch-size", "--batch_size", metavar="N|auto", help="default: 8")
    add("--device", metavar="A,B", help="such as cpu or cuda:0,cuda:1; default: every GPU, else the CPU")
    add("--backend", choices=["hf", "vllm"], help="default: hf")
    add("--server", metavar="URL", help="an OpenAI-compatible server that has the model, such as http://node:8000/v1")
    add("--server-command", metavar="COMMAND", help="a shell command that serves $MODEL on $PORT, for each model")
    add("--samples", metavar="N", type=positive, help="for each maths or code problem; default: 16")
    add("--temperatures", metavar="A,B", type=_listed, help="default: 0.8; at 0 there is one sample")
    add("--max-new-tokens", metavar="N", type=positive, help="default: the task's own, else 512")
    add("--seed", metavar="N", help="of the samples; default: 0")
    add("--allow-code", action="store_true", default=None, help="run the code that the model writes, in a sandbox")
    add("--code-seconds", metavar="N", type=positive, help="of CPU time for each sample; default: 20")
    add("--parent", type=int, help=SUPPRESS)  # the training process, with which this one ends

    decoder = ArgumentParser(add_help=False)
    add = decoder.add_argument
    add("model", metavar="MODEL", help=MODEL)
    add("--max-new-tokens", metavar="N", type=positive, default=128, help="default: 128")
    add("--device", help="default: the first GPU, else the CPU")
    add("--drafter", metavar="OBJECTIVE", help="default: the one that drafts furthest")
    add("--draft-vocabulary", metavar="N", type=int, help="draft only the N commonest tokens; 0 for all")
    add("--plugin", metavar="FILE", action="append", default=[], help="a file that defines the drafter's objective")

    add = add_command(commands, "generate", "generate:generate", "continue prompts, with drafts if they pay", decoder)
    add("--prompt", metavar="TEXT", action="append", default=[], help="given several, each result is a line of JSON")
    add("--prompts", metavar="FILE", type=Path, help='one {"text": ...} a line')
    add("--chat", action="store_true", help="give each prompt as a user's turn, in the model's chat template")
    add("--temperature", metavar="X", help="default: 0, greedy")
    add("--top-k", metavar="N", type=positive)
    add("--top-p", metavar="X")
    add("--stop", metavar="TEXT", action="append", default=[], help=r"end before it; \n and \t are understood")
    add("--seed", metavar="N", type=int, default=0, help="default: 0")
    add("--draft", metavar="none|auto|LENGTH", help="default: auto")
    add("--batch-size", metavar="N", type=positive, default=16, help="default: 16")

    def lengths(text: str) -> list[int]:
        return list(map(positive, _listed(text)))

    def temperatures(text: str) -> list[float]:
        return list(map(float, _listed(text)))

    summary = "time decoding with and without drafts"
    add = add_command(commands, "bench-decoding", "generate:bench_decoding", summary, decoder)
    add("--prompts", metavar="FILE", type=Path, help='one {"text": ..., "kind": ...} a line; default: held-out text')
    add("--lengths", metavar="A,B", type=lengths, default=[1, 2, 4, 8], help="of fixed drafts; default: 1,2,4,8")
    add("--temperatures", metavar="A,B", type=temperatures, default=[0.0, 1.0], help="default: 0,1")
    add("--out", metavar="DIR", type=Path, help="default: the run's own eval/")

    summary = "a run's spectrum, linear probes, and its drafter as an RNN"
    add = add_command(commands, "analyse", "analyse:analyse", summary)
    add("source", metavar="RUN", type=Path, help="a run, or one of its checkpoints")
    add("--tokens", metavar="N", type=positive, default=65_536, help="of validation data; default: 65536")

    add = add_command(commands, "report", "report:report", "compare runs on one HTML page, with tables beside it")
    add("runs", metavar="RUN", type=Path, nargs="+", help="a run, a study, or the --out of an eval")
    add("--out", metavar="FILE.html", type=Path, required=True)


def _listed(text: str) -> list[str]:
    return [each.strip() for each in text.split(",") if each.strip()]
