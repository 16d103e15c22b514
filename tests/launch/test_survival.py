"""Signals, deadlines, hangs, spikes, damage and a full disk."""

import contextlib
import io
import os
import resource
import shutil
import signal
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from harness import (
    TESTS,
    Job,
    assert_close,
    checkpoints_for,
    command,
    foresight,
    on_ranks,
    roll_back,
    train,
    trainer_for,
)

from data_pipeline.errors import InputError, Stopped
from megatron_ext.checkpoint import saving
from megatron_ext.checkpoint.store import Checkpoint
from megatron_ext.jobs.phases import run_phases
from megatron_ext.launch.stopping import StopRequest
from megatron_ext.launch.watchdog import Watchdog
from megatron_ext.launch.world import TIMEOUT
from megatron_ext.parallel.mesh import on_rank_zero
from megatron_ext.runs.directory import RunDirectory

FAULTS = f"plugins={TESTS / 'faults.py'}"


def steps_saved(job):
    return [Checkpoint.open(folder).record.step for folder in RunDirectory(job.folder).checkpoint_folders()]


def _outcome(job, deadline=None):
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            run_phases(on_rank_zero(job.plan), [], torch.device("cpu"), StopRequest(deadline))
    except (Stopped, InputError) as error:
        return str(error)


def _with_signals(job):
    return [_outcome(job) for _ in range(3)]


def test_a_signal_to_one_rank_makes_all_save_that_step_and_stop(tmp_path, text_data):
    signals = f"objectives.fault.signals=[[2,{int(signal.SIGUSR1)}],[4,{int(signal.SIGTERM)}]]"
    job = Job(tmp_path / "run", text_data, f"{FAULTS} {signals} parallel.pp=2 train.steps=6 checkpoint.every=0")
    first, last = on_ranks(2, _with_signals, job)
    assert (
        first
        == last
        == ["Stopped on SIGUSR1, with step 2 of 6 saved", "Stopped on SIGTERM, with step 4 of 6 saved", None]
    )
    assert steps_saved(job) == [2, 4, 6] and [line["step"] for line in job.metrics()] == [1, 2, 3, 4, 5, 6]


def _with_deadline(job):
    return _outcome(job, time.time() + (6 if torch.distributed.get_rank() else 1000))


def test_a_deadline_on_one_rank_stops_all(tmp_path, text_data):
    job = Job(tmp_path, text_data, "parallel.dp=2 train.steps=1e6 checkpoint.every=0")
    first, last = on_ranks(2, _with_deadline, job)
    assert first == last and first.startswith("Stopped on train.max_minutes")
    assert steps_saved(job) == [line["step"] for line in job.metrics()][-1:]


def test_a_hung_rank_ends_the_job_with_its_stack(tmp_path, text_data):
    job = Job(tmp_path, text_data, f"{FAULTS} objectives.fault.hang_at=2 train.hang_minutes=0.75")
    error = foresight("train", *job.arguments, fails=True).stderr
    assert "made no progress" in error and "faults.py" in error and "error: train.hang_minutes" in error
    assert "no progress" in command("status", tmp_path) and list(tmp_path.glob("hangs/*/collectives_0"))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_spike_is_skipped_on_request_even_after_a_resume(tmp_path, text_data, precision):
    settings = f"{FAULTS} objectives.fault.spike_at=[10] train.steps=11 parallel.pp=2 train.micro_batch=4"
    job = Job(tmp_path, text_data, f"{settings} train.precision={precision} train.spike_factor=20")
    train(job.but("train.steps=9"), job)
    assert [line["step"] for line in job.metrics() if "skipped" in line] == [10]
    for kind in ("weight", "exp_avg", "exp_avg_sq"):
        assert_close(job.tensors(kind, 10), job.tensors(kind, 9), 0)
    assert Checkpoint.latest(job.folder).record.updates == 10


