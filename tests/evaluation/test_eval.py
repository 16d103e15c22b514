"""`foresight eval`, through the real harness."""

import json
import shutil
import subprocess
import sys
from itertools import combinations
from statistics import fmean

import pytest
from cluster import free_port
from harness import Job, command, foresight, train, wandb_history, words
from hypothesis import given
from hypothesis import strategies as st

from data_pipeline.errors import InputError
from data_pipeline.prepare.preparation import Preparation
from megatron_ext.config.recipe import Evaluation
from megatron_ext.eval.benchmarks import sampling
from megatron_ext.eval.benchmarks.tasks import load_benchmarks
from megatron_ext.eval.models import Model
from megatron_ext.eval.records import read_records
from megatron_ext.eval.scores import Score, pass_at
from megatron_ext.runs.directory import RunDirectory

CHOICE = {
    "task": "choice",
    "dataset_path": "json",
    "test_split": "train",
    "output_type": "multiple_choice",
    "doc_to_text": "{{question}}",
    "doc_to_choice": "{{choices}}",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}


def save(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def task_folder(folder, config, data):
    folder.mkdir(exist_ok=True)
    place = {"dataset_kwargs": {"data_files": str(data), "cache_dir": str(folder.with_name("cache"))}}
    (folder / f"{config['task']}.yaml").write_text(json.dumps(config | place))
    return folder


def scores_in(folder):
    return [Score.read(file) for file in sorted(folder.glob("*/*/score.json"))]


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("tasks"), [text[:12] for text in words(36, seed=1)]
    records = [{"question": texts[n], "choices": texts[n + 1 : n + 3], "answer": n % 2} for n in range(0, 36, 3)]
    task_folder(folder / "tasks", CHOICE, save(folder / "choice.jsonl", records))
    prose = {"task": "prose", "output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"}
    prose |= {"dataset_path": "json", "test_split": "train", "metric_list": [{"metric": "word_perplexity"}]}
    return task_folder(folder / "tasks", prose, folder / "choice.jsonl")


@pytest.fixture(scope="module")
def trained(tmp_path_factory, corpus, tokenizer_dir):
    folder = tmp_path_factory.mktemp("trained")
    Preparation([str(corpus)], str(tokenizer_dir), 48, folder / "data", workers=1).run()
    train(job := Job(folder / "run", folder / "data", "train.precision=bf16"))
    return job


@pytest.fixture
def run(tmp_path, trained):
    return shutil.copytree(trained.folder, tmp_path / "run")


def test_runs_checkpoints_and_folders_are_scored_once_for_the_same_weights_and_settings(
    tmp_path, run, tasks, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    options = ["--tasks", "choice,prose", "--include-path", tasks, "--out", tmp_path / "out"]
    models = [run, run / "checkpoints/step-00000001", shutil.copytree(run / "hf", tmp_path / "folder")]
    command("eval", *models, *options)
    folder, _, earlier, _, latest, prose = scores_in(tmp_path / "out")
    assert folder.metrics == latest.metrics and (earlier.step, latest.step) == (1, 2)
    assert (
        latest.settings["precision"] == "float32"
        and len(latest.items.values) == 12
        and prose.items.kind == "perplexity"
    )
    assert len(list(tmp_path.glob("out/*/*/results*.json"))) == 6 and len(scores_in(run / "eval")) == 4
    assert not list(tmp_path.rglob(".export-*")) and "not a git repository" not in capfd.readouterr().err

    assert command("eval", *models, *options).count("already done") == 6
    assert "already done" not in command("eval", run, *options, "--limit", 5)
    shutil.rmtree(models[2])
    command("export", models[1], "--out", models[2])
    assert "already done" not in command("eval", models[2], *options)
    assert len({score.metrics["word_perplexity"] for score in scores_in(tmp_path / "out")[2:4]}) == 2


def test_a_checkpoint_knows_its_run_through_a_link_to_it_or_to_another_disk(tmp_path, run):
    (best := tmp_path / "best").symlink_to(run / "checkpoints/step-00000001")
    assert Model.named(str(best)).run.path == run
    (run / "checkpoints").symlink_to((run / "checkpoints").rename(tmp_path / "disk"))
    assert Model.named(str(run)).run.path == run


@pytest.mark.parametrize("suffix", ["gz", "xz", "zip"])
def test_a_damaged_compressed_benchmark_is_named(tmp_path, suffix):
    (file := tmp_path / f"test.jsonl.{suffix}").write_bytes(b"\x1f\x8b\x08\x00" + b"\xff" * 40)
    with pytest.raises(InputError, match=rf"test.jsonl.{suffix} cannot be read"):
        read_records(file)


def test_the_harness_sees_the_ids_of_training_and_two_devices_give_one_devices_scores(run, tasks, tokenizer):
    from lm_eval.api.instance import Instance

    from megatron_ext.eval.benchmarks.backends import language_model

    texts = ["the model </s> reads", "a state", "every row of"]
    requests = [Instance("loglikelihood", {}, (text, " token"), 0) for text in texts]
    with (
        language_model(run / "hf", Evaluation()) as one,
        language_model(run / "hf", Evaluation(device="cpu,cpu")) as two,
    ):
        assert one.tok_encode(texts[0]) == [tokenizer.bos, *tokenizer.encode(texts)[0]]
        (rolling,) = one.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, (texts[1],), 0)])
        assert rolling == pytest.approx(one.loglikelihood([Instance("loglikelihood", {}, ("", texts[1]), 0)])[0][0])
        ours, theirs = ([each for each, _ in lm.loglikelihood(requests)] for lm in (two, one))
    assert ours == pytest.approx(theirs, rel=1e-5) and len(set(ours)) == 3


