"""Two streams of a plug-in's own: a small backward model learns beside the backbone, whose first layer predicts it.

foresight train tiny plugins=examples/twin.py objectives.twin=on
"""

from torch import Tensor

from megatron_ext.objectives import (
    Batch,
    Context,
    Encoder,
    LayerState,
    Linear,
    Loss,
    Objective,
    ObjectiveConfig,
    States,
    Term,
    Tokens,
    ahead,
)


class Twin(Objective):
    name = "twin"

    class Config(ObjectiveConfig):
        dim: int = 16

        def streams(self, model):
            small = model.model_copy(update={"dim": self.dim, "layers": 2})
            return {"backward": Encoder(small, shares_embedding=False), "early": LayerState(1, trained=True)}

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self.widen = Linear(config.dim, context.model.dim, context.group)
        self.narrow = Linear(context.model.dim, config.dim, context.group)

    def counts(self, batch: Batch) -> dict[Term, Tensor]:
        return {Term("previous"): batch.positions > 0, Term("match"): batch.reaches(2)}

    def forward(self, states: States, batch: Batch) -> dict[Term, Loss]:
        backward = states.stream("backward")  # [B, T, dim]; at t it has read from the document's end back to t
        error = self.narrow(states.stream("early")).float() - ahead(backward.detach(), 2).float()
        return {
            Term("previous"): Tokens(self.widen(backward), ahead(batch.tokens, -1)),
            Term("match"): error.square().mean(-1),
        }
