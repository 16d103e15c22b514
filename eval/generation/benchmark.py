"""`foresight bench-decoding`: drafts against our own cached decoder and transformers', one prompt at a time."""

import time
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from tabulate import tabulate
from tqdm import tqdm

from data_pipeline.atomic import write_file
from data_pipeline.errors import InputError
from megatron_ext.checkpoint.waiting import EVAL
from megatron_ext.devices import hardware

from ..records import read_prompts
from ..scores import DECODING, Decoding, DecodingRow
from .command import decoder_from
from .decoder import Decoder
from .pacing import Pace

ALL, PLAIN, PEER = "all", "plain", "transformers"
Method = Callable[[str, float, int, int], tuple[int, Pace]]  # prompt, temperature, seed, length -> tokens made


@dataclass
class Sum:
    tokens: int = 0
    seconds: float = 0
    cycles: int = 0
    tried: Counter[int] = field(default_factory=Counter)
    accepted: Counter[int] = field(default_factory=Counter)


def bench_decoding(arguments: Namespace) -> None:
    prompts, decoder = read_prompts(arguments.prompts), decoder_from(arguments)
    if not (folder := arguments.out or (decoder.model.run and decoder.model.run / EVAL)):
        raise InputError(f"--out is missing, and {arguments.model} has no run to keep the results in")
    drafter, methods = decoder.network.drafter, {PEER: _peer(decoder), PLAIN: _ours(decoder, "none")}
    if drafter is not None:
        lengths = sorted({min(length, drafter.longest_draft or length) for length in arguments.lengths})
        methods |= {f"draft {draft}": _ours(decoder, draft) for draft in (*lengths, "auto")}

    sums: dict[tuple[float, str, str], Sum] = defaultdict(Sum)
    for temperature in arguments.temperatures:
        for method in methods.values():  # warms up, and calibrates
            method(prompts[0][1], temperature, 0, 2)
        for seed, (kind, prompt) in enumerate(tqdm(prompts, f"temperature {temperature:g}", disable=None, leave=False)):
            for name, method in methods.items():  # in turns, so that a slow spell of the machine falls on all
                began = time.perf_counter()
                tokens, pace = method(prompt, temperature, seed, arguments.max_new_tokens)
                seconds = time.perf_counter() - began
                for total in (sums[temperature, each, name] for each in dict.fromkeys((ALL, kind))):
                    total.tokens, total.seconds, total.cycles = (
                        total.tokens + tokens,
                        total.seconds + seconds,
                        total.cycles + pace.cycles,
                    )
                    total.tried.update(pace.tried)
                    total.accepted.update(pace.accepted)

    device = decoder.network.head.device
    order = sorted(sums, key=lambda key: (key[0], key[1] != ALL, key[1]))
    rows = [_row(key, sums[key], sums[key[0], key[1], PLAIN]) for key in order]
    step = decoder.model.checkpoint.record.step if decoder.model.checkpoint else None
    result = Decoding(
        model=arguments.model,
        step=step,
        drafter=drafter.name if drafter else None,
        hardware=hardware(device),
        rows=rows,
    )
    folder.mkdir(parents=True, exist_ok=True)
    write_file(folder / DECODING, result.model_dump_json().encode())
    table = [
        [*row.model_dump(exclude={"by_depth"}).values(), " ".join(f"{each:.2f}" for each in row.by_depth[:6])]
        for row in rows
    ]
    header = ["temperature", "prompts", "decoder", "tokens/s", "x plain", "accepted a step", "acceptance by depth"]
    print(f"{tabulate(table, header, floatfmt='.2f')}\nOn {hardware}. Wrote {folder / DECODING}")


def _row(key: tuple[float, str, str], total: Sum, plain: Sum) -> DecodingRow:
    rate = total.tokens / total.seconds
    return DecodingRow(
        temperature=key[0],
        prompts=key[1],
        decoder=key[2],
        tokens_per_second=rate,
        speed_up=rate * plain.seconds / plain.tokens,
        accepted=total.accepted.total() / max(1, total.cycles),
        by_depth=[total.accepted[depth] / tried for depth, tried in sorted(total.tried.items())],
    )


def _ours(decoder: Decoder, draft: int | str) -> Method:
    def run(prompt: str, temperature: float, seed: int, length: int) -> tuple[int, Pace]:
        (completion,) = decoder.generate(prompt, max_new_tokens=length, temperature=temperature, seed=seed, draft=draft)
        return len(completion.tokens), decoder.pace

    return run


def _peer(decoder: Decoder) -> Method:
    from transformers import AutoModelForCausalLM

    head = decoder.network.head
    with decoder.model.exported() as folder:
        model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=head.dtype).to(head.device)

    def run(prompt: str, temperature: float, seed: int, length: int) -> tuple[int, Pace]:
        torch.manual_seed(seed)
        tokens = torch.tensor([decoder.encode(prompt)], device=head.device)
        sampling = (
            {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0}
            if temperature
            else {"do_sample": False}
        )
        made = model.generate(
            tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=length, pad_token_id=0, **sampling
        )
        return made.shape[1] - tokens.shape[1], Pace(0)

    return run
