"""Converts Llama configs to and from Hugging Face's format, and finds a model's files."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from data_pipeline.errors import InputError

from ..config.model import LlamaConfig

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
KEYS = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "ffn_dim": "intermediate_size",
    "head_dim": "head_dim",
    "tie_embeddings": "tie_word_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
}
DEFAULTS = {"rope_theta": 10_000.0, "norm_eps": 1e-6}  # where Hugging Face's differ from ours
FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}


def to_hugging_face(config: LlamaConfig) -> dict[str, Any]:
    scaling = config.rope_scaling and {"rope_type": "llama3", **config.rope_scaling.model_dump()}
    sizes = {theirs: getattr(config, ours) for ours, theirs in KEYS.items()} | {"head_dim": config.head_size}
    return {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **sizes, **FIXED, "rope_scaling": scaling}


def locate(source: str, *patterns: str) -> Path:
    """Return the folder of a local model, or of a hub model after downloading the files that match `patterns`."""
    from huggingface_hub import snapshot_download

    if (local := Path(source).expanduser()).is_dir():
        return local
    try:
        return Path(snapshot_download(source, allow_patterns=list(patterns)))
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{source} is neither a folder nor a readable hub name: {cause}") from None


def read_fields(source: str) -> dict[str, Any]:
    try:
        return dict(json.loads((locate(source, "config.json") / "config.json").read_bytes()))
    except (OSError, ValueError):
        raise InputError(f"{source} has no readable config.json; name a Hugging Face model") from None


def read_config(source: str) -> LlamaConfig:
    fields = read_fields(source)
    if fields.get("model_type") != "llama":
        kind = ", ".join([str(fields.get("model_type")), *(fields.get("architectures") or [])])
        raise InputError(f"{source} is another architecture ({kind}); only a Llama is supported")
    for key, value in (FIXED | {"quantization_config": None}).items():
        if fields.get(key, value) != value:
            raise InputError(f"{source} has {key}={fields[key]}; only a plain Llama is supported")

    rope = dict(fields.get("rope_parameters") or fields.get("rope_scaling") or {})  # transformers 5, or 4
    fields["rope_theta"] = rope.pop("rope_theta", fields.get("rope_theta"))
    old_kind = rope.pop("type", "default")
    if (kind := rope.pop("rope_type", old_kind)) not in ("default", "llama3"):
        raise InputError(f"{source} scales RoPE by {kind!r}; only Llama 3's scaling is supported")
    sizes = {ours: fields[theirs] for ours, theirs in KEYS.items() if fields.get(theirs) is not None}
    try:
        config = LlamaConfig(**(DEFAULTS | sizes), rope_scaling=rope if kind == "llama3" else None)  # type: ignore[arg-type]
    except ValidationError as error:
        raise InputError(f"the config.json of {source} has no valid {error.errors()[0]['loc']}") from None
    return config.model_copy(update={"head_dim": None}) if config.head_size * config.heads == config.dim else config
