import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metaloom.datasets.captions.caption import Caption, CaptionError, format_cell, parse_cell
from metaloom.datasets.captions.keys import join_keys
from metaloom.datasets.captions.reader import read_caption_files, read_key_list
from metaloom.datasets.captions.records import CaptionOptions
from metaloom.errors import InputError

ROWS = [("007.jpg", 'A café, "open"; late'), ("007.jpg", "a dog"), ("b.jpg", "two | three")]


@pytest.fixture
def read(tmp_path):
    def read(content, encoding="utf-8", **columns):
        path = tmp_path / "captions"
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode(encoding))
        return read_caption_files(
            [path], CaptionOptions(**{f"{name}_column": value for name, value in columns.items()})
        )

    return read


def texts(file):
    return [(entry.key, entry.caption.text) for entry in file.entries]


def table(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "rows",
    [
        [("image", "caption"), *ROWS],
        ROWS,
        [row[::-1] for row in ROWS],
        [("My captions",), (), (" File Name ", "TEXT"), ROWS[0], ("", ""), *ROWS[1:], ()],
        [("", "name", "page", "videoid"), *((n, text, "x", key) for n, (key, text) in enumerate(ROWS))],
        [("image", "caption"), ROWS[0], ("image", "caption"), *ROWS[1:]],
        [("file", "caption 1", "caption 2"), ("007.jpg", ROWS[0][1], "a dog"), ("b.jpg", ROWS[2][1], "")],
    ],
    ids=["header", "bare", "swapped", "title", "webvid", "concatenated", "wide"],
)
def test_tables_as_people_save_them(read, rows, separator, encoding):
    assert texts(read(table(rows, separator), encoding)) == ROWS


