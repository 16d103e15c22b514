"""What a `transformers` causal language model gains with its objectives."""

import json
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers.modeling_outputs import CausalLMOutputWithPast

from data_pipeline.errors import InputError

from ..checkpoint.names import WEIGHTS, WEIGHTS_INDEX
from ..model.batch import Batch
from ..objectives.accumulator import Key, LossAccumulator, reduced
from .batches import IGNORED, batch_of, is_packed
from .heads import PREFIX, Heads
from .probing import head_fault

Inputs = Mapping[str, Any]


class WithObjectives:
    """`with_objectives` mixes this into the model's own class."""

    accepts_loss_kwargs = False  # so that `Trainer` averages our losses over its micro-batches
    objectives: Heads
    objective_steps: Tensor  # a buffer: the optimizer steps so far, which schedules and warm-ups follow
    _keeps_documents_apart: bool
    _expected: tuple[dict[Key, float], int] | None = None  # from `begin_step`: mean counts, and micro-batches to come
    _last: tuple[LossAccumulator, dict[Key, float]] | None = None
    _watched_as: int | None = None
    _has_trained = False  # since the last optimizer step

    def forward(
        self: Any,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Return the model's own output or, with `labels`, the loss. Logits then come only under `no_grad`."""
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        inputs |= {} if position_ids is None else {"position_ids": position_ids}
        if labels is None:
            return super().forward(**inputs, **options)  # type: ignore[misc]
        if input_ids is None or any(options.get(key) is not None for key in ("past_key_values", "shift_labels")):
            raise InputError("the objectives need `input_ids`, and take neither `past_key_values` nor `shift_labels`")
        resized = len(self.get_output_embeddings().weight) != self.objectives.shape.vocab_size
        if fault := head_fault(self) or (resized and "its vocabulary was resized; do that first"):
            raise InputError(f"the objectives no longer fit the model, since {fault}")
        batch, items = self._batch(inputs | {"labels": labels}), options.pop("num_items_in_batch", None)
        if is_packed(batch, attention_mask):
            # FlashAttention finds documents by their positions only in a batch of one row.
            if not self._keeps_documents_apart or ("flash" in self.config._attn_implementation and len(input_ids) > 1):
                raise InputError(
                    f"{type(self).__name__} attends across packed documents in such a batch; give it one in each row"
                )
            inputs = {"input_ids": input_ids, "position_ids": batch.positions}  # given a mask, it would ignore these
        as_tuple = options.pop("return_dict", None) is False
        wants_layers = bool(self.objectives.settings or options.get("output_hidden_states"))
        output = self.base_model(**inputs, **options | {"use_cache": False, "output_hidden_states": wants_layers})
        loss = self._loss([*(output.hidden_states or [])[:-1], output[0]], batch)
        if items is not None:  # the caller adds up its micro-batches, by transformers' convention
            loss = loss * (labels != IGNORED).sum() / items
        logits = None if torch.is_grad_enabled() else self.get_output_embeddings()(output[0])
        hidden_states = output.hidden_states if options.get("output_hidden_states") else None
        result = CausalLMOutputWithPast(loss=loss, logits=logits, hidden_states=hidden_states)
        return result.to_tuple() if as_tuple else result

    def begin_step(self, micro_batches: Sequence[Inputs], group: Any = None) -> None:
        """Count each term over an optimizer step, so that the mean of its micro-batches' losses is the step's own.

        With several ranks, all of `group` must call this.
        """
        counts = Counter[Key]()
        for inputs in micro_batches:
            counts.update(self.objectives.counts(self._batch(inputs)))
        group = (group or dist.group.WORLD) if dist.is_initialized() else None
        means = self._mean_over_ranks(counts, group)
        self._expected = {key: count / len(micro_batches) for key, count in means.items()}, len(micro_batches)

    def losses(self) -> dict[str, float]:
        """Return the last forward pass's terms, on this rank, by the names that `metrics.jsonl` has."""
        return self._last[0].metrics(self._last[1], torch.clone) if self._last else {}

    def save_pretrained(self: Any, save_directory: str | Path, *others: Any, **options: Any) -> None:
        """Write the plain model, with the heads beside it."""
        folder, state = Path(save_directory), options.pop("state_dict", None) or self.state_dict()
        plain = {name: each for name, each in state.items() if not name.startswith((PREFIX, "objective_steps"))}
        if writes := options.get("is_main_process", True) and not (dist.is_initialized() and dist.get_rank()):
            self.objectives.save(folder, state, int(self.objective_steps))
        super().save_pretrained(save_directory, *others, state_dict=plain, **options)  # type: ignore[misc]
        if writes and (folder / WEIGHTS).exists():  # a loader that finds no index may take the heads' file too
            with safe_open(folder / WEIGHTS, "pt") as file:
                index = {"metadata": {}, "weight_map": dict.fromkeys(file.keys(), WEIGHTS)}
            (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2))

    def _batch(self, inputs: Inputs) -> Batch:
        names, device = ("input_ids", "labels", "attention_mask", "position_ids"), self.objective_steps.device
        ids, labels, mask, positions = (None if inputs.get(name) is None else inputs[name].to(device) for name in names)
        if ids is None or labels is None:
            raise InputError("each micro-batch needs `input_ids` and `labels`")
        return batch_of(ids, labels, mask, positions, int(self.objective_steps) + 1)

    def _loss(self: Any, hidden: list[Tensor], batch: Batch) -> Tensor:
        heads, weight, accumulator = self.objectives, self.get_output_embeddings().weight, LossAccumulator()
        own = heads.counts(batch)
        accumulator.counts.update(counts := reduced(own, torch.clone))
        if torch.is_grad_enabled():
            self._follow_the_optimizer()
            if self._expected:
                counts, left = self._expected
                self._expected = (counts, left - 1) if left > 1 else None
            elif ddp := DistributedDataParallel._get_active_ddp_module():
                counts = self._mean_over_ranks(own, ddp.process_group)
        self._last = accumulator, (weights := heads.weights(counts, batch.step))
        scales = {key: count and weights[key] / count for key, count in counts.items()}
        # The vocabulary pass chooses its own precisions, and its small gradients would not survive fp16.
        device = weight.device.type
        wanted = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        dtype = wanted if wanted == torch.bfloat16 else torch.promote_types(wanted, torch.float32)
        embedding = self.get_input_embeddings()(batch.tokens) if heads.reads_embedding else None
        cast = {name: each.to(dtype) for name, each in heads.named_parameters()}
        with torch.autocast(device, enabled=False):
            arguments = hidden, embedding, weight.to(dtype), batch, scales, accumulator
            return torch.func.functional_call(heads, cast, arguments)

    def _mean_over_ranks(self, counts: Mapping[Key, Any], group: Any) -> dict[Key, float]:
        def mean(values: Tensor) -> Tensor:
            if group is not None:
                dist.all_reduce(values, group=group)
            return values / (1 if group is None else dist.get_world_size(group))

        return reduced(counts, mean)

    def _follow_the_optimizer(self) -> None:
        """Count a step when an optimizer takes one after a training pass. A model is never shown its optimizer."""
        self._has_trained = True
        if self._watched_as != id(self):  # a copy needs a hook of its own
            self._watched_as, model = id(self), weakref.ref(self)

            def count(*_: Any) -> None:
                if (alive := model()) and alive._has_trained:
                    alive.objective_steps += 1
                    alive._has_trained, alive._expected = False, None

            weakref.finalize(self, register_optimizer_step_post_hook(count).remove)
