"""Models in and out of Hugging Face's format."""

import json
import shutil

import pytest
import sentencepiece
import torch
from harness import Job, assert_close, on_ranks, save_jsonl, train, trainer_for, words
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    GPT2Config,
    LlamaConfig,
    LlamaForCausalLM,
)

from data_pipeline.errors import InputError
from data_pipeline.load.dataset import Dataset
from data_pipeline.prepare.preparation import Preparation
from data_pipeline.rows import Row, expand
from megatron_ext.checkpoint.export import export
from megatron_ext.checkpoint.store import Checkpoint
from megatron_ext.eval.generation import Decoder
from megatron_ext.objectives.accumulator import LossAccumulator


def _logit_shards(job, rows):
    """What the sharded model computes: on the last stage, this rank's columns of the logits."""
    trainer = trainer_for(job)
    stage, seen = trainer.stage, []
    if stage.last:
        stage.model.norm.register_forward_hook(lambda *call: seen.append(call[2] @ stage.head.weight.T))
    trainer.engine.evaluate([(row[None],) for row in rows], 0, LossAccumulator())
    return torch.cat(seen) if seen else None


def assert_same_logits(job, model, rows):
    packed = torch.from_numpy(expand(rows))
    shards = on_ranks(job.recipe().parallel.ranks, _logit_shards, job, packed)
    ours = torch.cat([shard for shard in shards if shard is not None], dim=-1)
    for row, logits in zip(rows, ours, strict=True):
        with torch.no_grad():
            theirs = torch.cat([model(torch.tensor([each.tolist()])).logits[0] for each in row.documents()])
        assert_close({"logits": logits[: len(theirs)]}, {"logits": theirs}, 1e-5)


def test_an_export_from_tp2_pp2_gives_the_trained_models_logits(tmp_path, row_data, rows):
    job = Job(tmp_path / "run", row_data, "parallel.tp=2 parallel.pp=2 objectives.nextlat=on model.init_std=0.3")
    train(job)
    assert_same_logits(job, AutoModelForCausalLM.from_pretrained(job.folder / "hf"), rows)
    heads = {name: weight for name, weight in job.tensors().items() if name.startswith("objectives.")}
    assert_close(load_file(job.folder / "hf" / "heads.safetensors"), heads, 0)

    export(Checkpoint.latest(job.folder), tmp_path / "split", file_bytes=50_000)
    assert len(list((tmp_path / "split").glob("model-*"))) > 2
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "split").state_dict() | heads, job.tensors(), 0)
    with pytest.raises(InputError, match="already exists"):
        export(Checkpoint.latest(job.folder), tmp_path / "split")


def test_the_exported_tokenizer_gives_the_ids_that_training_saw(tmp_path, tokenizer_dir):
    text = "  the model\r\n\treads </s> and <s> \u2581 🙂 ."
    Preparation(
        [str(save_jsonl(tmp_path / "one.jsonl", [text]))], str(tokenizer_dir), 64, tmp_path / "data", 0, workers=1
    ).run()
    train(Job(tmp_path / "run", tmp_path / "data"))
    (document,) = Row(**Dataset.open(str(tmp_path / "data")).shards("train")[0]).documents()
    exported = AutoTokenizer.from_pretrained(tmp_path / "run" / "hf")
    assert [*exported(text).input_ids, exported.eos_token_id] == document.tolist()
    assert exported.decode(document, skip_special_tokens=True) == text
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "hf")
    assert model.generate(**exported("the", return_tensors="pt"), min_new_tokens=3, max_new_tokens=3).shape[1] > 3


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Tied, in several files, with Llama 3's RoPE scaling, heads of their own size, and spare ids."""
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    config = LlamaConfig(
        vocab_size=320, hidden_size=24, intermediate_size=40, num_hidden_layers=3, num_attention_heads=4,
        num_key_value_heads=2, head_dim=16, tie_word_embeddings=True, initializer_range=0.3, rope_theta=100.0,
        rope_scaling={"rope_type": "llama3", **scaling},
    )  # fmt: skip
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("source")
    LlamaForCausalLM(config).save_pretrained(folder, max_shard_size="40KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    return folder


def test_an_imported_llama_gives_its_own_logits_and_trains(tmp_path, source, row_data, rows):
    job = Job(tmp_path, row_data, f"model.init_from={source} parallel.tp=2 parallel.pp=2 objectives.fsp_bow=on")
    original = AutoModelForCausalLM.from_pretrained(source)
    assert_same_logits(job, original, rows)
    train(job)
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert trained.config.rope_scaling == original.config.rope_scaling
    assert not any(a.equal(b) for a, b in zip(trained.parameters(), original.parameters(), strict=True))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_frozen_backbone_stays_as_it_came_while_the_heads_learn(tmp_path, source, row_data, precision):
    settings = f"model.init_from={source} model.frozen=true objectives.nextlat=on objectives.mtp=on parallel.tp=2"
    job = Job(tmp_path, row_data, f"{settings} train.precision={precision} train.clip=1")
    train(job, job.but("train.steps=6"))
    exported, original = (
        AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in (tmp_path / "hf", source)
    )
    assert_close(exported, original, 0)
    first, *_, last = job.metrics()
    assert last["loss/ntp"] == pytest.approx(first["loss/ntp"])
    assert last["loss/mtp"] < first["loss/mtp"] and last["loss/nextlat/kl"] < first["loss/nextlat/kl"]
    with pytest.raises(InputError, match=r"parallel.pp: with model.frozen"):
        job.but("parallel.pp=2").recipe()


def test_what_cannot_be_imported_is_refused_by_name(tmp_path, source, row_data):
    GPT2Config().save_pretrained(tmp_path / "gpt2")
    config = json.loads((source / "config.json").read_text())
    for name, change in {
        "bias": {"attention_bias": True},
        "yarn": {"rope_scaling": {"rope_type": "yarn"}},
        "bare": {},
        "window": {"sliding_window": 8},
    }.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config | change))
    for settings, message in [
        (tmp_path / "gpt2", r"another architecture \(gpt2\)"),
        (tmp_path / "bias", "attention_bias=True"),
        (tmp_path / "yarn", "scales RoPE by 'yarn'"),
        (tmp_path / "window", "sliding_window=8, which a plain Llama lacks"),
        (tmp_path / "bare", "no whole set of safetensors"),
        (f"{source} model.dim=32", "model.dim: .* has 24, not 32"),
    ]:
        with pytest.raises(InputError, match=message):
            Job(tmp_path / "run", row_data, f"model.init_from={settings}").plan()


