"""`foresight status` and `foresight doctor`. Killed and queued runs are checked where the tests start real ones."""

import errno
import json
import os
import time

import pytest
from harness import TESTS, Job, command, on_ranks, train, train_here

from data_pipeline.errors import InputError
from megatron_ext.cli.main import run
from megatron_ext.launch import doctor
from megatron_ext.runs import history
from megatron_ext.runs.directory import RunDirectory
from megatron_ext.runs.events import attempt


def status(folder):
    return json.loads(command("status", folder, "--json"))


def _diverge(job):
    with pytest.raises(InputError), attempt(RunDirectory(job.folder), last_step=9):
        train_here([job])


def test_a_diverged_run_says_so_and_counts_its_skipped_steps(tmp_path, text_data):
    settings = f"plugins={TESTS}/faults.py objectives.fault.nan_at=[1,3,4] train.max_skipped=1 train.steps=9"
    on_ranks(1, _diverge, Job(tmp_path, text_data, settings))
    found = status(tmp_path)
    assert (found["state"], found["step"], found["last_step"]) == ("diverged", 4, 9)
    assert "3 steps were skipped" in found["warnings"][0]


def test_a_slow_rank_is_named_and_only_the_end_of_a_long_history_is_read(tmp_path, text_data, monkeypatch):
    (plugin := tmp_path / "slow.py").write_text(
        "import os, time\nfrom megatron_ext.objectives.mtp import Mtp\nclass Slow(Mtp):\n    name = 'slow'\n"
        "    def forward(self, *given):\n        time.sleep(0.1 * int(os.environ['RANK']))\n"
        "        return super().forward(*given)\n"
    )
    settings = f"plugins={plugin} objectives.slow=on parallel.dp=2 train.steps=12 train.micro_batch=4"
    train(job := Job(tmp_path / "run", text_data, settings))
    found, last = status(job.folder), job.metrics()[-1]
    assert found["state"] == "finished" and found["warnings"][0].startswith("rank 1 on ")
    assert last["speed/save_seconds"] > 0 and abs(last["speed/time"] - time.time()) < 600

    waiting = last | {"speed/data_wait_seconds": 64 / last["tokens_per_second"], "speed/slowest_ratio": 1}
    with (job.folder / "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps(waiting | {"step": step, "tokens": 128 * step}) + "\n" for step in range(13, 9001))
    parsed, parse = [], history._parse
    monkeypatch.setattr(history, "_parse", lambda *given: parsed.append(0) or parse(*given))
    found = status(job.folder)
    assert found["step"] == 9000 and len(parsed) < 1000 and found["warnings"][0].startswith("50% of the time")


def test_a_run_on_another_node_is_live_while_its_heartbeat_is_fresh(tmp_path):
    (folder := RunDirectory(tmp_path)).lock.touch()
    folder.events.write_text('{"event": "start", "time": 0, "last_step": 5}\n{"event": "sto')
    folder.heartbeat.write_text("another-node")
    assert status(tmp_path)["state"] == "running"
    os.utime(folder.heartbeat, (time.time() - 100,) * 2)
    assert status(tmp_path)["state"] == "failed"


def test_the_doctor_passes_a_sound_machine_and_names_what_a_recipe_lacks(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("fcntl.flock", lambda *_: (_ for _ in ()).throw(OSError(errno.ENOSYS, "")))
    with pytest.raises(InputError, match="has no flock"):
        doctor.check_disk(tmp_path)
    monkeypatch.undo()
    with pytest.raises(InputError, match=r"this would fail later: data, access and space$"):
        run(["doctor", *Job(tmp_path, tmp_path / "absent").arguments])
    printed = capsys.readouterr().out
    assert "is not a dataset" in printed and "/s between 2 ranks" in printed and "ok    attention: sdpa" in printed


def test_an_old_driver_is_told_from_a_new_enough_one():
    assert doctor.check_driver(12020, "12.8") and doctor.check_driver(13000, "12.8")
    with pytest.raises(InputError, match=r"up to CUDA 12\.4, .* CUDA 13\.0; update the driver to 580, or run `pip"):
        doctor.check_driver(12040, "13.0")
