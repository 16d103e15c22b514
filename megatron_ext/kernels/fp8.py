"""A linear layer's three matmuls in fp8, by torchao, with one scale for each tensor."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Float8Matmul:
    """Stands in for `F.linear` in training. Validation and frozen teachers stay in bf16, as an export does."""

    def __init__(self) -> None:
        from torchao.float8 import Float8LinearConfig
        from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

        self.function, self.settings = matmul_with_hp_or_float8_args, {}
        for on_cpu in (False, True):
            # A CPU rounds the operands to fp8, and then multiplies in fp32. Powers of two scale without rounding.
            config = Float8LinearConfig(emulate=on_cpu, round_scales_to_power_of_2=True)
            self.settings[on_cpu] = Float8Linear(1, 1, False, device="meta", config=config).linear_mm_config, config

    def __call__(self, inputs: Tensor, weight: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return F.linear(inputs, weight)
        return self.function.apply(inputs, weight.t(), *self.settings[inputs.device.type == "cpu"])
