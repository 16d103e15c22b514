"""What commit 1a7b6a9, which began format 1, wrote still opens. The fixtures are never regenerated."""

import json
import shutil

import pytest
import yaml
from harness import TESTS, Job, assert_close, train
from safetensors.torch import load_file

from data_pipeline.errors import InputError
from data_pipeline.load.dataset import Dataset
from megatron_ext.checkpoint.export import export
from megatron_ext.checkpoint.store import Checkpoint
from megatron_ext.config.merging import flatten
from megatron_ext.jobs.recipes import load_recipe
from megatron_ext.jobs.study import load_study
from megatron_ext.launch.world import fit_to_world
from megatron_ext.runs import migrations
from megatron_ext.runs.directory import RunDirectory
from megatron_ext.runs.identity import FREE_KEYS
from megatron_ext.runs.migrations import added_keys

FIXTURES = TESTS / "fixtures" / "format-1"


def test_a_format_1_dataset_gives_its_documents():
    dataset = Dataset.open(str(FIXTURES / "data"))
    dataset.check()
    texts = [json.loads(line)["text"] for line in (FIXTURES / "corpus.jsonl").read_text().splitlines()]
    assert sorted([*dataset.documents("train"), *dataset.documents("val")]) == sorted(texts)


def test_a_format_1_run_exports_and_resumes_as_its_own_release_did(tmp_path):
    """It is a two-phase run at tp 2, with a narrower teacher, rolled back to step 2 of 4."""
    run = shutil.copytree(FIXTURES / "run", tmp_path / "run")
    export(Checkpoint.latest(run), tmp_path / "hf")
    assert_close(load_file(tmp_path / "hf/model.safetensors"), load_file(FIXTURES / "step-2.safetensors"), 0)
    job = Job(run, FIXTURES / "data", "parallel.tp=1", run / "recipe.yaml")
    recorded = job.losses()
    assert "resuming after step 2" in train(job)
    assert len(recorded) == 4 and job.losses() == pytest.approx(recorded, rel=1e-5)


def test_a_later_format_is_refused(tmp_path):
    copy = shutil.copytree(FIXTURES, tmp_path / "copy")
    for file in (copy / "data/manifest.json", *copy.glob("run/checkpoints/*/checkpoint.json")):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 2}))
    for opening in (lambda: Dataset.open(str(copy / "data")), lambda: Checkpoint.latest(copy / "run")):
        with pytest.raises(InputError, match="needs a newer Foresight"):
            opening()


def test_every_key_that_format_1_lacks_has_a_migration():
    stored = RunDirectory(FIXTURES / "run").stored_keys()
    recipe = load_recipe(str(FIXTURES / "run/recipe.yaml"), [f"run_dir={FIXTURES / 'absent'}"])
    new = flatten(recipe.model_dump(exclude=FREE_KEYS)).keys() - flatten(stored).keys()
    assert new == added_keys(recipe.objectives).keys()


def test_a_run_from_before_a_key_goes_on_as_it_began(tmp_path, text_data, monkeypatch):
    """Here two of today's keys play the part of keys that a release adds, with defaults that change the result."""
    monkeypatch.setattr(migrations, "ADDED_KEYS", {"optimizer.weight_decay": 0.0, "objectives.*.weight": 0.5})
    today = Job(tmp_path / "run", text_data, "objectives.mtp=on")
    train(today.but("optimizer.weight_decay=0 objectives.mtp.weight=0.5"))
    run = RunDirectory(today.folder)
    stored, metadata = run.stored_keys(), json.loads((file := run.checkpoint(2) / "checkpoint.json").read_text())
    del stored["optimizer"]["weight_decay"], stored["objectives"]["mtp"]["weight"]
    del metadata["run"]["experiment"]["optimizer.weight_decay"], metadata["run"]["experiment"]["objectives.mtp.weight"]
    del metadata["xxh64"]
    run.recipe_file.write_text(yaml.safe_dump(stored))
    file.write_text(json.dumps(metadata))

    def values(recipe):
        return recipe.optimizer.weight_decay, recipe.objectives["mtp"]["weight"]

    branch = today.but(f"branch_from={run.checkpoint(2)} train.steps=3", tmp_path / "branch")
    assert values(run.recipe()) == values(today.recipe()) == values(branch.recipe()) == (0, 0.5) and today.plan().done
    run.write_recipe(today.recipe())  # as its next start does
    assert values(today.recipe()) == (0, 0.5) and values(today.but("", tmp_path / "new").recipe()) == (0.1, 1)
    with pytest.raises(InputError, match=r"optimizer\.weight_decay: 0.0 -> 0.1"):
        today.but("optimizer.weight_decay=0.1").plan()


def test_an_old_study_keeps_its_teacher_and_gives_a_new_seed_its_behaviour(tmp_path, text_data, monkeypatch):
    def runs(settings):
        job = Job(tmp_path, text_data, f"sweep.objectives=[fsp_revlm] teacher.seed=0 {settings}")
        return load_study(job.arguments[0], job.arguments[1:], lambda recipe: fit_to_world(recipe, None, 0)).runs

    monkeypatch.setattr(migrations, "ADDED_KEYS", {})
    student, teacher = runs("sweep.seeds=[0]")[-1]
    (run := RunDirectory(student.run_dir)).checkpoints.mkdir(parents=True)
    run.write_recipe(student)
    stored = run.stored_keys()
    del stored["optimizer"]["weight_decay"]
    run.recipe_file.write_text(yaml.safe_dump(stored))

    monkeypatch.setattr(migrations, "ADDED_KEYS", {"optimizer.weight_decay": 0.0})
    (same, _), (old, _), (new, _) = runs("sweep.seeds=[0,1]")
    assert same.run_dir == teacher.run_dir and old.optimizer.weight_decay == new.optimizer.weight_decay == 0


def test_old_work_whose_student_has_not_begun_keeps_the_full_gradient(tmp_path, text_data):
    def weights(recipe):
        return {name: keys["backbone_weight"] for name, keys in recipe.objectives.items()}

    queued = load_recipe(str(FIXTURES / "run/recipe.yaml"), [f"run_dir={tmp_path}/queued", "objectives.jtp=on"])
    assert weights(queued).pop("jtp") == 0.25 and sorted(weights(queued).values())[1:] == [1] * (
        len(weights(queued)) - 1
    )
    assert len(weights(queued)) > 1

    two_phase = Job(tmp_path / "job", text_data, "objectives.fsp_revlm=on")
    assert weights(two_phase.recipe()) == {"fsp_revlm": 0.25}
    shutil.copytree(FIXTURES / "run/teacher", two_phase.folder / "teacher")
    assert weights(two_phase.recipe()) == {"fsp_revlm": 1}

    shutil.copytree(FIXTURES / "run/teacher", tmp_path / "study/ntp")
    study = Job(tmp_path / "study", text_data, "sweep.objectives=[ntp,mtp]").arguments
    assert weights(load_study(study[0], study[1:], lambda recipe: recipe).runs[-1][0]) == {"mtp": 1}
