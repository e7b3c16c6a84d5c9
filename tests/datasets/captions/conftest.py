import json
from dataclasses import replace

import pytest

from metaloom.datasets.captions.reader import read_caption_files
from metaloom.datasets.captions.records import CaptionOptions


@pytest.fixture
def read(tmp_path):
    """Saves a text, or anything else as JSON, and reads it to the end."""

    def read(content, encoding="utf-8", name="captions", **options):
        path = tmp_path / name
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode(encoding))
        file = read_caption_files([path], CaptionOptions(**options))
        return replace(file, entries=list(file.entries))

    return read
