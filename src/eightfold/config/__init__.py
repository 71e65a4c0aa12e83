"""What the user wishes: global settings, and rules for single layers."""

from eightfold.config.quant_config import QuantConfig
from eightfold.config.rules import SingleLayerConfig

__all__ = ["QuantConfig", "SingleLayerConfig"]
