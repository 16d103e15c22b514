"""Kills a two-stage job again and again, at random moments, and changes its layout each time. It takes many minutes.

    python tests/soak.py [--kills 50] [--seed 0]

Every step is saved, so that many kills land in a save. The end must agree with an undisturbed run: the same rows at
each of the student's steps, and in both stages the same losses within rounding.
"""

import argparse
import random
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil
from harness import FORESIGHT, TESTS, Job, foresight, gone, save_jsonl, wait_until, words

from megatron_ext.runs.directory import RunDirectory

LAYOUTS = [
    "",
    "train.micro_batch=4",
    "parallel.dp=2",
    "parallel.tp=2",
    "parallel.pp=2",
    "parallel.pp=2 parallel.schedule=dualpipev",
]
STEPS_PER_KILL = 3


def newest_steps(job):
    return [
        int(each[-1].name[5:]) if (each := RunDirectory(run).checkpoint_folders()) else 0
        for run in (job.folder / "teacher", job.folder)
    ]


def rows_by_step(log):
    steps = defaultdict(Counter)
    for line in log.read_text().splitlines():
        step, row = line.split(" ", 1)
        steps[int(step)][row] += 1
    return steps


def attempt(job, log, generator=None):
    """Returns whether a save was under way, and the rows of the steps that this attempt got into a checkpoint."""
    before = newest_steps(job)
    log.write_text("")
    process = psutil.Popen([FORESIGHT, "train", *job.arguments], stdout=subprocess.DEVNULL)
    if generator is None:
        assert process.wait() == 0
    else:
        if generator.random() < 0.15:
            time.sleep(generator.uniform(0, 10))  # while it starts
        else:
            wait_until(lambda: process.poll() is not None or newest_steps(job) != before, 300)
            time.sleep(generator.uniform(0, 0.3))
        assert process.poll() is None, "the job ended by itself"
        processes = [process, *process.children(recursive=True)]
        generator.choice(processes).kill()
        process.wait(60)
        wait_until(lambda: all(map(gone, processes)), 30)
    after = newest_steps(job)
    assert all(now >= then for now, then in zip(after, before, strict=True)), "a checkpoint was lost"
    kept = {step: rows for step, rows in rows_by_step(log).items() if step <= after[1]}
    return any(job.folder.glob("**/.step-*.partial")), kept


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    generator, steps = random.Random(arguments.seed), 20 + STEPS_PER_KILL * arguments.kills
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        corpus, log = save_jsonl(folder / "corpus.jsonl", words(300)), folder / "rows"
        foresight("data", "tokenizer", corpus, "--vocab-size", 307, "--out", folder / "tokenizer")
        foresight(
            "data", "prepare", corpus, "--tokenizer", folder / "tokenizer", "--seq-len", 16, "--out", folder / "data"
        )
        settings = (
            f"plugins={TESTS / 'faults.py'} objectives.fault.log={log} objectives.nextlat=on objectives.fsp_revlm=on "
            f"train.steps={steps} teacher.train.steps={steps // 3} optimizer.lr=0.003 checkpoint.keep=1"
        )
        calm, job = Job(folder / "calm", folder / "data", settings), Job(folder / "killed", folder / "data", settings)
        expected, seen, in_saves = attempt(calm, log)[1], {}, 0
        for kill in range(arguments.kills + 1):
            layout = generator.choice(LAYOUTS)
            saving, rows = attempt(job.but(layout), log, generator if kill < arguments.kills else None)
            assert not rows.keys() & seen.keys(), "a saved step was taken again"
            seen, in_saves = seen | rows, in_saves + saving
            print(f"attempt {kill + 1}: {layout or 'one process'} -> steps {newest_steps(job)}", flush=True)

        assert seen == expected and len(seen) == steps, "rows were skipped or repeated"
        gaps = []
        for stage in ("teacher", "."):
            ours, theirs = (Job(each.folder / stage, None) for each in (job, calm))
            assert [line["step"] for line in ours.metrics()] == [line["step"] for line in theirs.metrics()]
            gaps += [abs(a / b - 1) for a, b in zip(ours.losses(), theirs.losses(), strict=True)]
        assert max(gaps) < 1e-4
        print(f"{arguments.kills} kills, {in_saves} in a save: the same rows, and losses within {max(gaps):.1e}")


if __name__ == "__main__":
    main()
