"""The commands that put a trained model to work."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from metaloom.tools.cli.arguments import (
    AnyModel,
    Json,
    Model,
    files_and_settings,
    print_lines,
)
from metaloom.tools.terminal import table

app = typer.Typer()


@app.command()
def score(
    model: AnyModel,
    media: Annotated[Path, Argument(metavar="MEDIA", help="An image, a video or a folder of frames.")],
    texts: Annotated[list[str], Option("--text", help="A text to score. Repeat it for more.")],
    frames: Annotated[
        int | None, Option(min=1, max=1024, help="Frames to take.", show_default="the model's")
    ] = None,
    size: Annotated[
        int | None, Option(max=4096, help="Their side in pixels.", show_default="the model's")
    ] = None,
    as_json: Json = False,
) -> None:
    """Score texts against one image or video. Higher is a better match.

    Example: metaloom score demo/run clip.mp4 --text "a red circle" --text "a blue square"
    """
    from metaloom.models.tasks.pretrain.inference import TrainedModel

    matches = TrainedModel(model).score(media, texts, frames=frames, size=size)
    pairs = list(zip(texts, matches.tolist(), strict=True))
    if as_json:
        print_lines([json.dumps([{"text": text, "match": match} for text, match in pairs])])
    else:
        print_lines(table(["match", "text"], [[f"{match:.4f}", text] for text, match in pairs]))


@app.command()
def predict(
    model: Model,
    arguments: Annotated[list[str], Argument(metavar="INPUT ... [key=value ...]", help="Files, settings.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where its files go.")] = Path("predictions"),
    as_json: Json = False,
) -> None:
    """Run a retrieval, motion, segmentation or colorization model on new input.

    Example: metaloom predict runs/colorization old-photo.jpg --out coloured
    """
    from metaloom.tools.commands.predict import predict_with

    for values in predict_with(model, *files_and_settings(arguments), out):
        print_lines(
            [json.dumps(values)] if as_json else [*(f"{key}: {value}" for key, value in values.items()), ""]
        )
