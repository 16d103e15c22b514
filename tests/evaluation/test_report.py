"""`foresight report`."""

import base64
import csv
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from harness import Job, command, train

from data_pipeline.errors import InputError
from megatron_ext.checkpoint.store import Checkpoint
from megatron_ext.eval.report import drawing, tables
from megatron_ext.eval.report.groups import group_records
from megatron_ext.eval.report.runs import Record, find_records
from megatron_ext.eval.report.tables import paired_interval
from megatron_ext.eval.scores import Items, Score

AWKWARD = "=1+1 <img src=x onerror=document.write(6*7)> $\\x & a|b_%"
WRITTEN = "</pre><script>document.write(6*7)</script>"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


def give_score(job, task, values):
    score = Score(
        task=task, fingerprint="f", weights=Checkpoint.latest(job.folder).id, step=2, settings={"temperature": 1},
        metrics={"pass@1": np.mean(values) / 2, "pass@2": np.mean(values)}, headline="pass@2",
        items=Items(kind="mean", values=values), examples=[(WRITTEN, False)],
    )  # fmt: skip
    score.write(job.folder / "eval" / "step-00000002" / task)


@pytest.fixture(scope="module")
def study(tmp_path_factory, text_data):
    folder = tmp_path_factory.mktemp("study")
    plain = Job(folder / AWKWARD, text_data, "data.unique_tokens=128 validation.every=1 validation.rows=4")
    jobs = [plain, plain.but("seed=1", folder / "b")]
    jobs += [plain.but(f"objectives.fsp_revlm=on seed={seed}", folder / f"c{seed}") for seed in (0, 1)]
    train(*jobs)
    for job, right, coin in zip(jobs, (20, 30, 70, 80), (0, 1, 1, 0), strict=True):
        give_score(job, "clear", [number < right for number in range(100)])
        give_score(job, "unclear", [number % 2 == coin for number in range(100)])
    command("report", folder, "--out", folder / "report.html")
    return folder


def test_the_tables_give_means_errors_and_paired_intervals(study):
    with (study / "report.csv").open() as file:
        cells = {(row["table"][:4], row["row"], row["column"].split()[0]): row for row in csv.DictReader(file)}
    assert [float(cells["Resu", "ntp", "clear"][key]) for key in ("value", "standard_error")] == pytest.approx(
        [0.25, 0.05]
    )
    clear, unclear = cells["Diff", "fsp_revlm", "clear"], cells["Diff", "fsp_revlm", "unclear"]
    assert (float(clear["value"]), clear["noise"], unclear["noise"]) == (0.5, "False", "True")
    assert "Caution" not in (study / "report.md").read_text()


def test_a_paired_interval_has_the_width_of_the_differences_and_not_of_the_scores():
    generator = np.random.default_rng(0)
    base, gaps = 10 * generator.normal(size=900), generator.normal(size=900)
    low, high = paired_interval(*([Items(kind="mean", values=each)] for each in (base + gaps, base)))
    assert (low, high) == pytest.approx(gaps.mean() + np.array([-1.96, 1.96]) * gaps.std() / 30, abs=0.006)


def test_runs_that_overfit_are_also_compared_at_their_best(tmp_path):
    def tabulated(**losses):
        records = [
            Record(
                name, [], tmp_path, objectives=[name] * (name != "ntp"), metrics={tables.LOSS: dict(enumerate(each))}
            )
            for name, each in losses.items()
        ]
        return [
            dict(zip(table.header, map(str, table.rows[-1]), strict=True))
            for table in tables.results(group_records(records))
        ]

    results, gaps = tabulated(ntp=[5, 3, 7], mtp=[6, 4, 5])
    assert (results["validation loss"], results["best validation loss"]) == ("5.000", "4.000")
    assert (gaps["validation loss"], gaps["best validation loss"]) == ("-2.000", "+1.000")
    assert "best validation loss" not in tabulated(ntp=[5, 3], mtp=[6, 4])[0]


def test_flops_count_the_teachers_training_and_its_forward_passes(study):
    plain, student = find_records([study / "b", study / "c0"])
    line = Job(study / "c0", None).metrics()[0]
    assert student.token_flops == pytest.approx(line["speed/tflops"] * 1e12 / line["tokens_per_second"])
    assert student.teacher_flops == 2 * 8 * 16 * plain.token_flops and student.token_flops > 4 / 3 * plain.token_flops
    lines = [*Job(study / "c0", None).metrics(), *Job(study / "c0/teacher", None).metrics()]
    assert student.hours[2] == pytest.approx(sum(128 / each["tokens_per_second"] for each in lines) / 3600)


