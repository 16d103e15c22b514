"""Soft MTP (arXiv 2610.38331): DS-MTP's heads learn from the model's own distributions, and W from the true tokens."""

from ..config.section import Few
from .ds_mtp import DeepSeekMtp


class SoftMtp(DeepSeekMtp):
    name = "soft_mtp"
    distils = True

    class Config(DeepSeekMtp.Config):
        horizon: Few = 3
