"""Studies, and wandb."""

import contextlib
import io
import re
import shutil
from functools import cache
from pathlib import Path

import pytest
from harness import Job, command, foresight, on_ranks, roll_back, train, train_here, wandb_history

from data_pipeline.errors import InputError
from megatron_ext.config.merging import shipped
from megatron_ext.jobs.recipes import load_recipe
from megatron_ext.jobs.study import load_study
from megatron_ext.launch.world import fit_to_world
from megatron_ext.planning.job_spec import JobSpec


@cache
def shipped_runs(name):
    return [recipe for recipe, _ in load_study(name, ["sweep.seeds=[1]"], lambda recipe: recipe).runs]


def runs_of(job):
    return load_study(job.arguments[0], job.arguments[1:], lambda recipe: fit_to_world(recipe, None, 0)).runs


def test_a_study_sweeps_objectives_budgets_and_seeds_and_shares_its_teachers(tmp_path, text_data):
    sweep = "sweep.objectives=[ntp,fsp_revlm,nextlat+fsp_revlm] sweep.seeds=[0,1] sweep.unique_tokens=[320,640]"
    runs = runs_of(Job(tmp_path, text_data, f"{sweep} objectives.nextlat.horizon=3"))
    assert {recipe.objectives["nextlat"]["horizon"] for recipe, _ in runs if "nextlat" in recipe.objectives} == {3}
    students = [(recipe, teacher) for recipe, teacher in runs if not recipe.data.reverse]
    assert len({(*recipe.objectives, recipe.seed, recipe.data.unique_tokens) for recipe, _ in students}) == 12
    assert len(runs) == 12 + 4 and len(runs_of(Job(tmp_path, text_data, f"{sweep} teacher.seed=0"))) == 12 + 2
    for recipe, teacher in students:
        assert (teacher is not None) == ("fsp_revlm" in recipe.objectives)
        assert not teacher or (teacher.seed, teacher.data.unique_tokens) == (recipe.seed, recipe.data.unique_tokens)
    with pytest.raises(InputError, match=r"objectives.mtpp: unknown .* the study's run mtpp"):
        runs_of(Job(tmp_path, text_data, "sweep.objectives=[mtpp]"))


@pytest.mark.parametrize("name", [name for name in shipped() if name.endswith("-study")])
def test_every_shipped_study_compares_objectives_with_ntp(name):
    chosen = {tuple(recipe.objectives) for recipe in shipped_runs(name)}
    assert () in chosen and len(chosen) > 1


def test_the_small_path_star_study_runs_the_shipped_recipes():
    runs = {Path(run.run_dir).name: run for run, _ in load_study("path-star-small-study", [], lambda run: run).runs}
    variants = {name: [name] for name in ("ntp", "nextlat", "fsp_bow")}
    controls = {"ntp-fast": ["fsp_bow", "objectives.fsp_bow=off"], "ntp-muon": ["nextlat", "objectives.nextlat=off"]}
    for variant, (name, *changes) in (variants | controls).items():
        alone, elsewhere = load_recipe(f"path-star-small-{name}", ["seed=1", *changes]), {"run_dir", "data", "wandb"}
        assert runs[f"{variant}-seed1"].model_dump(exclude=elsewhere) == alone.model_dump(exclude=elsewhere)


@pytest.mark.soak
def test_a_studys_runs_share_their_processes_and_a_rerun_does_only_what_is_missing(tmp_path, text_data):
    (plugin := tmp_path / "loud.py").write_text(
        "import os\nfrom megatron_ext.objectives.mtp import Mtp\n"
        "class Loud(Mtp):\n    name = 'loud'\n"
        "    def __init__(self, *given):\n        super().__init__(*given)\n"
        "        os.write(1, b'process %d ' % os.getpid())\n"
    )
    study = Job(tmp_path, text_data, f"sweep.objectives=[fsp_revlm,loud,loud+mtp] plugins={plugin} parallel.dp=2")
    printed = foresight("study", *study.arguments).stdout
    processes = re.findall(r"process (\d+)", printed)
    assert "0 of the study's 4 runs" in printed and (len(processes), len(set(processes))) == (4, 2)
    assert "4 of the study's 4 runs" in command("study", *study.arguments)
    wider = command("study", *study.but("sweep.objectives=[fsp_revlm,fsp_revlm+mtp]").arguments, "--dry-run")
    assert wider.splitlines()[1:] == [f"to do: {tmp_path}/fsp_revlm+mtp"]


def _warnings_of(job):
    with contextlib.redirect_stderr(io.StringIO()) as warnings:
        train_here([job])
    return warnings.getvalue()


