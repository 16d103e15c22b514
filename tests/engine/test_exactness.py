"""Real runs against the naive reference: every loss term, every gradient, the norm and the update.

A run takes two steps. Adam's first moment, read from its checkpoints, gives the gradient that the second one applied.
"""

import functools
from unittest import mock

import pytest
import torch
from harness import TESTS, Job, assert_close, command, read_tensors, train
from reference import Document, Reference, documents_of, llama

from data_pipeline.errors import InputError
from data_pipeline.rows import expand
from data_pipeline.writing import write_dataset
from megatron_ext import with_objectives
from megatron_ext.config.model import LlamaConfig
from megatron_ext.eval.generation import Decoder
from megatron_ext.objectives import Batch, Context
from megatron_ext.objectives.bst import BeliefState
from megatron_ext.objectives.mtp_skip import MtpSkip
from megatron_ext.training.trainer import corpus_of

# The default warm-up would leave too little of an objective's gradient in the backbone for an error in it to show.
OBJECTIVES = {
    "nextlat": "horizon=3 hidden=51 lambda_h=2 lambda_kl=0.5 weight=0.7 backbone_weight=0.9 backbone_warmup=3",
    "fsp_revlm": "weight=1.3 backbone_weight=1 backbone_warmup=0",
    "fsp_bow": "tau=4 weight=0.6 backbone_weight=0.7 backbone_warmup=1",
    "mtp": "horizon=2 weight=0.5 backbone_weight=2 backbone_warmup=5",
    "ds_mtp": "horizon=3 weight=0.4 backbone_weight=0.5 backbone_warmup=0",
    "jtp": "horizon=3 weight=0.8 backbone_weight=1 backbone_warmup=3",
    "mtp_skip": "tau=5 weight=0.9 backbone_weight=1 backbone_warmup=0",
    "bst": "pairs=2 hidden=37 weight=1.2 backbone_weight=0.6 backbone_warmup=3",
    "soft_mtp": "horizon=2 weight=0.7 backbone_weight=0.8 backbone_warmup=0",
    "top": "window=5 weight=0.6 backbone_weight=0.9 backbone_warmup=0",
    "nitp": "hidden=21 weight=1.5 backbone_weight=0.7 backbone_warmup=0",
}
ALONE = {
    name: " ".join(f"objectives.{name}.{setting}" for setting in given.split()) for name, given in OBJECTIVES.items()
}
MAIN = f"{ALONE['nextlat']} {ALONE['fsp_revlm']}"
CASES = {
    "ntp": "",
    **ALONE,
    "main": MAIN,
    "main-clipped-tied": f"{MAIN} train.clip=0.3 model.tie_embeddings=true train.micro_batch=2",
    "main-bf16": f"{MAIN} train.precision=bf16",
    "all": " ".join(ALONE.values()) + " train.z_loss=0.05",
    "all-bf16-clipped-tied": " ".join(ALONE.values())
    + " train.precision=bf16 train.clip=0.3 model.tie_embeddings=true",
    "variants": "objectives.fsp_bow.tau=null objectives.fsp_bow.weighting=uniform objectives.nextlat.lambda_kl=0 "
    "objectives.fsp_bow.backbone_warmup=0 objectives.nextlat.backbone_warmup=0 objectives.fsp_revlm.backbone_weight=0 "
    "teacher.layer=1 objectives.top.backbone_warmup=0 objectives.nitp.layer=3 objectives.nitp.backbone_warmup=0",
    "pure-bst": "objectives.ntp.weight=0 objectives.bst.pairs=8 objectives.bst.min_gap=2",
    "plug-in": f"plugins='[{TESTS.parent}/examples/contrastive.py,{TESTS.parent}/examples/twin.py]' "
    "objectives.contrastive.temperature=0.3 objectives.contrastive.backbone_warmup=2 objectives.twin.backbone_warmup=1 "
    "objectives.ntp.weight=0.5",
}
OPTIONS = {
    "sequence": "parallel.sequence=true",
    "selective": "speed.recompute=selective",
    "layer": "speed.recompute=layer",
    "compiled": "speed.compile=true",
    "dualpipev": "parallel.schedule=dualpipev train.clip=0.3",
    "split": "parallel.split=[1,3]",
}
TOGETHER = " ".join(OPTIONS[name] for name in ("sequence", "selective", "compiled", "dualpipev"))
CASES |= {name: f"{MAIN} {option}" for name, option in OPTIONS.items()} | {
    "together": f"{CASES['all']} {TOGETHER} model.layers=5 parallel.split=[1,2,1,1]",
    "together-bf16-tied": f"{CASES['all-bf16-clipped-tied']} {TOGETHER} speed.recompute=layer speed.compile=false",
}
LEVELS = {
    "all-clipped-tied": f"{CASES['all']} train.clip=0.3 model.tie_embeddings=true",
    "main-bf16": CASES["main-bf16"],
    "main-recomputed": f"{MAIN} parallel.sequence=true speed.recompute=layer",
}
CASES |= {f"zero{n}-{name}": f"{case} parallel.zero={n}" for n in (1, 2, 3) for name, case in LEVELS.items()}
CASES |= {
    "zero3-compiled": f"{CASES['plug-in']} {OPTIONS['selective']} {OPTIONS['compiled']} parallel.zero=3",
    "chunks": f"{CASES['all']} speed.chunk_tokens=5 train.micro_batch=2",  # rows of 16 span several, unevenly
}
CASES |= {
    "muon": f"{CASES['all']} optimizer.name=muon train.clip=0.3",
    "zero3-muon": f"{CASES['main-clipped-tied']} train.micro_batch=1 optimizer.name=muon parallel.zero=3",
}
TABLES = {"model.embed_tokens.weight", "lm_head.weight", "objectives.top.unembedding.weight"}
AT_EACH_LEVEL = [
    *(f"zero{n}-all-clipped-tied" for n in (1, 2, 3)),
    "zero2-main-bf16",
    "zero3-main-recomputed",
    "zero3-muon",
]
EVERYWHERE = ["main", "main-clipped-tied"]
OTHERS = ["variants", "plug-in", "pure-bst", "main-bf16"]
DP3, CUBE = "parallel.dp=3 parallel.tp=2 train.global_batch=6", "parallel.dp=2 parallel.tp=2 parallel.pp=2"
LAYOUTS = {
    "1x1x1": ("", ["ntp", *EVERYWHERE, *ALONE, *OTHERS, "all", "dualpipev", "muon"]),
    "dp2": ("parallel.dp=2", EVERYWHERE),
    "tp2": ("parallel.tp=2", [*EVERYWHERE, "chunks"]),
    "dp3-tp2": (DP3, AT_EACH_LEVEL),
    "pp2": ("parallel.pp=2", ["ntp", *EVERYWHERE]),
    "pp3": ("parallel.pp=3 model.layers=7", EVERYWHERE),
    "tp2-pp2": ("parallel.tp=2 parallel.pp=2", OTHERS),
    "2x2x2": (CUBE, ["main-clipped-tied", "all", "muon", "together", "together-bf16-tied"]),
    # What the layouts above run together, one at a time. That is left to `make soak`.
    "dp3-tp2-apart": (DP3, [case for case in CASES if case.startswith("zero") and case not in AT_EACH_LEVEL]),
    "tp2-pp2-apart": ("parallel.tp=2 parallel.pp=2", list(ALONE)),
    "2x2x2-apart": (CUBE, ["main", "all-bf16-clipped-tied", *OPTIONS]),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, row_data, teacher_run, tokenizer, rows):
    write_dataset(six_rows := tmp_path_factory.mktemp("six-rows"), tokenizer, rows[:6], rows[:5])

    @functools.cache
    def jobs_at(layout):
        settings, cases = LAYOUTS[layout]
        common, data = f"{settings} teacher.path={teacher_run}", six_rows if "dp3" in layout else row_data
        jobs = {
            case: Job(tmp_path_factory.mktemp(f"{layout}-{case}"), data, f"{common} {CASES[case]}") for case in cases
        }
        try:
            train(*jobs.values())
        except AssertionError as crash:  # kept, so that each of the layout's tests fails without training again
            return crash
        return jobs

    def finished_jobs_at(layout):
        if isinstance(jobs := jobs_at(layout), AssertionError):
            raise jobs
        return jobs

    return finished_jobs_at


