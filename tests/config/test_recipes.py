import math
import resource

import psutil
import pytest
from harness import on_ranks

from data_pipeline.errors import InputError
from megatron_ext.config.merging import shipped
from megatron_ext.config.recipe import Optimizer
from megatron_ext.jobs.job import check_before_data
from megatron_ext.jobs.recipes import load_base, load_recipe
from megatron_ext.jobs.teacher import teacher_recipe
from megatron_ext.launch.world import fit_to_world, given_rank
from megatron_ext.objectives.registry import chosen_objectives
from megatron_ext.training.schedule import learning_rate


@pytest.mark.parametrize("name", shipped())
def test_every_shipped_recipe_loads(name):
    assert load_base(name).run_dir.endswith(f"runs/{name}")


def test_layers_and_types(tmp_path):
    (tmp_path / "base.yaml").write_text(
        "extends: tiny\noptimizer: {lr: 3e-4}\nobjectives:\n  nextlat:\n  mtp: {horizon: 2}\n"
    )
    saved_on_windows = "\ufeffextends: base.yaml\r\ntrain:\r\n  tokens: 1e12\r\nmodel:\r\n".encode()
    (tmp_path / "mine.yaml").write_bytes(saved_on_windows)
    recipe = load_recipe(str(tmp_path / "mine.yaml"), ["objectives.mtp=off", "run_dir=2024-01-02", "data.path=no"])
    assert recipe.optimizer.lr == 3e-4 and recipe.optimizer.warmup_steps == 2 and recipe.model.layers == 4
    assert (recipe.train.tokens, recipe.train.steps) == (10**12, None)
    assert list(recipe.objectives) == ["nextlat"] and recipe.objectives["nextlat"]["horizon"] == 1
    assert recipe.run_dir.endswith("/2024-01-02") and recipe.data.path.endswith("/no") and recipe.data.prepare is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.layer=2", "model.layer: unknown key; did you mean layers"),
        ("trian.steps=2", "trian: unknown key; did you mean train"),
        ("train.steps=many", "train.steps: it should be a valid integer, not 'many'"),
        ("train.steps=1.5", "train.steps: it should be a valid integer"),
        ("train.steps=true", "train.steps: it should be a valid integer"),
        ("optimizer.lr=nan", "optimizer.lr: it should be a finite number"),
        ("train.precision=fp16", "train.precision: it should be 'bf16', 'fp8' or 'fp32'"),
        ("train=3", "train: it is a section"),
        ("train.steps", "train.steps: an override looks like"),
        ("train.steps=3 train.epochs=1", "train.steps: set exactly one"),
        ("objectives.nextlat.horizon=0", "objectives.nextlat.horizon: it should be greater than or equal to 1"),
        ("objectives.nexlat.weight=1", "objectives.nexlat: unknown objective; did you mean nextlat"),
        ("objectives.mtp.tau=3", "objectives.mtp.tau: unknown key; choose from weight, schedule, .*, horizon"),
        ("objectives.mtp.schedule=[[5,1],[2,0]]", "objectives.mtp.schedule: its steps must rise"),
        ("parallel.tp=3", r"parallel.tp: 3 does not divide model.heads \(4\); use one of 1, 2"),
        ("parallel.tp=4", "parallel.tp: 4 does not divide model.kv_heads"),
        ("parallel.pp=5", "parallel.pp: 5 stages are more than model.layers; use 4 or fewer"),
        ("parallel.dp=3", "train.global_batch: 8 is not a multiple .* use 9"),
        ("model.dim=66", "model.dim: 66 is not a multiple of model.heads"),
        ("model.frozen=true", "model.frozen: .* set model.init_from"),
        ("data.testbed.name=a6", "data.testbed: its name must be one of path_star, a5"),
        ("data.testbed.name=path_star data.testbed.armz=3", "data.testbed.armz: unknown key; did you mean arms"),
        ("data.testbed.name=path_star data.testbed.arms=1", "data.testbed.arms: it should be greater"),
        ("data.testbed.name=path_star data.testbed.labels=3", "data.testbed: its 9 nodes need as many labels"),
        ("plugins=missing.py", "plugins: .*missing.py is not a Python file"),
        ("objectives.fsp_revlm=on teacher.model.dims=8", "teacher.model.dims: unknown key; did you mean dim"),
        ("objectives.fsp_revlm=on teacher.layer=5", "teacher.layer: the teacher has 4 layers"),
        ("objectives.fsp_revlm=on teacher.model.kv_heads=1 parallel.tp=2", "teacher.parallel.tp: 2 does not divide"),
    ],
)
def test_a_bad_recipe_is_refused_in_one_line_that_starts_with_the_key(overrides, message):
    with pytest.raises(InputError, match=f"^{message}") as refusal:
        check_before_data(load_recipe("tiny", overrides.split()))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: tiny\nseed: 1\nseed: 2", "line 3: not valid YAML: seed is given twice"),
        ("extends: tiny\ntrain: {null: 1}", "line 2: not valid YAML: a key must be a name"),
        ("extends: mine.yaml", "extending itself"),
        ("extends: tinny", "did you mean tiny"),
        ("model:\n\tdim: 3", "line 2: not valid YAML"),
        ("", "a recipe holds keys and values"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(str(tmp_path / "mine.yaml"))


def test_the_teacher_is_the_student_reversed_but_for_its_own_keys():
    overrides = "parallel.pp=4 train.micro_batch=8 teacher.model.layers=2 teacher.model.dim=32 teacher.train.epochs=2"
    student = fit_to_world(load_recipe("quickstart", overrides.split()), None, 0)
    teacher = teacher_recipe(student)
    assert (teacher.model.dim, teacher.model.heads, teacher.train.steps, teacher.train.epochs) == (32, 4, None, 2)
    assert (teacher.parallel.dp, teacher.parallel.pp) == (2, 2)
    assert teacher.data.reverse and not teacher.objectives and teacher.optimizer == student.optimizer


def test_data_parallelism_takes_up_the_ranks_or_the_gpus():
    recipe = load_recipe("tiny", ["parallel.pp=2"])
    layouts = [fit_to_world(recipe, ranks, gpus).parallel for ranks, gpus in [(None, 0), (4, 0), (None, 8), (16, 8)]]
    assert [(each.dp, each.device) for each in layouts] == [(1, "cpu"), (2, "cpu"), (4, "cuda"), (8, "cuda")]
    with pytest.raises(InputError, match="needs 2 ranks, but 3 were started"):
        fit_to_world(recipe, 3, 0)
    with pytest.raises(InputError, match="needs 2 GPUs, but 1 are visible"):
        fit_to_world(recipe, None, 1)


def test_a_batch_script_without_srun_is_not_a_rank():
    assert given_rank({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "1"}) is None


def test_an_installed_package_offers_an_objective_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "their_package.py").write_text("from megatron_ext.objectives.mtp import Mtp\nclass Theirs(Mtp): pass\n")
    (tmp_path / "theirs-1.dist-info").mkdir()
    (tmp_path / "theirs-1.dist-info" / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    entries = "[foresight.objectives]\ntheirs = their_package:Theirs\nbroken = absent:Nothing\n"
    (tmp_path / "theirs-1.dist-info" / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    kind, config = chosen_objectives(load_recipe("tiny", ["objectives.theirs.horizon=3"]).objectives)["theirs"]
    assert (kind.__name__, config.horizon) == ("Theirs", 3)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("wsd", [0.5, 1, 1, 1, 0.6, 0.2]),
        ("cosine", [0.5, 1, 0.6 + 0.4 * math.sqrt(0.5), 0.6, 0.6 - 0.4 * math.sqrt(0.5), 0.2]),
    ],
)
def test_learning_rates(schedule, expected):
    config = Optimizer(lr=1, schedule=schedule, warmup_steps=2, final_ratio=0.2, decay_fraction=1 / 3)
    assert [learning_rate(config, step, 6) for step in range(1, 7)] == pytest.approx(expected)


