"""A whole step, with clipping and AdamW, against transformers' Llama with plain autograd losses, eager and compiled.
The same Llama also runs in the same loop under `with_objectives`.

python benchmarks/peers.py [the options of `foresight bench`]
"""

import argparse
import copy
import gc
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from megatron_ext import with_objectives
from megatron_ext.checkpoint.hugging_face import to_hugging_face
from megatron_ext.cli.arguments import add_workload_options
from megatron_ext.cli.bench import workload_from
from megatron_ext.planning.bench.measure import best_seconds
from megatron_ext.planning.bench.table import choose, describe
from megatron_ext.planning.bench.workloads import alone

WRAPPED = "with_objectives"


class Peer(nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.llama = LlamaForCausalLM(LlamaConfig(**to_hugging_face(workload.model), use_cache=False))
        self.horizon = 0
        if "nextlat" in workload.chosen:
            config, dim = workload.chosen["nextlat"][1], workload.model.dim
            self.horizon, width = config.horizon, config.width(dim)
            w1, w2, w3 = (nn.Linear(*sizes, bias=False) for sizes in ((2 * dim, width), (width, width), (width, dim)))
            self.step = nn.Sequential(nn.RMSNorm(2 * dim), w1, nn.GELU(), w2, nn.GELU(), w3)

    def forward(self, tokens):
        embedded = self.llama.model.embed_tokens(tokens)
        final = guess = self.llama.model(inputs_embeds=embedded).last_hidden_state
        logits = self.llama.lm_head(final[:, :-1]).float()
        loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        targets = logits.detach().log_softmax(-1) if self.horizon else None
        for k in range(1, self.horizon + 1):
            guess = guess[:, :-1] + self.step(torch.cat([embedded[:, k:], guess[:, :-1]], dim=-1))
            ours = F.linear(guess[:, :-1], self.llama.lm_head.weight.detach()).float().log_softmax(-1)
            divergence = F.kl_div(ours, targets[:, k:], log_target=True, reduction="sum") / ours[..., 0].numel()
            loss = loss + (F.smooth_l1_loss(guess, final[:, k:].detach()) + divergence) / self.horizon
        return loss


def peer_steps(workload, compiled):
    """In bf16, the weights stay fp32 under autocast."""
    with workload.device:
        model = Peer(workload)
    settings = {name: config.model_dump() for name, (_, config) in workload.chosen.items()}
    wrapped, tokens = with_objectives(copy.deepcopy(model.llama), **settings), workload.batch().tokens
    optimizers = {each: torch.optim.AdamW(each.parameters(), 1e-6, fused=True) for each in (model, wrapped)}

    def step(forward, model):
        for _ in range(workload.micro_batches):
            with torch.autocast(workload.device.type, enabled=workload.dtype == torch.bfloat16, dtype=torch.bfloat16):
                loss = forward(tokens)
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizers[model].step()
        optimizers[model].zero_grad()

    forwards = {"transformers": model} | ({"transformers, compiled": torch.compile(model)} if compiled else {})
    steps = {name: partial(step, forward, model) for name, forward in forwards.items()}
    return {WRAPPED: partial(step, lambda ids: wrapped(input_ids=ids, labels=ids).loss, wrapped)} | steps


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_options(parser)
    parser.add_argument("--eager-only", action="store_true", help="leave out the compiled peer")
    arguments = parser.parse_args(words)
    base = workload_from(arguments)
    print(describe(base))
    with alone(base.device):
        for name in ("ntp", "nextlat"):
            workload = replace(base, chosen=choose(name, arguments.horizon))
            with workload.step() as ours:
                works = {"ours": ours, **peer_steps(workload, not arguments.eager_only)}
                seconds = best_seconds(works, base.device, arguments.repeats)
            for which, label in (("ours", name), (WRAPPED, f"{name}, {WRAPPED}")):
                ratios = (f"{seconds[peer] / seconds[which]:.2f}x as fast as {peer}" for peer in list(works)[2:])
                print(f"{label}: {seconds[which]:.2f} s a step, {'; '.join(ratios)}", flush=True)
            del works, ours
            gc.collect()


if __name__ == "__main__":
    main()
