"""Whatever is reused is checked against what it was made from, and we write only files that we made."""

import io
import json
import os
import random
import resource
import shutil
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import cache

import pytest
import tokenizers
from harness import TESTS, Job, assert_close, command, on_ranks, roll_back, save_jsonl, train, train_here, words
from safetensors.torch import load_file

from data_pipeline.errors import InputError
from data_pipeline.tokenizer import Tokenizer
from data_pipeline.writing import write_dataset
from megatron_ext.checkpoint.store import Checkpoint
from megatron_ext.eval.report.groups import cautions, group_records
from megatron_ext.eval.report.runs import find_records
from megatron_ext.eval.scores import Score
from megatron_ext.jobs.datasets import pending_data
from megatron_ext.monitoring.status import status_of
from megatron_ext.runs.directory import RunDirectory
from megatron_ext.runs.events import attempt

PLUGIN = "from megatron_ext.objectives.mtp import Mtp\nclass Mine(Mtp):\n    name = 'mine'\n"
PLUGIN += "    def term_weight(self, name):\n        return {}\n"


def flip(file, at=-1):
    content = bytearray(file.read_bytes())
    content[at] ^= 1
    file.write_bytes(content)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, text_data):
    train(job := Job(tmp_path_factory.mktemp("reuse") / "run", text_data, "validation.rows=2"))
    return job


@pytest.fixture
def job(tmp_path, trained):
    return trained.but("", shutil.copytree(trained.folder, tmp_path / "run"))


