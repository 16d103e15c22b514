"""Reads Hugging Face folders, whether transformers 4 or 5 saved them, and spells them so that both read them alike.

Nothing else opens such a folder's config, tokenizer or generation settings.
"""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from .errors import InputError
from .retries import is_busy_or_cut, retrying
from .sentencepiece_models import adds_prefix_space

Fields = dict[str, Any]
CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
GENERIC_TOKENIZER = "PreTrainedTokenizerFast"  # the one class that takes tokenizer.json as it is, in 4 and in 5
SETTINGS = ("config.json", "generation_config.json", "tokenizer*", "*token*.json", "vocab.*", "merges.txt", "*.jinja")
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json", "heads.safetensors", "foresight.json")
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
LLAMA_FIELDS = {
    *("hidden_size", "hidden_act", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("rms_norm_eps", "rope_theta", "rope_scaling", "max_position_embeddings", "tie_word_embeddings"),
    *("attention_bias", "mlp_bias", "attention_dropout", "output_attentions", "output_hidden_states"),
    "attn_implementation",
}
# Configs are full of tools' notes. A field that is named like this describes the network.
NETWORK_FIELD = re.compile(
    "rope|rotary|window|attention|attn|layer|norm|scal|mult|softcap|logit|bias|expert|head|embed|causal|mlp|hidden"
    "|clip|alibi|residual|parallel_|mup|auto_map"
)


@dataclass(frozen=True)
class ModelFolder:
    path: Path

    @classmethod
    def locate(cls, source: str, weights: bool = False) -> "ModelFolder":
        """Return a local folder, or a hub model's after downloading its settings and, if asked, its weights."""
        from huggingface_hub import snapshot_download

        if (local := Path(source).expanduser()).is_dir():
            return cls(local)
        try:
            download, patterns = retrying(source, is_busy_or_cut), [*SETTINGS, *WEIGHT_FILES * weights]
            return cls(Path(download(snapshot_download, source, allow_patterns=patterns)))
        except (OSError, ValueError) as error:
            cause = " ".join(str(error).split())[:200]
            raise InputError(
                f"{source} is neither a folder nor a readable hub name: {cause}; "
                "if it is gated, accept its licence on the hub and run `hf auth login`"
            ) from None

    def read(self, name: str) -> Fields:
        """Return a JSON file's fields, or none if it is absent."""
        try:
            return dict(json.loads(file.read_bytes())) if (file := self.path / name).exists() else {}
        except (ValueError, TypeError):
            raise InputError(f"{self.path / name} is not a valid JSON object; copy it again") from None

    def config(self) -> Fields:
        """Return the model's config in the spelling of transformers 4, which would ignore `rope_parameters`."""
        if not (fields := self.read(CONFIG)):
            raise InputError(f"{self.path} has no readable {CONFIG}; name a Hugging Face model")
        newer = fields.pop("rope_parameters", None)
        if rope := fields.get("rope_scaling") or newer:  # where there are both, transformers 5 chooses so too
            if not isinstance(rope, dict) or any(isinstance(each, dict) for each in rope.values()):
                raise InputError(f"{self.path} has RoPE settings that are not supported: {str(rope)[:100]}")
            fields |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
            fields["rope_scaling"] = None if rope.get("rope_type", rope.get("type", "default")) == "default" else rope
        if fields.get("model_type") == "llama":
            self._refuse_unknown(fields)
        return fields

    def _refuse_unknown(self, fields: Fields) -> None:
        neutral = {"partial_rotary_factor": 1, "is_causal": True}
        neutral |= {"layer_types": ["full_attention"] * len(fields.get("layer_types") or ())}  # type: ignore[dict-item]
        for key, value in fields.items():
            unknown = NETWORK_FIELD.search(key) and key not in LLAMA_FIELDS and not key.startswith("_")
            if unknown and value is not None and value != neutral.get(key, value and None):
                raise InputError(
                    f"{self.path} has {key}={value}, which a plain Llama lacks; "
                    f"if it has no effect, remove it from {CONFIG}"
                )

    def generation(self) -> Fields:
        """Return the generation settings, with the config's special ids where they name none."""
        ids = {key: value for key, value in self.read(CONFIG).items() if key in TOKEN_IDS}
        given = {key: value for key, value in self.read(GENERATION_CONFIG).items() if value is not None}
        return {key: value for key, value in (ids | given).items() if value is not None and not key.startswith("_")}

    @property
    def has_tokenizer(self) -> bool:
        return any(any(self.path.glob(pattern)) for pattern in ("tokenizer.*", "vocab.*"))

    def tokenizer(self) -> tuple[tokenizers.Tokenizer, Fields]:
        """Return the tokenizer as `AutoTokenizer` would run it, and its special tokens and chat template."""
        config = self.read(TOKENIZER_FILES[1])
        try:
            if (
                config.get("tokenizer_class") == GENERIC_TOKENIZER
                and _spelt_out(config)
                and not any(self.path.glob("*.jinja"))
            ):
                backend = tokenizers.Tokenizer.from_file(str(self.path / TOKENIZER_FILES[0]))
            else:
                backend, config = self._tokenizer_by_transformers()  # whose import takes seconds
        except Exception as error:  # they raise a dozen kinds for a folder that holds no tokenizer
            raise InputError(f"tokenizer {self.path} cannot be read: {' '.join(str(error).split())[:300]}") from None
        backend.encode_special_tokens = bool(config.get("split_special_tokens"))
        backend.no_truncation()
        backend.no_padding()
        return backend, config

    def _tokenizer_by_transformers(self) -> tuple[tokenizers.Tokenizer, Fields]:
        from transformers import AutoTokenizer

        with self._with_files(self._respelt_tokenizer()) as folder:
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if not loaded.is_fast:
            raise InputError("it has no tokenizer.json form; name its sentencepiece model file instead")
        kept = ("chat_template", "split_special_tokens", "model_max_length", "padding_side")
        return loaded.backend_tokenizer, loaded.special_tokens_map | {key: getattr(loaded, key) for key in kept}

    def _respelt_tokenizer(self) -> dict[str, bytes]:
        """Return the files that make a tokenizer from transformers 5 readable. Its tokenizer.json has all its rules."""
        config = self.read(TOKENIZER_FILES[1])
        extra = config.get("extra_special_tokens")
        if not ("backend" in config or config.get("tokenizer_class") == "TokenizersBackend" or isinstance(extra, list)):
            return {}
        if isinstance(extra, list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        for key in ("backend", "is_local", "local_files_only"):
            config.pop(key, None)
        prefix = (self.read(TOKENIZER_FILES[0]).get("pre_tokenizer") or {}).get("add_prefix_space", False)
        config |= {"tokenizer_class": GENERIC_TOKENIZER, "add_prefix_space": prefix}
        return {TOKENIZER_FILES[1]: json.dumps(config).encode()}

    @contextmanager
    def for_transformers(self) -> Iterator[Path]:
        """Yield a view that the installed transformers reads rightly, without the model's own ways of sampling."""
        ids = {key: value for key, value in self.generation().items() if key in TOKEN_IDS}
        files = {CONFIG: json.dumps(self.config()).encode(), GENERATION_CONFIG: json.dumps(ids).encode()}
        with self._with_files(files | self._respelt_tokenizer()) as folder:
            _check_loads_whole(folder, self.path, "rope_parameters" in self.read(CONFIG))
            yield folder

    @contextmanager
    def _with_files(self, files: Mapping[str, bytes]) -> Iterator[Path]:
        """Yield a temporary folder that holds `files`, and links to all our others."""
        with tempfile.TemporaryDirectory(prefix="foresight-") as name:
            for file, content in files.items():
                Path(name, file).write_bytes(content)
            for path in self.path.absolute().iterdir():
                if path.name not in files:
                    Path(name, path.name).symlink_to(path)
            yield Path(name)


def saved_tokenizer(backend: tokenizers.Tokenizer, config: Fields) -> dict[str, bytes]:
    """Return the files from which transformers 4 and 5 both take this very tokenizer."""
    fixed = {
        "tokenizer_class": GENERIC_TOKENIZER,
        "add_bos_token": bool(backend.encode("").ids),  # these two are for llama.cpp
        "add_prefix_space": adds_prefix_space(backend),
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    texts = backend.to_str(), json.dumps(config | fixed, indent=2)
    return {name: text.encode() for name, text in zip(TOKENIZER_FILES, texts, strict=True)}


def _spelt_out(config: Fields) -> bool:
    """Say whether `saved_tokenizer` wrote this config, so that transformers would add nothing to it."""
    return {"add_bos_token", "split_special_tokens", "model_input_names"} <= config.keys() and not (
        {"added_tokens_decoder", "backend"} & config.keys()
    )


def _check_loads_whole(view: Path, source: Path, has_rope: bool) -> None:
    """Refuse a model for which transformers would draw random weights, or drop some, with no more than a warning."""
    from transformers import AutoModelForCausalLM

    try:
        model, found = AutoModelForCausalLM.from_pretrained(
            view, device_map="meta", output_loading_info=True, trust_remote_code=False
        )
    except Exception as error:  # a dozen kinds
        cause = " ".join(str(error).replace(str(view), str(source)).split())[:300]
        raise InputError(f"{source} cannot be loaded: {cause}") from None
    if missing := found["missing_keys"]:
        raise InputError(f"{source} has no tensor {min(missing)}")
    if unused := found["unexpected_keys"]:
        raise InputError(f"{source} holds {min(unused)}, for which its {CONFIG} has no place")
    if has_rope and not {"rope_theta", "rope_parameters"} & vars(type(model.config)()).keys():
        raise InputError(f"{source} has rope_parameters, which this release of transformers cannot give its model")
