"""What the first release wrote still opens. The fixtures are never regenerated."""

import json
import shutil

import pytest
from harness import TESTS, Job, assert_close, train
from safetensors.torch import load_file

from data_pipeline.dataset import Dataset
from data_pipeline.errors import InputError
from megatron_ext.checkpoint.export import export
from megatron_ext.checkpoint.store import Checkpoint

FIXTURES = TESTS / "fixtures" / "format-1"


def test_a_format_1_dataset_gives_its_documents():
    dataset = Dataset.open(str(FIXTURES / "data"))
    dataset.check()
    texts = [json.loads(line)["text"] for line in (FIXTURES / "corpus.jsonl").read_text().splitlines()]
    assert sorted([*dataset.documents("train"), *dataset.documents("val")]) == sorted(texts)


def test_a_format_1_run_exports_and_resumes_as_its_own_release_did(tmp_path):
    """It is a two-stage run at tp 2, with a narrower teacher, rolled back to step 2 of 4."""
    run = shutil.copytree(FIXTURES / "run", tmp_path / "run")
    export(Checkpoint.latest(run), tmp_path / "hf")
    assert_close(load_file(tmp_path / "hf/model.safetensors"), load_file(FIXTURES / "step-2.safetensors"), 0)
    job = Job(run, FIXTURES / "data", "parallel.tp=1", run / "recipe.yaml")
    recorded = job.losses()
    assert "resuming after step 2" in train(job)
    assert len(recorded) == 4 and job.losses() == pytest.approx(recorded, rel=1e-5)


def test_a_later_format_is_refused(tmp_path):
    copy = shutil.copytree(FIXTURES, tmp_path / "copy")
    for file in (copy / "data/manifest.json", *copy.glob("run/checkpoints/*/checkpoint.json")):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 2}))
    for opening in (lambda: Dataset.open(str(copy / "data")), lambda: Checkpoint.latest(copy / "run")):
        with pytest.raises(InputError, match="needs a newer Foresight"):
            opening()