@pytest.mark.soak
def test_smollm2_imported_and_exported_scores_as_under_the_stock_command(tmp_path, smollm, real_data, corpus):
    Preparation([str(corpus)], str(smollm), 48, tmp_path / "data", workers=1).run()
    train(Job(tmp_path / "run", tmp_path / "data", f"model.init_from={smollm} train.steps=0"))
    data = real_data / "benchmarks/arc_easy_test.jsonl"
    command("eval", tmp_path / "run", "--tasks", "arc_easy", "--data", f"arc_easy={data}", "--limit", 4)

    arc = {"task": "local_arc", "doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_choice": "{{choices.text}}"}
    folder = task_folder(
        tmp_path / "tasks", CHOICE | arc | {"doc_to_target": "{{choices.label.index(answerKey)}}"}, data
    )
    stock = ["--model_args", f"pretrained={smollm},dtype=float32", "--tasks", "local_arc", "--include_path", folder]
    stock += [
        "--limit",
        "4",
        "--device",
        "cpu",
        "--batch_size",
        "8",
        "--log_samples",
        "--output_path",
        tmp_path / "stock",
    ]
    subprocess.run([sys.executable, "-m", "lm_eval", *stock], check=True, capture_output=True)
    ours, theirs = (
        [
            json.loads(line)["resps"]
            for line in next((tmp_path / name).rglob("samples_*.jsonl")).read_text().splitlines()
        ]
        for name in ("run", "stock")
    )
    assert ours == theirs and len(ours) == 4


def test_sampling_keeps_what_it_has_and_sweeps_temperatures(tmp_path, run, monkeypatch):
    data = save(tmp_path / "sums.jsonl", [{"question": f"{n} + 1", "answer": f"#### {n + 7001}"} for n in range(6)])
    options = ["--tasks", "gsm8k", "--data", f"gsm8k={data}", "--limit", 3, "--max-new-tokens", 6, "--batch-size", 4]
    with pytest.raises(InputError, match="also needs its train split; add --data gsm8k:train=FILE"):
        command("eval", run, *options, "--samples", 4)
    options += ["--data", f"gsm8k:train={data}", "--samples", 4]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(sampling, "verdicts", lambda *_: 1 / 0)
        command("eval", run, *options)
    (file,) = run.glob("eval/*/*/generations.jsonl")
    whole = file.read_text().splitlines(keepends=True)
    file.write_text('{"problem": 0, "text": "#### 7001"}\n' + "".join(whole[1:4]) + whole[4][:9])

    command("eval", run, *options, "--temperatures", "0,0.8")
    assert file.read_text().splitlines(keepends=True)[1:] == whole[1:] and len(set(whole)) == 12
    greedy, sampled = sorted(scores_in(run / "eval"), key=lambda score: score.settings["temperature"])
    assert list(greedy.metrics) == ["pass@1", "diversity"]
    assert [sampled.metrics[f"pass@{k}"] for k in (1, 2, 4)] == pytest.approx([1 / 12, 1 / 6, 1 / 3])


