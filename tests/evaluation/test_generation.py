"""Decoding, plain and speculative."""

import json
from collections import Counter
from itertools import product

import pytest
import torch
from harness import Job, command, save_jsonl, train
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from data_pipeline.errors import InputError
from data_pipeline.prepare.preparation import Preparation
from megatron_ext.config.model import LlamaConfig
from megatron_ext.eval.generation import Decoder
from megatron_ext.eval.generation.decoder import Detokenizer
from megatron_ext.eval.generation.draft_length import AdaptiveDraftLength, DraftLengthPolicy
from megatron_ext.eval.generation.loading import Network
from megatron_ext.eval.generation.session import DecodingSession, Sampler
from megatron_ext.model.attention import AttentionContext
from megatron_ext.model.batch import Batch
from megatron_ext.model.initialize import initialize
from megatron_ext.model.llama import Llama
from megatron_ext.objectives import Context, States, Term
from megatron_ext.objectives.nextlat import NextLat
from megatron_ext.parallel.tensor import TensorGroup

DRAFTERS = ("nextlat", "mtp", "ds_mtp", "jtp", "soft_mtp")
PROMPTS = ["the model reads every row of", "a", "", "future 🙂 token"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def run(tmp_path_factory, tokenizer_dir):
    """Trained just enough for some drafts to stand, and others not."""
    folder = tmp_path_factory.mktemp("generation")
    corpus = save_jsonl(
        folder / "corpus.jsonl", [f"{PROMPTS[0]} the future, and writes a summary of it.", "a state looks ahead."] * 50
    )
    Preparation([str(corpus)], str(tokenizer_dir), 64, folder / "data", workers=1).run()
    heads = " ".join(f"objectives.{name}.horizon=3" for name in DRAFTERS)
    train(
        Job(
            folder / "run",
            folder / "data",
            f"{heads} model.layers=2 train.steps=30 train.micro_batch=8 checkpoint.every=0",
        )
    )
    return folder / "run"


def by_transformers(folder, prompts, count):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    inputs = [tokenizer(prompt, return_tensors="pt") for prompt in prompts]
    return [
        model.generate(**each, max_new_tokens=count, do_sample=False)[0, each.input_ids.shape[1] :].tolist()
        for each in inputs
    ]


@pytest.fixture(scope="module")
def greedy(run):
    return by_transformers(run / "hf", PROMPTS, 24)


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_greedy_output_equals_transformers_for_every_drafter(run, greedy, drafter):
    for decoder in (Decoder(run, drafter=drafter), Decoder(run / "hf", drafter=drafter, draft_vocabulary=15)):
        for draft in ("none", "auto", 1, 7 if drafter == "nextlat" else 3):
            assert [each.tokens for each in decoder.generate(PROMPTS, max_new_tokens=24, draft=draft)] == greedy
        assert 0 < decoder.policy.accepted.total() < decoder.policy.tried.total() and len(set(greedy[0])) > 8
        assert decoder.generate(PROMPTS[0], max_new_tokens=24, draft=2)[0].tokens == greedy[0]


class Scripted(Sampler):
    """Drafts what it is told to, and keeps the drafter's own logits."""

    def __init__(self):
        super().__init__(torch.Generator())
        vars(self).update(script=[], seen=[])

    def draw(self, weights):
        self.seen.append(weights)
        return torch.tensor(self.script.pop(0))


@pytest.mark.parametrize("drafter", DRAFTERS)
@torch.inference_mode()
def test_with_a_refusal_forced_at_each_depth_rows_roll_back_and_drafts_are_the_trained_heads(run, drafter):
    decoder, sampler = Decoder(run, drafter=drafter), Scripted()
    network, prompts = decoder.network, list(map(decoder.encode, PROMPTS))
    plain = DecodingSession(network, prompts, 40, Sampler(None))
    steps = [plain.start(), *(plain.advance(DraftLengthPolicy(0), [True] * 4) for _ in range(39))]
    truth = [prompt + [step[row][0] for step in steps] for row, prompt in enumerate(prompts)]

    session = DecodingSession(network, prompts, 44, sampler)
    session.start()
    for cycle, length in enumerate([3, 3, 0, 1, 3, 2, 3, 3]):
        lengths, standing = list(session.lengths), [min(length, (row + cycle) % 4) for row in range(4)]
        drafts = [
            [(truth[r][lengths[r] + k] + (k > standing[r])) % 307 for r in range(4)] for k in range(1, length + 1)
        ]
        sampler.script.extend(drafts)
        sampler.seen.clear()
        new = session.advance(DraftLengthPolicy(length), [True] * 4)
        for row, at in enumerate(lengths):
            assert new[row] == truth[row][at + 1 : at + 2 + standing[row]]
            tokens = torch.tensor([truth[row][: at + 1] + [each[row] for each in drafts]])
            batch = Batch(tokens, torch.arange(tokens.shape[1])[None], tokens)
            attention_context, embedded = (
                AttentionContext.of(batch.positions, network.llama.config),
                network.llama.embed_tokens(tokens),
            )
            trunk, hidden = network.llama(embedded, attention_context)
            trained = network.drafter(
                States(trunk, network.llama.norm(hidden), attention_context, {"embedding": embedded}), batch
            )
            for k, logits in enumerate(sampler.seen, 1):
                state = trained[Term("kl" if drafter == "nextlat" else "", k)].states[0, at - 1]
                torch.testing.assert_close(logits[row], network.head @ state, atol=1e-4, rtol=1e-4)


def distance_from_enumeration(sampler, warpers, policy, draft_tokens=None):
    """Chi-squared over its degrees of freedom, for four sampled tokens from a vocabulary of 5."""
    config = LlamaConfig(dim=8, layers=1, heads=2, vocab_size=5)
    llama, drafter = Llama(config, TensorGroup()), NextLat(NextLat.Config(hidden=8), Context(config))
    initialize(torch.nn.ModuleList([llama, drafter]), 0, 0.4)
    head, rows = 0.35 * torch.randn(5, 8, generator=torch.Generator().manual_seed(0)), 20_000
    with torch.inference_mode():
        session = DecodingSession(
            Network(llama, head, drafter, draft_tokens), [[1, 2]] * rows, 4 + 2 * policy.length, sampler
        )
        made = session.start()
        while any(active := [len(each) < 4 for each in made]):
            made = [old + new for old, new in zip(made, session.advance(policy, active), strict=True)]

        every = torch.tensor([[1, 2, *tokens] for tokens in product(range(5), repeat=4)])
        hidden = llama(llama.embed_tokens(every), AttentionContext.of(torch.arange(6).expand(625, -1), config))[1]
        logits = (llama.norm(hidden) @ head.T)[:, 1:-1].flatten(0, 1)
        for warper in warpers:
            logits = warper(None, logits)
        expected = rows * logits.softmax(-1).view(625, 4, 5).gather(2, every[:, 2:, None]).prod(1)[:, 0]
    counts = Counter(tuple(each[:4]) for each in made)
    found, common = torch.tensor([counts[tuple(each)] for each in every[:, 2:].tolist()]), expected >= 5
    assert 0.05 < policy.accepted[1] / policy.tried[1] < 0.9
    return torch.inf if found[expected == 0].any() else float(((found - expected) ** 2 / expected)[common].mean())


@pytest.mark.parametrize(
    ("options", "warpers", "policy", "draft_tokens"),
    [
        ((1,), [], lambda: DraftLengthPolicy(2), None),
        ((0.7, 3), [TemperatureLogitsWarper(0.7), TopKLogitsWarper(3)], lambda: DraftLengthPolicy(3), None),
        ((1.5, None, 0.8), [TemperatureLogitsWarper(1.5), TopPLogitsWarper(0.8)], lambda: DraftLengthPolicy(2), None),
        ((1,), [], lambda: AdaptiveDraftLength([1, 1.1, 1.2, 1.3]), torch.tensor([3, 0, 1])),
    ],
    ids=["plain", "top-k", "top-p", "adaptive-on-part-of-the-vocabulary"],
)
def test_sampled_output_has_the_models_own_distribution(options, warpers, policy, draft_tokens):
    assert (
        distance_from_enumeration(Sampler(torch.Generator().manual_seed(0), *options), warpers, policy(), draft_tokens)
        < 1.4
    )


def test_that_test_fails_if_the_rule_is_broken():
    class Lenient(Sampler):
        def verify(self, logits, drafts, sources):
            return super().verify(logits, drafts, sources if sources is None else 0.8 * sources)

    assert distance_from_enumeration(Lenient(torch.Generator().manual_seed(0), 1), [], DraftLengthPolicy(2)) > 1.4


@pytest.mark.parametrize("acceptance", [0, 0.5, 0.9])
def test_the_adaptive_length_is_near_the_best_fixed_one_on_given_costs(acceptance):
    costs, generator = [1, *(1.25 + 0.07 * length for length in range(12))], torch.Generator().manual_seed(0)
    policy, tokens, spent = AdaptiveDraftLength(costs), 0, 0
    for _ in range(1000):
        most, length = policy.plan(binding=False), 0
        while length < most and (length := length + 1) and policy.goes_on([0.5]):
            pass
        kept = int((torch.rand(length, generator=generator) < acceptance).cumprod(0).sum())
        policy.learn(length, [kept])
        tokens, spent = tokens + kept + 1, spent + costs[length]
    best = max(sum(acceptance**k for k in range(length + 1)) / cost for length, cost in enumerate(costs))
    assert tokens / spent > 0.95 * best


def test_a_seed_fixes_the_output_from_the_run_that_calibrates_onwards(run, tmp_path):
    texts = [
        command("generate", run, "--prompt", "the", "--temperature", 2, "--max-new-tokens", 40, "--seed", seed)
        for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2] and len(list(tmp_path.glob("cache/foresight/draft-costs/*.json"))) == 1


@given(
    st.text("ab é🙂\n", max_size=6),
    st.text("ab é🙂\n", max_size=20),
    st.lists(st.text("ab🙂", min_size=1, max_size=3), max_size=1),
)
def test_streamed_pieces_make_the_text_up_to_the_stop_string(tokenizer, prompt, text, stops):
    before, tokens = tokenizer.encode([prompt, text])
    stream, pieces = Detokenizer(tokenizer.backend, [tokenizer.bos, *before], stops), []
    for token in tokens:
        pieces += [] if stream.stopped else [stream.add(token)]
    assert "".join(pieces) + stream.end() == (text.split(stops[0])[0] if stops else text)


def test_the_command_prints_only_the_continuation_and_refuses_clearly(run, greedy, tokenizer, teacher_run):
    whole = tokenizer.decode([token for token in greedy[0] if token != tokenizer.eos])
    options = ["--prompt", PROMPTS[0], "--max-new-tokens", 24]
    assert command("generate", run, *options) == whole
    lines = command("generate", run, *options, "--prompt", "a", "--stop", whole[5:8]).splitlines()
    assert json.loads(lines[0]) == {"text": whole.split(whole[5:8])[0], "ended_by": "stop"} and len(lines) == 2
    for arguments, message in [
        ([run, "--prompt", "x" * 100], "101 tokens, past the model's context of 64"),
        ([run, *options, "--drafter", "mtp", "--draft", 4], "mtp drafts up to 3"),
        ([run, *options, "--temperature", -1], "temperature"),
        ([teacher_run, *options], "reverse model"),
    ]:
        with pytest.raises(InputError, match=message):
            command("generate", *arguments)


def test_smollm2_continues_as_under_transformers(smollm):
    prompts = ["def fibonacci(n):", "It is a truth universally acknowledged, that"]
    assert [each.tokens for each in Decoder(smollm).generate(prompts, max_new_tokens=10)] == by_transformers(
        smollm, prompts, 10
    )


def test_the_benchmark_reaches_the_report(run, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"text": "the", "kind": "prose"}\n{"text": "a", "kind": "<code>"}\n')
    options = "--prompts", tmp_path / "prompts.jsonl", "--max-new-tokens", 12, "--lengths", 2
    assert "CPU threads. Wrote" in command("bench-decoding", run, *options)
    command("report", run, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("draft auto", "transformers", "speed-up, &lt;code&gt;", "Acceptance by depth"))
    assert "drafts accepted, T = 1" in page and "decoding speed-up, T = 0" in page
    with pytest.raises(InputError, match=r"--prompts is missing, and .* has no validation data"):
        command("bench-decoding", run)
