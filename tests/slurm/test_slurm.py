"""`foresight submit`, against real Slurm daemons."""

import json
import shutil
import signal
import subprocess

import psutil
import pytest
from cluster import PATH, PROGRAMS, free_port, private_cluster
from harness import TESTS, Job, command, train, wait_until

from data_pipeline.errors import InputError
from megatron_ext.runs.directory import RunDirectory
from megatron_ext.runs.events import attempts
from megatron_ext.slurm.site import minutes_in

AWKWARD = 'it\'s "a" $(touch pwned) 100%j'


@pytest.fixture(scope="module")
def cluster():
    if missing := [program for program in PROGRAMS if not shutil.which(program, path=PATH)]:
        pytest.skip(f"Slurm is not installed: there is no {missing[0]}")
    with private_cluster() as running:
        yield running


@pytest.fixture
def slurm(cluster, monkeypatch):
    for key in ("PATH", "SLURM_CONF"):
        monkeypatch.setenv(key, cluster.environment[key])
    return cluster


def site_file(folder, **changes):
    # The nodes' names are not hosts, so the ranks are told where to meet.
    setup = f"export MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()} OMP_NUM_THREADS=1"
    site = {"gpus_per_node": 0, "cpus_per_rank": 1, "cpu_cores": 1, "prepare_jobs": 2, "time": "30", "setup": setup}
    (folder / "site.yaml").write_text(json.dumps(site | changes))
    return folder / "site.yaml"


def logs(run):
    return "".join(f"--- {log.name}\n{log.read_text()}" for log in sorted(run.glob("slurm/*/*.log")))


def ranks_of(job_id):
    found = {}
    for process in psutil.process_iter(["environ", "name"]):
        environment = process.info["environ"] or {}
        if environment.get("SLURM_JOB_ID") == job_id and process.info["name"] == "foresight":
            found[int(environment["SLURM_PROCID"])] = process
    return found


def status(job):
    return json.loads(command("status", job.folder, "--json"))