def test_too_many_skipped_steps_in_a_row_stop_the_run(tmp_path, text_data):
    job = Job(tmp_path, text_data, f"{FAULTS} objectives.fault.nan_at=[1,3,4] train.max_skipped=1 train.steps=9")
    for _ in range(2):  # as a batch job's retry would
        assert on_ranks(1, _outcome, job)[0].startswith("train.max_skipped: 2 steps in a row")
        assert len(job.metrics()) == 4


@pytest.fixture(scope="module")
def finished(tmp_path_factory, text_data):
    job = Job(tmp_path_factory.mktemp("run"), text_data, "train.steps=7 checkpoint.keep=2 checkpoint.keep_every=2")
    train(job)
    return job


@pytest.fixture
def copied(tmp_path, finished):
    return finished.but("", shutil.copytree(finished.folder, tmp_path / "copy"))


def test_the_newest_checkpoints_and_the_milestones_stay(finished):
    assert steps_saved(finished) == [2, 4, 6, 7]
    modes = {file.stat().st_mode for file in finished.folder.rglob("*.safetensors")}
    assert modes == {(finished.folder / "metrics.jsonl").stat().st_mode}


def test_damaged_checkpoints_are_passed_over_aloud(copied, finished, capfd):
    *_, fourth, sixth, seventh = (
        folder / "rank-00000.safetensors" for folder in RunDirectory(copied.folder).checkpoint_folders()
    )
    os.truncate(seventh, 100)
    sixth.write_bytes(sixth.read_bytes()[:-1] + b"\x01")
    copied.plan()
    assert capfd.readouterr().err.count("falling back to step 4") == 2 and fourth.exists()
    assert "resuming after step 4" in train(copied) and copied.losses() == finished.losses()


def test_with_no_usable_checkpoint_the_run_does_not_start_over(copied):
    shutil.rmtree(copied.folder / "hf")
    for folder in RunDirectory(copied.folder).checkpoint_folders():
        (folder / "tensors.json").unlink()
    with pytest.raises(InputError, match=r"has no usable checkpoint .*tensors.json is missing"):
        copied.plan()
    shutil.rmtree(copied.folder / "checkpoints")
    with pytest.raises(InputError, match="its checkpoints are gone"):
        copied.plan()
    assert len(copied.metrics()) == 7


def _with_small_files(job):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    return _outcome(job)


def test_a_save_that_cannot_be_written_says_so_and_leaves_the_last_checkpoint_whole(copied):
    job = copied.but("train.steps=9 checkpoint.keep=1 checkpoint.keep_every=0")
    assert "the checkpoint of step 8 cannot be written" in on_ranks(1, _with_small_files, job)[0]
    Checkpoint.latest(job.folder).verify()
    assert steps_saved(job)[-1] == 7 and "resuming after step 7" in train(job)


def _killed_at_each_phase(job):
    """What a kill would leave just before and after each step of a save."""
    trainer, checkpoints, copies = trainer_for(job), checkpoints_for(job), []
    trainer.train_step()
    checkpoints.end_step(trainer)
    checkpoints.on_end(trainer)

    def watched(function):
        def call(*arguments):
            copies.append(shutil.copytree(job.folder, job.folder.with_name(f"phase-{len(copies)}")))
            function(*arguments)
            copies.append(shutil.copytree(job.folder, job.folder.with_name(f"phase-{len(copies)}")))

        return call

    for name in ("write_tensors", "write_file", "sync"):
        setattr(saving, name, watched(getattr(saving, name)))
    checkpoints.saver.then = watched(checkpoints.saver.then)
    trainer.train_step()
    checkpoints.end_step(trainer)
    checkpoints.on_end(trainer)
    return copies


def test_a_kill_at_any_phase_of_a_save_leaves_a_checkpoint_even_with_keep_1(tmp_path, text_data):
    job = Job(tmp_path / "run", text_data, "train.steps=9 checkpoint.keep=1")
    found = []
    for copy in on_ranks(1, _killed_at_each_phase, job)[0]:
        assert not job.but("", copy).plan().done
        found.append(steps_saved(job.but("", copy)))
    assert found[0] == [1] and [1, 2] in found and found[-1] == [2] and all(found)


