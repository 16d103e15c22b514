"""`foresight` as a user runs it."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest
from harness import FORESIGHT, TESTS, Job, command, foresight, gone, train, wait_until

from megatron_ext.monitoring.progress import Progress
from megatron_ext.runs.directory import RunDirectory
from megatron_ext.runs.events import attempts


def as_on_a_terminal():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job inherits SIG_IGN


def start(job, *launcher):
    """A job that is running its steps, and its ranks."""
    words = [*(launcher or [FORESIGHT]), "train", *job.but("train.steps=100000 train.max_minutes=3").arguments]
    process = subprocess.Popen(
        words, stderr=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=as_on_a_terminal
    )
    metrics = job.folder / "metrics.jsonl"
    wait_until(lambda: process.poll() is not None or (metrics.exists() and metrics.read_text().count("\n") > 2))
    assert process.poll() is None, process.stderr.read()
    return process, psutil.Process(process.pid).children(recursive=True)


def test_from_text_to_an_exported_model_with_no_compiler_and_no_activated_environment(tmp_path, corpus):
    (tmp_path / "random.py").write_text("raise SystemExit('the working directory shadows a module')")
    here = {"cwd": tmp_path, "env": os.environ | {"PATH": "/nonexistent"}}
    foresight("data", "tokenizer", corpus, "--vocab-size", 300, "--out", "tok é", **here)
    foresight(
        "data",
        "prepare",
        corpus,
        "--tokenizer",
        "tok é",
        "--seq-len",
        16,
        "--out",
        "rows #1",
        "--val-fraction",
        0.1,
        **here,
    )
    assert "300 tokens" in foresight("data", "show", "rows #1", **here).stdout
    shown = [
        foresight("data", "show", "rows #1", "--documents", "--split", split, **here).stdout
        for split in ("train", "val")
    ]
    assert sorted("".join(shown).splitlines()) == sorted(corpus.read_text().splitlines())

    words = ["train", "tiny", "data.path=rows #1", "train.steps=3", "parallel.pp=2", "objectives.fsp_revlm.weight=1"]
    done = foresight(*words, "objectives.nextlat.weight=1", **here)
    assert "teacher 3/3" in done.stdout and "student 3/3" in done.stdout and "\r" not in done.stdout and not done.stderr
    run = Job(tmp_path / "runs" / "tiny", None)
    terms = {"loss/ntp", "loss/fsp_revlm", "loss/nextlat/latent", "loss/nextlat/kl"}
    assert set(run.without_speed()[0]) == {"step", "tokens", "loss", "grad_norm", "lr", "state_similarity", *terms}
    assert "val/loss/ntp" in run.metrics()[-1] and run.metrics()[-1]["tokens"] == 3 * 8 * 16
    assert attempts(RunDirectory(run.folder))[0][0]["versions"].keys() >= {"foresight-lm", "torch", "deepspeed"}
    assert "finished (student), step 3 of 3" in command("status", run.folder)
    assert "Already finished" in foresight("train", "runs/tiny/recipe.yaml", **here).stdout

    foresight("export", "runs/tiny", "--out", "model", **here)
    assert (tmp_path / "model/model.safetensors").read_bytes() == (run.folder / "hf/model.safetensors").read_bytes()
    student, teacher = (
        [json.loads(line) for line in foresight("data", "show", folder, "--step", 2, **here).stdout.splitlines()]
        for folder in ("runs/tiny", "runs/tiny/teacher")
    )
    assert len(student) == 8 and [row["tokens"][::-1] for row in student] == [row["tokens"] for row in teacher]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train quickstart parallel.tp=3", "parallel.tp: 3 does not divide"),
        ("submit 8b-nextlat trian.steps=3", "trian: unknown key"),
        ("plan 8b-repeated-study parallel.pp=64", "parallel.pp: 64 stages"),
        ("export runs/absent", "runs/absent is neither a checkpoint nor a run"),
        ("generate runs/absent --prompt a", "runs/absent is neither"),
        ("report runs/absent --out a.html", "runs/absent is no run"),
        ("eval . --tasks arc_easy --data arc_easy=absent.jsonl", ".*absent.jsonl: there is no such file"),
        ("eval . --tasks arc_challenge", "the data of arc_challenge is missing"),
        ("eval . --tasks math", "the data of math is missing"),
    ],
)
def test_a_refusal_is_one_line_that_waits_for_no_heavy_library_and_leaves_nothing(tmp_path, words, message):
    script = "import sys; sys.modules.update(torch=None, datasets=None)\n"
    script += "from megatron_ext.cli.main import main; sys.exit(main())"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", script, *words.split()], capture_output=True, text=True, cwd=tmp_path, env=offline
    )
    assert done.returncode == 1 and re.fullmatch(f"error: {message}.*\n", done.stderr)
    assert not list(tmp_path.iterdir())


def test_the_model_and_the_objectives_need_only_torch_numpy_and_pydantic():
    blocked = "deepspeed", "transformers", "streaming", "tokenizers", "safetensors", "yaml", "huggingface_hub"
    modules = [
        f"megatron_ext.{folder}.{file.stem}"
        for folder in ("model", "kernels", "objectives")
        for file in (TESTS.parent / "megatron_ext" / folder).glob("[!_]*.py")
    ]
    script = f"import sys; sys.modules.update(dict.fromkeys({blocked})); import {', '.join(modules)}"
    assert len(modules) > 20 and subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_help_loads_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", FORESIGHT, "train", "--help"], capture_output=True, text=True
    )
    assert (
        "RECIPE" in done.stdout
        and "argparse" in done.stderr
        and "torch" not in done.stderr
        and "numpy" not in done.stderr
    )


def test_the_first_error_is_the_one_shown(tmp_path, text_data):
    job = Job(tmp_path, text_data, f"parallel.pp=2 plugins={TESTS / 'faults.py'} objectives.fault.raise_at=2")
    done = foresight("train", *job.arguments, fails=True)
    assert done.stderr.rstrip().endswith("ZeroDivisionError: the first error, on rank 1")
    assert done.stderr.count("Traceback") == 1 and f"rank 1 on {socket.gethostname()} failed" in command(
        "status", tmp_path
    )


@pytest.mark.parametrize("victim", ["ctrl-c", "command", "rank"])
def test_no_process_is_left_behind(tmp_path, text_data, victim):
    job = Job(tmp_path, text_data, "parallel.pp=2")
    process, ranks = start(job)
    assert len(ranks) == 2
    assert json.loads(command("status", tmp_path, "--json"))["state"] == "running"
    if victim == "ctrl-c":
        assert "another job is writing" in foresight("train", *job.arguments, fails=True).stderr
        os.killpg(process.pid, signal.SIGINT)
    else:
        os.kill(process.pid if victim == "command" else ranks[1].pid, signal.SIGKILL)
    message = process.communicate(timeout=10)[1]
    wait_until(lambda: all(map(gone, ranks)), 10)
    assert process.returncode and "Traceback" not in message
    found = json.loads(command("status", tmp_path, "--json"))
    assert (found["state"], "killed" in found["cause"]) == (
        ("stopped", False) if victim == "ctrl-c" else ("failed", True)
    )
    if victim == "command":
        assert process.returncode == -signal.SIGKILL and not message
    else:
        assert {"ctrl-c": "Interrupted", "rank": "was killed by SIGKILL"}[victim] in message


def test_ranks_join_torchrun_and_end_with_it(tmp_path, text_data):
    job = Job(tmp_path / "joined", text_data)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    process, ranks = start(job, *torchrun, "--no-python", FORESIGHT)
    process.kill()
    wait_until(lambda: all(map(gone, ranks)), 10)
    alone = job.but("", tmp_path / "alone")
    train(alone)
    assert len(ranks) == 2 and job.losses()[:2] == pytest.approx(alone.losses(), rel=1e-5)


def test_a_wheel_runs_the_quickstart_outside_the_checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "*.safetensors", "*.mds", "build", "*.egg-info")
    checkout = shutil.copytree(TESTS.parent, tmp_path / "checkout", ignore=ignored)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=checkout, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert {path.name.split("-")[0] for path in (tmp_path / "site").iterdir()} == {
        "data_pipeline",
        "megatron_ext",
        "foresight_lm",
    }

    here = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    where = "import megatron_ext.eval, megatron_ext.slurm, megatron_ext.recipes as r; print(r.__file__)"
    assert Path(subprocess.check_output([sys.executable, "-c", where], text=True, **here)).is_relative_to(tmp_path)
    foresight("train", "quickstart", "train.steps=2", "validation.rows=4", **here)
    assert (tmp_path / "runs/quickstart/hf/heads.safetensors").exists()


def test_progress_is_a_bar_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    progress = Progress("model", 1, 2)
    progress.update(1, {"tokens_per_second": 1234, "loss/ntp": 2.5})
    progress.close()
    assert re.search(r"model 1/2 \|.*1,234 tok/s", capsys.readouterr().out)
