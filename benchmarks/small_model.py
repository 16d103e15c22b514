"""`foresight train` on the small path-star model, against a bare PyTorch loop on the same model, with no loader.

python benchmarks/small_model.py
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

from megatron_ext.checkpoint.hugging_face import to_hugging_face
from megatron_ext.jobs.recipes import load_recipe

RECIPE, WARM_UP, STEPS = "path-star-small-ntp", 20, 100


def ours():
    """By the clock, between two lines of the run's metrics."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"run_dir={folder}", f"train.steps={2 * WARM_UP + STEPS}", "data.testbed.train_size=20000"]
        process = subprocess.Popen(
            [sys.executable, "-m", "megatron_ext", "train", RECIPE, *settings], stdout=subprocess.DEVNULL
        )
        metrics, moments = Path(folder, "metrics.jsonl"), []
        for lines in (WARM_UP, WARM_UP + STEPS):
            while process.poll() is None and not (metrics.exists() and metrics.read_bytes().count(b"\n") >= lines):
                time.sleep(0.02)
            moments.append(time.perf_counter())
        assert process.wait() == 0
    return (moments[1] - moments[0]) / STEPS


def bare():
    recipe = load_recipe(RECIPE)
    testbed, rows = recipe.data.testbed, recipe.train.global_batch
    model = LlamaForCausalLM(
        LlamaConfig(**to_hugging_face(recipe.model.sized(len(testbed.vocabulary))), use_cache=False)
    )
    adam = torch.optim.AdamW(model.parameters(), recipe.optimizer.lr, fused=True)
    for step, tokens in enumerate(torch.randint(len(testbed.vocabulary), (WARM_UP + STEPS, rows, testbed.seq_len))):
        if step == WARM_UP:
            began = time.perf_counter()
        F.cross_entropy(model(tokens).logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()
    return (time.perf_counter() - began) / STEPS


if __name__ == "__main__":
    trainer, loop = ours(), bare()
    print(f"{1000 * trainer:.0f} ms a step, against {1000 * loop:.0f} ms for a bare loop: {trainer / loop:.2f}x")
