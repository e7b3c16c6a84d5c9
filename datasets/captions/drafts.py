"""Takes a record apart into drafts: each caption's text, annotations and metadata, not yet checked."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from metaloom.datasets.captions.caption import (
    TEXT_FIELDS,
    Caption,
    CaptionError,
    annotated_caption,
    captions_in,
)
from metaloom.datasets.captions.fields import Fields, plain_name
from metaloom.datasets.captions.times import Pair, as_list


class Draft(NamedTuple):
    text: Any
    """Or a whole record that `fits_a_cell`."""
    annotations: dict[str, Any]
    """Under a caption cell's names."""
    meta: dict[str, Any]

    def captions(self, vocab: Sequence[Any] = ()) -> list[Caption]:
        if isinstance(self.text, dict):
            return [replace(each, meta={**each.meta, **self.meta}) for each in captions_in(self.text)]
        return [annotated_caption(self.text, self.annotations, self.meta, vocab)]


def fits_a_cell(record: Mapping[str, Any], fields: Fields) -> bool:
    """Whether a caption TSV could hold the record as it is, with nothing in it misunderstood."""
    has_text = not record.keys().isdisjoint(TEXT_FIELDS)
    return (
        (has_text or (not fields.captions and ("label" in record or not record)))
        and {*fields.times.names} <= {"start", "end"}
        and not isinstance(record.get("start"), list)
        and fields.options[:1] in ([], ["option_0"])
    )


def texts_in(record: Mapping[str, Any], fields: Fields, is_paragraph: bool) -> list[Any]:
    texts = []
    for name in fields.captions:
        value = record[name]
        if name.lower() == "conversations":
            value = _first_reply(as_list(value) or [])
        texts += value if isinstance(value, list) and not (is_paragraph and name == "caption") else [value]
    if len(fields.captions) > 1:
        texts = [text for text in texts if json_value(text) is not None and str(text).strip()]
    return texts or [""]


def annotations_in(record: Mapping[str, Any], fields: Fields) -> dict[str, Any]:
    notes = {meaning: record[name] for meaning, name in fields.annotations.items()}
    if "options" in notes:
        notes["options"] = as_list(notes["options"])
    if fields.options:
        notes |= {f"option_{place}": record[name] for place, name in enumerate(fields.options)}
        answer = str(notes.get("answer"))
        if re.fullmatch(r"\D*1", plain_name(fields.options[0])) and re.fullmatch("[0-9]{1,2}", answer):
            if not 1 <= int(answer) <= len(fields.options):
                raise CaptionError(
                    f"the answer '{answer}' is not from 1 to {len(fields.options)}, as the options are"
                )
            notes["choice"] = int(answer) - 1
    return notes


def timed_drafts(
    texts: list[Any], spans: list[Pair] | None, annotations: dict[str, Any], meta: dict[str, Any]
) -> list[Draft]:
    """Each text with its own span, or one text with each span, or each text with the one span."""
    if not spans:
        return [Draft(text, annotations, meta) for text in texts]
    count = max(len(texts), len(spans))
    if {len(texts), len(spans)} - {1, count}:
        raise CaptionError(f"there are {len(texts)} captions but {len(spans)} times")
    # Lists that run beside both, such as Panda-70M's scores, have a value for each caption.
    parallel = {
        name: values
        for name, values in meta.items()
        if isinstance(values, list) and len(values) == len(texts) == len(spans)
    }
    return [
        Draft(
            texts[place % len(texts)],
            annotations | dict(zip(("start", "end"), spans[place % len(spans)], strict=True)),
            meta | {name: values[place] for name, values in parallel.items()},
        )
        for place in range(count)
    ]


def json_value(value: Any) -> Any:
    """What metadata keeps of a field: None for nothing, and text for what JSON lacks, such as a date."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return None
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def _first_reply(turns: list[Any]) -> Any:
    """LLaVA asks for a caption, and the caption is the reply."""
    for turn in turns:
        if isinstance(turn, dict) and turn.get("from", turn.get("role")) in ("gpt", "assistant"):
            return turn.get("value", turn.get("content"))
    raise CaptionError("the conversation has no reply from 'gpt' or 'assistant'")