@pytest.mark.parametrize("seed", range(int(os.environ.get("FORESIGHT_TEST_SEEDS", "1"))))
def test_after_any_history_a_result_is_that_of_a_fresh_run_or_is_refused(tmp_path, tokenizer_dir, seed):
    corpus, plugin, draw, outcomes = tmp_path / "in.jsonl", tmp_path / "mine.py", random.Random(seed), Counter()
    settings = f"data.prepare.sources=[{corpus}] data.prepare.tokenizer={tokenizer_dir} data.prepare.seq_len=16"
    settings += f" plugins={plugin} objectives.mine.backbone_warmup=0 model.layers=1 train.micro_batch=8"
    schedule = ["cosine", "wsd optimizer.decay_steps=2", "constant"][seed % 3]
    settings += f" optimizer.schedule={schedule} objectives.fsp_revlm={'off' if seed % 2 else 'on'}"
    (tasks := tmp_path / "tasks").mkdir()
    task = {"task": "prose", "dataset_path": "json", "test_split": "train", "output_type": "loglikelihood_rolling"}
    files = {"data_files": str(save_jsonl(tmp_path / "prose.jsonl", ["a row"])), "cache_dir": str(tmp_path / "cache")}
    task |= {"doc_to_text": "", "doc_to_target": "text", "dataset_kwargs": files}
    (tasks / "prose.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "bits_per_byte"}]}))

    def write(inputs):
        save_jsonl(corpus, words(30, inputs[0]))
        plugin.write_text(PLUGIN.format(1 + inputs[1]))
        return inputs

    @cache
    def trained_afresh(lengths):
        write(began)
        train(job := Job(tmp_path / f"fresh-{trained_afresh.cache_info().misses}", None, f"{settings} {lengths}"))
        write(now)
        return RunDirectory(job.folder)

    def fresh():
        """Of the run's own recipe, only the lengths are taken."""
        stored = RunDirectory(job.folder).recipe()
        lengths = {
            "train.earlier_lengths": stored.train.earlier_lengths,
            "teacher.earlier_lengths": stored.teacher.earlier_lengths,
        }
        return trained_afresh(
            " ".join([f"train.steps={steps}", *(f"'{k}={json.dumps(v)}'" for k, v in lengths.items())])
        )

    def score(model):
        return command("eval", model, "--tasks", "prose", "--include-path", tasks).split()[-1]

    now = began = write((0, 0))
    job, steps = Job(tmp_path / "0", None, settings), 2
    train(job)
    actions = ["lengthen", "edit", "undo", "copy", "move", "roll back", "damage", "export", "evaluate"] * 2
    for number, action in enumerate(draw.sample(actions, len(actions)), 1):
        run, elsewhere = RunDirectory(job.folder), tmp_path / str(number)
        step = Checkpoint.latest(run.path).record.step
        if action in ("edit", "undo"):
            now = write(
                began if action == "undo" else draw.choice([(1 - began[0], began[1]), (began[0], 1 - began[1])])
            )
        elif action in ("copy", "move"):
            (shutil.copytree if action == "copy" else shutil.move)(run.path, elsewhere)
            job = Job(elsewhere, None, settings)
        elif action == "roll back" and step > 1:
            shutil.rmtree(run.checkpoint(step))
        elif action == "damage":
            flip(run.export / "model.safetensors")
        elif action == "evaluate":
            assert score(run.path) == score(fresh().checkpoint(step))
        elif action == "export":
            with suppress(InputError):
                command("export", run.path)
                wanted = Job(fresh().path, None).tensors(step=step)["lm_head.weight"]
                assert load_file(run.export / "model.safetensors")["lm_head.weight"].equal(wanted)
        if action in ("lengthen", "edit", "undo", "move"):
            longer = f"train.steps={steps + (action == 'lengthen')}"
            as_typed = Job(job.folder, None, f"{settings} {longer}")
            job = draw.choice([as_typed, Job(job.folder, None, longer, job.folder / "recipe.yaml")])
            (refused,) = on_ranks(1, train_unless_refused, job)
            outcomes[action == "lengthen", bool(refused)] += 1
            assert bool(refused) == (now != began)
            if not refused:
                steps += action == "lengthen"
                assert_close(job.tensors(), Job(fresh().path, None).tensors(), 0)
    assert {refused for _, refused in outcomes} == {True, False} and (seed or outcomes[True, False])


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ("optimizer.schedule=cosine", "train.earlier_lengths=[[2, 2], [3, 3]]"),
        ("objectives.fsp_revlm=on", "teacher.earlier_lengths=[[2, 2]]"),
        ("optimizer.schedule=cosine optimizer.warmup_steps=3", None),
    ],
)
def test_a_lengthened_run_is_repeated_by_its_recipe_and_pooled_only_with_equals(tmp_path, text_data, settings, kept):
    short = Job(tmp_path / "long", text_data, f"{settings} model.layers=1 train.micro_batch=8")
    long, plain = short.but("train.steps=4"), short.but("train.steps=4", tmp_path / "plain")
    again = Job(tmp_path / "again", None, base=long.folder / "recipe.yaml")
    train(short, short.but("train.steps=3"), long, plain, again)
    assert_close(again.tensors(), long.tensors(), 0)
    assert (plain.losses() == long.losses()) == (kept is None)
    groups = group_records(find_records([long.folder, plain.folder, again.folder]))
    assert sorted(len(group.records) for group in groups) == ([1, 2] if kept else [3])
    assert any("fresh run" in each or "teacher had only" in each for each in cautions(groups)) == bool(kept)
    with redirect_stdout(said := io.StringIO()), redirect_stderr(said):
        assert long.plan().done
    assert kept in said.getvalue() if kept else not said.getvalue()
    if "cosine" in settings and kept:
        with pytest.raises(InputError, match="had another learning rate at step 1"):
            long.but("train.earlier_lengths=[[2,9]]").plan()
        with pytest.raises(InputError, match="past the last step"):
            short.but("train.earlier_lengths=[[3,3]]", tmp_path / "shorter").plan()
    for change in ("train.steps=9", "optimizer.lr=1", f"branch_from={long.folder}/checkpoints/step-00000001"):
        new = again.but(change, tmp_path / "new").recipe()
        assert new.train.earlier_lengths == new.teacher.earlier_lengths == []


def test_a_recipe_repeats_its_run_after_a_teacher_or_a_parent_has_changed_its_length(tmp_path, text_data):
    settings = "objectives.fsp_revlm=on optimizer.schedule=cosine model.layers=1 train.micro_batch=8"
    train(first := Job(tmp_path / "first", text_data, settings))
    stopped, borrows = first.but("train.steps=3", tmp_path / "stopped"), first.but("", tmp_path / "borrows")
    roll_back(Job(shutil.copytree(first.folder / "teacher", stopped.folder / "teacher"), None), 1)
    borrows = borrows.but(f"teacher.path={first.folder / 'teacher'}")
    goes_on = Job(first.folder / "teacher", None, "train.steps=3", first.folder / "teacher/recipe.yaml")
    branch = Job(tmp_path / "branch", None, f"branch_from={goes_on.folder} train.steps=3", goes_on.base)
    jobs = stopped, borrows, branch, first.but("train.steps=3")
    repeats = [Job(job.folder.with_suffix(".again"), None, base=job.folder / "recipe.yaml") for job in jobs]
    train(*jobs, goes_on, *repeats)
    for job, again in zip(jobs, repeats, strict=True):
        assert_close(again.tensors(), job.tensors(), 0)
    assert Job(first.folder, None, "train.steps=4", repeats[-1].base).plan().teacher.record.step == 2
    typed = Job(branch.folder, None, branch.settings, shutil.copy(goes_on.base, tmp_path / "typed.yaml"))
    shutil.rmtree(goes_on.folder)
    assert typed.plan().done


