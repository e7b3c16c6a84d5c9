"""Encoders that wrap a model of the transformers library, and among them the towers of CLIP and SigLIP."""

import inspect
from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeInt
from torch import Tensor, nn

from metaloom.engine.config.settings import Factor, Settings, Width
from metaloom.engine.optim.freezing import freeze
from metaloom.errors import require_extra
from metaloom.models.nn.cpu_bf16 import Activation
from metaloom.models.nn.encoder import Encoder
from metaloom.models.pretrained.loading import (
    load_pretrained_tensors,
    published_names,
    quietly,
    read_vision_config,
)
from metaloom.models.pretrained.tower_block import TowerBlock
from metaloom.models.pretrained.weights import LoadReport, idle_parameters, take_weights


class Wrapper(Encoder):
    idle: list[str]
    """The parameters of `model` that no output depends on, such as a mask token. They are not trained."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        if "add_pooling_layer" in inspect.signature(type(model)).parameters:
            # An optional pooler is often untrained, or absent from the file, as ViT's is.
            model.register_module("pooler", None)
        self._published = published_names(model)

    def stored_name(self, name: str) -> str:
        if not name.startswith("model."):
            return name
        return "model." + self._published(name.removeprefix("model.").replace(".base_layer.", "."))

    def blocks(self) -> list[nn.Module]:
        def holds_a_list(module: nn.Module) -> bool:
            return any(isinstance(inner, nn.ModuleList) for inner in module.modules())

        lists = [module for module in self.model.modules() if isinstance(module, nn.ModuleList)]
        return [block for blocks in lists for block in blocks if not holds_a_list(block)]

    def load_published(self, name: str, allow_mismatch: bool) -> LoadReport:
        """A vision model's weights, which may be one tower of a larger model."""
        tensors = load_pretrained_tensors(name, config=read_vision_config(name))
        return take_weights(
            self.model, tensors, source=name, new=self.idle, unused=["pooler."], allow_mismatch=allow_mismatch
        )

    def freeze_idle(self, output: Tensor) -> None:
        self.idle = idle_parameters(self.model, output)
        for name in self.idle:
            self.model.get_parameter(name).requires_grad_(False)


class LoraConfig(Settings):
    rank: Width = 16
    """Setting any `lora` key freezes the towers, and adapts the linear layers of their blocks instead."""
    alpha: Factor = 16
    """An adapter's output is multiplied by `alpha / rank`."""


class LoraShape(LoraConfig):
    first_block: NonNegativeInt


class Tower(Wrapper):
    """Wraps transformers' class of that name. Its weights are left unset, since they are always loaded."""

    def __init__(self, class_name: str, config: Mapping[str, Any], lora: LoraShape | None) -> None:
        import transformers
        from transformers.initialization import no_init_weights

        model_class = getattr(transformers, class_name)
        with quietly(f"A {class_name} cannot be built"), no_init_weights():
            model = model_class(model_class.config_class(**config))
        super().__init__(model)
        blocks = self.body.encoder.layers
        activation = Activation(blocks[0].mlp.activation_fn)
        self.body.encoder.layers = nn.ModuleList(TowerBlock(block, activation) for block in blocks)
        self.frozen_blocks = 0
        if lora:
            self._add_adapters(lora)

    @property
    def body(self) -> Any:
        """Early versions of transformers 5 wrap it once more."""
        return getattr(self.model, "vision_model", getattr(self.model, "text_model", self.model))

    def freeze_blocks(self, count: int) -> None:
        """With all that comes before them."""
        self.frozen_blocks = count
        for part in self.lower_parts():
            freeze(part)

    def lower_parts(self) -> list[nn.Module]:
        first = [part for name, part in self.body.named_children() if name in ("embeddings", "pre_layrnorm")]
        return [*first, *self.body.encoder.layers[: self.frozen_blocks]] if self.frozen_blocks else []

    def merged_tensors(self) -> dict[str, Tensor]:
        """Those of `body`, under transformers' own names, with any adapters added into their layers."""
        tensors = self.body.state_dict()
        for name, layer in self.body.named_modules():
            if hasattr(layer, "base_layer"):
                tensors[f"{name}.base_layer.weight"] = layer.weight + layer.get_delta_weight("default")
        return {
            name.replace(".base_layer.", "."): value.detach()
            for name, value in tensors.items()
            if ".lora_" not in name
        }

    def _add_adapters(self, lora: LoraShape) -> None:
        require_extra("lora", "peft")
        import peft

        self.model.requires_grad_(False)
        for block in self.body.encoder.layers[lora.first_block :]:
            layers = [name for name, layer in block.named_modules() if isinstance(layer, nn.Linear)]
            config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=layers)  # type: ignore[arg-type]
            peft.inject_adapter_in_model(config, block)
