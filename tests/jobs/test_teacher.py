"""The two-stage job, and where a student's teacher comes from."""

import collections
import json
import shutil

import pytest
from harness import Job, assert_close, on_ranks, read_tensors, roll_back, train, trainer_for

from data_pipeline.errors import InputError
from data_pipeline.prepare.formats import ReadOptions
from data_pipeline.prepare.preparation import Preparation
from data_pipeline.prepare.sources import find_units
from data_pipeline.prepare.tokenizer_training import train_tokenizer
from megatron_ext.checkpoint.store import Checkpoint

STUDENT = "objectives.fsp_revlm=on objectives.nextlat=on"


def snapshot(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*") if file.is_file()}


def test_both_stages_run_resume_and_leave_the_teacher_pinned(tmp_path, text_data):
    job = Job(tmp_path / "run", text_data, f"{STUDENT} parallel.pp=2 train.steps=4 teacher.model.layers=1")
    teacher = Job(job.folder / "teacher", None)
    train(job)
    assert len(teacher.metrics()) == 4 and job.plan().done
    assert not any("teacher" in name for name in job.tensors())

    # As if killed in stage 1.
    again = job.but("", tmp_path / "again")
    shutil.copytree(teacher.folder, again.folder / "teacher")
    roll_back(Job(again.folder / "teacher", None), 2)
    before = snapshot(teacher.folder)
    train(again, job.but("train.steps=6"))
    assert Job(again.folder / "teacher", None).metrics()[:2] == teacher.metrics()[:2]
    assert again.losses() == job.losses()[:4]
    assert len(job.metrics()) == 6 and snapshot(teacher.folder) == before

    longer = job.but("train.steps=8")
    with pytest.raises(InputError, match=r"teacher.train.steps: the teacher is pinned at step 4"):
        longer.but("teacher.train.steps=8").plan()
    with pytest.raises(InputError, match=r"teacher.model.layers: 1 -> 2"):
        longer.but("teacher.model.layers=2").plan()
    shutil.copytree(teacher.folder, tmp_path / "unbegun" / "teacher")
    assert job.but("train.steps=9", tmp_path / "unbegun").plan().teacher_phase is None
    shutil.rmtree(teacher.folder)
    with pytest.raises(InputError, match="does not hold the teacher that this run began with"):
        longer.plan()


def _teacher_after_training(job):
    trainer = trainer_for(job)
    for _ in range(2):
        trainer.train_step()
    return dict(trainer.stage.encoders["teacher"].named_parameters("model"))


def test_each_stage_holds_its_slice_of_the_teacher_and_it_never_changes(tmp_path, row_data, teacher_run):
    job = Job(tmp_path, row_data, f"{STUDENT} parallel.pp=2 teacher.path={teacher_run}")
    first, last = on_ranks(2, _teacher_after_training, job)
    assert first and last and not first.keys() & last.keys()
    assert all(parameter.grad is None for parameter in (first | last).values())
    saved = read_tensors(teacher_run)
    assert_close(first | last | {"lm_head.weight": saved["lm_head.weight"]}, saved, 0)


def test_an_unfit_teacher_is_refused(tmp_path, corpus, row_data, teacher_run):
    forward = Job(tmp_path / "forward", row_data)
    train(forward)
    student = Job(tmp_path / "student", row_data, STUDENT)
    with pytest.raises(InputError, match=r"teacher.path: .* was trained left to right"):
        student.but(f"teacher.path={forward.folder}").plan()

    # As large as the first, so that only its fingerprint tells.
    (tmp_path / "upper.txt").write_text(corpus.read_text().upper())
    train_tokenizer(find_units([str(tmp_path / "upper.txt")], ReadOptions(format="text")), 307, tmp_path / "tokenizer")
    Preparation([str(corpus)], str(tmp_path / "tokenizer"), 16, tmp_path / "data", workers=1).run()
    with pytest.raises(InputError, match=r"teacher.path: .* was trained with another tokenizer"):
        student.but(f"teacher.path={teacher_run} data.path={tmp_path / 'data'}").plan()
    with pytest.raises(InputError, match=r"teacher.data.path: .* another tokenizer"):
        student.but(f"teacher.data.path={tmp_path / 'data'}").plan()
    with pytest.raises(InputError, match="was made with another tokenizer than"):
        Job(tmp_path / "mix", None, f"data.mixture.a.path={row_data} data.mixture.b.path={tmp_path / 'data'}").plan()

    with pytest.raises(InputError, match=r"teacher.train.steps: an untrained teacher"):
        student.but("train.steps=0").plan()
    with pytest.raises(InputError, match=r"teacher.model.dimm: unknown key; did you mean dim"):
        student.but(f"teacher.path={teacher_run} teacher.model.dimm=8").plan()

    unfinished = Job(shutil.copytree(teacher_run, tmp_path / "unfinished"), None)
    roll_back(unfinished, 1)
    with pytest.raises(InputError, match="has not finished training"):
        student.but(f"teacher.path={unfinished.folder}").plan()


def test_a_teacher_can_have_its_own_data_and_steps(tmp_path, text_data, row_data):
    job = Job(tmp_path, row_data, f"{STUDENT} teacher.data.path={text_data} teacher.train.steps=3 teacher.model.dim=8")
    train(job)
    record = Checkpoint.latest(tmp_path / "teacher").record
    assert (record.step, record.run.model.dim, record.run.model.ffn_dim) == (3, 8, 12)
    assert Job(tmp_path / "teacher", None).metrics()[-1]["data/main/unique_tokens"] == 3 * 8 * 16
    assert job.tensors()["objectives.fsp_revlm.projection.weight"].shape == (8, 32)


def test_stored_states_give_the_online_losses_and_their_pass_resumes(tmp_path, text_data, teacher_run):
    data = shutil.copytree(text_data, tmp_path / "data")
    settings = (
        f"{STUDENT} teacher.path={teacher_run} data.unique_tokens=9600 train.steps=4 parallel.pp=2 validation.rows=9"
    )
    online = Job(tmp_path / "online", data, settings)
    stored = online.but("teacher.states=stored", tmp_path / "stored")
    printed = train(online, stored)
    assert "Stored teacher states take 312kB" in printed  # 609 rows x 16 tokens x 16 wide x 2 bytes
    for ours, theirs in zip(stored.without_speed(), online.without_speed(), strict=True):
        assert ours == pytest.approx(theirs, rel=2**-11)

    # As if killed with one shard of three written.
    (folder,) = (shard.parent for shard in data.glob("teacher-states/*/shard.00002.mds"))
    whole = {file.name: file.read_bytes() for file in folder.iterdir()}
    entry = json.loads(whole["index.json"])["shards"][1]
    (folder / "shard.00001.mds.json").write_text(json.dumps(entry))
    (folder / "shard.00002.mds").write_bytes(b"cut short")
    for name in ("index.json", "shard.00000.mds"):
        (folder / name).unlink()
    kept = (folder / "shard.00001.mds").stat().st_mtime_ns
    train(stored.but("", tmp_path / "resumed"))
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == whole
    assert (folder / "shard.00001.mds").stat().st_mtime_ns == kept


def test_states_of_another_teacher_or_other_data_or_too_large_are_refused(
    tmp_path, row_data, text_data, teacher_run, monkeypatch
):
    settings = f"{STUDENT} teacher.path={teacher_run} teacher.states=stored teacher.states_path={tmp_path / 'states'}"
    train(Job(tmp_path / "first", row_data, f"{settings} train.precision=bf16"))
    second = Job(tmp_path / "second", row_data, f"{settings} train.precision=bf16")
    assert not second.plan().done
    for change, cause in [
        (f"teacher.path={teacher_run}/checkpoints/step-00000001", "another teacher"),
        (f"data.path={text_data}", "other data"),
        ("teacher.layer=1", "another layer"),
    ]:
        with pytest.raises(InputError, match=f"holds states from {cause}"):
            second.but(change).plan()

    monkeypatch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(1000))
    with pytest.raises(InputError, match=r"teacher.states: they need 4.10kB and .* has 1.00kB free"):
        second.but(f"teacher.states_path={tmp_path / 'new'}").plan()
