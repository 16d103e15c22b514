"""`foresight plan` and `foresight rehearse`, and the recipes that ship."""

import json
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from harness import Job, command, on_ranks, trainer_for

from data_pipeline.errors import InputError
from data_pipeline.prepare.preparation import Preparation
from megatron_ext.config.merging import shipped
from megatron_ext.config.recipe import Parallel
from megatron_ext.jobs.recipes import load_recipe
from megatron_ext.planning.bench.measure import peak_bytes
from megatron_ext.planning.estimate import Estimator
from megatron_ext.planning.hardware import load_hardware
from megatron_ext.planning.job_spec import JobSpec
from megatron_ext.planning.layouts import on_gpus
from megatron_ext.planning.rehearsal import Rehearsal, trace_rank
from megatron_ext.planning.timeline import seconds_by_part
from megatron_ext.planning.tracing import Collective, Compute, Wait

H100 = load_hardware("h100")
STUDENT = "8b-nextlat-fsp_revlm"
PARAMETERS = {"8b-ntp": 8_030_261_248, STUDENT: 8_030_261_248 + 568_254_464}


@pytest.fixture(scope="module")
def estimator():
    return Estimator(H100)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


# A study plans each of its runs, so most are left to `make soak`.
SLOW = [name for name in shipped() if "study" in name and not name.startswith(("8b", "a5"))]


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.soak] * (name in SLOW)) for name in shipped()])
def test_every_shipped_recipe_plans_and_fits_with_no_data(name, tmp_path, request):
    if "smollm" in name:
        request.getfixturevalue("smollm")
    printed = command("plan", name, "--layouts", 0)
    assert "fits 80 GB" in printed and "NOT" not in printed and not list(tmp_path.iterdir())
    assert ("8,030,261,248 in the backbone" in printed) == (name.startswith("8b") and "study" not in name)


@pytest.mark.parametrize("name", [name for name in shipped() if name.startswith("8b") and "study" not in name])
def test_the_busiest_rank_of_an_8b_recipe_is_within_a_tenth_of_the_mean(name):
    cost = JobSpec.of(load_recipe(name)).cost
    # Soft MTP's three heads alone are over a quarter of the work.
    for pipeline in (Parallel(pp=pp).pipeline for pp in ((2,) if "soft_mtp" in name else (2, 4))):
        assert max(cost.by_rank(cost.split(pipeline), pipeline)) < 1.1 * cost.total / pipeline.ranks


def test_a_listed_layout_fits_and_the_list_is_by_speed():
    printed = command("plan", "8b-ntp", "--gpus", 8, "--gpu-gb", 24, "--utilisation", 50, "parallel.tp=1")
    rows = [line.split() for line in printed.split("bubble\n")[-1].splitlines()[1:]]
    speeds = [int(row[-3].replace(",", "")) for row in rows]
    assert "does NOT fit" in printed and len(speeds) > 1 and speeds == sorted(speeds, reverse=True)
    assert "fits 24 GB" in command("plan", "8b-ntp", *rows[0][:-4], "--gpu-gb", 24, "--layouts", 0)
    matrices = 8_030_261_248 - 128_256 * 4096 - 65 * 4096
    hours = (6 * matrices + 6 * 32 * 4096 * 8192) * 238_418 * 512 * 8192 / (989e12 / 2) / 3600
    assert f"In all: {hours:,.0f} GPU-hours" in printed
    with pytest.raises(InputError, match="give --vocab-size and --seq-len"):
        command("plan", "tiny", "data.path=nowhere")
    with pytest.raises(InputError, match="did you mean h100"):
        command("plan", "tiny", "--gpu", "h1000")


def test_a_study_costs_its_runs_with_a_shared_teacher_once():
    def hours(*words):
        return float(command("plan", *words, "--layouts", 0).split("In all: ")[1].split()[0].replace(",", ""))

    study = hours("8b-repeated-study", "sweep.objectives=[fsp_revlm]", "sweep.seeds=[0,1]", "teacher.seed=0")
    assert study == pytest.approx(2 * hours("8b-repeated", "objectives.fsp_revlm=on") - hours("8b-repeated"), abs=2)


