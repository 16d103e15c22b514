"""Shortens a run so that, with its objectives and its teacher's training, it costs what NTP alone would."""

from data_pipeline.errors import InputError

from ..config.recipe import Recipe
from ..objectives.base import TEACHER
from ..objectives.cost import count_flops
from ..training.run import count_steps, model_spec
from .teacher import needs_teacher, teacher_recipe


def steps_at_equal_flops(recipe: Recipe, vocab_size: int, seq_len: int) -> int:
    teacher = teacher_recipe(recipe) if needs_teacher(recipe) else None
    if recipe.train.epochs or (teacher and (teacher.train.epochs or recipe.teacher.path)):
        raise InputError("sweep.equal: flops needs lengths in steps or tokens, and a teacher that the study trains")
    model, shape = recipe.model.sized(vocab_size), teacher.model.sized(vocab_size) if teacher else None
    # All in FLOPs for one column of a batch.
    plain = count_flops(model, {}, seq_len, {}, recipe.model.frozen).total * recipe.train.global_batch
    budget = count_steps(recipe.train, seq_len, 0) * plain
    cost = model_spec(recipe.changed(teacher={"states": "online"}), model, seq_len, shape).cost
    step = cost.total * recipe.train.global_batch
    if teacher and shape:
        if recipe.teacher.states == "stored" and recipe.data.unique_tokens:  # then it reads each row once
            step -= cost.of_encoder(TEACHER) * recipe.train.global_batch
            budget -= cost.of_encoder(TEACHER) * recipe.data.unique_tokens / seq_len
        its_step = count_flops(shape, {}, seq_len, {}).total * teacher.train.global_batch
        if recipe.teacher.has_own_length:
            budget -= count_steps(teacher.train, seq_len, 0) * its_step
        else:
            step += its_step
    if budget < step:
        raise InputError("sweep.equal: NTP's FLOPs pay for less than one step; lengthen the study")
    return round(budget / step)
