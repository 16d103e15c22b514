"""How many of a benchmark's own solutions its judge accepts, and how many of the next problem's.

python benchmarks/judges.py humaneval=FILE mbpp=FILE gsm8k=FILE math=FILE
"""

import sys
from pathlib import Path

from megatron_ext.config.recipe import Evaluation
from megatron_ext.eval.benchmarks.problems import PROBLEM_SETS
from megatron_ext.eval.benchmarks.sampling import verdicts
from megatron_ext.eval.benchmarks.sandbox import Sandbox
from megatron_ext.eval.records import read_records

SOLUTIONS = {"mbpp": "code", "gsm8k": "answer", "math": "solution"}


def main():
    (sandbox := Sandbox(Evaluation().code_seconds)).check()
    for name, file in (argument.split("=", 1) for argument in sys.argv[1:]):
        problems, column = PROBLEM_SETS[name], SOLUTIONS.get(name, "canonical_solution")
        docs = problems.test_part(read_records(Path(file)))
        for whose, shift in (("its own", 0), ("the next problem's", 1)):
            texts = [doc[column] for doc in docs[shift:] + docs[:shift]]
            judged = verdicts(problems, list(zip(docs, texts, strict=True)), sandbox)
            print(f"{name}: {sum(passed for passed, _ in judged)} of {len(docs)} accepted, given {whose} solution")
            for number, (passed, answer) in enumerate(judged):
                if passed == bool(shift):
                    own = problems.judge(docs[number], docs[number][column])[1] if problems.judge else ""
                    print(f"  {docs[number].get('task_id', number)}: {answer[:60]!r} for {own[:60]!r}", flush=True)


if __name__ == "__main__":
    main()