def test_a_recipe_gets_the_best_layout_that_its_keys_allow(estimator, smollm):
    def layout(name, gpus, *keys, may_leave_some=False):
        recipe = on_gpus(load_recipe(name, keys), gpus, estimator, may_leave_some)
        return (
            recipe.parallel.dp,
            recipe.parallel.tp,
            recipe.parallel.pp,
            recipe.parallel.zero,
            recipe.train.micro_batch,
        )

    assert layout("smollm2-drafter", 8) == (8, 1, 1, 1, 1)
    assert layout("smollm2-drafter", 5, may_leave_some=True) == (4, 1, 1, 1, 2)
    assert layout("8b-ntp", 1024) == (512, 2, 1, 2, 1)
    assert layout("8b-ntp", 256, "parallel.pp=2", "parallel.tp=2") == (64, 2, 2, 1, 1)
    assert layout("8b-ntp", 8, "parallel.zero=3")[3] == 3
    with pytest.raises(InputError, match=r"no layout with parallel\.zero=2 divides 7 GPUs"):
        layout("8b-ntp", 7)
    assert layout("tiny", 4, "objectives.fsp_revlm=on", "teacher.parallel.pp=2")[:3] == (4, 1, 1)
    assert layout("tiny", 8, "objectives.fsp_revlm=on", "teacher.train.global_batch=4")[0] <= 4
    with pytest.raises(InputError, match=r"teacher\.model\.dim"):
        layout("tiny", 2, "objectives.fsp_revlm=on", "teacher.model.dim=33")
    assert "dp 16 x" in command("plan", "3b-ntp", "--gpus", 16, "train.global_batch=32", "--layouts", 0)
    hours = [estimator(JobSpec.of(on_gpus(load_recipe("8b-ntp"), n, estimator))).gpu_hours for n in (256, 1024)]
    assert 1.05 * hours[0] < hours[1] < hours[0] / 0.75


def test_an_objective_that_needs_its_data_gets_the_simplest_layout(estimator, tmp_path, capsys):
    (tmp_path / "masked.py").write_text(
        "from megatron_ext.objectives import Objective, Term\n"
        "class Masked(Objective):\n"
        "    name = 'masked'\n"
        "    def counts(self, batch): return {Term(): batch.reaches(1)}\n"
        "    def forward(self, states, batch):\n"
        "        return {Term(): states.final.sum(-1) * len(states.final[batch.reaches(1)])}\n"
    )
    keys = ["plugins=masked.py", "objectives.masked=on"]
    assert on_gpus(load_recipe("tiny", keys), 4, estimator).parallel.dp == 4
    assert "simplest layout" in capsys.readouterr().err
    with pytest.raises(InputError, match="masked cannot be traced"):
        command("rehearse", "tiny", *keys)


@pytest.mark.parametrize(("name", "least"), [("8b-ntp", 10_500), (STUDENT, 7_300)])
def test_the_8b_job_at_full_size(name, least):
    figures = json.loads(command("rehearse", name, "--gpus", 256, "--json"))
    assert figures["estimate"] and figures["tokens_per_second_per_gpu"] >= least
    assert sum(figures["seconds"].values()) == pytest.approx(512 * 8192 / 256 / figures["tokens_per_second_per_gpu"])
    assert 2 * PARAMETERS[name] / 1e9 + 25 < figures["peak_memory_gb"] <= 72
    assert figures["planned_memory_gb"] == pytest.approx(figures["peak_memory_gb"], rel=0.05)
    sent, calls = Counter(), figures["ranks"][0]["collectives"]
    for call in calls:
        sent[call["kind"], call["dtype"]] += call["bytes_sent"] / PARAMETERS[name]
    # Each of two micro-batches is reduced in fp32, and the weights are gathered once.
    assert sent["reduce_scatter", "float32"] == pytest.approx(8 * 255 / 256, rel=1e-3)
    assert sent["all_gather", "bfloat16"] == pytest.approx(2 * 255 / 256, rel=1e-3) and sent.total() < 10
    assert sum(call["bytes"] for call in calls if call["overlapped"]) > 0.85 * sum(call["bytes"] for call in calls)


def test_muon_adds_little_to_the_8b_step(estimator):
    adamw, muon = (
        JobSpec.of(load_recipe("8b-ntp", ["parallel.dp=256", f"optimizer.name={name}"])) for name in ("adamw", "muon")
    )
    rehearsal = Rehearsal.of(muon, H100)
    assert 1.005 < sum(rehearsal.seconds().values()) / sum(Rehearsal.of(adamw, H100).seconds().values()) < 1.03
    assert sum(call.kind == "all_to_all" for call in rehearsal.ranks[0].collectives) == 2
    assert estimator(muon).seconds["optimizer"] == pytest.approx(rehearsal.seconds()["optimizer"], rel=0.3)


