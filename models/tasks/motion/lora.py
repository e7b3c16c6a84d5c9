"""Low-rank adapters on the graph encoder and the bridge."""

from typing import Any

from torch import nn

from metaloom.datasets.extras import require_extra
from metaloom.models.tasks.motion.blocks import PairedDropout
from metaloom.models.tasks.motion.config import Lora
from metaloom.models.tasks.motion.model import MotionModel


def add_adapters(model: MotionModel, lora: Lora) -> Any:
    """Freezes the two parts and adapts them in place. `merge_and_unload` on the result folds them in."""
    require_extra("motion", "peft")
    import peft

    parts = nn.ModuleDict({"encoder": model.encoder, "bridge": model.bridge})
    layers = [name for name, module in parts.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    config = peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=layers
    )
    adapters = peft.LoraModel(parts, config, "default")
    for name, module in list(parts.named_modules()):
        if isinstance(module, nn.BatchNorm1d):
            # Frozen, they would keep the statistics of the pretraining data.
            module.requires_grad_(True)
        elif name.startswith("encoder.") and name.endswith(".lora_dropout"):
            module.register_module("default", PairedDropout(lora.dropout))
    return adapters
