"""Sharded data parallelism, dealing and fp8, where test_exactness.py's comparison with the reference cannot see."""

import gc
import weakref

import numpy as np
import pytest
import torch
from harness import Job, assert_close, on_ranks, train, trainer_for
from hypothesis import given
from hypothesis import strategies as st
from test_exactness import MAIN, second_gradients

from data_pipeline.writing import write_dataset
from megatron_ext.model.batch import Batch
from megatron_ext.model.documents import attention_costs
from megatron_ext.parallel.dealing import deal


def test_a_run_saved_at_one_layout_resumes_at_another(tmp_path, text_data, teacher_run):
    """With Muon, which leaves some of the parameters to AdamW."""
    settings = f"{MAIN} teacher.path={teacher_run} parallel.dp=2 train.steps=4 train.clip=1 validation.every=1"
    whole = Job(tmp_path / "whole", text_data, f"{settings} validation.rows=4 optimizer.name=muon")
    broken = whole.but("", tmp_path / "broken")
    layouts = ["parallel.zero=3", "parallel.zero=2", "parallel.dp=1 parallel.tp=2", "parallel.zero=1"]
    train(whole, *(broken.but(f"{layout} train.steps={steps}") for steps, layout in enumerate(layouts, 1)))
    for ours, theirs in zip(broken.without_speed(), whole.without_speed(), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)
    for kind in ("weight", "exp_avg", "exp_avg_sq", "momentum"):
        assert_close(broken.tensors(kind), whole.tensors(kind), 1e-4)


def test_bf16_gradients_accumulate_in_fp32(tmp_path, tokenizer, rows):
    """48 equal rows have one row's gradient. Summed in bf16, whose mantissa has 8 bits, they would be a percent off."""
    write_dataset(tmp_path / "data", tokenizer, [rows[7]] * 96)
    base = Job(tmp_path, tmp_path / "data", "train.precision=bf16 model.layers=2 train.steps=1 parallel.dp=2")
    # 96 is 3 times a power of two, so that both runs round alike until they sum.
    jobs = [base.but(f"train.global_batch=96 parallel.zero={level}", tmp_path / str(level)) for level in (1, 2, 3)]
    jobs.append(base.but("train.global_batch=96 parallel.dp=1 parallel.pp=2", tmp_path / "pipeline"))
    train(few := base.but("train.global_batch=6", tmp_path / "few"), *jobs)
    for job in jobs:
        assert_close(job.tensors("exp_avg"), few.tensors("exp_avg"), 1e-5)


def _what_is_held(jobs):
    """For each job, the most elements of the layers' whole weights and gradients that are there as a layer starts."""
    held = []
    for job in jobs:
        trainer, seen = trainer_for(job), []
        buckets = [each for each in trainer.engine.model.buckets if "mlp.up_proj" in str([p.name for p in each.places])]

        def look(*_, buckets=buckets, seen=seen):
            weights = sum(bucket.weights.untyped_storage().nbytes() > 0 for bucket in buckets)
            seen.append((weights, sum(bucket.has_gradients for bucket in buckets)))

        for layer in trainer.stage.model.layers.values():
            layer.register_forward_pre_hook(look)
        trainer.train_step()
        held.append(np.max(seen, axis=0).tolist())
        trainer.close()
        memory = weakref.ref(buckets[0].weights.untyped_storage())
        del trainer, buckets, layer, look
        gc.collect()
        assert memory() is None, "the teacher's phase would still be in memory during the student's"
    return held


def test_each_level_holds_less_and_a_closed_run_nothing(tmp_path, row_data):
    jobs = [Job(tmp_path, row_data, f"parallel.dp=2 parallel.zero={level}") for level in (1, 2, 3)]
    assert on_ranks(2, _what_is_held, jobs)[0] == [[4, 4], [4, 0], [2, 0]]


@given(st.integers(1, 6), st.integers(1, 6), st.data())
def test_dealing_keeps_the_rows_and_evens_the_work(replicas, each, data):
    costs = np.array(
        data.draw(st.lists(st.integers(1, 100), min_size=replicas * each, max_size=replicas * each)), float
    )
    hands = deal(costs, replicas)
    assert hands.shape == (replicas, each) and sorted(hands.flatten()) == list(range(len(costs)))
    assert np.ptp(costs[hands].sum(1)) <= np.ptp(costs)
    assert (costs[hands].min(0)[:-1] >= costs[hands].max(0)[1:]).all()


def _rows_and_graphs(job):
    from torch._dynamo.utils import counters

    trainer = trainer_for(job.but("parallel.dp=2"))
    read, dealt = trainer.batches.loader.train(1).ints, torch.cat([rows for (rows,) in trainer.batches.train(1)])
    trainer = trainer_for(job.but("parallel.tp=2 parallel.sequence=true speed.compile=true"))
    trainer.compile_validation()
    for_validation = counters["stats"]["unique_graphs"]
    trainer.train_step()
    after_a_step = counters["stats"]["unique_graphs"]
    trainer.validate()
    trainer.train_step()
    graphs = for_validation, after_a_step, counters["stats"]["unique_graphs"]
    return torch.from_numpy(read), dealt, graphs


def test_rows_are_dealt_by_cost_and_a_tensor_parallel_layer_is_two_graphs_compiled_at_the_start(tmp_path, row_data):
    read, dealt, graphs = zip(*on_ranks(2, _rows_and_graphs, Job(tmp_path, row_data)), strict=True)
    assert sorted(torch.cat(read).tolist()) == sorted(torch.cat(dealt).tolist())
    before, after = ([int(attention_costs(Batch.unpack(rows)).sum()) for rows in each] for each in (read, dealt))
    assert max(after) < max(before)
    assert graphs[0] == (2, 4, 4)


def test_fp8_rounds_the_layers_matmuls_and_nothing_else(tmp_path, row_data, teacher_run):
    """In emulation. With no learning, both runs have the same weights at every step."""
    plain = Job(tmp_path / "bf16", row_data, f"{MAIN} teacher.path={teacher_run} train.precision=bf16 optimizer.lr=0")
    plain = plain.but("parallel.tp=2 parallel.sequence=true model.init_std=0.05")
    rounded = plain.but("train.precision=fp8", tmp_path / "fp8")
    sharded = rounded.but("parallel.tp=1 parallel.dp=2 parallel.zero=3 speed.compile=true", tmp_path / "sharded")
    train(plain, rounded, sharded)
    assert rounded.metrics()[-1]["val/loss"] == plain.metrics()[-1]["val/loss"]
    exact = second_gradients(plain)
    for job in (rounded, sharded):
        assert job.losses() == pytest.approx(plain.losses(), rel=5e-3) and job.losses() != plain.losses()
        errors = {
            name: (each - exact[name]).norm() / exact[name].norm() for name, each in second_gradients(job).items()
        }
        # The gradients' format, e5m2, rounds to one part in 8.
        assert all(0.02 < error < 0.3 for name, error in errors.items() if name.endswith("_proj.weight")), errors
        assert errors["lm_head.weight"] < 0.1
