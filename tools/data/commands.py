"""`metaloom data ...`. Heavy imports stay inside the commands, so that help appears at once."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from metaloom.datasets.errors import printable

app = typer.Typer(no_args_is_help=True, help="Make, check and look at datasets.")

_Dataset = Annotated[Path, Argument(metavar="DATA.yaml", help="A dataset yaml.")]
_Out = Annotated[Path, Option(metavar="NAME.yaml", help="The dataset yaml to write.")]
_Split = Annotated[str | None, Option(metavar="NAME", help="Use only this split of the caption file.")]
_KeyColumn = Annotated[str | None, Option(metavar="NAME", help="The column or field that names the media.")]
_CaptionColumn = Annotated[str | None, Option(metavar="NAME", help="The column or field with the captions.")]
_Workers = Annotated[int | None, Option(min=0, help="Decoding threads.", show_default="one per core")]
_Json = Annotated[bool, Option("--json", help="Print JSON instead of text.")]


@app.command()
def pack(
    media: Annotated[Path, Argument(metavar="MEDIA_DIR", help="Images, videos or folders of frames.")],
    out: _Out,
    captions: Annotated[
        Path | None,
        Option(metavar="FILE", help="JSON, JSON Lines, CSV or TSV.", show_default="a .txt beside each file"),
    ] = None,
    frames: Annotated[int, Option(help="Frames to keep from each video.")] = 32,
    size: Annotated[int, Option(help="The short side in pixels. Smaller media are not enlarged.")] = 256,
    keys: Annotated[Path | None, Option(metavar="FILE", help="Keep only the keys listed here.")] = None,
    split: _Split = None,
    val_keys: Annotated[Path | None, Option(metavar="FILE", help="Hold out the keys listed here.")] = None,
    val_fraction: Annotated[float | None, Option(help="Hold out this share of the media.")] = None,
    seed: Annotated[int, Option(help="Decides what --val-fraction holds out.")] = 0,
    key_column: _KeyColumn = None,
    caption_column: _CaptionColumn = None,
    quality: Annotated[int, Option(help="JPEG quality.")] = 92,
    shard_mb: Annotated[float, Option(help="Start a new shard past this many MiB.")] = 2048,
    workers: _Workers = None,
) -> None:
    """Pack media and captions into a dataset.

    NAME.yaml holds everything. With splits, there is also NAME.train.yaml, NAME.val.yaml and so on.

    Example: metaloom data pack videos --captions captions.csv --out data/clips.yaml --val-fraction 0.05
    """
    from metaloom.tools.data.pack import pack

    pack(
        media,
        captions,
        out,
        frames=frames,
        size=size,
        keys=keys,
        split=split,
        val_keys=val_keys,
        val_fraction=val_fraction,
        seed=seed,
        key_column=key_column,
        caption_column=caption_column,
        quality=quality,
        shard_mb=shard_mb,
        workers=workers,
    )


@app.command()
def show(
    data: _Dataset,
    limit: Annotated[int | None, Option(min=0, help="Stop after this many lines.")] = None,
    as_json: _Json = False,
) -> None:
    """Print a line per sample: its key, how many frames are stored, and its caption.

    Example: metaloom data show data/clips.yaml --limit 10
    """
    from metaloom.datasets.tsv_dataset import TsvDataset
    from metaloom.tools.data.show import describe_samples
    from metaloom.tools.data.terminal import warn

    errors: dict[str, None] = {}
    for line in describe_samples(TsvDataset(data), limit):
        cells = ("?" if line[name] is None else str(line[name]) for name in ("key", "frames", "caption"))
        print(json.dumps(line) if as_json else "\t".join(printable(" ".join(c.split())) for c in cells))
        if "error" in line:
            errors[line["error"]] = None
    warn("rows that cannot be read", list(errors))
    raise typer.Exit(1 if errors else 0)
