"""A public CLIP or SigLIP as MODEL, against transformers itself."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from tests.tiny_towers import their_ids
from torch.nn import functional as F

import metaloom
from metaloom.models.tasks.pretrain.description import PretrainDescription, read_model
from metaloom.models.tasks.pretrain.objectives.contrast import sigmoid_loss

TEXTS = ["A red Circle on sand", "stone", "a blue ring rests on water"]
REAL = "google/siglip2-base-patch16-224"


def their_outputs(model, pixels, ids):
    """`pixels` are as the model's processor makes them."""
    with torch.no_grad():
        return model(pixel_values=pixels, input_ids=ids, return_loss=len(pixels) == len(ids))


@pytest.fixture(params=["CLIP", "Siglip"])
def family(request):
    return request.param


def test_embeddings_logits_and_the_sigmoid_loss_are_transformers(towers, family):
    folder, frames = towers[family], np.random.default_rng(0).integers(0, 256, (3, 48, 48, 3), np.uint8)
    processor = getattr(hf, f"{family}ImageProcessorPil").from_pretrained(folder)
    pixels = processor(list(frames), return_tensors="pt").pixel_values
    expected = their_outputs(hf.AutoModel.from_pretrained(folder), pixels, their_ids(folder, family, TEXTS))

    model = metaloom.load(folder)
    images = torch.tensor(np.stack([model.embed_media(frame) for frame in frames]))
    texts = torch.tensor(model.embed_text(TEXTS))
    logits = model.module.contrast.logits(images, texts)
    close = {"rtol": 0, "atol": 1e-4}
    torch.testing.assert_close((images, texts), (expected.image_embeds, expected.text_embeds), **close)
    torch.testing.assert_close(logits, expected.logits_per_image, **close)
    if family == "Siglip":
        torch.testing.assert_close(sigmoid_loss(logits, torch.arange(3))["loss"] / 3, expected.loss, **close)
    video = F.normalize(expected.image_embeds.mean(0), dim=0)
    torch.testing.assert_close(torch.tensor(model.embed_media(frames, frames=3)), video, **close)
    assert model.score(frames[0], TEXTS) == pytest.approx((texts @ images[0]).numpy(), abs=1e-6)


def test_tokens_with_a_byte_order_mark_stay_apart_from_those_without(towers, tmp_path):
    folder = shutil.copytree(towers["Siglip"], tmp_path / "gemma")
    text = (folder / "tokenizer.json").read_text().replace('"right"', '"\ufeffleft"')
    (folder / "tokenizer.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    _, public = read_model(folder)
    public.write(tmp_path)
    for tokenizer in (public.tokenizer, PretrainDescription.read(tmp_path).tokenizer):
        assert tokenizer.encode("left", 12).ids[0] == json.loads(text)["model"]["vocab"]["left"]
    # A run that stored it without them still resumes.
    (folder / "tokenizer.json").write_text(text.replace("\ufeff", ""))
    assert read_model(folder)[1].tokenizer.fingerprint == public.tokenizer.fingerprint
    (folder / "tokenizer.json").write_text(text, encoding="utf-16")
    with pytest.raises(metaloom.InputError, match=r"tokenizer\.json is not UTF-8"):
        read_model(folder)


def test_a_file_is_prepared_as_its_processor_does_it(towers, family, tiny_data, tmp_path):
    Image.open(tiny_data / "data/images/val0000.png").resize((130, 70)).save(photo := tmp_path / "wide.png")
    processor = getattr(hf, f"{family}ImageProcessorPil").from_pretrained(towers[family])
    pixels = processor(Image.open(photo), return_tensors="pt").pixel_values
    model = hf.AutoModel.from_pretrained(towers[family])
    expected = their_outputs(model, pixels, their_ids(towers[family], family, TEXTS)).image_embeds[0].numpy()
    assert metaloom.load(towers[family]).embed_media(photo) @ expected > 0.9999


def test_zero_shot_evaluation_is_one_call(towers, tiny_data):
    data = tiny_data / "data/videos.val.yaml"
    [result] = metaloom.evaluate(towers["Siglip"], data, ["workers=0"])
    model, dataset = (
        metaloom.load(towers["Siglip"]),
        metaloom.TsvDataset(data, sampling=metaloom.ClipSampling(4, 48, "squash", "bicubic")),
    )
    videos = np.stack([model.embed_media(item["frames"]) for item in dataset])
    scores = model.embed_text([item["caption"] for item in dataset]) @ videos.T
    assert result["t2v_mean_rank"] == pytest.approx((scores >= scores.diagonal()[:, None]).sum(1).mean())
    assert (result["protocol"]["crop"], result["protocol"]["frames"]) == ("squash", 4)


@pytest.mark.parametrize(("kind", "words"), [("siglip2", "NaFlex"), ("bert", "a 'bert' model")])
def test_other_kinds_of_model_are_refused_by_name(towers, tmp_path, kind, words):
    folder = shutil.copytree(towers["Siglip"], tmp_path / "other")
    (folder / "config.json").write_text(json.dumps({"model_type": kind}))
    with pytest.raises(metaloom.InputError, match=words):
        metaloom.load(folder)


def test_the_real_siglip_2_embeds_files_and_strings_as_transformers_does(shared):
    try:
        model = metaloom.load(REAL)
    except metaloom.InputError as error:
        pytest.skip(f"needs {REAL}: {error}")
    photo = min((shared / "data/coco/val2017").glob("*.jpg"))
    texts = [*TEXTS, "sun//sea"]
    ids = hf.AutoTokenizer.from_pretrained(REAL)(
        [text.lower() for text in texts], padding="max_length", max_length=64, return_tensors="pt"
    ).input_ids
    pixels = hf.SiglipImageProcessorPil.from_pretrained(REAL)(Image.open(photo), return_tensors="pt")
    expected = their_outputs(hf.AutoModel.from_pretrained(REAL), pixels.pixel_values, ids)
    assert model.embed_text(texts) == pytest.approx(expected.text_embeds.numpy(), abs=1e-4)
    assert model.embed_media(photo) @ expected.image_embeds[0].numpy() > 0.995
    same_pixels = np.asarray(Image.open(photo).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR))
    assert model.embed_media(same_pixels) == pytest.approx(expected.image_embeds[0].numpy(), abs=1e-4)