@pytest.mark.soak
def test_smollm2_gives_its_logits_at_tp3_pp2_and_exports_bit_for_bit(tmp_path, smollm, corpus, row_data):
    settings = f"model.init_from={smollm} parallel.tp=3 parallel.pp=2 train.steps=0 train.global_batch=2"
    with pytest.raises(InputError, match="was made with another tokenizer"):
        Job(tmp_path / "run", row_data, settings).plan()
    Preparation([str(corpus)], str(smollm), 48, tmp_path / "data", workers=1).run()
    job, shards = (
        Job(tmp_path / "run", tmp_path / "data", settings),
        Dataset.open(str(tmp_path / "data")).shards("train"),
    )
    assert_same_logits(job, AutoModelForCausalLM.from_pretrained(smollm), [Row(**shards[0]), Row(**shards[1])])
    train(job)
    ours, theirs = load_file(job.folder / "hf" / "model.safetensors"), load_file(smollm / "model.safetensors")
    assert ours.keys() == theirs.keys()
    assert all(ours[name].view(torch.uint8).equal(weight.view(torch.uint8)) for name, weight in theirs.items())


def test_a_chat_model_saved_by_transformers_5_goes_back_whole(tmp_path, source, tokenizer, row_data):
    chat = shutil.copytree(source, tmp_path / "chat")
    backend = json.loads(tokenizer.backend.to_str()) | {"post_processor": None}
    config = {"tokenizer_class": "TokenizersBackend", "backend": "tokenizers", "extra_special_tokens": ["<unk>"]}
    for name, fields in {
        "tokenizer.json": backend,
        "tokenizer_config.json": config | {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"},
        "generation_config.json": {"eos_token_id": [2, 9], "temperature": 0.6, "do_sample": True},
    }.items():
        (chat / name).write_text(json.dumps(fields))
    (chat / "chat_template.jinja").write_text("<s>{{ messages[0].content }}</s>")
    frozen = Job(tmp_path / "frozen", row_data, f"model.init_from={chat} objectives.mtp=on model.frozen=true")
    train(frozen, tuned := frozen.but("model.frozen=false", tmp_path / "tuned"))
    for job, start in ((frozen, []), (tuned, [tokenizer.bos])):
        exported, (ids,) = AutoTokenizer.from_pretrained(job.folder / "hf"), tokenizer.encode(["a row"])
        assert exported.apply_chat_template([{"content": "a row"}]) == [tokenizer.bos, *ids, tokenizer.eos]
        assert exported.pad_token == "<unk>" and exported("a row").input_ids == start + ids
        generation = GenerationConfig.from_pretrained(job.folder / "hf")
        assert (generation.eos_token_id, generation.temperature) == ([2, 9], 0.6)
        assert Decoder(job.folder).source.eos == {2, 9}

    moved = chat.rename(tmp_path / "moved")
    assert frozen.but(f"model.init_from={moved}").plan().done
    file = next(moved.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    with pytest.raises(InputError, match="other weights"):
        frozen.but(f"model.init_from={moved}").plan()


def test_the_sentencepiece_model_that_llama_cpp_reads_gives_our_ids(teacher_run, tokenizer):
    theirs = sentencepiece.SentencePieceProcessor(str(teacher_run / "hf/tokenizer.model"))
    texts = [*words(50, seed=3), "  two  spaces\r\n\t🙂"]
    assert theirs.encode(texts) == tokenizer.encode(texts)
    assert json.loads((teacher_run / "hf/tokenizer_config.json").read_text())["add_prefix_space"] is False
