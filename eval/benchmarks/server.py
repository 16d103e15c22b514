"""Evaluates through an OpenAI-compatible server, with the harness's own client, and starts one if asked."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import requests
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI

from data_pipeline.errors import InputError
from data_pipeline.hugging_face import ModelFolder

KEY = "FORESIGHT_SERVER_KEY"  # not OPENAI_API_KEY, which is a secret for another host
CONCURRENT = 64
START_SECONDS, ANSWER_SECONDS = 1800, 3600
# Servers have defaults of their own, and take some from the model's folder.
PLAIN_SAMPLING = {"top_k": -1, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0, "repeat_penalty": 1.0}
PROBES = ("The", "def main(", "In 1900, the", "Question: 12 + 7 =", "import", "It was a dark")
# The server's whole group is ended when this shell's input closes, as it does however we end.
WITH_US = 'bash -c "$1" </dev/null & server=$!; (cat >/dev/null; kill -TERM 0) <&0 & wait $server'


class ServerLM(LocalCompletionsAPI):  # type: ignore[misc]
    """Sends token ids, so that the server's own tokenizer plays no part."""

    def __init__(self, folder: Path, url: str) -> None:
        context = ModelFolder(folder).config().get("max_position_embeddings", 2048)
        super().__init__(
            model=_served_name(url),
            base_url=f"{url}/completions",
            tokenizer=str(folder),
            tokenizer_backend="huggingface",
            max_length=context + 1,
            add_bos_token=True,
            num_concurrent=CONCURRENT,
            timeout=ANSWER_SECONDS,
        )

    @property
    def api_key(self) -> str:
        return os.environ.get(KEY, "none")

    def _create_payload(self, messages: Any, generate: bool = False, **options: Any) -> dict[str, Any]:
        """Give each request a seed of its own: with the harness's one, a problem's samples would all be alike."""
        options["seed"] = int(torch.randint(2**31, ()))
        return PLAIN_SAMPLING | dict(super()._create_payload(messages, generate, **options))

    @staticmethod
    def parse_logprobs(outputs: Any, tokens: Any = None, **options: Any) -> Any:
        if len((outputs["choices"][0].get("logprobs") or {}).get("token_logprobs") or ()) != len(tokens[0]) + 1:
            raise InputError("the server gives no log-probabilities for a prompt; score this task without a server")
        return LocalCompletionsAPI.parse_logprobs(outputs, tokens, **options)

    def sample(self, requests: list[Any]) -> Any:
        return self.generate_until(requests)


@contextmanager
def server_errors() -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, TimeoutError) as error:
        raise InputError(
            f"the server failed: {str(error) or 'it timed out'}; the same command goes on from what was saved"
        ) from None


def check_serves(lm: Any, ours: Any, url: str) -> None:
    """Refuse a server that continues some texts otherwise than the weights that its scores would be filed under."""
    asked = [Instance("generate_until", {}, (text, {"until": [], "max_gen_toks": 4}), 0) for text in PROBES]
    pairs = zip(lm.generate_until(asked), ours.sample(asked), strict=True)
    if sum(theirs.strip() != own.strip() for theirs, own in pairs) > 1:  # rounding may tip one
        raise InputError(
            f"--server: {url} answers otherwise than this model; serve its export, or use --server-command"
        )


@contextmanager
def started(command: str, folder: Path) -> Iterator[str]:
    """Run the command with MODEL and PORT in its environment, and yield its URL once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url, environment = f"http://127.0.0.1:{port}/v1", os.environ | {"MODEL": str(folder), "PORT": str(port)}
    with tempfile.TemporaryFile() as log:
        words = ["bash", "-c", WITH_US, "server", command]
        server = subprocess.Popen(
            words, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
        )
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _answers(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(max(0, log.tell() - 2000))
                    said = log.read().decode(errors="replace")
                    raise InputError(f"--server-command: it served nothing on $PORT, and wrote:\n{said}")
                time.sleep(0.5)
            yield url
        finally:
            _end(server)


def _end(server: "subprocess.Popen[bytes]") -> None:
    """Wait until the server's processes are gone, so that the next model has their memory."""
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGTERM)
        server.communicate()
        for _ in range(100):
            os.killpg(server.pid, 0)
            time.sleep(0.1)
        os.killpg(server.pid, signal.SIGKILL)


def _answers(url: str) -> bool:
    with suppress(InputError):
        return bool(_served_name(url))
    return False


def _served_name(url: str) -> str:
    try:
        (session := requests.Session()).trust_env = False  # no proxy, as in the harness's own client
        reply = session.get(
            f"{url}/models", headers={"Authorization": f"Bearer {os.environ.get(KEY, 'none')}"}, timeout=30
        )
        reply.raise_for_status()
        return str(reply.json()["data"][0]["id"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"--server: {url}/models lists no model ({str(error)[:200]}); its URL usually ends in /v1"
        ) from None
