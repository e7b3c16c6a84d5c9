"""`metaloom data ...`. Heavy imports stay inside the commands, so that help appears at once."""

import io
import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from metaloom.errors import printable

app = typer.Typer(no_args_is_help=True, help="Make, check and look at datasets.")

_Dataset = Annotated[Path, Argument(metavar="DATA.yaml", help="A dataset yaml.")]
_Out = Annotated[Path, Option(metavar="NAME.yaml", help="The dataset yaml to write.")]
_Split = Annotated[str | None, Option(metavar="NAME", help="Use only this split of the caption file.")]
_KeyColumn = Annotated[str | None, Option(metavar="NAME", help="The column or field that names the media.")]
_CaptionColumn = Annotated[str | None, Option(metavar="NAME", help="The column or field with the captions.")]
_Encoding = Annotated[
    str | None,
    Option(metavar="NAME", help="The captions' encoding, such as cp1250. Unicode and cp1252 need none."),
]
_Workers = Annotated[int | None, Option(min=0, help="Decoding threads.", show_default="one per core")]
_Json = Annotated[bool, Option("--json", help="Print JSON instead of text.")]


@app.callback()
def _print_any_caption() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may be ASCII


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
    encoding: _Encoding = None,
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
        encoding=encoding,
        quality=quality,
        shard_mb=shard_mb,
        workers=workers,
    )


class _ManyFilesPerOption(TyperCommand):
    """Lets `--img a.tsv b.tsv` mean `--img a.tsv --img b.tsv`, so that shell wildcards work."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        repeated: list[str] = []
        option = ""
        for word in args:
            if word.startswith("-"):
                option = word.partition("=")[0]
            elif option in ("--img", "--caption") and repeated[-1] != option:
                repeated.append(option)
            repeated.append(word)
        return super().parse_args(ctx, repeated)


@app.command(cls=_ManyFilesPerOption)
def yaml(
    img: Annotated[list[Path], Option(metavar="TSV ...", help="Visual TSVs. Several make a composite.")],
    out: _Out,
    caption: Annotated[
        list[Path] | None,
        Option(metavar="FILE ...", help="One caption file per TSV, in the same order, or one for them all."),
    ] = None,
    split: _Split = None,
    key_column: _KeyColumn = None,
    caption_column: _CaptionColumn = None,
    encoding: _Encoding = None,
) -> None:
    """Write the yaml, linelist and indexes for TSVs that already exist.

    Example: metaloom data yaml --img shards/*.tsv --caption captions.json --split train --out train.yaml
    """
    from metaloom.datasets.captions.records import CaptionOptions
    from metaloom.tools.data.describe import describe_existing

    describe_existing(img, caption or [], out, split, CaptionOptions(key_column, caption_column, encoding))


@app.command()
def lint(
    data: Annotated[list[Path], Argument(metavar="DATA.yaml ...", help="Dataset yamls.")],
    quick: Annotated[bool, Option("--quick", help="Decode a sample of rows instead of all.")] = False,
    workers: _Workers = None,
    as_json: _Json = False,
) -> None:
    """List every problem in datasets, and the media that they share. Errors exit 1; warnings do not.

    Example: metaloom data lint data/clips.train.yaml data/clips.val.yaml
    """
    from metaloom.tools.data.lint import lint_and_print

    raise typer.Exit(0 if lint_and_print(data, quick, workers, as_json) else 1)


@app.command()
def show(
    data: _Dataset,
    limit: Annotated[int | None, Option(min=0, help="Stop after this many lines.")] = None,
    as_json: _Json = False,
) -> None:
    """Print a line per sample: its key, how many frames are stored, and its caption.

    Example: metaloom data show data/clips.yaml --limit 10
    """
    from metaloom.datasets.storage.dataset import MediaDataset
    from metaloom.tools.data.show import describe_samples
    from metaloom.tools.terminal import warn

    errors: dict[str, None] = {}
    for line in describe_samples(MediaDataset(data), limit):
        cells = ("?" if line[name] is None else str(line[name]) for name in ("key", "frames", "caption"))
        print(json.dumps(line) if as_json else "\t".join(printable(" ".join(c.split())) for c in cells))
        if "error" in line:
            errors[line["error"]] = None
    warn("rows that cannot be read", list(errors))
    raise typer.Exit(1 if errors else 0)


@app.command()
def preview(
    data: _Dataset,
    out: Annotated[Path, Option(metavar="FILE", help="The picture to write, such as preview.png.")],
    samples: Annotated[int, Option(min=1, help="How many samples to draw.")] = 6,
    frames: Annotated[int | None, Option(help="Frames per clip.", show_default="4, or 1 for images")] = None,
    size: Annotated[int, Option(help="The side of a frame in pixels.")] = 224,
    crop: Annotated[
        Literal["random", "center", "pad"], Option(help="How frames are made square.")
    ] = "random",
    mask: Annotated[Literal["random", "block"], Option(help="How patches are hidden.")] = "block",
    mask_rate: Annotated[float, Option(min=0, max=1, help="The share that a random mask hides.")] = 0.15,
    seed: Annotated[int, Option(min=0, help="Decides the samples, crops and masks.")] = 0,
) -> None:
    """Draw samples as the model will see them, with their crops, masks and HOG targets.

    Example: metaloom data preview data/clips.yaml --out preview.png
    """
    from metaloom.datasets.media.clips import ClipSampling
    from metaloom.datasets.storage.dataset import MediaDataset
    from metaloom.tools.terminal import say, warn

    dataset = MediaDataset(data)
    sampling = ClipSampling(dataset.usual_frames if frames is None else frames, size, crop)

    from metaloom.tools.data.preview import Preview  # loads torch, so only once the dataset has opened

    errors = Preview(sampling, mask, mask_rate, samples, seed).write(dataset, out)
    warn("samples that cannot be read", errors)
    say(f"Wrote {out}")
    raise typer.Exit(1 if errors else 0)