def test_a_run_that_is_shortened_to_where_it_stands_is_finished_and_no_plain_one(tmp_path, text_data):
    settings = "optimizer.schedule=cosine model.layers=1 train.micro_batch=8"
    cut, plain = Job(tmp_path / "cut", text_data, settings), Job(tmp_path / "plain", text_data, settings)
    train(cut.but("train.steps=3"), plain)
    with attempt(RunDirectory(cut.folder), last_step=3):
        roll_back(cut, 2)
    assert "Already finished" in command("train", *cut.arguments)
    assert status_of(RunDirectory(cut.folder), []).state == "finished"
    assert len(group_records(find_records([cut.folder, plain.folder]))) == 2


def train_unless_refused(job):
    try:
        train_here([job])
    except InputError as error:
        return str(error)


def test_a_dataset_is_checked_against_its_recipe_and_its_text(tmp_path, tokenizer_dir):
    (text := tmp_path / "text").mkdir()
    (book := text / "book.txt").write_text("\n\n".join(words(9)))
    keys = f"sources: [{text}], tokenizer: {tokenizer_dir}, seq_len: 16, separator: '\\n\\n', val_fraction: 0"
    (base := tmp_path / "mine.yaml").write_text(
        f"extends: {TESTS}/small.yaml\ndata: {{mixture: {{a: {{path: {tmp_path}/a, prepare: {{{keys}}}}}}}}}"
    )
    job, key = Job(tmp_path / "run", None, base=base), "data.mixture.a.prepare"
    assert list(job.plan().student.mixture.sources[0].dataset.documents()) == words(9)

    def refuses(message, settings=""):
        with pytest.raises(InputError, match=message):
            pending_data(job.but(settings).recipe())

    refuses("split: 'train' -> 'test'", f"{key}.split=test")
    refuses("config: None -> 'en'", f"{key}.config=en")
    refuses(r"sources: .* -> \['hf:other'\]", f"{key}.sources=[hf:other]")
    assert not pending_data(job.but(f"{key}.sources=[{shutil.copytree(text, tmp_path / 'copy')}]").recipe())
    (text / "more.txt").write_text("more")
    refuses("2 files, not 1; see .*more.txt")
    (text / "more.txt").unlink()
    before = book.stat()
    flip(book)
    os.utime(book, ns=(before.st_atime_ns, before.st_mtime_ns))
    refuses("book.txt has changed")
    shutil.rmtree(text)
    assert not pending_data(job.recipe())

    both = f"data.prepare.sources=[x] data.prepare.tokenizer={tokenizer_dir} data.prepare.seq_len=32"
    with pytest.raises(InputError, match=r"data.prepare: .*seq_len: 16 -> 32"):
        Job(tmp_path / "run", tmp_path / "a", both).plan()


@pytest.mark.parametrize("change", ["merges", "normalizer"])
def test_a_tokenizer_with_the_same_vocabulary_and_other_rules_is_another(
    tmp_path, tokenizer, rows, row_data, teacher_run, change
):
    fields = json.loads(tokenizer.backend.to_str())
    if change == "merges":
        fields["model"]["merges"].reverse()
    else:
        fields["normalizer"] = {"type": "Lowercase"}
    other = Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(fields)), tokenizer.bos, tokenizer.eos)
    write_dataset(tmp_path / "data", other, rows)
    mixed = Job(tmp_path / "run", None, f"data.mixture.a.path={row_data} data.mixture.b.path={tmp_path}/data")
    for job in (mixed, Job(mixed.folder, tmp_path / "data", f"objectives.fsp_revlm=on teacher.path={teacher_run}")):
        with pytest.raises(InputError, match="another tokenizer"):
            job.plan()


