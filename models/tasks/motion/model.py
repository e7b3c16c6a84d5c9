"""From a learner's and an expert's motion to text: the encoder, their difference, the bridge and T5."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from metaloom.errors import require_extra
from metaloom.models.tasks.motion.config import Decoding, Lora
from metaloom.models.tasks.motion.encoder import Encoded, GraphEncoder, PairedDropout
from metaloom.models.tasks.motion.source import MotionBatch


class MotionOutput(NamedTuple):
    memory: Tensor
    """[B, 22, D]: the output of T5's encoder, a token for each joint."""
    encoded: Encoded
    compared: Tensor
    """[N, 22, 2C]: the learners' features, then how they differ from the experts'."""


class MotionModel(nn.Module):
    def __init__(self, encoder: GraphEncoder, t5: Any, bridge_dropout: float) -> None:
        super().__init__()
        self.encoder = encoder
        self.t5: Any = t5
        width = encoder.width
        layers: list[nn.Module] = []
        for inputs in (2 * width, width, width):
            linear = nn.Linear(inputs, width, bias=False)
            layers += [nn.Dropout(bridge_dropout), linear, nn.BatchNorm1d(width), nn.ReLU()]
        self.bridge = nn.Sequential(*layers, nn.Linear(width, self.t5.config.d_model))

    def forward(self, batch: MotionBatch) -> MotionOutput:
        encoded = self.encoder(batch.frames, batch.lengths)
        learner, expert = encoded.features
        compared = torch.cat([learner, learner - expert.detach()], dim=-1)
        pooled = torch.stack([clip.amax(0) for clip in compared.split(batch.lengths)])
        embeddings = self.bridge(pooled.flatten(0, 1)).unflatten(0, pooled.shape[:2])
        return MotionOutput(self.t5.encoder(inputs_embeds=embeddings).last_hidden_state, encoded, compared)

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
