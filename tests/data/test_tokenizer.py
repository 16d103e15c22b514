import io

import pytest
import sentencepiece
from harness import words
from hypothesis import example, given
from hypothesis import strategies as st

from data_pipeline.errors import InputError
from data_pipeline.prepare.formats import ReadOptions
from data_pipeline.prepare.sources import find_units
from data_pipeline.prepare.tokenizer_training import train_tokenizer
from data_pipeline.tokenizer import load_tokenizer


@given(
    st.text()
    | st.lists(st.sampled_from([" ", "\t", "\r\n", "the", "\u2581", "<s>", "</s>", "<unk>", "<0x41>"])).map("".join)
)
@example("def f():\r\n\treturn  '🙂'  \n\n")
def test_any_text_comes_back_exactly_and_none_is_a_special_token(tokenizer, text):
    (ids,) = tokenizer.encode([text])
    assert tokenizer.decode(ids) == text and not {0, tokenizer.bos, tokenizer.eos} & set(ids)


def test_ids_are_sentencepieces_own_on_real_code_and_prose(tmp_path, real_data):
    units = find_units(["python-stdlib", str(real_data / "text" / "shakespeare.txt")], ReadOptions())
    tokenizer = train_tokenizer(units, 2000, tmp_path, sample=2_000_000)
    texts = [text[:20_000] for unit in units for text in list(unit.documents())[::10]]
    assert tokenizer.encode(texts) == sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(
        texts
    )


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "unigram", "vocab_size": 40},
        {"model_type": "bpe", "vocab_size": 60, "bos_id": -1, "user_defined_symbols": ["<sep>"]},
        {
            "model_type": "bpe",
            "vocab_size": 320,
            "byte_fallback": True,
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
        },
    ],
)
def test_an_existing_sentencepiece_model_keeps_its_ids(tmp_path, options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words(300)), model_writer=model, minloglevel=2, **options
    )
    (tmp_path / "theirs.model").write_bytes(model.getvalue())
    ours, theirs = (
        load_tokenizer(str(tmp_path / "theirs.model")),
        sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()),
    )
    texts = [*words(50, seed=1), "  the  model ", "the ﬁ 🙂🙂\trow", "a<sep>row and <sep> the <s>"]
    assert ours.encode(texts) == theirs.encode(texts)
    assert ours.bos == (ours.eos if "bos_id" in options else theirs.bos_id())
    assert bool(ours.altered(texts, ours.encode(texts))) == ("byte_fallback" not in options)


def test_a_hugging_face_tokenizer_keeps_its_ids_and_special_spellings_stay_text(tmp_path, smollm):
    from transformers import AutoTokenizer

    ours, text = load_tokenizer(str(smollm)), "def f():\r\n\treturn '🙂 日本語'"
    assert ours.encode([text]) == [AutoTokenizer.from_pretrained(smollm)(text).input_ids]
    assert ours.eos not in ours.encode(["a <|endoftext|> b"])[0]
    ours.save(tmp_path)
    assert load_tokenizer(str(tmp_path)).fingerprint == ours.fingerprint
    assert AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == [ours.bos, *ours.encode([text])[0]]


@pytest.mark.parametrize(
    ("size", "message"), [(100, "too small"), (262, "too small for this text"), (9999, "too large")]
)
def test_an_impossible_vocabulary_size_is_refused(tmp_path, corpus, size, message):
    with pytest.raises(InputError, match=message):
        train_tokenizer(find_units([str(corpus)], ReadOptions()), size, tmp_path / "out")
    assert not list(tmp_path.iterdir())
