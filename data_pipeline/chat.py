"""Renders conversations with a chat template, as transformers does, and finds the assistant's tokens."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from pydantic import BaseModel

from .errors import InputError
from .hugging_face import GENERATION_CONFIG, TOKENIZER_FILES, Fields, ModelFolder
from .tokenizer import Tokenizer, locate_tokenizer

CHAT = "chat.json"  # in a dataset
ASSISTANT = "assistant"
PLAIN = (
    "{{ bos_token }}{% for message in messages %}{{ '### ' + message['role'] + '\\n' }}"
    "{% if message['role'] == 'assistant' %}{% generation %}{{ message['content'] + eos_token }}{% endgeneration %}"
    "{% else %}{{ message['content'] }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### assistant\\n' }}{% endif %}"
)
MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")
PRIVATE = 0xF0000  # a plane of characters that have no meaning
Messages = list[dict[str, Any]]


class ChatTemplate(BaseModel):
    template: str
    special_tokens: dict[str, str]  # which the template may spell, such as `eos_token`

    @classmethod
    def in_config(cls, config: Fields) -> "ChatTemplate | None":
        """Return the template in a tokenizer's settings or, of several, the default."""
        if isinstance(template := config.get("chat_template"), list):
            template = {each["name"]: each["template"] for each in template}
        template = template.get("default") if isinstance(template, dict) else template
        tokens = {key: value for key, value in config.items() if key.endswith("_token") and isinstance(value, str)}
        return cls(template=template, special_tokens=tokens) if template else None

    @classmethod
    def of(cls, name: str, tokenizer: Tokenizer) -> "ChatTemplate":
        """Return the template of the tokenizer with that name, or the plain one."""
        if (path := locate_tokenizer(name)).is_dir():
            config = ModelFolder(path).tokenizer()[1]
        else:  # a sentencepiece model, which may have a config beside it
            config = ModelFolder(path.parent).read(TOKENIZER_FILES[1])
        ends = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
        config |= {key: tokenizer.backend.id_to_token(token) for key, token in ends.items()}
        return cls.in_config(config) or cls(template=PLAIN, special_tokens={key: config[key] for key in ends})

    def encode(
        self, backend: tokenizers.Tokenizer, messages: Messages, tools: Any = None, reply: bool = False
    ) -> tuple[list[int], NDArray[np.bool_], str]:
        """Return the ids, which of them the assistant wrote, and their text. With `reply`, they ask for its turn.

        `backend` must match special tokens in text. Where a message spells one, that stays text.
        """
        special = [each.content for each in backend.get_added_tokens_decoder().values() if each.special]
        hidden = {
            each: chr(PRIVATE + ord(each[0]) % 0xFFFE) + each[1:]
            for each in special
            if any(each in (message.get("content") or "") for message in messages)
        }
        for plain, disguised in hidden.items():
            messages = [
                m | {"content": m["content"].replace(plain, disguised)} if m.get("content") else m for m in messages
            ]
        text, spans = self._render(messages, tools, reply)
        if not (reply or MARKS_TURNS.search(self.template)):
            spans = [
                self._span(text, messages, n, tools, special)
                for n, m in enumerate(messages)
                if m["role"] == ASSISTANT and n
            ]
        cuts = sorted({at.start() + 1 for each in hidden.values() for at in re.finditer(re.escape(each), text)})
        for plain, disguised in hidden.items():
            text = text.replace(disguised, plain)
        ids, offsets = list[int](), list[tuple[int, int]]()
        for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True):
            encoding = backend.encode(text[start:stop], add_special_tokens=False)
            ids += encoding.ids
            offsets += [(start + first, start + last) for first, last in encoding.offsets]
        firsts, lasts = np.array(offsets, np.int64).reshape(-1, 2).T
        scored = np.zeros(len(ids), bool)
        for start, stop in spans:
            scored |= (firsts < stop) & (np.maximum(lasts, firsts + 1) > start)
        return ids, scored, text

    def added_to(self, files: dict[str, bytes], tokenizer: Tokenizer) -> dict[str, bytes]:
        """Return a model's tokenizer files with this template, and with the token that ends a turn as an EOS."""
        config = json.loads(files[TOKENIZER_FILES[1]]) | self.special_tokens
        config |= {"chat_template": self.template, "split_special_tokens": False}
        generation: Fields = {"bos_token_id": tokenizer.bos, "eos_token_id": tokenizer.eos}
        generation |= json.loads(files.get(GENERATION_CONFIG, b"{}"))
        backend = matching_special_tokens(tokenizer.backend)
        ids, scored, _ = self.encode(backend, [{"role": role, "content": "a"} for role in ("user", ASSISTANT)])
        special = {number for number, each in backend.get_added_tokens_decoder().items() if each.special}
        last = [token for token in np.array(ids)[scored].tolist() if token in special][-1:]
        ends: Sequence[int] = np.atleast_1d(generation["eos_token_id"]).tolist()
        generation |= {"eos_token_id": [*ends, *last]} if set(last) - set(ends) else {}
        changed = {TOKENIZER_FILES[1]: config, GENERATION_CONFIG: generation}
        return files | {name: json.dumps(fields, indent=2).encode() for name, fields in changed.items()}

    def _render(self, messages: Messages, tools: Any, reply: bool) -> tuple[str, list[tuple[int, int]]]:
        from jinja2 import TemplateError
        from transformers.utils.chat_template_utils import render_jinja_template  # whose import takes seconds

        try:
            (text,), spans = render_jinja_template(
                [messages],
                tools=tools,
                chat_template=self.template,
                return_assistant_tokens_mask=bool(MARKS_TURNS.search(self.template)),
                add_generation_prompt=reply,
                **self.special_tokens,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the chat template refuses the conversation {_start_of(messages)}: {error}") from None
        return text, spans[0] if spans else []

    def _span(self, text: str, messages: Messages, turn: int, tools: Any, special: list[str]) -> tuple[int, int]:
        """Find a turn that the template does not mark, by rendering the conversation up to its start and its end."""
        before = self._render(messages[:turn], tools, reply=True)[0]
        with_it, content = self._render(messages[: turn + 1], tools, reply=False)[0].rstrip(), messages[turn]["content"]
        if text.startswith(before):
            if text.startswith(with_it) and len(with_it) > len(before):
                return len(before), len(with_it)
            # Some templates write the last turn in a way of its own. An earlier one is then its text and an end token.
            ends = "|".join(map(re.escape, sorted(special, key=len, reverse=True)))
            if found := re.compile(rf"\s*{re.escape(content.strip())}\s*({ends})").match(text, len(before)):
                return found.span()
        raise InputError(
            f"the chat template rewrites earlier turns of the conversation {_start_of(messages)}; "
            "mark the assistant's in it with {% generation %} and {% endgeneration %}"
        )


def matching_special_tokens(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Return a copy that reads the special tokens which a template spells."""
    copy = tokenizers.Tokenizer.from_str(backend.to_str())
    copy.encode_special_tokens = False
    return copy


def _start_of(messages: Messages) -> str:
    return f"that starts with {str(messages[0].get('content'))[:60]!r}"