def _training_during_a_save(job):
    checkpoints = checkpoints_for(job)
    trainer, go, write = trainer_for(job), threading.Event(), saving.write_tensors
    saving.write_tensors = lambda *arguments: go.wait() and write(*arguments)
    trainer.train_step()
    checkpoints.end_step(trainer)
    trainer.train_step()
    go.set()
    checkpoints.on_end(trainer)


def test_training_goes_on_during_a_save_and_does_not_reach_into_it(tmp_path, text_data):
    slow, plain = Job(tmp_path / "slow", text_data), Job(tmp_path / "plain", text_data)
    on_ranks(1, _training_during_a_save, slow)
    train(plain)
    assert_close(slow.tensors(step=1), plain.tensors(step=1), 0)


def test_a_branch_anneals_or_skips_batches_and_outlives_its_parent(tmp_path, text_data, teacher_run):
    log = tmp_path / "rows"
    parent = Job(tmp_path / "parent", text_data, f"{FAULTS} objectives.fault.log={log} train.steps=6")
    parent = parent.but(f"objectives.fsp_revlm=on teacher.path={teacher_run}")
    branch = parent.but(f"branch_from={parent.folder}/checkpoints/step-00000002 train.steps=4")
    skipper = branch.but("train.skip_batches=[[3,4]]", tmp_path / "skipping")
    annealed = branch.but(
        "optimizer.schedule=wsd optimizer.decay_steps=2 optimizer.final_ratio=0", tmp_path / "annealed"
    )
    train(parent, skipper, annealed)
    rows = [line.split(" ", 1)[1] for line in log.read_text().splitlines()]
    assert rows[48:64] == rows[32:48] and rows[64:] == rows[16:32]
    assert [line["lr"] for line in annealed.metrics()] == [0.03, 0.03, 0.015, 0]
    assert annealed.losses()[:3] == parent.losses()[:3] != skipper.losses()[:3]

    with pytest.raises(InputError, match=r"seed: 0 -> 1; a branch keeps"):
        branch.but("seed=1", tmp_path / "other").plan()
    with pytest.raises(InputError, match=r"train.skip_batches: .* has read up to batch 2"):
        branch.but("train.skip_batches=[[2,3]]", tmp_path / "other").plan()
    shutil.rmtree(parent.folder)
    roll_back(annealed, 2)
    assert "resuming after step 2" in train(annealed)


@pytest.mark.soak
def test_a_plug_ins_untrained_parameters_come_back_after_a_resume(tmp_path, text_data):
    whole = Job(tmp_path / "whole", text_data, f"{FAULTS} objectives.drifting=on parallel.tp=2 train.steps=4")
    broken = whole.but("", tmp_path / "broken")
    train(whole, broken.but("train.steps=2 validation.rows=0"), broken)
    assert broken.losses() == whole.losses()


def _timeouts(job):
    trainer = trainer_for(job)
    groups = trainer.mesh.replica_group, trainer.engine.deepspeed.grid.get_data_parallel_group()
    return {group._get_backend(torch.device("cpu")).options._timeout for group in groups}


def test_no_group_times_out_before_the_watchdog(tmp_path, text_data):
    assert on_ranks(1, _timeouts, Job(tmp_path, text_data)) == [{TIMEOUT}]


def test_the_limit_on_a_hang_follows_the_steps_but_for_work_that_was_not_timed(tmp_path, text_data):
    run = Job(tmp_path, text_data, "train.steps=99 checkpoint.every=5").plan().student

    def limits(minutes, seconds):
        found, trainer = [], SimpleNamespace(run=run, stop_reason="")
        with Watchdog(minutes, 0) as watchdog:
            for step in range(1, 8):
                trainer.step = step - 1
                trainer.is_due = lambda every, step=step: step % every == 0
                watchdog.before_step(trainer)
                found.append(watchdog._limit)
                watchdog.after_step(trainer, {"tokens_per_second": run.step_tokens / seconds})
        return found

    assert limits(None, 1) == [1800, 1800, 1800, 120, 120, 1800, 120]
    assert limits(None, 32)[-1] == 320 and set(limits(7, 1)) == {420}