def reference_for(job, weights, teacher_run, step, rows, eos=None):
    recipe = job.recipe()
    shape = LlamaConfig(dim=2, layers=1, heads=1, vocab_size=2)
    skip = MtpSkip(MtpSkip.Config(**recipe.objectives.get("mtp_skip", {})), Context(shape, seed=recipe.seed))
    teacher = llama(teacher_run, read_tensors(teacher_run))
    layer, z_loss = recipe.teacher.layer, recipe.train.z_loss
    sample, folder = None, job.folder
    if (settings := recipe.objectives.get("bst")) and settings["pairs"] < 8:  # at 8, a row of 16 has room for all
        bst = BeliefState(BeliefState.Config(**settings), Context(shape, seed=recipe.seed))
        i, j, used = bst.pairs(Batch.unpack(torch.from_numpy(expand(rows)), step))
        sample = set(zip(used.nonzero()[:, 0].tolist(), i[used].tolist(), j[used].tolist(), strict=True))
    if not (folder / "hf").exists():  # the same shape as its neighbour's, which has an export
        folder = next(folder.parent.glob(f"{folder.name.partition('-pure')[0]}-variants*"))
    offset = skip.offset(step)
    return Reference(folder, weights, recipe.objectives, teacher, layer, offset, step, z_loss, sample, eos)


