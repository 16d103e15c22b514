"""Loads a Hugging Face folder as one of the harness's language models, on one device or several."""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from functools import partialmethod
from importlib.util import find_spec
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from lm_eval.api.model import LM
from lm_eval.api.registry import get_model

from data_pipeline.errors import InputError
from data_pipeline.processes import become_child_of
from megatron_ext.checkpoint.export import About
from megatron_ext.config.recipe import Evaluation
from megatron_ext.launch.devices import chosen_devices


def devices_for(settings: Evaluation) -> list[str]:
    devices = chosen_devices(settings.device.split(",") if settings.device else [])
    if settings.backend == "vllm" and not (find_spec("vllm") and "cpu" not in devices):
        raise InputError("--backend: vllm needs a GPU and `pip install vllm`; or use hf")
    return devices


def precision_on(devices: list[str]) -> str:
    return "float32" if "cpu" in devices else "auto"


@contextmanager
def language_model(folder: Path, settings: Evaluation) -> Iterator[Any]:
    """Yield the harness's model. The folder's tokenizer decides on BOS, so that token ids match training."""
    devices = devices_for(settings)
    arguments = {"pretrained": str(folder), "dtype": precision_on(devices), "batch_size": settings.batch_size}
    if settings.served_by:
        with _served(folder, settings, arguments | {"device": "cpu", "dtype": "auto"}) as lm:
            yield lm
    elif settings.backend == "vllm":
        if settings.device and settings.device != "cuda":
            raise InputError("--device: vllm takes every visible GPU; set CUDA_VISIBLE_DEVICES instead")
        yield _load("vllm", arguments | {"data_parallel_size": len(devices)})
    elif len(devices) == 1:
        yield _load("hf", arguments | {"device": devices[0]})
    else:
        lm = DataParallelLM([arguments | {"device": device} for device in devices])
        try:
            yield lm
        finally:
            for worker in lm.workers:
                worker.kill()


@contextmanager
def _served(folder: Path, settings: Evaluation, on_cpu: dict[str, Any]) -> Iterator[Any]:
    from .server import ServerLM, check_serves, server_errors, started

    if settings.server and settings.server_command:
        raise InputError("--server names one that runs, and --server-command starts one; give only one")
    with (
        server_errors(),
        nullcontext(settings.server) if settings.server else started(str(settings.server_command), folder) as url,
    ):
        lm = _with_our_rules(ServerLM, folder)(folder, url.rstrip("/").removesuffix("/completions"))
        if settings.server:
            check_serves(lm, _load("hf", on_cpu), url)
        yield lm


def _with_our_rules(kind: Any, folder: Path) -> Any:
    class Model(kind):  # type: ignore[misc]
        def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
            """The harness adds a BOS itself. A second would be a target, as it never was for us."""
            ours = copy(self)
            about = About.read(folder)
            # An import that was not trained scores as its source does. Our own exports split special tokens.
            if about and (not about.untrained_import or self.tokenizer.split_special_tokens):
                ours.add_bos_token = False
            return super(Model, ours).loglikelihood_rolling(requests, disable_tqdm)

        def _loglikelihood_tokens(self, requests: list[Any], *more: Any, **options: Any) -> list[tuple[float, bool]]:
            """Score an answer that is longer than the context piece by piece. The harness would end on it."""
            pieces, counts = [], []
            for key, context, answer in requests:
                size = max(1, self.max_length // 2 if len(answer) > self.max_length else len(answer))
                counts.append(len(starts := range(0, len(answer) or 1, size)))
                pieces += [(key, context + answer[:start], answer[start : start + size]) for start in starts]
            results = iter(super()._loglikelihood_tokens(pieces, *more, **options))
            parts = [list(islice(results, count)) for count in counts]
            return [(sum(each for each, _ in part), all(greedy for _, greedy in part)) for part in parts]

    return Model


def _load(backend: str, arguments: dict[str, Any]) -> Any:
    class Model(_with_our_rules(get_model(backend), Path(arguments["pretrained"]))):  # type: ignore[misc]
        def sample(self, requests: list[Any], disable_tqdm: bool = True) -> Any:
            """Decode in context: by itself, a continuation can lose its first space, and so its indentation."""
            anchor, decode = self.tokenizer.encode("a", add_special_tokens=False), self.tokenizer.decode

            def in_context(tokens: int | list[int], skip_special_tokens: bool = True) -> str:
                tokens = tokens if isinstance(tokens, list) else [tokens]
                return decode(anchor + tokens, skip_special_tokens=skip_special_tokens)[len(decode(anchor)) :]

            (ours := copy(self)).tok_decode = in_context
            return ours.generate_until(requests, disable_tqdm)

    lm = Model(**arguments)
    if backend == "hf" and lm.tokenizer.pad_token_id >= lm.model.get_input_embeddings().num_embeddings:
        lm.tokenizer.pad_token = lm.tokenizer.eos_token
    return lm


class DataParallelLM(LM):  # type: ignore[misc]
    """This model splits each list of requests over one process per device."""

    def __init__(self, arguments: list[dict[str, Any]]) -> None:
        from transformers import AutoTokenizer

        super().__init__()
        context = multiprocessing.get_context("spawn")
        self.tok_encode = AutoTokenizer.from_pretrained(arguments[0]["pretrained"]).encode
        self.pipes, self.workers = [], []
        for each in arguments:
            ours, theirs = context.Pipe()
            self.workers.append(context.Process(target=_serve, args=(theirs, each, os.getpid()), daemon=True))
            self.workers[-1].start()
            self.pipes.append(ours)
            theirs.close()
        self.max_length = self._answers()[0]

    def _dispatch(self, method: str, requests: list[Any], quiet: bool = False) -> list[Any]:
        results, count = [None] * len(requests), len(self.pipes)
        for number, pipe in enumerate(self.pipes):
            pipe.send((method, requests[number::count], int(torch.randint(2**31, ())), quiet or number > 0))
        for number, answers in enumerate(self._answers()):
            results[number::count] = answers
        return results

    loglikelihood = partialmethod(_dispatch, "loglikelihood")
    loglikelihood_rolling = partialmethod(_dispatch, "loglikelihood_rolling")
    generate_until = partialmethod(_dispatch, "generate_until")
    sample = partialmethod(_dispatch, "sample", quiet=True)

    def _answers(self) -> list[Any]:
        try:
            return [pipe.recv() for pipe in self.pipes]
        except (EOFError, ConnectionError):
            raise InputError("a device's process failed; its error, if any, is above") from None


def _serve(pipe: Connection, arguments: dict[str, Any], parent: int) -> None:
    become_child_of(parent)
    lm = _load("hf", arguments)
    pipe.send(lm.max_length)
    while True:
        method, requests, seed, quiet = pipe.recv()
        torch.manual_seed(seed)
        pipe.send(getattr(lm, method)(requests, disable_tqdm=quiet) if requests else [])