def test_a_sample_keeps_its_first_space_with_a_tokenizer_that_strips_one(run, monkeypatch):
    import torch
    from lm_eval.api.instance import Instance
    from tokenizers import decoders

    from megatron_ext.eval.benchmarks.backends import language_model

    with language_model(run / "hf", Evaluation()) as lm:
        backend, indented = lm.tokenizer.backend_tokenizer, lm.tok_encode("    return", add_special_tokens=False)
        backend.decoder = decoders.Sequence([backend.decoder, decoders.Fuse(), decoders.Strip(" ", 1, 0)])
        monkeypatch.setattr(
            lm, "_model_generate", lambda context, **_: torch.cat([context, torch.tensor([indented])], 1)
        )
        requests = [Instance("generate_until", {}, ("a", {"until": ["#"], "max_gen_toks": 20}), 0)]
        assert (lm.generate_until(requests), lm.sample(requests)) == (["   return"], ["    return"])


@pytest.mark.soak
def test_every_task_of_the_nextlat_suite_runs_from_a_local_file(tmp_path, run):
    arc = {"question": "a", "choices": {"text": ["b", "c"], "label": ["A", "B"]}, "answerKey": "A"}
    rows = {
        "hellaswag": {"activity_label": "a", "ctx_a": "b", "ctx_b": "c", "endings": ["d", "e"], "label": "1"},
        "piqa": {"goal": "a", "sol1": "b", "sol2": "c", "label": 0},
        "winogrande": {"sentence": "a _ b", "option1": "c", "option2": "d", "answer": "1"},
        "arc_easy": arc,
        "arc_challenge": arc,
        "sciq": dict.fromkeys(
            ("support", "question", "distractor1", "distractor2", "distractor3", "correct_answer"), "a"
        ),
        "social_iqa": dict.fromkeys(("context", "question", "answerA", "answerB", "answerC"), "a") | {"label": "1"},
        "lambada_openai": {"text": "the model reads"},
        "wikitext": {"page": "a row @-@ a state"},
    }
    data = [f"--data={name}={save(tmp_path / f'{name}.jsonl', [row] * 2)}" for name, row in rows.items()]
    command("eval", run, "--tasks", "nextlat", *data)
    assert {score.task for score in scores_in(run / "eval") if score.items} == set(rows)
    assert "a row-a state" in next(run.rglob("samples_wikitext*")).read_text()


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.data())
def test_pass_at_k_equals_enumeration(samples, data):
    k = data.draw(st.integers(1, len(samples)))
    assert pass_at(k, len(samples), sum(samples)) == pytest.approx(fmean(map(any, combinations(samples, k))))


def test_the_prompts_of_the_code_and_maths_tasks_are_the_harnesss_and_none_of_its_code_runs(real_data):
    files = {"math": "math_test_every10th.jsonl", "mbpp": "mbpp.jsonl", "humaneval": "humaneval.jsonl.gz"}
    data = {name: str(real_data / "benchmarks" / file) for name, file in files.items()}
    math, mbpp, humaneval = (each.task for each in load_benchmarks(Evaluation(tasks=list(files), data=data)))
    prompts = [task.fewshot_context(task.eval_docs[0], task.config.num_fewshot) for task in (math, mbpp, humaneval)]
    assert prompts[0].count("I hope it is correct.") == 4 and prompts[0].endswith("rolls?\n\nSolution:")
    assert prompts[1].count("[DONE]") == 3 and prompts[1].endswith("[BEGIN]\n") and len(mbpp.eval_docs) == 500
    assert prompts[2] == humaneval.eval_docs[0]["prompt"]
    assert not [name for name in sys.modules if name.endswith(("mbpp.utils", "humaneval.utils"))]


