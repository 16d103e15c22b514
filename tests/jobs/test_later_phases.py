"""Branches that change the data or the objectives, runs that start from ours, and the shipped chain."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from harness import Job, assert_close, command, foresight, on_ranks, roll_back, train, train_here, words
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from data_pipeline.errors import InputError
from data_pipeline.prepare.preparation import Preparation
from megatron_ext.config.merging import shipped
from megatron_ext.eval.generation import Decoder
from megatron_ext.eval.generation.benchmark import held_out_prompts
from megatron_ext.eval.report.runs import find_records
from megatron_ext.runs.directory import RunDirectory

PHASES = ("pretrain", "anneal", "lengthen", "chat")


@pytest.fixture(scope="module")
def parent(tmp_path_factory, text_data):
    settings = "model.layers=2 train.micro_batch=2 train.steps=4 objectives.nextlat=on objectives.mtp=on"
    train(job := Job(tmp_path_factory.mktemp("parent") / "run", text_data, settings))
    return job


def branch(parent, folder, settings=""):
    return parent.but(f"branch_from={parent.folder}/checkpoints/step-00000002 {settings}", folder)


def rows_read(job, steps):
    lines = [
        json.loads(line) for step in steps for line in command("data", "show", job.folder, "--step", step).splitlines()
    ]
    return [(line["source"], line["row"]) for line in lines]


def test_a_branch_goes_on_as_its_parent_but_for_what_it_changes(
    tmp_path, parent, text_data, row_data, corpus, tokenizer_dir
):
    Preparation([str(corpus)], str(tokenizer_dir), 32, tmp_path / "long", workers=1).run()
    same = branch(parent, tmp_path / "same")
    mixture = f"data.path=null data.mixture.old.path={text_data} data.mixture.new.path={row_data} train.global_batch=6"
    mixed = branch(parent, tmp_path / "mixed", f"{mixture} train.steps=null train.tokens={2 * 128 + 3 * 96}")
    longer = Job(tmp_path / "longer", tmp_path / "long", f"{parent.settings} branch_from={mixed.folder} train.steps=7")
    printed = train(same, mixed, longer.but("model.rope_theta=900"))
    assert same.without_speed() == parent.without_speed()
    for kind in ("weight", "exp_avg", "exp_avg_sq"):
        assert_close(same.tensors(kind), parent.tensors(kind), 0)

    assert "keeps its place in old; reads from the start new" in printed
    old = [row for _, row in rows_read(parent, [1, 2])] + [
        row for name, row in rows_read(mixed, [3, 4, 5]) if name == "old"
    ]
    assert len(set(old)) == len(old) == 16 + 9
    assert [line["tokens"] for line in longer.metrics()] == [128, 256, 352, 448, 544, 800, 1056]
    assert mixed.metrics()[-1]["data/old/tokens"] == 25 * 16 and find_records([longer.folder])[0].hours
    config = json.loads((longer.folder / "hf/config.json").read_text())
    assert (config["rope_theta"], config["max_position_embeddings"]) == (900, 32)

    whole = mixed.tensors()
    roll_back(mixed, 3)
    train(mixed)
    assert_close(mixed.tensors(), whole, 0)
    with pytest.raises(InputError, match="would get another share"):
        branch(parent, tmp_path / "other", "data.unique_tokens=320").plan()


def test_a_branch_adds_and_drops_objectives(tmp_path, parent):
    """Beside heads that only ride along, the backbone must stay that of the branch without them."""
    dropped = branch(parent, tmp_path / "dropped", "objectives.mtp=off")
    riders = "objectives.bst.backbone_weight=0 objectives.fsp_revlm.backbone_weight=0 teacher.train.steps=1"
    added = dropped.but(f"{riders} parallel.pp=2", tmp_path / "added")
    warming = dropped.but("objectives.jtp.backbone_weight=1 objectives.jtp.backbone_warmup=2", tmp_path / "warming")
    halved = dropped.but("objectives.jtp.backbone_weight=0.5 objectives.jtp.backbone_warmup=0", tmp_path / "halved")
    train(dropped, warming, halved)
    assert "keeps the heads of nextlat; starts afresh bst, fsp_revlm; drops mtp" in train(added)
    assert not [name for name in load_file(dropped.folder / "hf/heads.safetensors") if "mtp" in name]
    for kind in ("weight", "exp_avg"):
        kept = dropped.tensors(kind)
        assert_close({name: added.tensors(kind)[name] for name in kept}, kept, 1e-4)
    assert_close(warming.tensors(step=3), halved.tensors(step=3), 0)  # its warm-up counts from the branch

    # A new head's first update is Adam's first, whatever the run's step.
    name = "objectives.jtp.norm.weight"
    gradient = halved.tensors("exp_avg", 3)[name] / 0.1
    torch.testing.assert_close(halved.tensors(step=3)[name], 1 - 0.03 * gradient / (gradient.abs() + 1e-3))


def test_init_from_keeps_the_heads_that_are_on_and_takes_another_rope(tmp_path, parent, text_data):
    scaling = "{factor: 8, low_freq_factor: 1, high_freq_factor: 4, original_max_position_embeddings: 8}"
    settings = (
        f"train.steps=0 objectives.nextlat=on objectives.top=on model.rope_theta=900 'model.rope_scaling={scaling}'"
    )
    sources = [parent.folder, parent.folder / "checkpoints/step-00000004", parent.folder / "hf"]
    jobs = [Job(tmp_path / str(n), text_data, f"{settings} model.init_from={each}") for n, each in enumerate(sources)]
    resized = jobs[0].but("objectives.nextlat.hidden=8 objectives.mtp.horizon=2", tmp_path / "resized")
    printed = train(*(job.but("parallel.pp=2") for job in (*jobs, resized)))
    assert printed.count("nextlat keeps its head; top starts afresh; the head of mtp is dropped") == 3
    assert "mtp keeps its head, and what is new in it starts afresh; nextlat starts afresh, since its sizes" in printed
    kept = {name: each for name, each in parent.tensors().items() if "objectives.mtp." not in name}
    for job in jobs:
        assert_close({name: each for name, each in job.tensors().items() if "objectives.top." not in name}, kept, 0)
        assert not any(each.any() for each in job.tensors("exp_avg").values())
    theirs, ours = AutoModelForCausalLM.from_pretrained(jobs[0].folder / "hf"), Decoder(jobs[0].folder)
    assert (theirs.config.rope_theta, theirs.config.rope_scaling["factor"]) == (900, 8)
    (completion,), prompt = ours.generate("the model", max_new_tokens=8), ours.encode("the model")
    assert theirs.generate(torch.tensor([prompt]), max_new_tokens=8)[0].tolist() == prompt + completion.tokens


def test_a_run_outlives_the_run_that_it_started_from(tmp_path, parent, text_data, teacher_run):
    source = shutil.copytree(parent.folder, tmp_path / "source")
    train(
        job := Job(tmp_path / "run", text_data, f"model.init_from={source} objectives.nextlat=on train.micro_batch=8")
    )
    shutil.rmtree(source)
    assert "resuming after step 2" in train(job.but("train.steps=3"))
    for other, message in ((source, "there is no such folder"), (teacher_run, "reads in the other direction")):
        with pytest.raises(InputError, match=message):
            job.but(f"model.init_from={other}", tmp_path / "new").plan()


def _train_in(folder, jobs):
    with contextlib.chdir(folder):
        return train_here(jobs)


def greedy_matches_transformers(run, prompt):
    tokenizer, model = AutoTokenizer.from_pretrained(run / "hf"), AutoModelForCausalLM.from_pretrained(run / "hf")
    ids = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(ids, max_new_tokens=40)[0, ids.shape[1] :].tolist()
    ours = [Decoder(each).generate(prompt, chat=True, max_new_tokens=40, draft=3)[0] for each in (run, run / "hf")]
    printed = command("generate", run, "--chat", "--prompt", prompt, "--max-new-tokens", 40, "--draft", "none")
    return [each.tokens for each in ours] == [tokens] * 2 and printed == ours[0].text


def test_the_chain_ends_in_a_chat_model_that_drafts(tmp_path, corpus):
    """The shipped recipes, on a little text and for two steps each."""
    chats = tmp_path / "chats.jsonl"
    chats.write_text("".join(json.dumps({"prompt": each, "completion": each[::-1]}) + "\n" for each in words(40)))
    text, chat = (f"prepare.sources=[{each}] " for each in (corpus, chats))
    data = [
        f"data.{text} data.prepare.vocab_size=307",
        f"data.mixture.functions.{chat}",
        f"data.{text}",
        f"data.{chat}",
    ]
    jobs = [
        Job(
            Path(f"runs/chain-{phase}"),
            None,
            f"{keys} train.steps={2 * number} model.dim=16",
            shipped()[f"chain-{phase}"],
        )
        for number, (phase, keys) in enumerate(zip(PHASES, data, strict=True), 1)
    ]
    jobs.append(jobs[2].but("branch_from=runs/chain-chat train.steps=9", Path("runs/on-text-again")))
    assert on_ranks(1, _train_in, tmp_path, jobs)[0].count("keeps the heads of nextlat") == 4
    assert AutoTokenizer.from_pretrained(tmp_path / "runs/on-text-again/hf").chat_template
    assert greedy_matches_transformers(tmp_path / "runs/chain-chat", "the model")
    with pytest.raises(InputError, match="has no chat template"):
        command("generate", tmp_path / "runs/chain-pretrain", "--chat", "--prompt", "a")


@pytest.mark.soak
def test_through_the_chain_drafts_are_accepted_at_least_as_often(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for phase in PHASES:
        foresight("train", f"chain-{phase}")

    def accepted(phase, prompts):
        decoder = Decoder(f"runs/chain-{phase}")
        decoder.generate(prompts, max_new_tokens=64, temperature=1, draft=4)
        return decoder.policy.accepted.total() / decoder.policy.tried.total()

    prompts = [text for _, text in held_out_prompts(RunDirectory(Path("runs/chain-pretrain")))] * 8
    assert accepted("chat", prompts) >= accepted("pretrain", prompts)
    assert greedy_matches_transformers(Path("runs/chain-chat"), "Return the name of the file.")