@pytest.mark.parametrize(
    ("name", "keys"), [(STUDENT, "pp=2"), (STUDENT, "pp=2 schedule=dualpipev"), (STUDENT, "zero=3"), ("8b-bst", "pp=2")]
)
def test_the_ranks_of_a_group_issue_the_same_collectives_and_the_planner_agrees(estimator, name, keys):
    """At the 8B student's width. Ranks 0 to 3 are a replica or two, and the last is on another node."""
    settings = [f"parallel.{key}" for key in f"dp=4 tp=2 {keys}".split()] + ["model.layers=4", "train.global_batch=16"]
    spec = JobSpec.of(load_recipe(name, settings))
    layout = spec.recipe.parallel
    traces = [trace_rank(spec, H100, rank) for rank in (0, 1, 2, 4 * layout.pp)[: 4 if layout.pp > 1 else 3]]
    calls = defaultdict(lambda: defaultdict(list))
    for trace in traces:
        for call in trace.collectives:
            if call.kind not in ("send", "recv"):  # the timeline below pairs those
                calls[call.ranks][trace.rank].append((call.kind, call.bytes, call.dtype))
    shared = [list(by_rank.values()) for by_rank in calls.values() if len(by_rank) > 1]
    assert len(shared) >= 3 and all(each == lists[0] for lists in shared for each in lists)

    rehearsal, estimate = Rehearsal(spec, traces[: 2 * layout.pp : 2]), estimator(spec)
    assert estimate.step_seconds == pytest.approx(sum(rehearsal.seconds().values()), rel=0.1)
    peaks = [trace.peak_bytes for trace in rehearsal.ranks]
    assert [rank.total for rank in estimate.ranks] == pytest.approx(peaks, rel=0.05)
    if layout.pp > 1:
        for trace, rank in zip(rehearsal.ranks, estimate.ranks, strict=True):
            data = [call for call in trace.collectives if len(call.ranks) == 4 and call.ranks[1] - call.ranks[0] == 4]
            assert sum(call.bytes for call in data) == pytest.approx(6 * rank.weights / 2, rel=0.01)
            assert sum(call.compute_beside > 0 for call in data if call.kind == "reduce_scatter") >= 1


def test_traffic_is_hidden_only_by_compute_between_its_start_and_its_wait():
    def parts(before, beside, shares=((1,), (1,))):
        call = Collective("reduce_scatter", (0, 1), 1, "float32", 3)
        events = [Compute("attention", before, 0), call, Compute("matmuls", beside), Wait(call)]
        return {k: v for k, v in seconds_by_part([events], Parallel(dp=2), np.array([shares], float)).items() if v}

    assert parts(4, 0) == {"attention": 4, "data_parallel_traffic": 3}
    assert parts(4, 2) == {"attention": 4, "matmuls": 2, "data_parallel_traffic": 1}
    assert parts(4, 5, ((0.5,), (1.5,))) == {"attention": 4, "matmuls": 5, "slowest_replica": 2}


def _peak_of_a_run(job):
    def two_steps():
        trainer = trainer_for(job)
        for _ in range(2):
            trainer.train_step()

    return peak_bytes(two_steps, torch.device("cpu"))


@pytest.mark.parametrize(
    ("seq_len", "settings"),
    [
        (
            512,
            "model.dim=128 model.ffn_dim=384 train.global_batch=4 parallel.pp=2 "
            "objectives.nextlat=on objectives.fsp_revlm=on",
        ),
        (32, "model.dim=384 model.ffn_dim=1024 model.layers=2 train.global_batch=2 parallel.tp=2 train.precision=bf16"),
    ],
    ids=["mostly-activations", "mostly-weights"],
)
def test_the_memory_estimate_is_within_15_percent_of_a_real_run(
    tmp_path, corpus, tokenizer_dir, teacher_run, estimator, seq_len, settings
):
    Preparation([str(corpus)], str(tokenizer_dir), seq_len, tmp_path / "data", workers=1).run()
    job = Job(tmp_path / "run", tmp_path / "data", f"{settings} teacher.path={teacher_run}")
    estimates = [rank.total for rank in estimator(JobSpec.of(job.recipe())).ranks]
    assert estimates == pytest.approx(on_ranks(2, _peak_of_a_run, job)[:: job.recipe().parallel.tp], rel=0.15)
