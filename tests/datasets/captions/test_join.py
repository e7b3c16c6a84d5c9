import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metaloom import TsvDataset
from metaloom.datasets.captions.caption import Caption
from metaloom.datasets.captions.join import CaptionJoin
from metaloom.datasets.captions.keys import join_keys
from metaloom.datasets.captions.records import CaptionFile, Entry
from metaloom.errors import InputError


def joined(file, media):
    with CaptionJoin(file, iter(media), "media") as join:
        return [[(entry.caption.text, *entry.caption.span) for entry in row] for row in join.rows()]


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
        (
            ["a.mov", "b.", "c"],
            ["a.mov.mp4", "b..mp4", "c."],
            {"a.mov": "a.mov.mp4", "b.": "b..mp4", "c": "c."},
            [],
        ),
        (["a", "a.gif"], ["a.gif.mp4", "a.mp4"], {"a": "a.mp4", "a.gif": "a.gif.mp4"}, []),
    ],
)
def test_keys_find_their_media(keys, media, matches, ambiguous):
    join = join_keys(keys, media)
    assert (join.matches, list(join.ambiguous)) == (matches, ambiguous)
    assert set(join.unmatched) == set(keys) - set(matches) - set(ambiguous)


NAMES = st.tuples(
    *map(st.sampled_from, [["", "a/", "b/", "b/a/"], ["1", "01", "\udcff"], ["", ".jpg", ".png"]])
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(*[st.lists(NAMES.map("".join), max_size=8)] * 2)
def test_the_join_on_disk_is_the_join_in_memory(keys, media):
    keys, media = [*keys, "sure"], ["", *media, "sure"]
    entries = [Entry(key, Caption(str(place), meta={"n": place})) for place, key in enumerate(keys)]
    expected = join_keys(dict.fromkeys(keys), filter(None, media))
    with CaptionJoin(CaptionFile("captions", entries), iter(media), "media") as join:
        rows = list(join.rows())
        assert rows == [
            [each for each in entries if expected.matches.get(each.key) == name] for name in media
        ]
        assert all(str(each.caption.meta["n"]) == each.caption.text for row in rows for each in row)
        assert (set(join.unmatched()), dict(join.ambiguous())) == (
            set(expected.unmatched),
            expected.ambiguous,
        )
        assert list(join.media()) == media


def test_only_a_coco_number_gains_zeros(read):
    file = read([{"image_id": 42, "caption": "a"}, {"image_id": "43", "caption": "b"}])
    assert joined(file, ["000000000042.jpg", "000000000043.jpg"]) == [[("a", None, None)], []]


def test_a_clip_that_is_already_cut_loses_its_times(read):
    file = read("youtube_id,time_start,time_end,caption\ncut,10,20,a\ncut,30,40,b\nwhole,10,20,c\n")
    media = ["x/cut_000030_000040.mp4", "x/cut_000010_000020.mp4", "whole.mp4"]
    assert joined(file, media) == [[("b", None, None)], [("a", None, None)], [("c", 10, 20)]]


def test_activitynet_videos_may_lack_their_prefix(read):
    file = read({key: {"timestamps": [[0, 1]], "sentences": [key]} for key in ("v_uqiMw7tQ1Cc", "v_short")})
    assert joined(file, ["uqiMw7tQ1Cc.mkv", "short.mkv"]) == [[("v_uqiMw7tQ1Cc", 0, 1)], []]


def test_the_report_counts_all_and_shows_a_few(read):
    absent = "".join(f"gone{n},x,,{'val' if n else 'test'}\n" for n in range(8))
    file = read(f"image,caption,start,split\na,x,,train\na,x,soon,train\n1,x,,val\n{absent}")
    with CaptionJoin(file, ["a", "1.png", "1.jpg"], "media") as join:
        report = join.report()
        assert list(join.unmatched("Testing")) == ["gone0"]
    bad, unmatched, ambiguous = report.warnings
    assert bad.startswith("left out, bad records: 1 (") and "line 3: 'soon' is not a time" in bad
    assert unmatched == "left out, captions without media: 8 (gone0; gone1; gone2; gone3; gone4; and 3 more)."
    assert "'1' could be 1.png or 1.jpg" in ambiguous and report.splits == ["train"]


def test_a_join_that_comes_out_empty_shows_both_sides(read):
    with pytest.raises(InputError, match=r"keys such as \['7'\], and the media \['007'\]"):
        joined(read({"7": "a"}), ["007"])


def test_a_joined_dataset_keeps_the_fingerprint_that_its_stopped_runs_hold(tmp_path):
    rows = "b,a café,12,1.5,val\na,a dog,9,,val\nb,a cat,12,,val\nz,gone,1,,val\n"
    (tmp_path / "c.csv").write_text(f"videoid,name,duration,start,split\n{rows}", "utf-8")
    (tmp_path / "a.img.tsv").write_text("a\tAAAA\nb\tBBBB\nc\tCCCC\n")
    (tmp_path / "d.yaml").write_text("img: a.img.tsv\ncaption: c.csv\n")
    assert TsvDataset(tmp_path / "d.yaml").fingerprint == "7dad03c621964eff"  # from version 0.1.0
