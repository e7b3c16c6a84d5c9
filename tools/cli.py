"""The `metaloom` command. Heavy imports stay inside the commands, so that it starts at once."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from metaloom.engine.distributed.launch import follow_launcher, is_first_to_say
from metaloom.engine.monitoring.logs import discard_output, log_to_console
from metaloom.errors import InputError, RunError, printable
from metaloom.tools import api
from metaloom.tools.data.commands import app as data_commands
from metaloom.tools.terminal import table

app = typer.Typer(
    help="Multi-task pretraining of video-language models.\n\nExample: metaloom demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(data_commands, name="data")

_Config = Annotated[Path, Argument(metavar="CONFIG", help="A training config.")]
_Overrides = Annotated[list[str] | None, Argument(metavar="[key=value ...]", help="Settings to override.")]
_Model = Annotated[Path, Argument(metavar="MODEL", help="An exported model, a checkpoint or a run folder.")]
_AnyModel = Annotated[
    Path, Argument(metavar="MODEL", help="A saved model or run, or a CLIP's or SigLIP's name or folder.")
]
_Nproc = Annotated[int, Option(min=1, max=1024, help="Ranks to start on this machine.")]
_Json = Annotated[bool, Option("--json", help="Print JSON instead of text.")]


@app.command()
def demo(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where the data, config and run go.")] = Path(
        "demo"
    ),
    task: Annotated[
        str, Option(help="pretrain, retrieval, motion, segmentation or colorization.")
    ] = "pretrain",
    train: Annotated[bool, Option(help="With --no-train, only write the data and config.")] = True,
) -> None:
    """Make small datasets, train on them, and show held-out scores. Needs no network.

    Example: metaloom demo my-demo
    """
    from metaloom.tools.demo.run import run_demo

    _print(run_demo(folder, task, train))


@app.command()
def train(config: _Config, overrides: _Overrides = None, nproc: _Nproc = 1) -> None:
    """Train. The same command again resumes.

    Example: metaloom train demo/config.yaml steps=500 optimizer.lr=1e-3 output=runs/try --nproc 2
    """
    api.train(config, overrides or (), nproc=nproc)


@app.command()
def plan(
    config: _Config,
    overrides: _Overrides = None,
    steps: Annotated[str | None, Option(metavar="A:B", help="List the samples of steps A to B-1.")] = None,
    as_json: _Json = False,
) -> None:
    """Check a config as `train` does, and print its mix and schedule.

    Example: metaloom plan demo/config.yaml train.videos.weight=3 --steps 0:5
    """
    from metaloom.models.tasks.registry import open_task
    from metaloom.tools.commands.plan import planned_loader, steps_of, summary_lines, summary_of

    task = open_task(config, overrides or (), ranks=None)
    loader = planned_loader(task)
    summary = summary_of(task, loader)
    if steps is None:
        _print([json.dumps(summary)] if as_json else summary_lines(summary))
    else:
        rows = steps_of(loader, steps, summary["steps"])
        _print(
            json.dumps(row) if as_json else f"{row['step']}  {row['dataset']}  {' '.join(row['keys'])}"
            for row in rows
        )


@app.command("eval")
def evaluate(
    model: _AnyModel,
    arguments: Annotated[
        list[str], Argument(metavar="DATA.yaml ... [key=value ...]", help="Datasets, settings.")
    ],
    predictions: Annotated[Path | None, Option(metavar="FILE", help="Write a JSON line per example.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write the task's tables and pictures.")] = None,
    nproc: _Nproc = 1,
    as_json: _Json = False,
) -> None:
    """Evaluate a saved model: zero-shot retrieval, classification, questions, or its task's own metrics.

    Example: metaloom eval demo/run demo/data/videos.val.yaml shortlist=32
    """
    results = api.evaluate(
        model, *_files_and_settings(arguments), predictions=predictions, out=out, nproc=nproc
    )
    if os.environ.get("RANK", "0") == "0":
        for result in results:
            _print([json.dumps(result)] if as_json else _result_lines(result))


def _files_and_settings(arguments: list[str]) -> tuple[list[Path], list[str]]:
    settings = [argument for argument in arguments if "=" in argument and not os.path.lexists(argument)]
    files = [Path(argument) for argument in arguments if argument not in settings]
    if not files:
        raise InputError("Name at least one dataset or file after the model.")
    return files, settings


def _result_lines(result: dict[str, Any]) -> Iterable[str]:
    def shown(value: float | None) -> str:
        return "not finite" if value is None else str(value) if isinstance(value, int) else f"{value:.4g}"

    rows = [
        [key, shown(value), " to ".join(map(shown, result["intervals"].get(key, ())))]
        for key, value in result.items()
        if key not in ("dataset", "intervals", "protocol")
    ]
    protocol = ", ".join(f"{key} {json.dumps(value)}" for key, value in result["protocol"].items())
    lines = table(["metric", "value", "95% interval"], rows)
    return [result["dataset"], *lines, *([f"Protocol: {protocol}"] if protocol else []), ""]


@app.command()
def predict(
    model: _Model,
    arguments: Annotated[list[str], Argument(metavar="INPUT ... [key=value ...]", help="Files, settings.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where its files go.")] = Path("predictions"),
    as_json: _Json = False,
) -> None:
    """Run a retrieval, motion, segmentation or colorization model on new input.

    Example: metaloom predict runs/colorization old-photo.jpg --out coloured
    """
    from metaloom.tools.commands.predict import predict_with

    for values in predict_with(model, *_files_and_settings(arguments), out):
        _print(
            [json.dumps(values)] if as_json else [*(f"{key}: {value}" for key, value in values.items()), ""]
        )


@app.command()
def score(
    model: _AnyModel,
    media: Annotated[Path, Argument(metavar="MEDIA", help="An image, a video or a folder of frames.")],
    texts: Annotated[list[str], Option("--text", help="A text to score. Repeat it for more.")],
    frames: Annotated[
        int | None, Option(min=1, max=1024, help="Frames to take.", show_default="the model's")
    ] = None,
    size: Annotated[
        int | None, Option(max=4096, help="Their side in pixels.", show_default="the model's")
    ] = None,
    as_json: _Json = False,
) -> None:
    """Score texts against one image or video. Higher is a better match.

    Example: metaloom score demo/run clip.mp4 --text "a red circle" --text "a blue square"
    """
    from metaloom.models.tasks.pretrain.inference import TrainedModel

    matches = TrainedModel(model).score(media, texts, frames=frames, size=size)
    pairs = list(zip(texts, matches.tolist(), strict=True))
    if as_json:
        _print([json.dumps([{"text": text, "match": match} for text, match in pairs])])
    else:
        _print(table(["match", "text"], [[f"{match:.4f}", text] for text, match in pairs]))


@app.command("import")
def import_checkpoint(
    checkpoint: Annotated[Path, Argument(metavar="CKPT.pt", help="A VIOLETv2 checkpoint.")],
    text_model: Annotated[
        str, Option(metavar="NAME_OR_DIR", help="Gives the tokenizer and BERT's settings.")
    ],
    out: Annotated[Path, Option(metavar="MODEL", help="The model folder to write.")],
) -> None:
    """Convert a VIOLETv2 checkpoint.

    Example: metaloom import ckpt_violet_pretrain.pt --text-model google-bert/bert-base-uncased --out violet
    """
    from metaloom.engine.checkpoint.exports import check_replaceable, export_model
    from metaloom.models.tasks.pretrain.model.violet import convert

    check_replaceable(out)
    model, saved_config = convert(checkpoint, text_model)
    export_model(model, saved_config.write, out.resolve())
    print(f"Wrote {printable(str(out))}.", file=sys.stderr)


@app.command()
def codebook(
    data: Annotated[list[Path], Argument(metavar="DATA.yaml ...", help="The datasets to fit it to.")],
    out: Annotated[Path, Option(metavar="FILE", help="The safetensors file to write.")],
    codes: Annotated[int, Option(help="How many codes.")] = 1024,
    size: Annotated[int, Option(min=32, max=4096, help="The frame size that training will use.")] = 224,
    samples: Annotated[int, Option(min=1, max=2**20, help="Frames to look at in each dataset.")] = 2000,
    seed: Annotated[int, Option(min=0, help="Decides the frames and the starting codes.")] = 0,
) -> None:
    """Fit a codebook for the mvm_vq objective to your own data.

    Example: metaloom codebook data/clips.train.yaml --out data/codebook.safetensors
    """
    from metaloom.tools.commands.codebook import write_codebook

    write_codebook(data, out, codes=codes, size=size, samples=samples, seed=seed)


@app.command()
def bench(
    data: Annotated[Path, Argument(metavar="DATA.yaml", help="A dataset.")],
    frames: Annotated[
        int | None, Option(min=1, max=1024, help="Frames per sample.", show_default="1 or 4")
    ] = None,
    size: Annotated[int, Option(min=32, max=4096, help="Their side in pixels.")] = 224,
    workers: Annotated[int, Option(min=0, max=1024, help="Loader processes; 0 reads in this one.")] = 0,
    batch: Annotated[int, Option(min=1, max=2**20, help="Samples per batch.")] = 16,
    seconds: Annotated[float, Option(min=0, help="How long to measure.")] = 5,
    tokenizer: Annotated[str | None, Option(help="A name or folder.", show_default="the demo's")] = None,
    as_json: _Json = False,
) -> None:
    """Measure the training loader on a dataset: decoding, cropping, tokenising and masking.

    Example: metaloom bench demo/data/videos.train.yaml --frames 4 --size 64 --workers 2
    """
    from metaloom.tools.commands.bench import loader_speed

    speed = loader_speed(data, frames, size, workers, batch, seconds, tokenizer)
    text = "{samples_per_s:,.0f} samples/s ({frames_per_s:,.0f} frames/s) with {workers} worker(s)."
    text += " {unreadable} of {samples:,} could not be read." if speed["unreadable"] else ""
    _print([json.dumps(speed) if as_json else text.format(**speed)])


@app.command()
def report(
    runs: Annotated[list[Path], Argument(metavar="RUN ...", help="Run folders, finished or under way.")],
    out: Annotated[Path, Option(metavar="FILE.html", help="The page to write.")] = Path("report.html"),
) -> None:
    """Write one page of a run's curves, mix, speed, faults and examples. Several runs are overlaid.

    Example: metaloom report demo/run runs/try --out report.html
    """
    from metaloom.tools.report.page import write_report

    write_report(runs, out)
    print(f"Wrote {printable(str(out))}.", file=sys.stderr)


@app.command()
def convert(
    arguments: Annotated[Path, Argument(metavar="ARGS.json", help="VIOLETv2's args_pretrain.json.")],
    gpus: Annotated[int, Option(min=1, help="How many GPUs it was meant for.")],
    out: Annotated[Path, Option(metavar="CONFIG", help="The config to write.")],
    data_dir: Annotated[Path | None, Option(help="Where its yamls are.", show_default="its data_dir")] = None,
) -> None:
    """Turn the original's arguments into a config, and say what could not be carried over.

    Example: metaloom convert args_pretrain.json --gpus 8 --out config.yaml
    """
    from metaloom.tools.commands.convert import convert_arguments

    notes = convert_arguments(arguments, gpus, data_dir, out)
    _print([f"Wrote {out}.", *notes])


@app.command()
def recipes(folder: Annotated[Path, Argument(metavar="DIR", help="Where they go.")] = Path("yaml")) -> None:
    """Copy the shipped recipes to a folder. They look for data/ and runs/ beside it.

    Example: metaloom recipes yaml
    """
    from metaloom.tools.commands.recipes import copy_recipes

    _print(copy_recipes(folder))


@app.command()
def schema(name: Annotated[str, Argument(metavar="NAME", help="A task, or `dataset`.")] = "pretrain") -> None:
    """Print the JSON Schema of a task's config or of a dataset yaml, for completion in an editor.

    Example: metaloom schema pretrain > config.schema.json
    """
    from metaloom.tools.commands.schema import schema_of

    _print(json.dumps(schema_of(name), indent=1).split("\n"))


def _print(lines: Iterable[str]) -> None:
    try:
        for line in lines:
            print(printable(line), flush=True)
    except BrokenPipeError:  # As after `| head`, which is no failure.
        discard_output(sys.stdout)


def main() -> None:
    follow_launcher()
    log_to_console()
    try:
        app(prog_name="metaloom")
    except (InputError, RunError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.strerror:
            message = ": ".join(map(str, filter(None, [error.filename, error.strerror]))) + "."
        if is_first_to_say(message):
            for line in message.split("\n"):
                print(f"error: {printable(line)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
