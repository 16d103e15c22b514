"""The auxiliary head that several objectives share."""

from torch import Tensor, nn

from ..model.llama import Layer, rms_norm
from .base import Context, States


class Head(nn.Module):
    """A transformer layer and a norm on the trunk, beside the model's own last layer."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.layer = Layer(context.model, context.group)
        self.norm = rms_norm(context.model)

    def forward(self, states: States) -> Tensor:
        """Return the head's states [B, T, D]."""
        return self.norm(self.layer(states.trunk, states.geometry))