def test_switching_an_objective_on_keeps_its_settings():
    assert load_recipe("1.3b-nextlat", ["objectives.nextlat=on"]).objectives["nextlat"]["horizon"] == 2
    assert not load_recipe("1.3b-nextlat", ["objectives.nextlat=False"]).objectives


def test_input_past_a_limit_is_refused_in_little_memory_and_time(tmp_path):
    aliases = "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))
    texts = {"aliases": f"a0: &a0 x\n{aliases}", "cycle": "a: &a [*a]", "deep": "[" * 9999, "long": "#" * 5_000_000}
    texts |= {f"chain{n}": f"extends: chain{n + 1}.yaml" for n in range(2000)}
    for name, text in texts.items():
        (tmp_path / f"{name}.yaml").write_text(text)
    cases = [(f"{tmp_path}/{name}.yaml", []) for name in list(texts)[:5]]
    keys = "model.dim", "model.layers", "model.ffn_dim", "parallel.dp", "train.global_batch", "objectives.mtp.horizon"
    cases += [("tiny", [f"{key}=1e9"]) for key in keys]
    on_ranks(1, _refuse_under_a_cap, cases)


def _refuse_under_a_cap(cases):
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (200 << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
    for case in cases:
        with pytest.raises(InputError, match=r"over the limit|less than or equal to"):
            load_recipe(*case)
