"""From a learner's and an expert's motion to text: the encoder, their difference, the bridge and T5."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from metaloom.errors import require_extra
from metaloom.models.tasks.motion.config import Bridge, Decoding, Lora
from metaloom.models.tasks.motion.data import JOINTS
from metaloom.models.tasks.motion.encoder import Encoded, GraphEncoder, PairedDropout
from metaloom.models.tasks.motion.source import MotionBatch


class MotionOutput(NamedTuple):
    memory: Tensor
    """[B, 22 or 1, D]: the output of T5's encoder, a token for each joint or one for the clip."""
    encoded: Encoded
    compared: Tensor
    """[N, 22, 2C]: the learners' features, then how they differ from the experts'."""


class JointBridge(nn.Sequential):
    """The paper's: one MLP makes a token of each joint."""

    def __init__(self, width: int, outputs: int, dropout: float) -> None:
        layers: list[nn.Module] = []
        for inputs in (2 * width, width, width):
            linear = nn.Linear(inputs, width, bias=False)
            layers += [nn.Dropout(dropout), linear, nn.BatchNorm1d(width), nn.ReLU()]
        super().__init__(*layers, nn.Linear(width, outputs))

    def forward(self, pooled: Tensor) -> Tensor:
        tokens: Tensor = super().forward(pooled.flatten(0, 1))  # type: ignore[no-untyped-call]
        return torch.unflatten(tokens, 0, pooled.shape[:2])


class ClipBridge(nn.Module):
    """One token of all joints. Normalised over clips, it holds only what sets a clip apart."""

    def __init__(self, width: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.linear, self.norm = nn.Linear(JOINTS * 2 * width, outputs, bias=False), nn.BatchNorm1d(outputs)

    def forward(self, pooled: Tensor) -> Tensor:
        # Each row twice has the same statistics, and BatchNorm refuses a rank that is left with one clip.
        tokens: Tensor = self.norm(self.linear(self.dropout(pooled.flatten(1))).repeat(2, 1))
        return tokens[: len(pooled), None]


class MotionModel(nn.Module):
    def __init__(self, encoder: GraphEncoder, t5: Any, bridge: Bridge, bridge_dropout: float) -> None:
        super().__init__()
        self.encoder = encoder
        self.t5: Any = t5
        kind = JointBridge if bridge == "joints" else ClipBridge
        self.bridge = kind(encoder.width, self.t5.config.d_model, bridge_dropout)

    def forward(self, batch: MotionBatch) -> MotionOutput:
        encoded = self.encoder(batch.frames, batch.lengths)
        learner, expert = encoded.features
        compared = torch.cat([learner, learner - expert.detach()], dim=-1)
        pooled = torch.stack([clip.amax(0) for clip in compared.split(batch.lengths)])
        memory = self.t5.encoder(inputs_embeds=self.bridge(pooled)).last_hidden_state
        return MotionOutput(memory, encoded, compared)

    def token_losses(self, memory: Tensor, batch: MotionBatch) -> Tensor:
        """The teacher-forced cross-entropy of each target token, text by text."""
        # Attention is causal and the padding comes last, so no target sees any.
        hidden = self.t5.decoder(
            input_ids=batch.tokens[:, :-1],
            encoder_hidden_states=memory.index_select(0, batch.owners),
            use_cache=False,
        ).last_hidden_state
        # The vocabulary's layer is T5's largest, so it runs only where there is a target.
        is_target, config = batch.is_target[:, 1:], self.t5.config
        scale = config.d_model**-0.5 if config.scale_decoder_outputs else 1
        logits = self.t5.lm_head(hidden[is_target] * scale)
        return nn.functional.cross_entropy(logits.float(), batch.tokens[:, 1:][is_target], reduction="none")

    def continuations(
        self, memory: Tensor, opening: list[int], end: int, max_tokens: int, decoding: Decoding
    ) -> list[list[int]]:
        """For each clip, the tokens that beam search finds after `opening`."""
        from transformers import GenerationConfig
        from transformers.modeling_outputs import BaseModelOutput

        for_beams = {"length_penalty": decoding.length_penalty, "early_stopping": True}
        # In place of what came with the pretrained model, which an export would not have.
        self.t5.generation_config = GenerationConfig(
            max_length=max_tokens,
            num_beams=decoding.beams,
            repetition_penalty=decoding.repetition_penalty,
            decoder_start_token_id=opening[0],
            pad_token_id=opening[0],
            eos_token_id=end,
            # transformers gives the decoder's cache the encoder's depth.
            use_cache=self.t5.config.num_decoder_layers <= self.t5.config.num_layers,
            **(for_beams if decoding.beams > 1 else {}),
        )
        tokens = self.t5.generate(
            encoder_outputs=BaseModelOutput(last_hidden_state=memory),
            decoder_input_ids=torch.tensor([opening] * len(memory), device=memory.device),
        )
        return tokens[:, len(opening) :].tolist()  # type: ignore[no-any-return]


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
