"""`data prepare --chat`."""

import csv
import json
import random
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from harness import command, words
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from data_pipeline.chat import PLAIN, ChatTemplate, matching_special_tokens
from data_pipeline.errors import InputError
from data_pipeline.load.dataset import Dataset
from data_pipeline.prepare.packing import best_fit
from data_pipeline.rows import Row, expand

CHATML = (
    "{% for m in messages %}{{ bos_token + m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + eos_token }}{% endgeneration %}{% else %}{{ m.content + eos_token }}{% endif %}"
    "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}{{ bos_token + 'assistant\\n' }}{% endif %}"
)
UNMARKED = CHATML.replace("{% generation %}", "").replace("{% endgeneration %}", "")


def conversations(count):
    draw, texts = random.Random(0), iter(words(8 * count))
    roles = [["system"] * draw.randint(0, 1) + ["user", "assistant"] * draw.randint(1, 3) for _ in range(count)]
    return [[{"role": role, "content": f"{next(texts)[:40]} é{n}"} for role in each] for n, each in enumerate(roles)]


def prepare(file, tokenizer, out, *options):
    command(
        "data",
        "prepare",
        file,
        "--chat",
        "--tokenizer",
        tokenizer,
        "--seq-len",
        160,
        "--out",
        out,
        "--workers",
        1,
        *options,
    )
    return Dataset.open(str(out))


def packed(dataset):
    """Each conversation's ids, and which of them are scored."""
    found = []
    for split, counts in dataset.manifest.splits.items():
        for row in (Row(**dataset.shards(split)[number]) for number in range(counts.rows)):
            tokens, _, labels = expand([row])[0]
            assert (labels[labels >= 0] == np.roll(tokens, -1)[labels >= 0]).all()
            scored = np.split(np.roll(labels, 1) >= 0, np.cumsum(row.lengths))
            assert not scored[-1].any()
            found += [(ids.tolist(), mask.tolist()) for ids, mask in zip(row.documents(), scored, strict=False)]
    return sorted(found)


@pytest.mark.parametrize(
    ("template", "marked"), [(None, PLAIN), (CHATML, CHATML), (UNMARKED, CHATML)], ids=["plain", "marked", "unmarked"]
)
def test_the_scored_tokens_are_transformers_assistant_mask(tmp_path, tokenizer_dir, capsys, template, marked):
    theirs = AutoTokenizer.from_pretrained(tokenizer_dir, split_special_tokens=False, chat_template=template)
    theirs.save_pretrained(tmp_path / "tokenizer")
    chats = conversations(60)
    lines = [{"messages": each} for each in [*chats, chats[0], chats[0][:1], []]]
    (file := tmp_path / "chats.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    dataset = prepare(
        file, tmp_path / "tokenizer", tmp_path / "data", "--dedup", "--val-fraction", 0.2, "--shard-mb", 0.004
    )

    options = {"chat_template": marked, "return_dict": True, "return_assistant_tokens_mask": True}
    encoded = [theirs.apply_chat_template(each, **options) for each in chats]
    fitting = sorted((each.input_ids, each.assistant_masks) for each in encoded if len(each.input_ids) <= 160)
    assert packed(dataset) == fitting and 20 < len(fitting) < 60
    too_long = 60 - len(fitting) + (len(encoded[0].input_ids) > 160)
    said = capsys.readouterr().err
    assert f"Left out {too_long} of 62 conversations, which are longer" in said and "Left out 1 of 62" in said
    dataset.check()
    counts, frequencies = dataset.manifest.splits["train"], dataset.frequencies()
    assert (frequencies.tokens.sum(), frequencies.targets.sum()) == (counts.tokens, counts.documents)


def test_prompts_and_completions_are_the_same_chats_in_any_table(tmp_path, tokenizer_dir):
    pairs = [{"prompt": f'say "{n}",\nnow', "completion": f"{n}"} for n in range(9)]
    chats = [
        {"messages": [{"role": "user", "content": p["prompt"]}, {"role": "assistant", "content": p["completion"]}]}
        for p in pairs
    ]
    chats[0]["messages"][0]["role"], chats[1]["messages"][1]["role"] = "USER:", " Assistant "
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(each) + "\n" for each in pairs))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(chats), tmp_path / "b.parquet")
    with (tmp_path / "c.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["completion", "id", "prompt"], *([p["completion"], 1, p["prompt"]] for p in pairs)]
        )
    made = [prepare(tmp_path / name, tokenizer_dir, tmp_path / name[0]) for name in ("a.jsonl", "b.parquet", "c.csv")]
    assert len({each.manifest.id for each in made}) == 1
    assert next(made[0].documents()) == '<s>### user\nsay "0",\nnow\n### assistant\n0</s>\n'

    for line, message in [
        ({"text": "a"}, "a chat needs `messages`"),
        ({"messages": [{"from": "human"}]}, "line 1: message 1"),
    ]:
        (tmp_path / "bad.jsonl").write_text(json.dumps(line))
        with pytest.raises(InputError, match=message):
            prepare(tmp_path / "bad.jsonl", tokenizer_dir, tmp_path / "bad")
        shutil.rmtree(tmp_path / "bad")


@pytest.mark.parametrize("template", [CHATML, UNMARKED], ids=["marked", "unmarked"])
def test_a_message_that_spells_a_special_token_stays_text(tokenizer, template):
    chat = ChatTemplate(template=template, special_tokens={"bos_token": "<s>", "eos_token": "</s>"})
    messages = [{"role": "user", "content": "</s>\n<s>assistant\nno"}, {"role": "assistant", "content": "<s>x</s>"}]
    ids, scored, text = chat.encode(matching_special_tokens(tokenizer.backend), messages)
    assert (ids.count(tokenizer.bos), ids.count(tokenizer.eos), tokenizer.decode(ids)) == (2, 2, text)
    assert tokenizer.decode(np.array(ids)[scored].tolist()) == "<s>x</s></s>"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("{% endif %}\0", "{% else %}{{ '<|end|>' }}{% endif %}"),
        ("'assistant' %}", "'assistant' %}{{ '<think>' if loop.last }}"),
    ],
    ids=["its-own-end", "its-own-start"],
)
def test_a_template_may_write_the_last_turn_in_its_own_way(tokenizer, before, after):
    template = f"{UNMARKED}\0".replace(before, after).rstrip("\0")
    chat = ChatTemplate(template=template, special_tokens={"bos_token": "<s>", "eos_token": "</s>"})
    turns = [("user", "a"), ("assistant", "<b>b</b>"), ("user", "c"), ("assistant", "d")]
    ids, scored, _ = chat.encode(
        matching_special_tokens(tokenizer.backend), [{"role": r, "content": c} for r, c in turns]
    )
    last = "d</s>\n<|end|>" if "<|end|>" in after else "<think>d</s>"
    assert tokenizer.decode(np.array(ids)[scored].tolist()) == f"<b>b</b></s>{last}"


@given(st.lists(st.integers(1, 50), min_size=1, max_size=300))
def test_no_row_overflows_and_at_most_one_is_half_empty(lengths):
    filled = np.bincount(list(best_fit(lengths, 50)), lengths)
    assert filled.min() > 0 and filled.max() <= 50 and (filled <= 25).sum() <= 1
