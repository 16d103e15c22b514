"""A training step of `with_objectives` against plain autograd's, for NextLat on the same transformers model.

python benchmarks/with_objectives.py [--model qwen2] [the options of `foresight bench`]
"""

import argparse
import copy

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from megatron_ext import with_objectives
from megatron_ext.checkpoint.names import KEYS
from megatron_ext.cli.arguments import add_workload_options
from megatron_ext.cli.bench import workload_from
from megatron_ext.planning.bench.measure import best_seconds, peak_bytes
from megatron_ext.planning.bench.table import describe


def by_autograd(model, step, horizon, ids):
    """NextLat as one would add it to a training loop, with the logits of every depth."""
    output = model(input_ids=ids, labels=ids, output_hidden_states=True, use_cache=False)
    final, embedding, loss = output.hidden_states[-1], model.get_input_embeddings()(ids), output.loss
    targets, guess = output.logits.detach().float().log_softmax(-1), final
    for k in range(1, horizon + 1):
        guess = step(guess[:, :-1], embedding[:, k:])
        ours = F.linear(guess[:, :-1], model.lm_head.weight.detach()).float().log_softmax(-1)
        kl = F.kl_div(ours, targets[:, k:-1], log_target=True, reduction="sum") / ours.shape[:2].numel()
        loss = loss + (F.smooth_l1_loss(guess.float(), final[:, k:].detach().float()) + kl) / horizon
    return loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_options(parser)
    parser.add_argument("--model", default="llama", help="a model type; default: llama")
    parser.set_defaults(vocab_size=32_000)
    arguments = parser.parse_args()
    workload = workload_from(arguments)
    print(f"{arguments.model}: {describe(workload)}")
    sizes = {theirs: getattr(workload.model, ours) for ours, theirs in KEYS.items() if ours != "head_dim"}
    plain = AutoModelForCausalLM.from_config(AutoConfig.for_model(arguments.model, **sizes))
    plain, ids = plain.to(workload.device, workload.dtype).train(), workload.batch().tokens
    paper = {"horizon": arguments.horizon, "backbone_weight": 1, "backbone_warmup": 0}
    ours = with_objectives(copy.deepcopy(plain), nextlat=paper)
    head = copy.deepcopy(ours.objectives.nextlat)
    losses = {
        "autograd": lambda: by_autograd(plain, head.step, arguments.horizon, ids),
        "with_objectives": lambda: ours(input_ids=ids, labels=ids).loss,
    }
    print("losses:", *(f"{loss().item():.5f}" for loss in losses.values()))

    def step_of(loss, parameters):
        optimizer = torch.optim.AdamW(parameters, lr=1e-6, fused=True)
        return lambda: (loss().backward(), optimizer.step(), optimizer.zero_grad())

    parameters = [*plain.parameters(), *head.parameters()], ours.parameters()
    steps = {name: step_of(loss, each) for (name, loss), each in zip(losses.items(), parameters, strict=True)}
    seconds = best_seconds(steps, workload.device, arguments.repeats)
    for name, step in steps.items():
        megabytes, ratio = peak_bytes(step, workload.device) / 1e6, seconds["autograd"] / seconds[name]
        print(f"{name:16}{seconds[name]:8.2f} s{megabytes:8,.0f} MB{ratio:8.2f}x")


if __name__ == "__main__":
    main()
