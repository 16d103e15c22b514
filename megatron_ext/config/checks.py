"""Rejects combinations of recipe keys that cannot run."""

from data_pipeline.errors import InputError

from .model import TransformerConfig
from .recipe import LENGTHS, Recipe
from .section import suggest

TEACHER_SECTIONS = ("model", "data", "train", "optimizer", "parallel")
FP8_MULTIPLE = 16  # of every dimension of a matmul, on a GPU


def check_recipe(recipe: Recipe) -> None:
    model, train, layout, data = recipe.model, recipe.train, recipe.parallel, recipe.data
    _check_shape(model)
    check_tensor_split(model, layout.tp)
    _check_pipeline(recipe)
    _check_teacher_keys(recipe)
    if train.global_batch % (multiple := layout.replicas * train.micro_batch):
        raise InputError(
            f"train.global_batch: {train.global_batch} is not a multiple of parallel.dp x train.micro_batch "
            f"({layout.replicas} x {train.micro_batch}); use {-(-train.global_batch // multiple) * multiple}, "
            "or change one of those"
        )
    if sum(getattr(train, key) is not None for key in LENGTHS) != 1:
        raise InputError("train.steps: set exactly one of train.steps, train.epochs and train.tokens")
    for key in ("path", "prepare", "testbed"):
        if data.mixture and getattr(data, key):
            raise InputError(f"data.mixture: it replaces data.{key}; set only one of them")
    if data.prepare and data.testbed:
        raise InputError("data.testbed: it replaces data.prepare; set only one of them")
    if not (data.path or data.mixture or data.prepare or data.testbed):
        raise InputError("data.path: it is missing; set it to a folder from `foresight data prepare`")
    saves = recipe.checkpoint
    for key, every in (("checkpoint.keep_every", saves.keep_every), ("evaluation.every", recipe.evaluation.every)):
        if every and (not saves.every or every % saves.every):
            raise InputError(f"{key}: {every} is not a multiple of checkpoint.every; change one")
    if recipe.evaluation.tasks and data.reverse:
        raise InputError("evaluation.tasks: a reverse model cannot be evaluated; set it to []")
    if recipe.optimizer.decay_steps and recipe.optimizer.schedule != "wsd":
        raise InputError("optimizer.decay_steps: only the wsd schedule has them; set optimizer.schedule=wsd")
    if recipe.wandb.offline and recipe.wandb.project is None:
        raise InputError("wandb.project: it is missing; naming one switches wandb on")
    for name, source in data.mixture.items():
        if source.prepare and not (source.prepare.tokenizer or model.init_from or recipe.branch_from):
            raise InputError(f"data.mixture.{name}.prepare.tokenizer: it is missing; a mixture shares one, so name it")
    if model.frozen and not model.init_from:
        raise InputError("model.frozen: a random backbone is no use frozen; set model.init_from")
    if model.frozen and not recipe.added_objectives:
        raise InputError("model.frozen: nothing is left to train; name an objective")
    if model.frozen and layout.pipeline.stages > 1:
        raise InputError("parallel.pp: with model.frozen, earlier stages would have nothing to train; use 1, and 1f1b")


def _check_pipeline(recipe: Recipe) -> None:
    layout, layers, train = recipe.parallel, recipe.model.layers, recipe.train
    stages = layout.pipeline.stages
    if layout.zero > 1 and stages > 1:
        advice = "use 1, or parallel.pp=1 with 1f1b"
        raise InputError(f"parallel.zero: level {layout.zero} does not run under a pipeline; {advice}")
    if stages > layers:
        most = layers * layout.pp // stages
        advice = f"use {most} or fewer" if most else "use parallel.schedule=1f1b"
        raise InputError(f"parallel.pp: {stages} stages are more than model.layers; {advice}")
    if layout.split is not None and (len(layout.split), sum(layout.split)) != (stages, layers):
        expected = f"{stages} numbers, one for each stage, that add up to {layers} layers"
        raise InputError(f"parallel.split: it must be {expected}")
    if layout.pipeline.v_shaped and train.global_batch < (least := stages * layout.replicas * train.micro_batch):
        raise InputError(
            f"train.global_batch: DualPipeV needs 2 x pp micro-batches for each replica, so {least} rows; "
            "raise it, or lower train.micro_batch"
        )


def check_row_length(recipe: Recipe, seq_len: int) -> None:
    tokens, model, tp = recipe.train.micro_batch * seq_len, recipe.model, recipe.parallel.tp
    if recipe.parallel.sequence and tokens % tp:
        raise InputError(f"parallel.sequence: tp does not divide a micro-batch's {tokens} tokens; turn it off")
    sizes = {
        "a micro-batch's tokens": tokens,
        "model.dim": model.dim,
        "model.ffn_dim / tp": model.ffn_dim / tp,
        "the width of a rank's key-value heads": model.kv_heads * model.head_size / tp,
    }
    fp8_on_gpu = recipe.train.precision == "fp8" and recipe.parallel.device != "cpu"
    for what, size in sizes.items():
        if fp8_on_gpu and size % FP8_MULTIPLE:
            advice = "change it, or use bf16"
            raise InputError(f"train.precision: fp8 needs multiples of 16, and {what} is {size:g}; {advice}")


def check_tensor_split(shape: TransformerConfig, tp: int, whose: str = "model") -> None:
    for key in ("heads", "kv_heads"):
        if (heads := getattr(shape, key)) % tp:
            fits = ", ".join(str(n) for n in range(1, shape.kv_heads + 1) if shape.kv_heads % n == 0)
            raise InputError(f"parallel.tp: {tp} does not divide {whose}.{key} ({heads}); use one of {fits}")


def _check_shape(shape: TransformerConfig) -> None:
    if shape.head_dim is None and shape.dim % shape.heads:
        raise InputError(f"model.dim: {shape.dim} is not a multiple of model.heads ({shape.heads}); change one")
    if shape.head_size % 2:
        raise InputError(f"model.dim: RoPE needs an even head size, not {shape.head_size}; change it or model.heads")
    if shape.heads % shape.kv_heads:
        raise InputError(f"model.kv_heads: {shape.kv_heads} does not divide model.heads ({shape.heads}); change one")
    if (scaling := shape.rope_scaling) and scaling.high_freq_factor <= scaling.low_freq_factor:
        raise InputError("model.rope_scaling.high_freq_factor: it must exceed low_freq_factor; raise it")


def _check_teacher_keys(recipe: Recipe) -> None:
    """Check the `teacher` keys even where no teacher will be trained, so that a misspelt key never passes."""
    for section in TEACHER_SECTIONS:
        known = list(type(getattr(recipe, section)).model_fields)
        for key in getattr(recipe.teacher, section):
            if key not in known:
                raise InputError(f"teacher.{section}.{key}: unknown key; {suggest(key, known)}")
    for section, key in (("data", "reverse"), ("parallel", "device"), ("model", "init_from"), ("model", "frozen")):
        if key in getattr(recipe.teacher, section):
            raise InputError(
                f"teacher.{section}.{key}: the teacher phase trains a reverse model from scratch, on the student's "
                "devices; remove the key, or train a teacher as a run of its own and set teacher.path"
            )
