"""The losses written naively, a document and a position at a time, on transformers' Llama in fp64.

Nothing here comes from the product: no packing, no masks, no chunks, no sharding.
"""

import json
import math
from collections import defaultdict
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaDecoderLayer


@dataclass
class Document:
    row: int
    x: list
    prompt: int
    start: int = 0

    def scored(self, t):
        return max(1, self.prompt) <= t < len(self.x)


def documents_of(rows):
    documents = []
    for number, row in enumerate(rows):
        start = 0
        for length, prompt in zip(row.lengths.tolist(), row.prompts.tolist(), strict=True):
            documents.append(Document(number, row.tokens[start : start + length].tolist(), prompt, start))
            start += length
    return documents


def llama(run_dir, weights):
    config = LlamaConfig(**json.loads((run_dir / "hf" / "config.json").read_text()), attn_implementation="sdpa")
    model = LlamaForCausalLM(config).double()
    backbone = {name: weight for name, weight in weights.items() if not name.startswith("objectives.")}
    if config.tie_word_embeddings:
        backbone["lm_head.weight"] = backbone["model.embed_tokens.weight"]
    model.load_state_dict(backbone)
    return model


class Reference:
    def __init__(
        self,
        run_dir,
        weights,
        objectives,
        teacher=None,
        teacher_layer=None,
        skip_offset=None,
        step=0,
        z_loss=0,
        sample=None,
        eos=None,
    ):
        self.model = llama(run_dir, weights)
        self.own = {name: w.double().requires_grad_() for name, w in weights.items() if name.startswith("objectives.")}
        self.objectives, self.teacher, self.teacher_layer = objectives, teacher, teacher_layer
        self.skip_offset, self.step, self.z_loss = skip_offset, step, z_loss
        self.sample, self.eos = sample, eos  # BST's pairs as (row, i, j), where they are not all; what it decodes with
        self.W, self.e = self.model.lm_head.weight, self.model.model.embed_tokens.weight
        self.encoders = {}
        self.eps = self.model.config.rms_norm_eps

    def run(self, documents, corpus=None):
        """The figures that `metrics.jsonl` should hold, and each parameter's gradient."""
        self.documents = corpus or documents
        self.sums, self.counts = defaultdict(float), defaultdict(int)
        self.agreements, self.pairs, self.states = defaultdict(list), defaultdict(list), []
        for document in documents:
            output = self.model.model(torch.tensor([document.x]), output_hidden_states=True)
            h, trunk = output.last_hidden_state[0], output.hidden_states[-2][0]
            self.h, self.hidden = h, [each[0] for each in output.hidden_states]
            for name in dict.fromkeys(["ntp", *self.objectives]):
                getattr(self, name)(document, h, trunk, self.objectives.get(name))
        if "contrastive" in self.objectives:
            self.finish_contrastive(self.objectives["contrastive"])

        self.means = {key: self.sums[key] / count for key, count in self.counts.items()}
        figures, losses = {}, defaultdict(int)
        for label in dict.fromkeys(label for label, _ in self.means):
            name, _, term = label.partition("/")
            config = self.objectives.get(name, {"weight": 1, "z": self.z_loss})
            mean = torch.stack([value for (each, _), value in self.means.items() if each == label]).mean()
            factor = config.get({"latent": "lambda_h", "kl": "lambda_kl"}.get(term, term), 0.5 if name == "bst" else 1)
            losses[name] = losses[name] + config["weight"] * factor * mean
            figures[f"loss/{label}"] = mean.item()
        # Each objective is differentiated by itself, and its gradient in the backbone is scaled afterwards.
        parameters, gradients = dict(self.model.named_parameters()) | self.own, defaultdict(int)
        for name, loss in losses.items():
            config = self.objectives.get(name, {"backbone_weight": 1, "backbone_warmup": 0})
            risen = self.step / config["backbone_warmup"] if self.step < config["backbone_warmup"] else 1
            found = torch.autograd.grad(loss, list(parameters.values()), retain_graph=True, materialize_grads=True)
            for key, gradient in zip(parameters, found, strict=True):
                gradients[key] = gradients[key] + gradient * (
                    1 if key in self.own else config["backbone_weight"] * risen
                )
        directions = F.normalize(torch.stack(self.states), dim=1)
        self.similarity = (directions @ directions.T).mean().item()
        return figures | {"loss": sum(losses.values()).item()}, dict(gradients)

    def add(self, label, k, value, count=1):
        self.sums[label, k] += value
        self.counts[label, k] += count

    def predict(self, label, k, state, document, t):
        """`state` predicts x[t]."""
        if document.scored(t):
            self.add(label, k, -(self.W @ state).log_softmax(0)[document.x[t]])
            self.agreements[label, k].append(bool((self.W @ state).argmax() == (self.W @ self.h[t - 1]).argmax()))

    def p(self, name):
        return self.own[f"objectives.{name}"]

    def rms(self, v, name=None):
        normalised = v / (v.square().mean(-1, keepdim=True) + self.eps).sqrt()
        return normalised if name is None else normalised * self.p(f"{name}.weight")

    def call(self, module, weights, sequence):
        rope = self.model.model.rotary_emb(sequence, torch.arange(len(sequence))[None])
        keywords = {"position_embeddings": rope, "attention_mask": None}  # no mask means causal
        return torch.func.functional_call(module, weights, (sequence[None],), keywords, strict=True)

    def under(self, name):
        prefix = f"objectives.{name}."
        return {key.removeprefix(prefix): weight for key, weight in self.own.items() if key.startswith(prefix)}

    def layer(self, name, sequence):
        return self.call(LlamaDecoderLayer(self.model.config, 0), self.under(name), sequence)[0]

    def head(self, name, trunk):
        return self.rms(self.layer(f"{name}.layer", trunk), f"{name}.norm")

    @torch.no_grad()
    def r(self, document, j):
        """The teacher's state, having read from the document's end back to j."""
        backwards = torch.tensor([document.x[j:][::-1]])
        if self.teacher_layer is None:
            return self.teacher.model(backwards).last_hidden_state[0, -1]
        seen = []
        hook = self.teacher.model.layers[self.teacher_layer - 1].register_forward_hook(
            lambda *call: seen.append(call[2])
        )
        self.teacher.model(backwards)
        hook.remove()
        return self.rms(seen[0][0, -1])

    def ntp(self, document, h, trunk, config):
        for t in range(len(h)):
            state = h[t]
            if config and not config["weight"]:
                end = self.backwards("bst.backward", document.x[-1:] if self.eos is None else [self.eos])[0]
                state = self.belief(h[t], end)[0]
            self.predict("ntp", 1, state, document, t + 1)
            if self.z_loss and document.scored(t + 1):
                self.add("ntp/z", 1, (self.W @ h[t]).logsumexp(0) ** 2)
            self.states += [h[t].detach()] * document.scored(t + 1)

    def nextlat(self, document, h, trunk, config):
        w1, w2, w3 = (self.p(f"nextlat.w{i}.weight") for i in (1, 2, 3))
        for s in range(len(h)):
            g = h[s]
            for k in range(1, min(config["horizon"], len(h) - 1 - s) + 1):
                g = g + w3 @ F.gelu(
                    w2 @ F.gelu(w1 @ self.rms(torch.cat([self.e[document.x[s + k]], g]), "nextlat.norm"))
                )
                gap = (g - h[s + k].detach()).abs()
                self.add("nextlat/latent", k, torch.where(gap < 1, gap**2 / 2, gap - 0.5).mean())
                if config["lambda_kl"] and document.scored(s + k + 1):
                    p, q = (self.W @ h[s + k]).detach().softmax(0), (self.W.detach() @ g).softmax(0)
                    self.add("nextlat/kl", k, (p * (p / q).log()).sum())
                    self.agreements["nextlat/kl", k].append(bool(p.argmax() == q.argmax()))

    def fsp_revlm(self, document, h, trunk, config):
        a = self.head("fsp_revlm.head", trunk)
        for t in range(len(h) - 2):
            if document.scored(t + 1):
                guess = self.p("fsp_revlm.projection.weight") @ a[t]
                self.add("fsp_revlm", 1, (guess - self.r(document, t + 2)).square().mean())

    def frequencies(self):
        tokens = torch.tensor([token for document in self.documents for token in document.x])
        counts = torch.bincount(tokens, minlength=len(self.W)).double() + 1
        return counts / counts.sum()

    def fsp_bow(self, document, h, trunk, config):
        holders = [sum(token in each.x for each in self.documents) for token in range(len(self.W))]
        idf = torch.tensor([math.log((1 + len(self.documents)) / (1 + n)) + 1 for n in holders], dtype=torch.double)
        w = idf / (idf * self.frequencies()).sum() if config["weighting"] == "tfidf" else None
        a = self.head("fsp_bow.head", trunk)
        for t in range(len(h)):
            window = document.x[t + 2 : config["tau"] and t + config["tau"] + 1]
            if document.scored(t + 1) and window:
                target = torch.zeros(len(self.W), dtype=torch.double)
                target[window] = 1
                z = self.W @ a[t] + self.p("fsp_bow.bias")
                self.add("fsp_bow", 1, F.binary_cross_entropy_with_logits(z, target, w, reduction="sum"), len(window))

    def mtp(self, document, h, trunk, config):
        for k in range(1, config["horizon"] + 1):
            a = self.head(f"mtp.heads.{k - 1}", trunk)
            for t in range(len(h)):
                self.predict("mtp", k, a[t], document, t + 1 + k)

    def ds_mtp(self, document, h, trunk, config, name="ds_mtp"):
        u = h
        for k in range(1, min(config["horizon"], len(h) - 1) + 1):
            link = f"{name}.links.{k - 1}"
            parts = [
                self.rms(u[: len(h) - k], f"{link}.state_norm"),
                self.rms(self.e[document.x[k:]], f"{link}.embedding_norm"),
            ]
            u = self.layer(f"{link}.layer", torch.cat(parts, dim=1) @ self.p(f"{link}.merge.weight").T)
            for t in range(len(u)):
                state = self.rms(u[t], f"{link}.norm")
                self.predict(name, k, state if name == "ds_mtp" else state.detach(), document, t + 1 + k)
                if name == "soft_mtp" and document.scored(t + 1 + k):
                    p, q = (self.W @ h[t + k]).detach().softmax(0), (self.W.detach() @ state).softmax(0)
                    kl = (p * (p / q).log()).sum()
                    self.add(name, k, kl - kl.detach(), count=0)

    def soft_mtp(self, document, h, trunk, config):
        self.ds_mtp(document, h, trunk, config, "soft_mtp")

    def top(self, document, h, trunk, config):
        window = config["window"] or len(h)
        for t in range(len(h)):
            if document.scored(t + 1):
                scores = torch.full([len(self.W)], -math.inf, dtype=torch.double)
                for distance, token in reversed(list(enumerate(document.x[t + 1 : t + 1 + window]))):
                    scores[token] = window - distance
                self.add("top", 1, F.cross_entropy(self.p("top.unembedding.weight") @ h[t], scores.softmax(0)))

    def swiglu(self, name, v):
        gate, up, down = (self.p(f"{name}.{each}_proj.weight") for each in ("gate", "up", "down"))
        return down @ (F.silu(gate @ v) * (up @ v))

    def nitp(self, document, h, trunk, config):
        z = self.hidden[config["layer"] or max(1, round(self.model.config.num_hidden_layers / 5))].detach()
        for t in range(len(h)):
            if document.scored(t + 1):
                self.add("nitp", 1, 1 - F.cosine_similarity(self.swiglu("nitp.mlp", h[t]), z[t + 1], dim=0))

    def backwards(self, name, x, **changes):
        """An encoder's states at each token of x, having read from its end back to there."""
        config = LlamaConfig(**self.model.config.to_dict() | changes, attn_implementation="sdpa")
        if name not in self.encoders:
            self.encoders[name] = LlamaModel(config)
        weights = {"embed_tokens.weight": self.e} | self.under(name)
        output = torch.func.functional_call(self.encoders[name], weights, (torch.tensor([x[::-1]]),), strict=False)
        return output.last_hidden_state[0].flip(0)

    def belief(self, f, b):
        z = torch.cat([f, b])
        return self.rms(z + self.swiglu("bst.mlp", z), "bst.norm").chunk(2)

    def bst(self, document, h, trunk, config):
        b = self.backwards("bst.backward", document.x)
        for i in range(len(h)):
            for j in range(i + config["min_gap"], len(h)):
                drawn = self.sample is None or (document.row, document.start + i, document.start + j) in self.sample
                if document.scored(i + 1) and drawn:
                    after, before = self.belief(h[i], b[j])
                    self.add("bst/next", 1, -(self.W @ after).log_softmax(0)[document.x[i + 1]])
                    if document.scored(j - 1):
                        self.add("bst/previous", 1, -(self.W @ before).log_softmax(0)[document.x[j - 1]])

    def twin(self, document, h, trunk, config):
        sizes = {"hidden_size": config["dim"], "num_hidden_layers": 2, "head_dim": config["dim"] // 4}
        b = self.backwards("twin.backward", document.x, **sizes)
        for t in range(len(h)):
            if t:
                logits = self.W @ (self.p("twin.widen.weight") @ b[t])
                self.add("twin/previous", 1, -logits.log_softmax(0)[document.x[t - 1]])
            if t + 2 < len(h):
                error = self.p("twin.narrow.weight") @ self.hidden[1][t] - b[t + 2].detach()
                self.add("twin/match", 1, error.square().mean())

    def jtp(self, document, h, trunk, config):
        attention = LlamaAttention(self.model.config, 0)
        for t in range(len(h)):
            slots = self.e[document.x[t : t + config["horizon"] + 1]] + self.p("jtp.gamma") * h[t]
            slots = F.layer_norm(
                slots, slots.shape[1:], self.p("jtp.slot_norm.weight"), self.p("jtp.slot_norm.bias"), self.eps
            )
            o = self.call(attention, self.under("jtp.attention"), slots)[0][0]
            for k in range(1, len(slots)):
                self.predict("jtp", k, self.rms(o[k] + h[t], "jtp.norm"), document, t + 1 + k)

    def mtp_skip(self, document, h, trunk, config):
        a = self.head("mtp_skip.head", trunk)
        for t in range(len(h)):
            self.predict("mtp_skip", 1, a[t], document, t + self.skip_offset)

    def contrastive(self, document, h, trunk, config):
        a = self.head("contrastive.head", trunk)
        for t in range(len(h) - 2):
            if document.scored(t + 1):
                self.pairs[document.row].append(
                    (self.p("contrastive.projection.weight") @ a[t], self.r(document, t + 2))
                )

    def finish_contrastive(self, config):
        for pairs in self.pairs.values():
            for own, (guess, _) in enumerate(pairs):
                scores = torch.stack([F.cosine_similarity(guess, future, dim=0) for _, future in pairs])
                self.add("contrastive", 1, -(scores / config["temperature"]).log_softmax(0)[own])
