"""`with_objectives`. It needs no fixture, so that it also runs in an environment with little but transformers 5."""

import json
import os
import pickle

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

from data_pipeline.errors import InputError
from megatron_ext import with_objectives
from megatron_ext.config.model import LlamaConfig
from megatron_ext.objectives import Context, Corpus
from megatron_ext.objectives.registry import BUILT_IN

SIZES = {
    "vocab_size": 61,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
LLAMA = {"num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8, "pad_token_id": 0}
WARMING = {"backbone_weight": 1, "backbone_warmup": 3}
OBJECTIVES = {"nextlat": {"horizon": 2, **WARMING}, "mtp": WARMING | {"schedule": [[1, 1], [3, 0.2]]}, "nitp": WARMING}
LENGTHS = (12, 3, 7, 2, 9, 12, 4, 5)


def plain(kind="qwen2", **changes):
    torch.manual_seed(0)
    settings = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0} if kind in ("gpt2", "bloom") else LLAMA
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **settings, **changes))


def documents():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(1, 61, [length], generator=generator) for length in LENGTHS]


def padded(rows, side="right"):
    """The labels are the ids, padding and all, but for a prompt of two tokens."""
    ids = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_side=side)
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.masked_fill((ids > 0).cumsum(1) == 2, -100),
    }


def gradients(model, *micro_batches):
    model.zero_grad()
    losses = [model(**each).loss / len(micro_batches) for each in micro_batches]
    sum(losses).backward()
    return {"loss": sum(losses).detach()} | {name: each.grad.clone() for name, each in model.named_parameters()}


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        if not name.endswith("k_proj.bias"):  # whose gradient is little but rounding
            assert (actual[name] - wanted).abs().max() <= tolerance * wanted.abs().max(), name


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gpt2"])
def test_padding_packing_and_accumulation_change_nothing(kind):
    rows, model = documents(), with_objectives(plain(kind), **OBJECTIVES, top=WARMING).train()
    whole = gradients(model, batch := padded(rows))
    theirs = batch | {"labels": batch["labels"].masked_fill(batch["attention_mask"] == 0, -100)}
    assert model.losses()["loss/ntp"] == pytest.approx(plain(kind)(**theirs).loss.item(), rel=1e-5)
    assert model.losses()["loss"] == pytest.approx(whole["loss"].item(), rel=1e-5) and len(model.losses()) > 6

    left = padded(rows, "left")
    assert_close(gradients(model, left | {"position_ids": (left["attention_mask"].cumsum(1) - 1).clamp(min=0)}), whole)
    model.begin_step(parts := [padded(rows[:1]), padded(rows[1:4]), padded(rows[4:])])
    assert_close(gradients(model, *parts), whole)

    ids, positions = torch.cat(rows)[None], torch.cat([torch.arange(length) for length in LENGTHS])[None]
    packed = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}
    packed["labels"] = ids.masked_fill(positions == 1, -100)
    assert_close(gradients(model, packed), whole)


def in_a_plain_loop(steps):
    model = with_objectives(plain(), **OBJECTIVES).eval()  # as `from_pretrained` leaves it
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        gradients(model, padded(documents()))
        optimizer.step()
    assert model.objective_steps == steps
    return dict(model.named_parameters())


def by_trainer(folder, resume=None, accumulation=4, **options):
    arguments = {
        "max_steps": 3,
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "optim": "sgd",
        "max_grad_norm": 0,
    }
    arguments |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": accumulation, "save_steps": 1}
    arguments |= {"report_to": [], "use_cpu": True, "disable_tqdm": True} | options
    model = with_objectives(plain(), **OBJECTIVES)
    Trainer(model, TrainingArguments(str(folder), **arguments), padded, documents()).train(resume)
    return dict(model.named_parameters())


def test_trainer_accumulates_warms_up_and_resumes_as_a_plain_loop_would(tmp_path):
    expected = in_a_plain_loop(3)
    assert_close(by_trainer(tmp_path, gradient_checkpointing=True), expected)
    assert_close(by_trainer(tmp_path, resume=str(tmp_path / "checkpoint-1")), expected)


