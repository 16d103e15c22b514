"""Runs `foresight generate` and `foresight bench-decoding`."""

import json
import sys
from argparse import Namespace

from tabulate import tabulate

from data_pipeline.atomic import write_file
from data_pipeline.errors import InputError
from data_pipeline.prepare.formats import with_escapes
from megatron_ext.eval.generation.benchmark import held_out_prompts, time_decoding
from megatron_ext.eval.generation.decoder import Decoder, Request
from megatron_ext.eval.records import read_prompts
from megatron_ext.eval.scores import DECODING

from ..model.initialize import seed_for
from ..monitoring.progress import warn


def generate(arguments: Namespace) -> None:
    prompts = [*arguments.prompt, *(text for _, text in (read_prompts(arguments.prompts) if arguments.prompts else ()))]
    if not prompts:
        raise InputError("give --prompt TEXT, or --prompts FILE")
    options = {key: value for key in Request.model_fields if (value := getattr(arguments, key)) is not None}
    options["stop"] = list(map(with_escapes, arguments.stop))
    decoder = decoder_from(arguments)
    longest = max(len(decoder.encode(prompt, arguments.chat)) for prompt in prompts)
    if longest + arguments.max_new_tokens > decoder.source.context:
        warn(f"the text may run past the {decoder.source.context:,} tokens that the model was trained on")
    if len(prompts) == 1 and not arguments.prompts:
        for _, text in decoder.stream(prompts, **options):
            print(text, end="", flush=True)
        print(file=sys.stdout if sys.stdout.isatty() else sys.stderr)  # a pipe gets the continuation alone
        return
    for batch, start in enumerate(range(0, len(prompts), arguments.batch_size)):
        seeded = options | {"seed": seed_for(arguments.seed, batch) % 2**63}  # so that no two batches share their draws
        for completion in decoder.generate(prompts[start : start + arguments.batch_size], **seeded):
            print(json.dumps({"text": completion.text, "ended_by": completion.ended_by}), flush=True)


def decoder_from(arguments: Namespace) -> Decoder:
    return Decoder(arguments.model, arguments.device, arguments.drafter, arguments.draft_vocabulary, arguments.plugin)


def bench_decoding(arguments: Namespace) -> None:
    prompts, decoder = read_prompts(arguments.prompts) if arguments.prompts else [], decoder_from(arguments)
    if not (prompts := prompts or (held_out_prompts(decoder.model.run) if decoder.model.run else [])):
        raise InputError(f"--prompts is missing, and {arguments.model} has no validation data to take them from")
    if not (folder := arguments.out or (decoder.model.run and decoder.model.run.scores)):
        raise InputError(f"--out is missing, and {arguments.model} has no run to keep the results in")
    result = time_decoding(decoder, prompts, arguments.lengths, arguments.temperatures, arguments.max_new_tokens)
    folder.mkdir(parents=True, exist_ok=True)
    write_file(folder / DECODING, result.model_dump_json().encode())
    table = [
        [*row.model_dump(exclude={"by_depth"}).values(), " ".join(f"{each:.2f}" for each in row.by_depth[:6])]
        for row in result.rows
    ]
    header = ["temperature", "prompts", "decoder", "tokens/s", "x plain", "accepted a step", "acceptance by depth"]
    print(f"{tabulate(table, header, floatfmt='.2f')}\nOn {result.hardware}. Wrote {folder / DECODING}")
