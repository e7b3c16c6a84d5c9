"""Tiny random models of transformers' own classes, saved as the Hub has them."""

import json

import pytest
import tokenizers
import torch
import transformers as hf
from tests.engine.jobs import Run

from metaloom.tools.demo.pretrain import WORDS

SPECIAL = ["<pad>", "<unk>", "<bos>", "<eos>"]
LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}


def save_towers(folder, family, **vision):
    vocabulary = {word: number for number, word in enumerate([*SPECIAL, *WORDS, "left", "right"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_special_tokens(SPECIAL)
    template = "<bos> $A <eos>" if family == "CLIP" else "$A <eos>"
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=[("<bos>", 2), ("<eos>", 3)]
    )
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    text = LAYERS | ids | {"vocab_size": len(vocabulary), "max_position_embeddings": 12}
    vision = LAYERS | {"image_size": 48, "patch_size": 16} | vision
    config = getattr(hf, f"{family}Config")(text_config=text, vision_config=vision, projection_dim=8)
    torch.manual_seed(0)
    model = getattr(hf, f"{family}Model")(config)
    if family == "Siglip":
        model.logit_scale.data.fill_(2.3)
        model.logit_bias.data.fill_(-2)
    model.save_pretrained(folder)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    sizes = {"size": {"height": 48, "width": 48}}
    if family == "CLIP":
        sizes = {"size": {"shortest_edge": 48}, "crop_size": 48}
    getattr(hf, f"{family}ImageProcessorPil")(**sizes).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def towers(tmp_path_factory):
    return {family: save_towers(tmp_path_factory.mktemp(family), family) for family in ("CLIP", "Siglip")}


@pytest.fixture
def tower_run(towers, tiny_data, tmp_path):
    """A run of the tiny config's data on a family's towers. Fusion's words are those of the tiny config."""

    def make(name, family, *settings):
        sizes = (
            "model.vision=null",
            "model.size=null",
            "model.max_tokens=null",
            "model.embedding_width=null",
        )
        start = (*sizes, f"model.pretrained={towers[family]}", f"cache_dir={tmp_path / 'cache'}")
        return Run(tiny_data / "config.yaml", tmp_path / name, *start, *settings)

    return make
