"""The sandbox, and the judges of maths and code. benchmarks/judges.py runs the judges on whole benchmarks."""

import shutil
import socket

import pytest

from data_pipeline.errors import InputError
from megatron_ext.eval.benchmarks.problems import PROBLEM_SETS
from megatron_ext.eval.benchmarks.sampling import verdicts
from megatron_ext.eval.benchmarks.sandbox import Sandbox
from megatron_ext.eval.records import read_records


@pytest.fixture
def sandbox():
    if not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    (made := Sandbox(seconds=2, memory_bytes=500 << 20)).check()
    return made


def test_the_sandbox_stops_each_misdeed_as_a_failed_sample_and_goes_on(tmp_path, sandbox, monkeypatch):
    (tmp_path / "secret").write_text("x")
    monkeypatch.setenv("SECRET", "x")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        misdeeds = [
            "while True: pass",
            "import time; time.sleep(60)",
            "hog = bytearray(600 << 20)",
            "open('big', 'wb').write(bytes(100 << 20))",
            f"open('{tmp_path}/escaped', 'w')",
            "open('/escaped', 'w')",
            f"open('{tmp_path}/secret')",
            "import os; os.environ['SECRET']",
            f"import socket; socket.create_connection({listener.getsockname()}, 2)",
            "import os; os.fork()",
            "import os; os._exit(0)",
        ]
        harmless = "import numpy; open('small', 'w').write('x'); hog = bytearray(100 << 20); print('x' * 10**6)"
        judged = verdicts(PROBLEM_SETS["mbpp"], [({"test_list": []}, each) for each in [*misdeeds, harmless]], sandbox)
        assert [passed for passed, _ in judged] == [False] * len(misdeeds) + [True]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize(
    ("name", "file", "column"),
    [
        ("humaneval", "humaneval.jsonl.gz", "canonical_solution"),
        ("mbpp", "mbpp.jsonl", "code"),
        ("gsm8k", "gsm8k_test.jsonl", "answer"),
        ("math", "math_test_every10th.jsonl", "solution"),
    ],
)
def test_a_judge_accepts_reference_solutions_and_refuses_other_problems(real_data, sandbox, name, file, column):
    docs = read_records(real_data / "benchmarks" / file)[10:22]
    answers = [(doc, doc[column]) for doc in docs] + [
        (doc, other[column]) for doc, other in zip(docs, docs[::-1], strict=True)
    ]
    assert [passed for passed, _ in verdicts(PROBLEM_SETS[name], answers, sandbox)] == [True] * 12 + [False] * 12


def test_maths_answers_are_compared_by_value():
    math, gsm8k = PROBLEM_SETS["math"].judge, PROBLEM_SETS["gsm8k"].judge
    texts = [r"\boxed{0.5}", r"\boxed{2}, or rather \boxed{\dfrac{2}{4}}", r"\boxed{\frac{1}{3}}", "", r"\boxed{"]
    assert [math({"solution": r"So $\boxed{\frac{1}{2}}$."}, text)[0] for text in texts] == [
        True,
        True,
        False,
        False,
        False,
    ]
    texts = ["#### 1200\n7", "It is $1,200.00.", "1200 less 1\n#### 1199", "none"]
    assert [gsm8k({"answer": "#### 1,200"}, text)[0] for text in texts] == [True, True, False, False]


def test_a_sandbox_that_fails_to_start_is_an_error_and_no_wrong_answer(sandbox, monkeypatch):
    monkeypatch.setattr("sys.executable", "/nonexistent/python")
    with pytest.raises(InputError, match="the sandbox cannot start"):
        sandbox.passes("pass")


def test_humaneval_plus_32_accepts_a_root_and_nothing_else(sandbox):
    """Its check, as the hub's copy has it."""
    test = "def _poly(xs, x): return xs[0] + xs[1] * x\ndef check(candidate):\n    inp = [[1, 2]]\n"
    doc = {
        "prompt": "def f(xs):\n",
        "entry_point": "f",
        "test": test + "    assert _poly(*candidate(*inp), inp) <= 0.0001",
    }
    judged = verdicts(PROBLEM_SETS["humaneval_plus"], [(doc, f"    return {x}") for x in (-0.5, -9)], sandbox)
    assert [passed for passed, _ in judged] == [True, False]