def test_the_two_phase_job_outlives_its_controller_and_a_preemption_and_ends_as_an_undisturbed_one(
    tmp_path, slurm, corpus, tokenizer_dir, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    data = f"data.prepare.sources=[{corpus}] data.prepare.tokenizer={tokenizer_dir} data.prepare.seq_len=16"
    settings = "objectives.fsp_revlm=on objectives.nextlat=on parallel.pp=2 train.steps=40 checkpoint.every=0"
    job = Job(tmp_path / AWKWARD, None, f"{data} {settings}")
    submit = ["submit", *job.arguments, "--site", site_file(tmp_path)]
    command(*submit)
    jobs = (job.folder / "slurm/1/jobs").read_text().split()
    with pytest.raises(InputError, match="has jobs in the queue"):
        command(*submit)

    def wait_for_a_step(folder):
        metrics = folder / "metrics.jsonl"
        wait_until(lambda: slurm.idle() or (metrics.exists() and metrics.stat().st_size), 300)

    wait_for_a_step(job.folder / "teacher")
    slurm("scancel", "--batch", "--signal=USR1", jobs[2])  # as Slurm does before the time limit
    with slurm.controller_down():
        wait_until(lambda: "failed; trying again" in logs(job.folder))
    wait_for_a_step(job.folder)
    assert (status(job)["state"], status(job)["phase"]) == ("running", "student")
    slurm("sbatch", "--partition=urgent", "--nodes=3", "--output=/dev/null", "--wrap=true")
    wait_until(slurm.idle, 300)

    assert "DUE TO PREEMPTION" in logs(job.folder) and logs(job.folder).count("resuming after step") == 2, logs(
        job.folder
    )
    assert (job.folder / "hf/model.safetensors").exists() and not list(tmp_path.rglob("pwned")), logs(job.folder)
    causes = [each["cause"].split(",")[0] for each in status(job)["restarts"]]
    assert (status(job)["state"], causes) == ("finished", ["Stopped on SIGUSR1", "Stopped on SIGTERM"])
    undisturbed = Job(tmp_path / "undisturbed", job.folder / "data/rows", settings)
    train(undisturbed)
    assert job.losses() == undisturbed.losses()
    assert Job(job.folder / "teacher", None).losses() == Job(undisturbed.folder / "teacher", None).losses()


@pytest.mark.soak
def test_a_stopped_rank_is_named_and_its_node_is_left_out_when_it_fails_again(tmp_path, slurm, text_data):
    job = Job(tmp_path / "run", text_data, "parallel.dp=2 train.steps=100 checkpoint.every=10 train.hang_minutes=0.25")
    command("submit", *job.arguments, "--site", site_file(tmp_path))
    first, metrics = (job.folder / "slurm/1/jobs").read_text().split()[0], job.folder / "metrics.jsonl"
    for attempt, stop in enumerate((signal.SIGSTOP, signal.SIGKILL), 1):
        wait_until(lambda: len(attempts(RunDirectory(job.folder))) == attempt)  # noqa: B023
        wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") > 15 * attempt)  # noqa: B023
        ranks_of(first)[1].send_signal(stop)
    wait_until(slurm.idle, 300)
    assert "rank 1 on n2 did not answer" in status(job)["restarts"][0]["cause"], logs(job.folder)
    assert "Leaving out n2" in logs(job.folder) and list(job.folder.glob("hangs/*/collectives_0"))
    assert status(job)["state"] == "finished" and "n2" not in {
        line["speed/slowest_host"] for line in job.metrics()[-50:]
    }


def test_a_job_that_ignores_its_warning_or_crashes_is_retried_a_bounded_number_of_times(tmp_path, slurm, text_data):
    job, program = Job(tmp_path / "run", text_data), tmp_path / "program"
    program.write_text(f"#!/bin/sh\ntrap '' USR1\nmkdir {tmp_path}/began || exit 1\nsleep 1000\n")
    program.chmod(0o755)
    site = site_file(tmp_path, retries=1, program=str(program), warning_seconds=2, setup="set -eu")
    command("submit", *job.arguments, "--site", site)
    wait_until((tmp_path / "began").exists)
    slurm("scancel", "--batch", "--signal=USR1", (job.folder / "slurm/1/jobs").read_text().split()[0])
    wait_until(slurm.idle)
    assert logs(job.folder).count("Requeueing") == logs(job.folder).count("Giving up") == 1, logs(job.folder)
    assert not list(job.folder.glob("slurm/1/export*.log"))
    assert (status(job)["state"], "gave up" in status(job)["cause"]) == ("failed", True)


def test_what_slurm_would_refuse_queues_nothing(tmp_path, slurm, text_data):
    job = Job(tmp_path / "run", text_data)
    for site, settings in (({"cpu_partition": "absent"}, ""), ({}, "parallel.dp=4")):
        with pytest.raises(InputError, match="Slurm refused"):
            command("submit", *job.but(settings).arguments, "--site", site_file(tmp_path, **site))
        assert slurm.idle()


def test_a_study_is_queued_behind_its_teacher_and_only_once(tmp_path, slurm, text_data):
    study = Job(tmp_path / "study", text_data, "sweep.objectives=[fsp_revlm,fsp_revlm+mtp]")
    submit = ["study", *study.arguments, "--submit", "--site", site_file(tmp_path, sbatch=["--hold"])]
    command(*submit)
    queue = dict(line.split() for line in slurm("squeue", "--noheader", "--format=%i %E").splitlines())
    try:
        (teacher,) = (file.read_text().strip() for file in study.folder.glob("teachers/*/slurm/1/jobs"))
        assert (
            len(queue) == 6 and sum(f"afterok:{teacher}(" in waits for waits in queue.values()) == 3
        )  # and the report
        assert "nothing was queued" in command(*submit)
        assert [each["state"] for each in (status(study), *status(study)["runs"])] == ["queued"] * 4
    finally:
        slurm("scancel", *queue)


@pytest.mark.parametrize(
    ("settings", "site", "message"),
    [
        ("data.path=nowhere", {}, "is not a dataset"),
        ("data.path=null data.prepare={sources:\\ [absent.txt],seq_len:\\ 8}", {}, "absent.txt"),
        (
            f"data.path=null data.prepare={{sources:\\ [{TESTS}/small.yaml],seq_len:\\ 8,tokenizer:\\ ./no}}",
            {},
            "tokenizer",
        ),
        ("parallel.dp=2 parallel.tp=2", {"gpus_per_node": 3}, "does not fit nodes of 3"),
        ("model.dim=8192 model.layers=80 train.steps=1e6 checkpoint.keep=1e5", {}, "disk: with checkpoints"),
        ("model.dim=1024", {"gpus_per_node": 1, "gpu_gb": 0.01}, "too much for GPUs of 0.01 GB"),
        ("speed.attention=varlen", {}, "needs a GPU"),
        ("", {"acount": "x"}, "did you mean account"),
        ("", {"account": "x\n#SBATCH --y"}, "line break"),
    ],
)
def test_what_would_fail_hours_later_is_refused_at_once(tmp_path, text_data, settings, site, message):
    with pytest.raises(InputError, match=message):
        command("submit", *Job(tmp_path / "run", text_data, settings).arguments, "--site", site_file(tmp_path, **site))
    assert not (tmp_path / "run/slurm").exists()


def test_a_dry_run_gives_scripts_that_pass_shellcheck(tmp_path, corpus):
    if not shutil.which("shellcheck"):
        pytest.skip("shellcheck is not installed")
    job = Job(
        tmp_path / AWKWARD, None, f"data.prepare.sources=[{corpus}] data.prepare.seq_len=16 objectives.fsp_revlm=on"
    )
    site = site_file(tmp_path, gpus_per_node=4, gpu_type="h100", account="a b", sbatch=["--exclusive"])
    printed = command("submit", *job.arguments, "--dry-run", "--nodes", 2, "--site", site)
    scripts = sorted(job.folder.glob("slurm/1/*.sbatch"))
    assert [script.stem[2:] for script in scripts] == ["tokenize", "merge", "teacher", "train", "export", "report"]
    assert all(script.name in printed for script in scripts) and "nodes 2, gpus-per-node h100:4" in printed
    assert printed.count("\n") < 20 and "#SBATCH --gpus-per-node=h100:4" in scripts[3].read_text()
    assert [script.stem[2:] for script in scripts if "--exclusive" in script.read_text()] == ["teacher", "train"]
    assert "dp: 8" in (job.folder / "slurm/1/recipe.yaml").read_text()
    subprocess.run(["shellcheck", *scripts], check=True)


def test_a_lengthened_run_is_not_finished_until_its_export_is_new_and_its_evaluation_ends_the_chain(
    tmp_path, text_data
):
    train(job := Job(tmp_path / "run", text_data))
    shutil.copytree(job.folder / "hf", tmp_path / "old")
    train(job := job.but("train.steps=3"))
    options = ["--dry-run", "--site", site_file(tmp_path)]
    assert "is finished" in command("submit", *job.arguments, *options)
    shutil.copytree(tmp_path / "old", job.folder / "hf", dirs_exist_ok=True)
    (tmp_path / "sums.jsonl").write_text('{"problem": "1 + 1", "solution": "2"}')
    command("submit", *job.but(f"evaluation.tasks=math evaluation.data.math={tmp_path}/sums.jsonl").arguments, *options)
    assert [each.stem for each in sorted(job.folder.glob("slurm/1/?-*"))] == ["1-export", "2-evaluate", "3-report"]


def test_slurms_ways_to_write_a_time():
    times = ("90", "90:30", "1:30:00", "1-2", "1-2:03", "1-2:03:30")
    assert [minutes_in(time) for time in times] == [90, 90.5, 90, 1560, 1563, 1563.5]


@pytest.mark.soak
def test_a_chosen_checkpoint_gets_a_job_and_the_chain_ends_with_scores_and_a_report(tmp_path, slurm, text_data):
    (tmp_path / "sums.jsonl").write_text('{"problem": "1 + 1", "solution": "2"}')
    evaluation = f"tasks=math data.math={tmp_path}/sums.jsonl samples=2 every=100"
    settings = " ".join(f"evaluation.{each}" for each in evaluation.split())
    job = Job(tmp_path / "run", text_data, f"{settings} train.steps=199 checkpoint.every=100 checkpoint.keep=1")
    command("submit", *job.arguments, "--site", site_file(tmp_path))
    wait_until(slurm.idle, 400)
    scored = sorted(file.parent.parent.name[-3:] for file in job.folder.glob("eval/*/*/score.json"))
    assert scored == ["100", "199"] and "math pass@2" in (job.folder / "report.html").read_text(), logs(job.folder)
    assert "Submitted batch job" in (job.folder / "eval/log.txt").read_text()