def test_names_and_generated_text_stay_text_and_the_page_needs_nothing_else(study):
    page = Page((study / "report.html").read_text())
    assert AWKWARD in page.text and WRITTEN in page.text and "script" not in dict(page.tags)
    pictures = {about["alt"]: about["src"] for _, about in page.tags if "src" in about or "href" in about}
    assert {"Validation loss by epochs", "Training loss by FLOPs", "fsp_revlm", "clear pass@2, temperature 1"} <= set(
        pictures
    )
    assert all(source.startswith("data:image/svg+xml") for source in pictures.values())
    assert b"next-token loss" in base64.b64decode(pictures["Training loss by FLOPs"].split(",")[1])
    assert f"'{AWKWARD}" in (study / "report.csv").read_text()
    assert r"\$\textbackslash{}x \& a\textbar{}b\_\%" in (study / "report.tex").read_text()
    assert r"\<img" in (study / "report.md").read_text() and r"a\|b" in (study / "report.md").read_text()


def test_a_browser_shows_it(study, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    flags = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    flags += ["--disable-sync", f"--user-data-dir={tmp_path}", *["--no-sandbox"] * (os.geteuid() == 0), "--dump-dom"]
    shown = subprocess.run(
        [browser, *flags, (study / "report.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    assert {AWKWARD, WRITTEN, "Difference from NTP"} <= set(Page(shown.stdout).text)


def test_runs_that_differ_in_more_than_the_objective_are_flagged(study, tmp_path):
    other = shutil.copytree(study / "c1", tmp_path / "other")
    (other / "recipe.yaml").write_text(re.sub(r"lr: .*", "lr: 0.5", (other / "recipe.yaml").read_text()))
    with (other / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 3})[:5])
    printed = command("report", study / "b", other, "--out", tmp_path / "out.html")
    assert "differ in more than the objective: optimizer.lr" in printed
    (tmp_path / "paper.tex").touch()
    with pytest.raises(InputError, match=r"paper.tex exists"):
        command("report", other, "--out", tmp_path / "paper.html")


def test_long_labels_leave_the_plot_its_height(monkeypatch):
    def inches(_, axes):
        axes.figure.draw_without_rendering()
        return axes.bbox.height / axes.figure.dpi

    monkeypatch.setattr(drawing, "picture", inches)
    short, long = (
        drawing.line_chart("", "x", "y", [drawing.Line(label, 0, [{1: 1, 2: 2}])] * 4)[0]
        for label in ("ntp", "optimizer.lr=0.003, " * 20)
    )
    assert long == pytest.approx(short, rel=0.15)


def test_a_lengthened_run_and_one_on_other_validation_rows_are_not_compared_with_the_rest(tmp_path, text_data):
    ntp = Job(tmp_path / "ntp", text_data, "optimizer.schedule=cosine train.steps=3 validation.rows=4 model.layers=1")
    fresh, longer, wider = (ntp.but("objectives.mtp=on", tmp_path / name) for name in ("fresh", "longer", "wider"))
    train(ntp, fresh, longer.but("train.steps=2"), longer, wider.but("validation.rows=8"))

    def differences(job):
        found = tables.results(group_records(find_records([ntp.folder, job.folder])))
        return [cell for table in found[1:] for cell in table.rows[0][1:] if cell]

    assert differences(fresh) and not differences(longer) and not differences(wider)
    printed = command("report", tmp_path, "--out", tmp_path / "report.html")
    assert "was lengthened or branched" in printed and "validated on different rows" in printed


def test_each_arm_is_compared_at_its_own_best_setting_and_by_source(tmp_path):
    def record(name, lr, loss):
        metrics = {tables.LOSS: {1: loss}, "tokens": {1: 9}, "val/source/code/loss/ntp": {1: loss + 1}}
        return Record(name, [], tmp_path, 0, [name] * (name != "ntp"), conditions={"optimizer.lr": lr}, metrics=metrics)

    groups = group_records([record("ntp", 1, 3), record("ntp", 2, 5), record("mtp", 1, 6), record("mtp", 2, 2.5)])
    assert list(map(str, tables.best_settings(groups)[0].rows[1])) == ["mtp (optimizer.lr=2)", "2", "2.500", "-0.500"]
    (sources,) = tables.by_source(groups)
    assert (sources.header[1], str(sources.rows[0][1])) == ("code", "4.000")
