"""A model has the parts that its objectives need, and each starts from weights of its own."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tests.tiny_towers import LAYERS

import metaloom
from metaloom.errors import InputError
from metaloom.models.tasks.pretrain.model.heads import HeadConfig


def weights(run):
    return load_file(run / "model/model.safetensors")


def test_more_parts_change_no_other_weights_and_the_seed_changes_all(train_tiny):
    start = ("steps=0", "val=null", "train.images=null")
    few = weights(train_tiny(*start, "train.videos.objectives=vtc,mvm_pixel"))
    many = weights(train_tiny(*start, "train.videos.objectives=mlm,vtm,vtm_late,vtc,mvm_hog,mvm_pixel"))
    assert few.keys() < many.keys()
    torch.testing.assert_close({name: many[name] for name in few}, few, rtol=0, atol=0)
    other = weights(train_tiny(*start, "train.videos.objectives=vtc,mvm_pixel", "seed=1"))
    assert not [name for name, value in few.items() if value.ndim > 1 and torch.equal(value, other[name])]


def test_fusion_is_built_when_an_objective_first_needs_it(train_tiny, tiny_data, tmp_path):
    words, bert = (tiny_data / "data/vocab.txt").read_text(), tmp_path
    config = transformers.BertConfig(vocab_size=len(words.split()), **LAYERS)
    transformers.BertForMaskedLM(config).save_pretrained(bert)
    (bert / "vocab.txt").write_text(words)
    text = ("model.text=null", f"model.text.pretrained={bert}", "val=null", "train.videos=null")
    run = train_tiny(*text, "train.images.objectives=[vtc]", "optimizer.groups.fusion.lr_scale=2", "steps=1")
    assert not [name for name in weights(run) if name.startswith("fusion.")]

    fresh = weights(train_tiny(*text, "steps=0"))
    fusion = {name: value for name, value in fresh.items() if name.startswith("fusion.")}
    tuned = train_tiny("model=null", f"model.init={run}", "val=null", "train.videos=null", "steps=0")
    metaloom.train(tiny_data / "config.yaml", [f"output={run}", *text, "freeze=fusion", "steps=2"])
    assert fusion
    for later in (tuned, run):
        torch.testing.assert_close({name: weights(later)[name] for name in fusion}, fusion, rtol=0, atol=0)


def test_embeddings_have_the_width_of_the_head_that_makes_them(train_tiny, tiny_run, tiny_data):
    settings = (
        "train.images=null",
        "train.videos.objectives=mlm,vtm_late",
        "val=null",
        "targets=null",
        "steps=1",
    )
    run = train_tiny(f"model.init={tiny_run / 'model'}", "model.embedding_width=8", *settings)
    assert metaloom.load(run).embed_dataset(tiny_data / "data/images.val.yaml", workers=0).media.shape == (
        8,
        16,
    )


def test_a_resumed_head_is_refused_by_what_changed():
    stored, now = (HeadConfig(reads="fusion", outputs=3, span=span) for span in (1, 2))
    assert now.joined_with(stored, is_resumed=False) == now
    with pytest.raises(InputError, match="its `span` is 1 in the run's checkpoint, and now 2"):
        now.joined_with(stored, is_resumed=True)
