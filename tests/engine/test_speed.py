"""The paths that exist for speed, as far as a CPU can check them. test_exactness.py runs them in real jobs."""

import json
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from harness import TESTS, Job, command, train
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from data_pipeline.errors import InputError
from megatron_ext.config.layout import PipelineLayout
from megatron_ext.config.model import LlamaConfig, PerformanceConfig, TransformerConfig
from megatron_ext.engine.backends import resolve_backends
from megatron_ext.model.batch import Batch
from megatron_ext.model.documents import attention_costs, documents_from, documents_in
from megatron_ext.model.llama import RmsNorm
from megatron_ext.objectives.accumulator import LossAccumulator
from megatron_ext.objectives.registry import BUILT_IN
from megatron_ext.parallel.stages import FlopCounts, LayerSplit, Stack
from megatron_ext.parallel.tensor import TensorGroup
from megatron_ext.planning.bench.measure import peak_bytes
from megatron_ext.planning.bench.table import choose
from megatron_ext.planning.bench.workloads import Workload
from megatron_ext.planning.hardware import load_hardware
from megatron_ext.planning.job_spec import JobSpec
from megatron_ext.planning.tracing import Recorder

CPU = torch.device("cpu")
SMALL = Workload(
    LlamaConfig(dim=64, layers=4, heads=4, vocab_size=3001), {}, 2, 64, CPU, "fp32", PerformanceConfig(attention="sdpa")
)


@given(st.lists(st.integers(1, 3), min_size=1, max_size=40))
def test_attention_by_documents_equals_a_mask(lengths):
    positions = torch.cat([torch.arange(length) for length in lengths])
    inputs = [torch.randn(len(positions), heads, 4, dtype=torch.double, requires_grad=True) for heads in (4, 2, 2)]
    columns = torch.arange(len(positions))
    mask = ((columns - positions)[:, None] <= columns) & (columns <= columns[:, None])
    expected = F.scaled_dot_product_attention(
        *(each.transpose(0, 1) for each in inputs), mask, enable_gqa=True
    ).transpose(0, 1)
    ours, upstream = documents_from(positions[None] == 0, "sdpa", CPU)(*inputs, None), torch.randn_like(expected)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(
        torch.autograd.grad(ours, inputs, upstream), torch.autograd.grad(expected, inputs, upstream)
    )


def test_a_run_of_padding_is_one_sequence_and_pytorchs_kernel_takes_our_call():
    """The kernel runs only on CUDA. The meta device checks its arguments, in the installed version of torch."""
    positions = torch.tensor([[0, 1, 2, 0, 0, 0], [0, 0, 0, 0, 1, 0]])
    labels = torch.tensor([[5, 5, -1, -1, -1, -1], [-1, -1, 5, 5, -1, -1]])  # the second row's third token has its own
    batch = Batch(positions, positions, labels)
    documents = documents_in(batch, "varlen", CPU)
    assert (documents.offsets.tolist(), documents.longest) == ([0, 3, 6, 8, 9, 11, 12], 3)
    assert attention_costs(batch).tolist() == [6 + 6, 3 + 1 + 3 + 1]
    inputs = [torch.empty(12, heads, 16, device="meta", dtype=torch.bfloat16).requires_grad_() for heads in (4, 2, 2)]
    replace(documents, offsets=documents.offsets.to("meta"))(*inputs, None).sum().backward()
    assert [each.grad.shape[1] for each in inputs] == [4, 2, 2]


@pytest.mark.parametrize(
    ("installed", "major", "asked", "chosen"),
    [
        ([], 9, "auto", "varlen"),
        (["flash_attn"], 9, "auto", "flash2"),
        (["flash_attn_4"], 9, "auto", "flash4"),
        (["flash_attn_4"], 8, "auto", "varlen"),
        (["flash_attn", "flash_attn_3", "flash_attn_4"], 9, "flash", "flash3"),
        (["flash_attn", "flash_attn_3", "flash_attn_4"], 10, "auto", "flash4"),
        (["flash_attn", "flash_attn_3"], 9, "flash2", "flash2"),
        (["flash_attn_4"], 9, "flash2", None),
    ],
)
def test_flash_attentions_versions_are_told_apart(tmp_path, monkeypatch, installed, major, asked, chosen):
    for name in installed:
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA H100")
    arguments = (
        PerformanceConfig(attention=asked),
        torch.device("cuda"),
        torch.bfloat16,
        [TransformerConfig(dim=128, layers=1, heads=1)],
    )
    if chosen is None:
        with pytest.raises(InputError, match="flash2 is not installed"):
            resolve_backends(*arguments)
    else:
        assert resolve_backends(*arguments).attention == chosen