def test_what_cannot_be_evaluated_is_refused_in_one_line(tmp_path, run, teacher_run, tasks, monkeypatch):
    shutil.copytree(tasks, own := tmp_path / "tasks")
    task_folder(own, CHOICE | {"task": "absent"}, tmp_path / "absent.jsonl")
    task_folder(own, CHOICE | {"task": "unsafe", "unsafe_code": True}, tmp_path / "absent.jsonl")
    wrong = save(tmp_path / "wrong.jsonl", [{"text": "a"}])
    for arguments, message in [
        ([teacher_run, "--tasks", "choice"], "is a reverse model"),
        ([teacher_run / "hf", "--tasks", "choice"], "is a reverse model"),
        ([run / "hf", "--tasks", "choice"], "--out is missing"),
        ([run, "--tasks", "fsp"], "mbpp runs code that the model writes.*--allow-code"),
        ([run, "--tasks", "absent"], "the data of absent is missing.*--fetch"),
        ([run, "--tasks", "unsafe"], "would run code with no sandbox"),
        ([run, "--tasks", "choice", "--data", f"choice={wrong}"], "does not have the columns of choice"),
        ([run, "--waiting", "--limit", 1], "leave out --include-path"),
        ([run, "--tasks", "choice", "--server", f"http://127.0.0.1:{free_port()}/v1"], "lists no model"),
        ([run, "--tasks", "choice", "--backend", "vllm"], "pip install vllm"),
    ]:
        with pytest.raises(InputError, match=message) as refusal:
            command("eval", *arguments, "--include-path", own)
        assert "\n" not in str(refusal.value)
    monkeypatch.setenv("PATH", "/nonexistent")
    with pytest.raises(InputError, match="install bubblewrap"):
        command("eval", run, "--tasks", "humaneval", "--allow-code", "--include-path", own)


@pytest.mark.soak
def test_chosen_checkpoints_wait_for_their_scores_which_reach_the_run_and_wandb(tmp_path, trained, tasks):
    settings = (
        f"evaluation.tasks=choice evaluation.include_path={tasks} evaluation.every=2 checkpoint.keep=1 train.steps=5"
    )
    job = trained.but(f"{settings} wandb.project=test wandb.offline=true", tmp_path)
    train(job)
    assert [folder.name[-1] for folder in RunDirectory(tmp_path).checkpoint_folders()] == ["2", "4", "5"]
    foresight("train", *job.but("train.steps=6").arguments)
    assert [score.step for score in scores_in(tmp_path / "eval")] == [2, 4, 5, 6]
    assert [folder.name[-1] for folder in RunDirectory(tmp_path).checkpoint_folders()] == ["5", "6"]
    assert [sorted(steps) for steps in wandb_history(tmp_path, "eval/step").values()] == [[2, 4, 5, 6]]


def test_cut_prompts_are_counted_and_an_answer_past_the_context_is_scored(tmp_path, run, capsys):
    long = "every token " * 60
    records = [
        {"question": each, "choices": ["a", other], "answer": 0} for each, other in [(long, "b"), ("a", long), "ab"]
    ]
    own = task_folder(tmp_path / "tasks", CHOICE, save(tmp_path / "choice.jsonl", records))
    assert "prompts cut" in command("eval", run, "--tasks", "choice", "--include-path", own)
    assert "2 prompts of choice lose their start" in capsys.readouterr().err
    assert "lose their start" in command("report", run, "--out", tmp_path / "report.html")


def test_a_folder_is_scored_as_its_own_library_reads_it_but_without_its_way_of_sampling(tmp_path, run):
    from lm_eval.api.instance import Instance

    from megatron_ext.eval.benchmarks.backends import language_model

    def outputs(folder):
        with Model.named(str(folder)).exported() as view, language_model(view, Evaluation()) as lm:
            asked = Instance("generate_until", {}, ("the", {"until": ["#"], "max_gen_toks": 20}), 0)
            return lm.loglikelihood([Instance("loglikelihood", {}, ("a row", " of"), 0)]), lm.generate_until([asked])

    (other := shutil.copytree(run / "hf", tmp_path / "other")).joinpath("foresight.json").unlink()
    config = json.loads((other / "config.json").read_text())
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    (other / "config.json").write_text(json.dumps(config))
    (other / "generation_config.json").write_text('{"repetition_penalty": 0.01, "num_beams": 3}')
    assert outputs(other) == outputs(run)
    for change, message in [({"num_hidden_layers": 5}, "has no tensor"), ({"num_hidden_layers": 3}, "has no place")]:
        (other / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(InputError, match=message):
            outputs(other)


def test_a_study_is_evaluated_run_by_run(tmp_path, run, tasks):
    shutil.copytree(run, tmp_path / "other")
    assert command("eval", tmp_path, "--tasks", "choice", "--include-path", tasks).count("acc_norm") == 2
