"""Times speculative decoding against our own cached decoder and transformers', one prompt at a time."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from tqdm import tqdm

from megatron_ext.launch.devices import hardware
from megatron_ext.runs.directory import RunDirectory
from megatron_ext.training.run import open_mixture

from ..scores import Decoding, DecodingRow
from .decoder import Decoder
from .draft_length import DraftLengthPolicy

ALL, PLAIN, PEER = "all", "plain", "transformers"
PROMPTS, PROMPT_TOKENS = 16, 128  # from each source
# A method takes a prompt, a temperature, a seed and a length, and returns its token count and draft statistics.
Method = Callable[[str, float, int, int], tuple[int, DraftLengthPolicy]]


@dataclass
class Totals:
    tokens: int = 0
    seconds: float = 0
    cycles: int = 0
    tried: Counter[int] = field(default_factory=Counter)
    accepted: Counter[int] = field(default_factory=Counter)


def held_out_prompts(run: RunDirectory) -> list[tuple[str, str]]:
    """Return the starts of some of a run's validation rows, each with the name of its source as its kind."""
    prompts, sources = [], open_mixture(run.recipe().data, PROMPTS).sources
    for source in sources:
        shards, decode = source.dataset.shards("val"), source.dataset.tokenizer().backend.decode
        starts = [shards[row]["tokens"][: source.dataset.manifest.seq_len // 4][:PROMPT_TOKENS] for row in source.val]
        prompts += [(source.name if len(sources) > 1 else ALL, decode(each.tolist())) for each in starts]
    return prompts


def time_decoding(
    decoder: Decoder, prompts: list[tuple[str, str]], lengths: list[int], temperatures: list[float], new_tokens: int
) -> Decoding:
    """Time each decoder on each prompt. `prompts` holds (kind, text) pairs."""
    drafter = decoder.network.drafter
    methods = {} if decoder.network.predict else {PEER: _transformers_method(decoder)}  # which needs a plain Llama
    methods[PLAIN] = _our_method(decoder, "none")
    if drafter is not None:
        lengths = sorted({min(length, drafter.longest_draft or length) for length in lengths})
        methods |= {f"draft {draft}": _our_method(decoder, draft) for draft in (*map(str, lengths), "auto")}

    sums: dict[tuple[float, str, str], Totals] = defaultdict(Totals)
    for temperature in temperatures:
        for method in methods.values():  # warms up, and calibrates
            method(prompts[0][1], temperature, 0, 2)
        for seed, (kind, prompt) in enumerate(tqdm(prompts, f"temperature {temperature:g}", disable=None, leave=False)):
            for name, method in methods.items():  # interleaved, so that a slow spell affects every method alike
                began = time.perf_counter()
                tokens, policy = method(prompt, temperature, seed, new_tokens)
                seconds = time.perf_counter() - began
                for total in (sums[temperature, each, name] for each in dict.fromkeys((ALL, kind))):
                    total.tokens += tokens
                    total.seconds += seconds
                    total.cycles += policy.cycles
                    total.tried.update(policy.tried)
                    total.accepted.update(policy.accepted)

    device = decoder.network.head.device
    order = sorted(sums, key=lambda key: (key[0], key[1] != ALL, key[1]))
    rows = [_row(key, sums[key], sums[key[0], key[1], PLAIN]) for key in order]
    step = decoder.model.checkpoint.record.step if decoder.model.checkpoint else None
    head = drafter.name if drafter else None
    name, weights = decoder.model.name, decoder.model.weights
    return Decoding(model=name, weights=weights, step=step, drafter=head, hardware=hardware(device), rows=rows)


def _row(key: tuple[float, str, str], total: Totals, plain: Totals) -> DecodingRow:
    throughput = total.tokens / total.seconds
    return DecodingRow(
        temperature=key[0],
        prompts=key[1],
        decoder=key[2],
        tokens_per_second=throughput,
        speed_up=throughput * plain.seconds / plain.tokens,
        accepted=total.accepted.total() / max(1, total.cycles),
        by_depth=[total.accepted[depth] / tried for depth, tried in sorted(total.tried.items())],
    )


def _our_method(decoder: Decoder, draft: str) -> Method:
    def run(prompt: str, temperature: float, seed: int, length: int) -> tuple[int, DraftLengthPolicy]:
        (completion,) = decoder.generate(prompt, max_new_tokens=length, temperature=temperature, seed=seed, draft=draft)
        return len(completion.tokens), decoder.policy

    return run


def _transformers_method(decoder: Decoder) -> Method:
    from transformers import AutoModelForCausalLM

    head = decoder.network.head
    with decoder.model.exported() as folder:
        model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=head.dtype).to(head.device)

    def run(prompt: str, temperature: float, seed: int, length: int) -> tuple[int, DraftLengthPolicy]:
        torch.manual_seed(seed)
        tokens = torch.tensor([decoder.encode(prompt)], device=head.device)
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0}
        options = {"max_new_tokens": length, "pad_token_id": 0} | (sampling if temperature else {"do_sample": False})
        output = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
        return output.shape[1] - tokens.shape[1], DraftLengthPolicy(0)

    return run
