"""Evaluation through a real llama.cpp. It needs `llama-server`, and FORESIGHT_TEST_CONVERT to name its converter."""

import json
import os
import shlex
import shutil
import sys

import pytest
from harness import Job, command, train, words

from data_pipeline.errors import InputError
from data_pipeline.prepare.preparation import Preparation
from megatron_ext.eval.benchmarks.server import started

pytestmark = pytest.mark.soak


def test_greedy_answers_through_llama_cpp_are_the_in_process_ones(tmp_path, corpus, tokenizer_dir):
    if not (shutil.which("llama-server") and (convert := os.environ.get("FORESIGHT_TEST_CONVERT"))):
        pytest.skip("llama.cpp is not installed")
    Preparation([str(corpus)], str(tokenizer_dir), 256, tmp_path / "data", workers=1).run()
    job = Job(
        tmp_path / "run",
        tmp_path / "data",
        "model.dim=64 model.ffn_dim=64 train.steps=60 optimizer.lr=3e-3 checkpoint.every=10",
    )
    train(job)
    gguf = shlex.quote(str(tmp_path / "model.gguf"))
    serve = f'{sys.executable} {shlex.quote(convert)} "$MODEL" --outtype f32 --outfile {gguf} && '
    serve += (again := f'llama-server -m {gguf} --host 127.0.0.1 --port "$PORT" -c 1024 -ctk f32 -ctv f32 -fa off -t 1')
    problems = [json.dumps({"question": text[:30], "answer": "#### 1"}) for text in words(12)]
    (data := tmp_path / "sums.jsonl").write_text("\n".join(problems))
    options = ["--tasks", "gsm8k", "--data", f"gsm8k={data}", "--num-fewshot", 0, "--max-new-tokens", 12]

    def samples(name, temperature, *more):
        command(
            "eval", job.folder, *options, "--temperatures", temperature, "--samples", 4, "--out", tmp_path / name, *more
        )
        return next((tmp_path / name).rglob("generations.jsonl")).read_text().splitlines()

    ours = samples("ours", 0)
    assert (
        samples("served", 0, "--server-command", serve) == ours and len({json.loads(each)["text"] for each in ours}) > 3
    )
    with started(again, job.folder / "hf") as url:
        assert len(set(samples("sampled", 0.5, "--server", url))) > 36
        with pytest.raises(InputError, match="answers otherwise than this model"):
            command("eval", job.folder / "checkpoints/step-00000010", *options, "--server", url)
    with pytest.raises(InputError, match=r"served nothing on \$PORT, and wrote:\nno such"):
        samples("failed", 0, "--server-command", "echo no such model; exit 1")