def test_a_branch_follows_its_moved_parent_and_checkpoints_may_lie_on_another_disk(tmp_path, job):
    (job.folder / "checkpoints").symlink_to((job.folder / "checkpoints").rename(tmp_path / "disk"))
    branch = job.but(f"branch_from={job.folder}/checkpoints/step-00000001 train.steps=3", tmp_path / "branch")
    copy = RunDirectory(shutil.copytree(job.folder, tmp_path / "copy", symlinks=True))
    with RunDirectory(job.folder).claim(), pytest.raises(InputError, match="leads to those of"), copy.claim():
        pass
    train(branch, other := job.but("seed=1", tmp_path / "other"))
    assert branch.losses()[:2] == job.losses()
    assert branch.but(f"branch_from={job.folder.rename(tmp_path / 'moved')}").plan().done
    with pytest.raises(InputError, match="branch_from: "):
        branch.but(f"branch_from={other.folder}").plan()
    for folder in (tmp_path / "moved", other.folder):  # as when the parent has pruned that checkpoint
        shutil.rmtree(RunDirectory(folder).checkpoint(1))
    assert branch.but(f"branch_from={tmp_path / 'moved'}").plan().done
    with pytest.raises(InputError, match="branch_from: "):
        branch.but(f"branch_from={other.folder}").plan()


@pytest.mark.parametrize("name", ["recipe.yaml", "metrics.jsonl", "tokenizer/mine", "teacher/recipe.yaml"])
def test_a_folder_with_the_users_own_files_is_no_run(tmp_path, text_data, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("extends: tiny  # mine\n")
    with pytest.raises(InputError, match="is no run, and one would overwrite"):
        Job(tmp_path, text_data, "objectives.fsp_revlm=on").plan()


def test_exporting_again_mends_our_files_and_keeps_the_users(job):
    out = job.folder / "hf"
    whole = {file.name: file.read_bytes() for file in out.iterdir()}
    assert "already" in command("export", job.folder)
    (out / ".git").mkdir()
    (out / "README.md").write_text("a card")
    (out / "generation_config.json").write_text('{"temperature": 0.6}')
    flip(out / "model.safetensors")
    with pytest.raises(InputError, match=r"export .* is damaged"):
        command("generate", out, "--prompt", "a")
    assert "Wrote" in command("export", job.folder)
    assert {name: (out / name).read_bytes() for name in whole} == whole and (out / ".git").exists()
    kept = {file.name.partition(".before-")[0] for file in out.iterdir() if file.name not in whole}
    assert kept == {".git", "README.md", "generation_config.json", "model.safetensors"}


def test_a_damaged_checkpoint_or_history_is_never_used(job):
    flip(file := job.folder / "checkpoints/step-00000002/rank-00000.safetensors")
    for words_ in (["generate", job.folder, "--prompt", "a"], ["export", job.folder, "--out", job.folder / "out"]):
        with pytest.raises(InputError, match="does not match its checksum"):
            command(*words_)
    flip(file)
    record = file.with_name("checkpoint.json")
    whole = record.read_text()
    for before, after in (('"rope_theta": 100', '"rope_theta": 900'), ('\n  "xxh64"', '\n  "xxh65"')):
        record.write_text(whole.replace(before, after))
        with pytest.raises(InputError, match=r"is damaged: checkpoint\.json"):
            Checkpoint.latest(job.folder)
    record.write_text(whole)
    os.truncate(job.folder / "metrics.jsonl", (job.folder / "metrics.jsonl").stat().st_size - 20)
    assert "metrics end before step 2" in find_records([job.folder])[0].cautions[0]
    (job.folder / "metrics.jsonl").write_text('{"step": 1, "tokens": 128, "loss": "x"}\n')
    with pytest.raises(InputError, match="line 1: it is damaged"):
        find_records([job.folder])


def _export_to_a_full_disk(run):
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    with pytest.raises(OSError, match=r"model\.safetensors cannot be written"):
        command("export", run, "--out", run / "out")


def test_an_export_to_a_full_disk_is_an_error_and_leaves_nothing(job):
    on_ranks(1, _export_to_a_full_disk, job.folder)
    assert not list(job.folder.glob("*out*"))


def test_a_score_does_not_outlive_its_weights(job):
    score = Score(
        task="t", fingerprint="", weights=Checkpoint.latest(job.folder).id, step=2, settings={}, metrics={}, headline=""
    )
    score.write(job.folder / "eval/step-00000002/t")
    assert find_records([job.folder])[0].scores
    roll_back(job, 1)
    assert not find_records([job.folder])[0].scores
    job.plan()
    assert [file.relative_to(job.folder).parts[1][:11] for file in job.folder.rglob("score.json")] == ["rolled-back"]