def second_gradients(job):
    gradients = {}
    for kind, decay in (("exp_avg", 0.9), ("momentum", 0.95)):
        before, after = job.tensors(kind, 1), job.tensors(kind, 2)
        gradients |= {name: (after[name].double() - decay * before[name].double()) / (1 - decay) for name in after}
    return gradients


def with_gamma_beside_its_norm(gradients):
    """JTP's one scalar has a gradient that can cancel to almost nothing, so the norm that follows it sets the scale."""
    joined, gamma, norm = dict(gradients), "objectives.jtp.gamma", "objectives.jtp.slot_norm.weight"
    if gamma in joined:
        joined[gamma] = torch.cat([joined[gamma], joined[norm]])
    return joined


def after_muon(weight, momentum, gradient):
    """One step of `torch.optim.Muon` in fp64, in place of the bf16 in which it orthogonalises."""
    weight = torch.nn.Parameter(weight.double())
    muon = torch.optim.Muon([weight], lr=0.03, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    weight.grad, muon.state[weight]["momentum_buffer"] = gradient, momentum.double()
    with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
        muon.step()
    return weight.detach()


def clipped(gradients, recipe):
    """An objective in its paper's form shares the backbone's norm. Any other has its own."""
    alone = [name for name, c in recipe.objectives.items() if (c["backbone_weight"], c["backbone_warmup"]) != (1, 0)]
    group = {name: next((each for each in alone if f"objectives.{each}." in name), "") for name in gradients}
    norms = {
        each: torch.cat([gradients[name].flatten() for name in gradients if group[name] == each]).norm().item()
        for each in ["", *alone]
    }
    assert norms[""] > 2 * recipe.train.clip
    return {name: each * min(1, recipe.train.clip / norms[group[name]]) for name, each in gradients.items()}


@pytest.mark.parametrize(
    ("layout", "case"),
    [
        pytest.param(layout, case, marks=[pytest.mark.soak] * layout.endswith("-apart"))
        for layout, (_, cases) in LAYOUTS.items()
        for case in cases
    ],
)
def test_a_step_matches_the_reference(trained, rows, teacher_run, layout, case):
    job = trained(layout)[case]
    recipe, line, weights = job.recipe(), job.metrics()[1], job.tensors(step=1)
    documents = documents_of(rows[: recipe.train.global_batch])
    exact = recipe.train.precision == "fp32"
    computed_with = weights if exact else {name: weight.bfloat16().float() for name, weight in weights.items()}
    figures, gradients = reference_for(job, computed_with, teacher_run, 2, rows).run(documents)

    logged = {key: value for key, value in line.items() if key.startswith("loss")}
    assert logged == pytest.approx(figures, rel=1e-5 if exact else 2**-7)
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
    assert line["grad_norm"] == pytest.approx(norm, rel=1e-5 if exact else 2**-6)
    if recipe.train.clip:
        gradients = clipped(gradients, recipe)
    applied, expected = map(with_gamma_beside_its_norm, (second_gradients(job), gradients))
    if not exact:
        # Each of some dozens of operations in a row rounds to 2^-9.
        for name, gradient in applied.items():
            assert (gradient - expected[name]).norm() < 2**-4 * expected[name].norm(), name
        return
    assert_close(applied, expected, 1e-5)

    first, second, updated = job.tensors("exp_avg", 1), job.tensors("exp_avg_sq", 1), {}
    momenta = job.tensors("momentum", 1)
    matrices = {name for name in weights if weights[name].ndim == 2} - TABLES
    assert momenta.keys() == (matrices if recipe.optimizer.name == "muon" else set())
    for name, gradient in gradients.items():
        if name in momenta:
            updated[name] = after_muon(weights[name], momenta[name], gradient)
            continue
        mean = (0.9 * first[name] + 0.1 * gradient) / (1 - 0.9**2)
        square = (0.95 * second[name] + 0.05 * gradient**2) / (1 - 0.95**2)
        decay = 0.1 * (gradient.ndim > 1)
        updated[name] = weights[name] * (1 - 0.03 * decay) - 0.03 * mean / (square.sqrt() + 1e-3)
    assert_close(job.tensors(step=2), updated, 1e-4 if momenta else 1e-5)


@pytest.mark.parametrize("layout", ["1x1x1", "2x2x2"])
def test_validation_and_its_diagnostics_match_the_reference(trained, rows, teacher_run, layout):
    job = trained(layout)["all"]
    line = job.metrics()[-1]
    reference = reference_for(job, job.tensors(), teacher_run, 0, rows)
    figures, _ = reference.run(documents_of(rows[:5]), corpus=documents_of(rows))

    deep = {label for label, depth in reference.means if depth > 1}
    figures |= {f"loss/{label}/{k}": mean.item() for (label, k), mean in reference.means.items() if label in deep}
    for (label, k), agreed in reference.agreements.items():
        if label != "ntp":
            figures[f"agreement/{label}/{k}"] = sum(agreed) / len(agreed)
    singular = torch.linalg.svdvals(torch.stack(reference.states))
    figures["effective_rank"] = torch.distributions.Categorical(singular).entropy().exp().item()
    figures["state_similarity"] = reference.similarity
    assert any(0 < value < 1 for key, value in figures.items() if key.startswith("agreement"))
    logged = {key.removeprefix("val/"): value for key, value in line.items() if key.startswith("val/")}
    assert logged == pytest.approx(figures, rel=1e-5)


@pytest.mark.parametrize("layout", ["1x1x1", "tp2-pp2"])
def test_bst_without_ntp_is_validated_and_decoded_with_a_lone_eos(trained, rows, teacher_run, tokenizer, layout):
    job = trained(layout)["pure-bst"]
    reference = reference_for(job, job.tensors(), teacher_run, 0, rows, tokenizer.eos)
    loss = reference.run(documents_of(rows[:5]))[0]["loss/ntp"]
    assert job.metrics()[-1]["val/loss/ntp"] == pytest.approx(loss, rel=1e-5)

    decoder, end = Decoder(job.folder), reference.backwards("bst.backward", [tokenizer.eos])[0]
    text, (completion,) = decoder.encode("the model"), decoder.generate("the model", max_new_tokens=6)
    for token in completion.tokens:
        final = reference.model.model(torch.tensor([text])).last_hidden_state[0, -1]
        assert token == (reference.W @ reference.belief(final, end)[0]).argmax()
        text.append(token)
    for words in ([], ["--out", job.folder / "out"]):
        with pytest.raises(InputError, match="does not learn to predict as a plain Llama"):
            command("export", job.folder, *words)
    with pytest.raises(InputError, match=r"evaluation\.tasks: they need an export"):
        job.but("evaluation.tasks=arc_easy").recipe()
    assert not (job.folder / "hf").exists() and job.plan().done


def test_the_reverse_model_is_ntp_on_reversed_documents_with_prompts_scored(teacher_run, rows):
    job = Job(teacher_run, None)
    backwards = [Document(each.row, each.x[::-1], 0) for each in documents_of(rows)]
    figures, gradients = Reference(teacher_run, job.tensors(step=1), {}).run(backwards)
    assert job.losses()[1] == pytest.approx(figures["loss"], rel=1e-5)
    assert_close(second_gradients(job), gradients, 1e-5)


def test_every_export_is_a_plain_llama_of_one_size(trained):
    from transformers import AutoModelForCausalLM

    sizes = set()
    for case in ["ntp", *ALONE, "all", "plug-in"]:
        folder = trained("1x1x1")[case].folder / "hf"
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert type(model).__name__ == "LlamaForCausalLM" and not any(report.values())
        assert (folder / "heads.safetensors").exists() == (case != "ntp")
        sizes.add(model.num_parameters())
    assert len(sizes) == 1


def test_weight_zero_leaves_the_run_as_ntp_alone(tmp_path, text_data, teacher_run):
    """On shuffled text, so that it also shows the same initial weights and the same data order."""
    plain = Job(tmp_path / "plain", text_data, "train.steps=3")
    silent = plain.but(" ".join(f"objectives.{name}.weight=0" for name in ALONE), tmp_path / "silent")
    train(plain, silent.but(f"teacher.path={teacher_run}"))
    assert silent.losses() == plain.losses()
    for kind in ("exp_avg", "weight"):
        backbone = {name: tensor for name, tensor in silent.tensors(kind).items() if not name.startswith("objectives.")}
        assert_close(backbone, plain.tensors(kind), 1e-6)


def test_a_schedule_scales_an_objective_from_step_to_step(tmp_path, text_data):
    job = Job(tmp_path, text_data, "train.steps=5 objectives.mtp.weight=2 objectives.mtp.schedule=[[2,1],[4,0.5]]")
    train(job)
    assert [line["weight/mtp"] for line in job.metrics()] == [2, 2, 1.5, 1, 1]
    for line in job.metrics():
        assert line["loss"] == pytest.approx(line["loss/ntp"] + line["weight/mtp"] * line["loss/mtp"])


def test_with_objectives_gives_the_trainers_losses_and_gradients(trained, rows, row_data, tmp_path):
    """On the packed rows of the run with every objective, less the one that needs a teacher."""
    from transformers import AutoModelForCausalLM

    job = trained("1x1x1")["all"].but("objectives.fsp_revlm=off teacher.path=null", tmp_path / "run")
    train(job)
    command("export", job.folder / "checkpoints/step-00000001", "--out", tmp_path / "hf")
    corpus, objectives = corpus_of(job.plan().student.mixture, 307), job.recipe().objectives
    model = with_objectives(
        AutoModelForCausalLM.from_pretrained(tmp_path / "hf"), corpus=corpus, z_loss=0.05, **objectives
    )
    model.train().objective_steps += 1
    batch = Batch.unpack(torch.from_numpy(expand(rows)))
    labels = batch.labels.roll(1, 1)
    loss = model(input_ids=batch.tokens, position_ids=batch.positions, labels=labels.masked_fill(labels < 0, -100)).loss
    loss.backward()
    logged = {key: value for key, value in job.metrics()[1].items() if key.startswith("loss")}
    assert {key: model.losses()[key] for key in logged} == pytest.approx(logged, rel=1e-5)
    gradients = {name: each.grad for name, each in model.named_parameters()}
    assert_close(*map(with_gamma_beside_its_norm, (gradients, second_gradients(job))), 1e-5)
