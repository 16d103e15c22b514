"""Runs real jobs on real ranks. They are forked from a server that has imported everything, so they start quickly."""

import contextlib
import io
import json
import multiprocessing
import multiprocessing.connection
import os
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import torch

from megatron_ext.checkpoint.export import export_run
from megatron_ext.checkpoint.store import Checkpoint
from megatron_ext.cli.main import run
from megatron_ext.cli.train import callbacks
from megatron_ext.jobs.job import check_before_data, plan_job
from megatron_ext.jobs.phases import run_phases
from megatron_ext.jobs.recipes import load_recipe
from megatron_ext.launch.stopping import StopRequest
from megatron_ext.launch.world import RankInfo, fit_to_world, join
from megatron_ext.parallel.mesh import on_rank_zero
from megatron_ext.runs.directory import RunDirectory
from megatron_ext.training.callbacks import CheckpointCallback
from megatron_ext.training.run import Run
from megatron_ext.training.trainer import Trainer

TESTS = Path(__file__).parent
FORESIGHT = str(Path(sys.executable).with_name("foresight"))


@dataclass(frozen=True)
class Job:
    folder: Path
    data: Path | str | None
    settings: str = ""
    base: Path = TESTS / "small.yaml"

    def but(self, settings, folder=None):
        return Job(folder or self.folder, self.data, f"{self.settings} {settings}", self.base)

    @property
    def arguments(self):
        data = [f"data.path={self.data}"] if self.data else []
        return [str(self.base), f"run_dir={self.folder}", *data, *shlex.split(self.settings)]

    def recipe(self):
        return fit_to_world(load_recipe(self.arguments[0], self.arguments[1:]), None, 0)

    def plan(self):
        check_before_data(self.recipe())
        return plan_job(self.recipe())

    def metrics(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def without_speed(self):
        timed = ("tokens_per_second", "speed/")
        return [{key: value for key, value in line.items() if not key.startswith(timed)} for line in self.metrics()]

    def losses(self):
        return [line["loss"] for line in self.metrics()]

    def tensors(self, kind="weight", step=None):
        return read_tensors(self.folder if step is None else RunDirectory(self.folder).checkpoint(step), kind)


def read_tensors(path, kind="weight"):
    files = Checkpoint.latest(path).tensors()
    return {name.removeprefix(f"{kind}/"): files.read(name) for name in files.tensors if name.startswith(f"{kind}/")}


def train(*jobs):
    """In order, in one group of processes, so all must need the same number. Returns what they printed."""
    return on_ranks(jobs[0].recipe().parallel.ranks, train_here, jobs)[0]


def train_here(jobs):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for job in jobs:
            if not (planned := on_rank_zero(job.plan)).done:
                run_phases(planned, callbacks(), torch.device("cpu"), StopRequest())
                on_rank_zero(partial(export_run, RunDirectory(job.folder)))
    return printed.getvalue()


def trainer_for(job):
    """For a function that `on_ranks` runs."""
    planned = job.plan()
    resume = Checkpoint.latest(job.folder) if (job.folder / "checkpoints").exists() else None
    return Trainer(planned.student, torch.device("cpu"), planned.teacher, resume)


def checkpoints_for(job):
    """Its `end_step` starts a save, and its `on_end` waits for it."""
    return CheckpointCallback(Run.plan(job.recipe()))


def on_ranks(size, function, *arguments):
    """Each rank's result."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["megatron_ext.cli.train", "deepspeed", "streaming", "pytest"])
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=_rank, args=(rank, size, folder, function, arguments)) for rank in range(size)]
        try:
            for process in ranks:
                process.start()
            while running := [process.sentinel for process in ranks if process.exitcode is None]:
                assert multiprocessing.connection.wait(running, timeout=900), "the ranks hang"
                assert not any(process.exitcode for process in ranks), "a rank failed; see the captured output"
            assert not any(process.exitcode for process in ranks), "a rank failed; see the captured output"
        finally:
            for process in ranks:
                process.kill()
        return [torch.load(f"{folder}/{rank}", weights_only=False) for rank in range(size)]


def _rank(rank, size, folder, function, arguments):
    torch.set_num_threads(1)
    # Traced and differentiated as ever, but with no C++ to build on every rank, which takes minutes.
    torch.compiler.set_stance(force_backend=os.environ.get("FORESIGHT_TEST_COMPILER", "aot_eager"))
    join(RankInfo(rank, rank, size, f"file://{folder}/rendezvous"), "cpu")
    torch.save(function(*arguments), f"{folder}/{rank}")
    torch.distributed.barrier()


def foresight(*arguments, fails=False, **options):
    done = subprocess.run([FORESIGHT, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done


def command(*arguments):
    """The command line in this process, which spares its imports. Returns what it printed; a refusal is raised."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        run(list(map(str, arguments)))
    return printed.getvalue()


def roll_back(job, step):
    """Leave the run as a kill would, some time after its checkpoint of `step`."""
    for folder in RunDirectory(job.folder).checkpoint_folders():
        if Checkpoint.open(folder).record.step > step:
            folder.rename(folder.with_name(f".{folder.name}.partial"))
    with (job.folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 13, "lo')
    shutil.rmtree(job.folder / "hf")


def words(documents, seed=0):
    generator = random.Random(seed)
    lexicon = "the a model reads writes looks ahead behind state future token row and of every summary".split()  # noqa: SIM905
    return [" ".join(generator.choices(lexicon, k=generator.randint(1, 60))) + "." for _ in range(documents)]


def save_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def assert_close(actual, expected, tolerance):
    """Two sets of named tensors, each within `tolerance` of its own largest element."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        error, size = (actual[name].double() - wanted.double()).abs().max(), wanted.abs().max()
        assert error <= tolerance * size, f"{name} is off by {error:.3g} of {size:.3g}"


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wandb_history(folder, key="step"):
    """By run id, the steps in the offline files, in order."""
    from wandb.proto import wandb_internal_pb2

    found = {}
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime):
        content, at, pending = file.read_bytes(), 7, b""
        while at + 7 <= len(content):  # LevelDB's log: blocks of 32 KiB, in which each piece has a header of 7 bytes
            at += left if (left := -at % 32768) < 7 else 0
            size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
            pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):
                items, pending = wandb_internal_pb2.Record.FromString(pending).history.item, b""
                steps = [json.loads(item.value_json) for item in items if key in (item.key, *item.nested_key)]
                found.setdefault(file.stem, []).extend(steps)
    return found