def test_our_norms_backward_pass_is_right():
    norm, hidden = RmsNorm(5, 1e-2).double(), torch.randn(2, 3, 5, dtype=torch.double, requires_grad=True)
    weight = torch.randn(5, dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradcheck(lambda w, x: torch.func.functional_call(norm, {"weight": w}, x), (weight, hidden))


@pytest.mark.parametrize("mode", ["interpret", "compile"])
def test_the_triton_kernels(mode, tmp_path, monkeypatch):
    """In a process of their own, since Triton reads its mode when it is imported."""
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", str(int(mode == "interpret")))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    subprocess.run([sys.executable, TESTS / "kernels/triton_kernels.py", mode], check=True)


def test_a_micro_batch_never_waits_for_the_device(tmp_path, row_data):
    """On the meta device, reading any tensor's value raises."""
    everything = " ".join(f"objectives.{kind.name}=on" for kind in BUILT_IN)
    spec = JobSpec.of(Job(tmp_path, row_data, f"{everything} train.precision=bf16").recipe())
    halves = [range(1), range(1, 4)]
    stage = spec.changed(parallel={"sequence": True}).build(
        PipelineLayout(1, 2), LayerSplit(halves, dict.fromkeys(spec.spec.encoders, halves)), TensorGroup(0, 2)
    )
    for unit in stage.units():
        unit.module.bfloat16()
    hidden, rows, *states = stage.received(2, torch.device("meta"))
    with Recorder(
        load_hardware("h100"), PerformanceConfig(), lambda _: range(2)
    ):  # which answers what a step reads at its start
        stage.begin_step([(rows,)], 1, LossAccumulator())
    stage((hidden.requires_grad_(), rows, *states), 1).backward()
    assert stage.encoders["teacher"].layers and hidden.grad is not None


@given(st.integers(1, 4), st.booleans(), st.integers(0, 30), st.integers(0, 20), st.integers(0, 30))
def test_a_split_drops_no_layer_and_no_move_of_a_layer_would_lighten_the_busiest_rank(
    ranks, v_shaped, spare, losses, teacher
):
    pipeline = PipelineLayout(0, ranks, v_shaped)
    cost = FlopCounts(pipeline.stages + spare, 3, losses, {"teacher": Stack(teacher, 1), "twin": Stack(spare, 2)})
    split = cost.split(pipeline)
    for ranges, layers in zip([split.student, *split.encoders.values()], [cost.layers, teacher, spare], strict=True):
        assert [number for each in ranges for number in each] == list(range(layers))
    loads = cost.by_rank(split, pipeline)
    assert all(split.student) and sum(loads) == cost.total
    assert max(loads) <= max(min(loads) + 3, losses + 3 * (1 + v_shaped))


def test_the_flop_convention_counts_the_products_that_are_done():
    def in_place(_, left, right, **__):
        return 2 * left[0] * left[1] * right[1]

    for names in ("ntp", "nextlat", "fsp_bow", "fsp_revlm", "ds_mtp", "jtp", "bst", "soft_mtp", "top", "nitp"):
        workload = replace(SMALL, chosen=choose(names, 2))
        work = workload.stage()
        with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: in_place}) as counter:
            work()
        products = sum(
            flops for operator, flops in counter.get_flop_counts()["Global"].items() if "mm" in str(operator)
        )
        passes = sum(each.layers * (3 if each.trained else 1) for each in workload.spec.encoders.values())
        attention = 2 * 64 * 64 * (3 * 4 + passes)
        assert products / 128 == pytest.approx(workload.cost.total - attention, rel=0.02), names


def test_recomputing_saves_memory():
    layers = replace(SMALL, model=SMALL.model.model_copy(update={"vocab_size": 2, "layers": 8}), seq_len=512)
    peaks = [
        peak_bytes(replace(layers, speed=PerformanceConfig(attention="sdpa", recompute=mode)).stage(), CPU)
        for mode in ("none", "selective", "layer")
    ]
    assert all(less < 0.85 * more for more, less in pairwise(peaks))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("speed.attention=flash", "pip install flash-attn|needs a GPU"),
        ("speed.optimizer=apex", "PyPI's `apex` is another project|needs a GPU"),
        ("speed.attention=varlen", "needs a GPU"),
        ("parallel.pp=2 parallel.zero=2", "level 2 does not run under a pipeline"),
        ("parallel.zero=4", "less than or equal to 3"),
        ("parallel.pp=2 parallel.split=[1,2]", "2 numbers, one for each stage, that add up to 4"),
        ("parallel.pp=3 parallel.schedule=dualpipev", "6 stages are more than model.layers; use 2"),
        ("parallel.pp=2 parallel.schedule=dualpipev train.micro_batch=4", "2 x pp micro-batches"),
    ],
)
def test_what_cannot_run_is_refused_with_advice(tmp_path, row_data, settings, message):
    with pytest.raises(InputError, match=message):
        command("train", *Job(tmp_path / "run", row_data, settings).arguments)


def test_a_run_says_what_it_chose_and_logs_utilisation_memory_and_a_trace(tmp_path, row_data):
    job = Job(tmp_path, row_data, "speed.peak_tflops=0.5 speed.profile_steps=[2] parallel.pp=2 parallel.split=[1,3]")
    assert "attention by sdpa, losses by torch, AdamW by torch; layers by stage [1, 3]" in train(job)
    line, flops = job.metrics()[1], 6 * (4 * (32 * (2 * 32 + 2 * 16 + 3 * 45) + 32 * 16) + 307 * 32)
    assert line["speed/mfu"] == pytest.approx(line["tokens_per_second"] * flops / (2 * 0.5e12))
    assert 0.05 < line["speed/peak_memory_gb"] < 5
    events = json.loads((tmp_path / "profile/step-2-rank-1.json").read_text())["traceEvents"]
    assert any(event["name"] == "aten::mm" for event in events)


def test_bench_times_the_loss_and_a_stage_without_the_trainers_libraries():
    blocked = "deepspeed", "streaming", "transformers", "datasets", "tokenizers", "safetensors", "yaml", "wandb"
    script = f"import sys; sys.modules.update(dict.fromkeys({blocked}))\n"
    script += "from megatron_ext.cli.main import main; sys.exit(main())"
    arguments = ["bench", "loss", "stage", "--layers=1", "--vocab-size=99", "--seq-len=16", "--rows=1", "--repeats=1"]
    lines = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).splitlines()[2:]
    assert len(lines) == 2 * (1 + len(BUILT_IN)) and all(float(line.split()[5]) > 0 for line in lines)