def test_offline_wandb_is_one_whole_run_after_a_rollback_and_its_failure_stops_nothing(tmp_path, text_data):
    job = Job(tmp_path, text_data, "train.steps=2")
    train(job)
    assert not (tmp_path / "wandb").exists()
    job = job.but("wandb.project=test wandb.offline=true train.steps=4")
    train(job)
    roll_back(job, 2)
    train(job.but("train.steps=5"))
    assert list(wandb_history(tmp_path).values()) == [[1, 2, 3, 4, 5]]
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 1

    shutil.rmtree(tmp_path / "wandb")
    (tmp_path / "wandb").touch()
    assert "wandb failed" in on_ranks(1, _warnings_of, job.but("train.steps=6"))[0] and len(job.metrics()) == 6


@pytest.mark.parametrize("name", [name for name in shipped() if "smollm" not in name])
def test_a_recipe_from_a_paper_keeps_the_papers_gradient(name):
    recipes = shipped_runs(name) if "study" in name else [load_recipe(name)]
    found = {
        (keys["backbone_weight"], keys["backbone_warmup"]) for each in recipes for keys in each.objectives.values()
    }
    found -= {(1, 750)} if re.match("path-star-small|objectives-path-star", name) else set()
    found -= {(0.25, 40), (0.1, 40)} if name == "objectives-small-study" else set()
    ours = re.match(r"quickstart|[38]b-nextlat|objectives-(?!path)|chain-|8b-chain", name)
    assert found <= ({(0.25, 500), (0.1, 500)} if ours else {(1, 0)})


def test_an_arm_has_the_objectives_that_its_name_says(tmp_path, text_data):
    def arms(*changes):
        job = Job(tmp_path, text_data, " ".join(["objectives.jtp=on", *(f"sweep.objectives.{c}" for c in changes)]))
        return [list(recipe.objectives) for recipe, _ in runs_of(job)]

    assert arms("ntp.seed=1", "ntp-fast.seed=1", "mtp.seed=1", "slow.seed=1") == [[], [], ["mtp"], ["jtp"]]
    pure = Job(tmp_path, text_data, "objectives.bst=on objectives.ntp.weight=0 sweep.objectives=[ntp,bst,ntp+bst]")
    assert [sorted(recipe.objectives) for recipe, _ in runs_of(pure)] == [[], ["bst", "ntp"], ["bst"]]
    with pytest.raises(InputError, match="its objectives would be mtp; rename it"):
        arms("ntp.objectives.mtp=on")


def test_at_equal_flops_each_arm_with_its_teacher_costs_what_ntp_does(tmp_path, text_data):
    sweep = "sweep.objectives=[ntp,bst,fsp_revlm] sweep.equal=[tokens,flops] train.steps=1000 teacher.model.dim=16"
    runs = runs_of(Job(tmp_path, text_data, sweep))

    def flops(*recipes):
        return sum((job := JobSpec.of(each, recipes[1])).cost.total * job.tokens for each in recipes if each)

    costs = {Path(run.run_dir).name: flops(run, teacher) for run, teacher in runs if not run.data.reverse}
    assert list(costs) == ["ntp", "bst", "bst-equal_flops", "fsp_revlm", "fsp_revlm-equal_flops"]
    for arm in ("bst", "fsp_revlm"):
        assert costs[f"{arm}-equal_flops"] == pytest.approx(costs["ntp"], rel=0.01) and costs[arm] > 1.5 * costs["ntp"]


def test_any_key_can_be_swept_and_an_objectives_only_where_it_is_on(tmp_path, text_data):
    sweep = (
        "sweep.objectives=[ntp,mtp] sweep.optimizer.lr=[1e-3,2e-3] sweep.objectives.mtp.horizon=[2,3] sweep.seeds=[5]"
    )
    runs = {Path(run.run_dir).name: run for run, _ in runs_of(Job(tmp_path, text_data, sweep))}
    chosen = runs["mtp-optimizer.lr=2e-3-mtp.horizon=3-seed5"]
    assert len(runs) == 6 and (chosen.optimizer.lr, chosen.objectives["mtp"]["horizon"], chosen.seed) == (2e-3, 3, 5)
    (file := tmp_path / "nested.yaml").write_text(
        "extends: tiny\nsweep: {seeds: [5], optimizer: {lr: [1e-3, 2e-3]}, objectives: {ntp: , mtp: {horizon: [2, 3]}}}"
    )
    assert len(runs_of(Job(tmp_path, text_data, base=file))) == 6
    for bad, message in [
        ("optimizer.rl=[1]", "unknown key"),
        ("optimizer.lr=1", "a list"),
        ("optimiser.lr=[1]", "optimizer"),
    ]:
        with pytest.raises(InputError, match=message):
            runs_of(Job(tmp_path, text_data, f"sweep.{bad}"))
