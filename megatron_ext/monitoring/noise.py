"""Silences library warnings that a user can do nothing about."""

import logging
import warnings


def quiet_libraries() -> None:
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)  # importing torchao trips a deprecation in torch
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")  # which is the right one
    warnings.filterwarnings("ignore", "Argument aux_data")  # FlashAttention 4, as it compiles
