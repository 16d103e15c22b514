"""Checkpoints: the layout is no part of the experiment, and an interruption changes nothing."""

import math
import shutil

import pytest
import torch
from harness import TESTS, Job, assert_close, checkpoints_for, on_ranks, roll_back, train, trainer_for
from hypothesis import given
from hypothesis import strategies as st

from data_pipeline.errors import InputError
from data_pipeline.writing import write_dataset
from megatron_ext.checkpoint.boxes import boxes_of
from megatron_ext.checkpoint.store import Checkpoint
from megatron_ext.parallel.layers import placements
from megatron_ext.runs.directory import RunDirectory

# 20 rows and batches of 8: step 5 ends an epoch, and step 6 is inside the third.
SETTINGS = (
    "objectives.nextlat.horizon=2 objectives.mtp_skip.tau=4 train.steps=12 train.clip=1 data.unique_tokens=320 "
    "optimizer.schedule=cosine optimizer.warmup_steps=3 optimizer.lr=0.01 validation.every=4 validation.rows=4"
)
STATE = ("weight", "exp_avg", "exp_avg_sq")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_resumed_run_is_bit_identical_and_at_other_layouts_close(tmp_path, text_data, precision):
    newer = "objectives.bst.pairs=2 objectives.top=on objectives.nitp=on objectives.soft_mtp.horizon=1"
    newer = f"{newer if precision == 'fp32' else ''} train.micro_batch=2"
    whole = Job(tmp_path / "whole", text_data, f"{SETTINGS} {newer} train.precision={precision} parallel.pp=2")
    train(whole)
    broken = whole.but("", shutil.copytree(whole.folder, tmp_path / "broken"))
    for step in (5, 6):
        roll_back(broken, step)
        train(broken)
    assert broken.without_speed() == whole.without_speed()
    assert [line["step"] for line in broken.metrics()] == list(range(1, 13))
    for kind in STATE:
        assert_close(broken.tensors(kind), whole.tensors(kind), 0)

    for step, layout in [(4, "parallel.pp=1 parallel.dp=2 parallel.tp=2"), (8, "parallel.pp=1 train.micro_batch=4")]:
        roll_back(broken, step)
        train(broken.but(layout))
    assert broken.losses() == pytest.approx(whole.losses(), rel=1e-5 if precision == "fp32" else 2**-7)
    assert Checkpoint.latest(broken.folder).record.updates == 12
    for kind in STATE if precision == "fp32" else ():
        assert_close(broken.tensors(kind), whole.tensors(kind), 1e-3)


def test_initial_weights_are_the_same_at_every_layout_and_no_two_shards_are_alike(tmp_path, row_data):
    one = Job(tmp_path / "one", row_data, "train.steps=0 model.ffn_dim=200 objectives.jtp=on")
    many = one.but("parallel.tp=2 parallel.pp=2", tmp_path / "many")
    train(one, one.but("seed=1", tmp_path / "other"))
    train(many)
    assert_close(many.tensors(), one.tensors(), 0)
    matrices = [
        each for job in (one, Job(tmp_path / "other", None)) for each in job.tensors().values() if each.ndim == 2
    ]
    values = torch.cat([matrix.flatten() for matrix in matrices])
    assert values.std() == pytest.approx(0.15, rel=0.01) and len(values.unique()) > 0.99 * len(values)


def _weights_after_20_steps_and_a_resume(job):
    trainer = trainer_for(job)
    for step in range(1, 21):
        trainer.train_step()
        if step == 10:
            (checkpoints := checkpoints_for(job)).end_step(trainer)
            checkpoints.on_end(trainer)
            trainer = trainer_for(job)
    trainer.engine.model.gather()
    return {(place.name, place.offset): place.parameter.detach().clone() for place in placements(trainer.stage)}


def test_copies_of_a_weight_stay_bit_equal(tmp_path, text_data):
    """With three replicas, a sum's order depends on where a gradient lies in its buffer."""
    for layout in ("parallel.pp=2", "parallel.tp=2"):
        settings = f"{layout} parallel.dp=3 train.global_batch=3 train.steps=20 model.layers=2 objectives.nextlat=on"
        ranks = on_ranks(6, _weights_after_20_steps_and_a_resume, Job(tmp_path / layout, text_data, settings))
        assert set(ranks[0]) & set(ranks[1])
        for weights in ranks:
            assert all(weight.equal(weights[key]) for key, weight in ranks[0].items() if key in weights)


def test_a_longer_run_keeps_the_finished_checkpoint_and_a_changed_one_is_refused(tmp_path, text_data, row_data):
    job = Job(tmp_path, text_data, "checkpoint.keep=1 train.steps=3")
    train(job, job.but("train.steps=6"))
    assert [folder.name[-1] for folder in RunDirectory(tmp_path).checkpoint_folders()] == ["3", "6"]
    job = job.but("train.steps=8")
    for change, message in [
        ("optimizer.lr=0.5 seed=3", "seed: 0 -> 3; optimizer.lr: 0.03 -> 0.5"),
        ("objectives.mtp=on", r"objectives: \[\] -> \['mtp'\]"),
        (f"data.path={row_data}", "data.path: other data"),
        ("train.steps=5", "train.steps: .* is at step 6"),
    ]:
        with pytest.raises(InputError, match=message):
            job.but(change).plan()
    assert not job.but(f"data.path={shutil.copytree(text_data, tmp_path / 'moved')}").plan().done


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_step_with_nothing_to_count_is_zero_and_a_nan_step_is_skipped(tmp_path, tokenizer, rows, row_data, precision):
    write_dataset(tmp_path / "data", tokenizer, [rows[4]] * 8)
    masked = Job(tmp_path / "masked", tmp_path / "data", f"train.precision={precision} train.clip=1 parallel.pp=2")
    poisoned = Job(tmp_path / "nan", row_data, masked.settings).but(
        f"train.steps=3 plugins={TESTS / 'faults.py'} objectives.fault.nan_at=[2]"
    )
    train(masked, poisoned)
    assert [(line["loss"], line["grad_norm"]) for line in masked.metrics()] == [(0, 0), (0, 0)]
    assert [line.get("skipped") for line in poisoned.metrics()] == [None, True, None]
    assert poisoned.metrics()[1]["grad_norm"] is None and math.isfinite(poisoned.losses()[2])
    for kind in STATE:
        assert_close(poisoned.tensors(kind, 2), poisoned.tensors(kind, 1), 0)
    assert Checkpoint.latest(poisoned.folder).record.updates == 2


@given(st.lists(st.integers(1, 4), max_size=3), st.data())
def test_boxes_cover_a_run_of_elements_exactly(shape, data):
    whole = torch.arange(math.prod(shape)).view(shape)
    start = data.draw(st.integers(0, whole.numel()))
    run = whole.flatten()[start : data.draw(st.integers(start, whole.numel()))]
    covered = []
    for offset, view in boxes_of(run, start, whole.shape, (10,) * len(shape)):
        assert view.equal(whole[tuple(slice(at - 10, at - 10 + n) for at, n in zip(offset, view.shape, strict=True))])
        covered += view.flatten().tolist()
    assert covered == run.tolist()