@pytest.mark.parametrize(
    "content",
    [
        {"007.jpg": [ROWS[0][1], "a dog"], "b.jpg": "two | three"},
        {
            "007.jpg": [{"caption": ROWS[0][1], "id": 1}, {"caption": "a dog"}],
            "b.jpg": {"caption": "two | three"},
        },
        {"train": {"007.jpg": [ROWS[0][1], "a dog"]}, "val": {"b.jpg": ["two | three"]}},
        {"test": [{"video": key, "caption": text} for key, text in ROWS]},
        {"info": {"year": 2020}, "data": [{"image": key, "caption": text} for key, text in ROWS]},
        [
            {"image": "007.jpg", "caption": [ROWS[0][1], "a dog"]},
            {"image": "b.jpg", "caption": "two | three"},
        ],
        "".join(json.dumps({"file_name": key, "text": text}) + "\n\n" for key, text in ROWS),
        {
            "images": [{"id": 1, "file_name": "007.jpg"}, {"id": 2, "file_name": "b.jpg"}],
            "annotations": [
                {"id": 9, "image_id": 1 + n // 2, "caption": row[1]} for n, row in enumerate(ROWS)
            ],
        },
        {"images": [{"filename": key, "split": "val", "sentences": [{"raw": text}]} for key, text in ROWS]},
        "".join(f"{key}#{n}\t{text}\n" for n, (key, text) in enumerate(ROWS)),
        "".join(f"{key}\t{json.dumps([{'caption': text}])}\n" for key, text in ROWS),
    ],
)
def test_shapes_are_told_apart_by_content(read, content):
    assert texts(read(content)) == ROWS


def test_unquoted_tsv_keeps_its_quotes(read):
    assert texts(read('a\t"Stop" he says\nb\tx\n'))[0] == ("a", '"Stop" he says')
    assert texts(read('a\t"Stop\nb\tx\nc\tsix feet 2"\n')) == [
        ("a", '"Stop'),
        ("b", "x"),
        ("c", 'six feet 2"'),
    ]


def test_times_labels_and_splits(read):
    file = read(
        "Video;Sentence;Start Time;End Time;Class;Split\nv;a;1,5;0:01:02.5;3;Validation\nv;b;;n/a;;train\n"
    )
    assert [entry.caption for entry in file.entries] == [Caption("a", 1.5, 62.5, "3"), Caption("b")]
    assert texts(file.only("val")) == [("v", "a")]
    with pytest.raises(InputError, match=r"no split 'test'\. It has val, train"):
        file.only("test")


def test_questions_and_paragraphs(read):
    records = [
        {"video": "v", "caption": ["One.", "Two."]},
        {"video": "v", "question": "who?", "answer": 1},
        {"video": "v", "question": "who?", "answer": -1, "answer_text": "emu"},
        {"video": "v", "question": "what?", "option_0": "run", "option_1": "sit", "answer": 1},
    ]
    assert [entry.caption for entry in read({"test": records, "vocab": ["cat", "dog"]}).entries] == [
        Caption("One. Two."),
        Caption("who?", answer="dog"),
        Caption("who?", answer="emu"),
        Caption("what?", options=("run", "sit"), choice=1),
    ]


def test_columns_can_be_named(read):
    assert texts(read("bild,nr,satz\na,1,ein Hund\n", key="Bild", caption="satz")) == [("a", "ein Hund")]
    records = [{"image": "a", "de": ["x"]}, {"image": "b", "zh": ["y"]}]
    assert texts(read(records, caption="de")) == [("a", "x")]
    with pytest.raises(InputError, match="no captions under 'fr'"):
        read(records, caption="fr")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,caption\na,one, two\n", "line 2: 3 cells instead of 2"),
        ('image,caption\na,"open\nb,x\n', "line 2: a quote is opened"),
        ("image,label,satz\na,1,ein Hund\n", "--caption-column"),
        ("image,caption,caption\na,x,y\n", "two key or caption columns"),
        ("image;caption;start\na;x;1,500\n", "line 2: the time '1,500' is ambiguous"),
        ("image,caption,start,end\na,x,5,2\n", "line 2: the caption ends at 2 s"),
        ("image,caption\n", "holds no captions"),
        ('{"a": "x",\n"b": "y', "line 2, column 6: not valid JSON"),
        ('// notes\n{"a": "x"}', "line 1, column 1: not valid JSON"),
        ('{"a": "x", "a": "y"}', "the key 'a' occurs twice"),
        ('{"image": "a", "text": "x"}\n{"image": "", "text": "x"}', "line 2: the key is empty"),
        (
            {"val": [{"video": "v", "question": "?", "option_0": "a", "answer": 4}]},
            r"val\[0\]: the answer '4'",
        ),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_refusals_name_the_place(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


FIELD_NAMES = st.sampled_from(
    [
        *("images", "videos", "sentences", "annotations", "train", "vocab", "caption", "captions", "raw"),
        *("image_id", "id", "video", "video_id", "filename", "question", "answer", "start", "label"),
    ]
)
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.sampled_from(["", "a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELD_NAMES, inner, max_size=4),
)


def test_any_json_or_table_is_read_or_refused_in_words(read):
    @settings(max_examples=300, derandomize=True, deadline=None, database=None)
    @given(ANY_JSON | st.lists(st.sampled_from([*'a,;\t"\n[{ ', "image", "text", "start"])).map("".join))
    def check(content):
        try:
            assert all(entry.key and isinstance(entry.caption.text, str) for entry in read(content).entries)
        except InputError as error:
            assert "captions" in str(error)

    check()


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("[Music] plays", ["[Music] plays"]),
        ("", [""]),
        ("[]", []),
        ('{"caption": "a", "asr": "b"}', ["a"]),
        ('[{"caption": ""}, {"caption": null}]', ["", ""]),
        ('{"captions": ["a", "b"], "noise_asr": ["c"]}', ["a", "b"]),
        ('{"captions": [], "noise_asr": ["c"]}', ["c"]),
        ('{"pred_cap_mf15": ["d"]}', ["d"]),
        ('["half \\ud83d"]', ["half \ufffd"]),
    ],
)
def test_caption_cells(cell, expected):
    assert [caption.text for caption in parse_cell(cell)] == expected


@pytest.mark.parametrize("cell", ['[{"caption": "cut', "[{'caption': 'a'}]", '[{"rect": [1]}]'])
def test_a_damaged_cell_is_not_taken_for_text(cell):
    with pytest.raises(CaptionError):
        parse_cell(cell)


def test_a_cell_keeps_every_field():
    captions = [
        Caption("a\tb\nc", 0.0, 2.5, "0"),
        Caption("q", options=("1", "0"), choice=0),
        Caption("q", answer="2"),
    ]
    assert parse_cell(format_cell(captions)) == captions


@pytest.mark.parametrize(
    "content",
    [
        "007\r\n\r\nb c.jpg\r\n",
        '["007", "b c.jpg"]',
        "n,Video ID\n0,007\n1,b c.jpg\n",
        "# Exported\n,image\n0,007\n1,b c.jpg",
        "key\n007\nb c.jpg",
        '"007"\n"b c.jpg"',
    ],
)
def test_key_lists(tmp_path, content):
    (tmp_path / "keys").write_text(content, "utf-16")
    assert read_key_list(tmp_path / "keys") == ["007", "b c.jpg"]


@pytest.mark.parametrize(
    ("keys", "media", "matches", "ambiguous"),
    [
        (["a", "x\\b.JPG", "7"], ["f/a.mp4", "b", "007"], {"a": "f/a.mp4", "x\\b.JPG": "b"}, []),
        (
            ["v1.2", "café"],
            ["v1.mp4", "v1.2.mp4", "cafe\u0301"],
            {"v1.2": "v1.2.mp4", "café": "cafe\u0301"},
            [],
        ),
        (["1", "a/1", "c/1"], ["a/1.jpg", "b/1.jpg"], {"a/1": "a/1.jpg"}, ["1"]),
        (["train/1", "val/1"], ["1.jpg"], {}, ["train/1", "val/1"]),
        (["1.jpg", "1.png"], ["1.png"], {"1.png": "1.png"}, []),
        (["1.jpg", "1"], ["1.png", "1.jpg"], {"1.jpg": "1.jpg"}, ["1"]),
    ],
)
def test_joins(keys, media, matches, ambiguous):
    join = join_keys(keys, media)
    assert (join.matches, list(join.ambiguous)) == (matches, ambiguous)
    assert set(join.unmatched) == set(keys) - set(matches) - set(ambiguous)


def test_only_a_coco_number_gains_zeros(read):
    file = read([{"image_id": 42, "caption": "a"}, {"image_id": "43", "caption": "b"}])
    join = join_keys(file.keys(), ["000000000042.jpg", "000000000043.jpg"], file.aliases)
    assert join.matches == {"42": "000000000042.jpg"}


@pytest.mark.parametrize(
    ("name", "split", "count", "first"),
    [
        ("txt_webvid2.5m.json", "val", 50, {"text": "Jet cross frame diagonally, leaves contrail"}),
        ("txt_msrvtt-retrieval.json", "train", 200, {"text": "there is someone applying makeup to a lady"}),
        ("txt_msvd-qa.json", "val", 50, {"text": "who is cutting carpet?", "answer": "someoen"}),
        ("txt_tgif-action.json", "train", 200, {"text": "What does the woman do 3 times ?", "choice": 4}),
    ],
)
def test_violet_annotation_files(shared, name, split, count, first):
    entries = read_caption_files([shared / "data/tsv/violet" / name], CaptionOptions()).only(split).entries
    assert len(entries) == count
    assert {field: getattr(entries[0].caption, field) for field in first} == first
