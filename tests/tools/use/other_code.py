"""Embeds inputs.npz with each export that is named, and saves the result there. It never imports metaloom."""

import sys
from pathlib import Path

import numpy as np


def with_transformers(folder, frames, texts):
    import transformers

    model, tokenizer = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    processor = getattr(
        transformers, type(model).__name__.replace("Model", "ImageProcessorPil")
    ).from_pretrained(folder)
    ids = tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt")
    output = model.requires_grad_(False)(**ids, **processor(list(frames[:, 0]), return_tensors="pt"))
    return {"media": output.image_embeds, "text": output.text_embeds, "logits": output.logits_per_image}


def with_onnx(folder, frames, texts):
    import onnxruntime
    import tokenizers

    video, text = (onnxruntime.InferenceSession(folder / f"{name}.onnx") for name in ("video", "text"))
    encoded = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(texts)
    inputs = {each.name: np.array([getattr(own, each.name) for own in encoded]) for each in text.get_inputs()}
    return {"media": video.run(None, {"frames": frames})[0], "text": text.run(None, inputs)[0]}


if __name__ == "__main__":
    sys.modules["metaloom"] = None
    for folder in map(Path, sys.argv[1:]):
        inputs, embed = (
            np.load(folder / "inputs.npz"),
            with_onnx if (folder / "text.onnx").exists() else with_transformers,
        )
        np.savez(folder / "outputs.npz", **embed(folder, inputs["frames"], inputs["texts"].tolist()))
