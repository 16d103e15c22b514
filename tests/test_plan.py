"""`foresight plan`, and the recipes that ship."""

import pytest
import torch
from harness import Job, command, on_ranks, trainer_for

from data_pipeline.errors import InputError
from data_pipeline.prepare import Preparation
from megatron_ext.bench.measure import peak_bytes
from megatron_ext.config.layers import shipped
from megatron_ext.config.loading import load_recipe
from megatron_ext.planning.blueprint import Blueprint
from megatron_ext.planning.layouts import busy_share
from megatron_ext.planning.memory import MemoryModel


@pytest.mark.parametrize("name", shipped())
def test_every_shipped_recipe_plans_and_fits_with_no_data(name, tmp_path, monkeypatch, request):
    if "smollm" in name:
        request.getfixturevalue("smollm")
    monkeypatch.chdir(tmp_path)
    printed = command("plan", name, "--layouts", 0)
    assert "fits 80 GB" in printed and "NOT" not in printed and not list(tmp_path.iterdir())
    assert ("8,030,261,248 in the backbone" in printed) == name.startswith("8b")


@pytest.mark.parametrize("name", [name for name in shipped() if name.startswith("8b") and "study" not in name])
def test_the_busiest_rank_of_an_8b_recipe_is_within_a_tenth_of_the_mean(name):
    blueprint = Blueprint.of(load_recipe(name))
    for pp in (2, 4):
        assert busy_share(blueprint, blueprint.recipe.parallel.model_copy(update={"pp": pp}))[0] < 1.1


def test_a_listed_layout_is_one_that_fits_and_time_follows_the_flops():
    printed = command("plan", "8b-ntp", "--gpus", 8, "--gpu-gb", 40, "--utilisation", 50)
    keys = [word for word in printed.split("useful time")[-1].splitlines()[2].split() if "=" in word]
    assert "does NOT fit" in printed and "fits 40 GB" in command(
        "plan", "8b-ntp", *keys, "--gpu-gb", 40, "--layouts", 0
    )
    matrices = 8_030_261_248 - 128_256 * 4096 - 65 * 4096
    hours = (6 * matrices + 6 * 32 * 4096 * 8192) * 238_418 * 512 * 8192 / (989e12 / 2) / 3600
    assert f"In all: {hours:,.0f} GPU-hours" in printed
    with pytest.raises(InputError, match="give --vocab-size and --seq-len"):
        command("plan", "tiny", "data.path=nowhere")


def _peak_of_a_run(job):
    def two_steps():
        trainer = trainer_for(job)
        for step in (1, 2):
            trainer.step(step)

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
    tmp_path, corpus, tokenizer_dir, teacher_run, seq_len, settings
):
    Preparation([str(corpus)], str(tokenizer_dir), seq_len, tmp_path / "data", workers=1).run()
    job = Job(tmp_path / "run", tmp_path / "data", f"{settings} teacher.path={teacher_run}")
    layout = job.recipe().parallel
    estimates = [rank.total for rank in MemoryModel(Blueprint.of(job.recipe())).by_rank(layout)]
    measured = on_ranks(2, _peak_of_a_run, job)[:: layout.tp]
    print(estimates, measured)
    assert estimates == pytest.approx(measured, rel=0.15)
