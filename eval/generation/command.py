"""`foresight generate`."""

import json
import sys
from argparse import Namespace

from data_pipeline.errors import InputError
from megatron_ext.model.initialize import seed_for
from megatron_ext.training.progress import warn

from ..records import read_prompts
from .decoder import Decoder, Request


def generate(arguments: Namespace) -> None:
    prompts = [*arguments.prompt, *(text for _, text in (read_prompts(arguments.prompts) if arguments.prompts else ()))]
    if not prompts:
        raise InputError("give --prompt TEXT, or --prompts FILE")
    options = {key: value for key in Request.model_fields if (value := getattr(arguments, key)) is not None}
    options["stop"] = [stop.replace(r"\n", "\n").replace(r"\t", "\t") for stop in arguments.stop]
    decoder = decoder_from(arguments)
    longest = max(len(decoder.encode(prompt)) for prompt in prompts)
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
