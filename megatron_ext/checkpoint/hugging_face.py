"""Converts Llama configs to and from Hugging Face's fields."""

from typing import Any

from pydantic import ValidationError

from data_pipeline.errors import InputError
from data_pipeline.hugging_face import ModelFolder

from ..config.model import LlamaConfig
from .names import KEYS

DEFAULTS = {"rope_theta": 10_000.0, "norm_eps": 1e-6}  # where Hugging Face's differ from ours
FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}


def to_hugging_face(config: LlamaConfig) -> dict[str, Any]:
    scaling = config.rope_scaling and {"rope_type": "llama3", **config.rope_scaling.model_dump()}
    sizes = {theirs: getattr(config, ours) for ours, theirs in KEYS.items()} | {"head_dim": config.head_size}
    return {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **sizes, **FIXED, "rope_scaling": scaling}


def read_config(folder: ModelFolder) -> LlamaConfig:
    fields, source = folder.config(), folder.path
    if fields.get("model_type") != "llama":
        kind = ", ".join([str(fields.get("model_type")), *(fields.get("architectures") or [])])
        raise InputError(f"{source} is another architecture ({kind}); only a Llama is supported")
    for key, value in (FIXED | {"quantization_config": None}).items():
        if fields.get(key, value) != value:
            raise InputError(f"{source} has {key}={fields[key]}; only a plain Llama is supported")

    rope = dict(fields.get("rope_scaling") or {})
    old_kind = rope.pop("type", "default")
    if (kind := rope.pop("rope_type", old_kind)) not in ("default", "llama3"):
        raise InputError(f"{source} scales RoPE by {kind!r}; only Llama 3's scaling is supported")
    sizes = {ours: fields[theirs] for ours, theirs in KEYS.items() if fields.get(theirs) is not None}
    try:
        config = LlamaConfig(**(DEFAULTS | sizes), rope_scaling=rope if kind == "llama3" else None)  # type: ignore[arg-type]
    except ValidationError as error:
        raise InputError(f"the config.json of {source} has no valid {error.errors()[0]['loc']}") from None
    return config.model_copy(update={"head_dim": None}) if config.head_size * config.heads == config.dim else config