def _under_ddp(rank, folder):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1"
    )
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    model = with_objectives(plain(), **OBJECTIVES).train()
    replica, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        gradients(replica, padded(documents()[rank::2]))
        optimizer.step()
    torch.save([dict(model.named_parameters()), by_trainer(folder, accumulation=2)], folder / f"{rank}.pt")


def test_under_ddp_a_plain_loop_and_trainer_match_one_process(tmp_path):
    torch.multiprocessing.start_processes(_under_ddp, (tmp_path,), 2, start_method="forkserver")
    for weights in torch.load(tmp_path / "1.pt"):
        assert_close(weights, in_a_plain_loop(3))


def test_it_saves_the_plain_model_with_the_heads_beside_it_and_takes_them_up_again(tmp_path):
    model, prompt = (
        with_objectives(plain(tie_word_embeddings=True), nextlat=True, bst={"pairs": 2}, seed=1),
        torch.tensor([[3, 4]]),
    )
    model.save_pretrained(tmp_path)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and loaded.config.architectures == ["Qwen2ForCausalLM"]
    assert loaded.generate(prompt, max_new_tokens=5).equal(model.generate(prompt, max_new_tokens=5))
    assert json.loads((tmp_path / "foresight.json").read_text())["objectives"]["bst"]["pairs"] == 2
    assert "objectives.bst.backward.layers.1.mlp.up_proj.weight" in load_file(tmp_path / "heads.safetensors")
    again = with_objectives(loaded, nextlat=True, bst={"pairs": 2}, seed=1).train()
    assert_close(
        gradients(pickle.loads(pickle.dumps(again)), padded(documents())),
        gradients(model.train(), padded(documents())),
        0,
    )


@pytest.mark.parametrize("how", ["autocast", "weights"])
def test_bf16_is_close_to_fp32(how):
    model = with_objectives(plain(), **OBJECTIVES, top=True, fsp_bow=True).train()
    exact = gradients(model, padded(documents()))
    with torch.autocast("cpu", enabled=how == "autocast"):
        rounded = gradients(model if how == "autocast" else model.bfloat16(), padded(documents()))
    assert_close(rounded, exact, 0.15)


def test_what_a_model_cannot_support_is_refused_by_name():
    for model, objectives, message in [
        (plain(), {"fsp_revlm": {}}, "fsp_revlm: it needs a reverse teacher"),
        (plain(), {"nextlat": 2}, "nextlat: give it True"),
        (plain(), {"nextlatt": {}}, "did you mean nextlat"),
        (plain(), {"nitp": {"layer": 2}}, "nitp: transformers gives"),
        (plain("gemma2"), {"mtp": {}}, "mtp: Gemma2ForCausalLM .* caps its logits"),
        (plain("phi"), {"nextlat": {}}, "nextlat: PhiForCausalLM .* without a bias"),
        (plain().model, {"top": {}}, "top: Qwen2Model .* no causal language model"),
    ]:
        with pytest.raises(InputError, match=message):
            with_objectives(model, **objectives)
    ids = torch.ones(1, 4, dtype=torch.long)
    with pytest.raises(InputError, match="attends across packed documents"):
        with_objectives(plain("bloom"), nextlat=True)(ids, position_ids=torch.tensor([[0, 1, 0, 1]]), labels=ids)


@pytest.mark.parametrize("kind", BUILT_IN)
def test_an_objective_that_is_built_directly_has_drawn_weights(kind):
    context = Context(
        LlamaConfig(dim=32, layers=2, heads=4, vocab_size=61), teacher_dim=32, corpus=Corpus.uniform(61, 16)
    )
    for first, second in zip(*(kind(kind.Config(), context).parameters() for _ in range(2)), strict=True):
        assert first.equal(second) and (first.ndim == 1 or first.std().item() == pytest.approx(0.02, rel=0.15))
