"""`metaloom data protocol`: a published benchmark as a dataset of the user's own copy of its media."""

import contextlib
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import av

from metaloom.datasets.captions.caption import Caption
from metaloom.datasets.captions.keys import KeyParts
from metaloom.datasets.captions.records import CaptionOptions
from metaloom.datasets.files import atomic
from metaloom.datasets.sampling import at_most
from metaloom.datasets.storage.dataset import MediaDataset
from metaloom.datasets.storage.indexed.listing import Listing
from metaloom.datasets.storage.samples.selection import open_selection
from metaloom.datasets.storage.shards import shard_warnings
from metaloom.errors import InputError, did_you_mean
from metaloom.tools.data.dataset_writer import name_from, refuse_to_replace, write_yaml
from metaloom.tools.data.in_place import keep_indexes
from metaloom.tools.data.protocols.annotations import Annotations
from metaloom.tools.data.protocols.published import PROTOCOLS
from metaloom.tools.data.sources import describe_sources
from metaloom.tools.terminal import say

_VIDEOS_TO_JUDGE, _LONGEST_CUT_SECONDS = 8, 15

_Samples = list[tuple[str, Caption]]


def build_protocol(name: str, media: str, annotations: Path, out: Path, encoding: str | None) -> None:
    if (protocol := PROTOCOLS.get(name := name.lower())) is None:
        raise InputError(
            f"There is no protocol '{name}'.{did_you_mean(name, PROTOCOLS)} Choose from {', '.join(PROTOCOLS)}."
        )
    refuse_to_replace(out)
    samples = _read(name, Annotations(annotations, encoding))
    classes = sorted({caption.label for _, caption in samples if caption.label})
    listed = {
        "media": len(dict(samples)),
        **({"classes": len(classes)} if classes else {"queries": len(samples)}),
    }
    counts = listed if listed in protocol.other_counts else protocol.counts
    if listed != counts:
        say(
            f"warning: {annotations} has {_counted(listed)}, where the published files have {_counted(counts)}."
        )
    if classes and Path(media).is_dir() and _are_cut(Path(media), samples):
        samples = [(key, replace(caption, start=None, end=None)) for key, caption in samples]

    # Tried first, so that a wrong --media leaves an earlier dataset of this name as it was.
    with tempfile.TemporaryDirectory() as folder:
        trial = _write_captions(Path(folder, f"{name}.jsonl"), samples)
        open_selection(describe_sources(out, [media], [str(trial)], None, CaptionOptions(), None, None)[0])
    with atomic.writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        captions = _write_captions(out.with_name(f"{out.stem}.captions.jsonl"), samples)
        description = describe_sources(out, [media], [str(captions)], None, CaptionOptions(), None, None)[0]
        settings = dict(protocol.settings)
        if classes:
            settings["classes"] = f"{out.stem}.classes.txt"
            atomic.replace_text(
                out.with_name(settings["classes"]),
                "".join(f"{n}\t{each}\n" for n, each in enumerate(classes)),
            )
        keys = {
            description.storage: [name_from(out, file) for file in description.files],
            "caption": captions.name,
            "index_folder": keep_indexes(out, [open_selection(description)]),
            "protocol": {"name": name, "published": counts, "settings": settings},
        }
        write_yaml(out, keys)
    _tell(out)


def _read(name: str, files: Annotations) -> _Samples:
    try:
        samples = list(PROTOCOLS[name].read(files))
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{files.last} is not in the form that {name} is published in ({error!r}). Download it again."
        ) from None
    if not samples:
        raise InputError(
            f"{files.last} has none of {name}'s test samples. Check that it is the published file."
        )
    return samples


def _are_cut(folder: Path, samples: _Samples) -> bool:
    """Whether files that are named by their source video's id alone hold just the timed part of it."""
    timed = {key for key, caption in samples if caption.end is not None}
    files = (
        [name for name in Listing.of(folder).files if KeyParts.of(name).stem.rpartition("/")[2] in timed]
        if timed
        else []
    )
    seconds = []
    for place in at_most(_VIDEOS_TO_JUDGE, len(files)):
        with contextlib.suppress(av.FFmpegError), av.open(folder / files[place]) as video:
            seconds.append((video.duration or 0) / av.time_base)
    return bool(files) and max(seconds, default=0) <= _LONGEST_CUT_SECONDS


def _write_captions(path: Path, samples: _Samples) -> Path:
    records = (
        {"key": key, "caption": each.text, "label": each.label, "start": each.start, "end": each.end}
        for key, each in samples
    )
    lines = (
        json.dumps({name: value for name, value in record.items() if value is not None}) for record in records
    )
    atomic.replace_text(path, "".join(line + "\n" for line in lines))
    return path


def _tell(out: Path) -> None:
    dataset = MediaDataset(out)
    assert dataset.protocol
    found = {"media": len(dataset.used_media()), "samples": len(dataset)}
    say(f"Wrote {out}: {_counted(found)}")
    if differences := dataset.protocol.differences(found["media"]):
        for warning in shard_warnings(dataset.shards):
            say(f"warning: {warning}")
        say(
            f"warning: {differences[0]}, so scores will be marked as not the published {dataset.protocol.name}."
        )


def _counted(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {what}" for what, count in counts.items())
