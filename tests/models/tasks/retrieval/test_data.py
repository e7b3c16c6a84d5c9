import os
import pickle

import numpy as np
import pytest

from metaloom.datasets.media.clips import ClipSampling
from metaloom.errors import BadSampleError, InputError, RunError
from metaloom.models.tasks.retrieval.data import (
    RegionCaptions,
    RegionFile,
    SentenceFile,
    open_captioned_images,
)
from metaloom.models.tasks.retrieval.sentences import (
    END,
    PAD,
    START,
    UNKNOWN,
    Vocabulary,
    frequent_tokens,
    split_words,
)
from metaloom.models.tasks.retrieval.sources import ImagePairs, TranslationPairs

FEATURES = np.random.default_rng(0).normal(size=(3, 2, 400)).astype(np.float32)


def write(folder, features, lines):
    np.save(folder / "dev_ims.npy", features)
    (folder / "dev_caps.de.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder / "dev_caps.de.txt"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_sentence_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "plain").write_bytes("ein Bär\nzwei Hunde".encode())
    (tmp_path / "saved").write_bytes(" ein\xa0Bär \r\nzwei\tHunde\r\n\r\n \r\n".encode(encoding))
    plain, saved = SentenceFile(tmp_path / "plain"), SentenceFile(tmp_path / "saved")
    assert list(saved) == ["ein Bär", "zwei Hunde"]
    assert saved.fingerprint == plain.fingerprint


def test_only_line_ends_part_sentences_and_an_empty_line_keeps_its_place(tmp_path):
    data = RegionCaptions(write(tmp_path, FEATURES, ["a\u2028b\x0cc", "", "d"]))
    assert [data.caption(0), data.caption(2), data.key(2)] == ["a b c", "d", "dev_ims.npy[2]"]
    with pytest.raises(BadSampleError, match="line 2: it is empty"):
        data.caption(1)


def test_captions_find_their_images_by_count_or_by_repeated_rows(tmp_path):
    assert RegionCaptions(write(tmp_path, FEATURES, "abcdef")).owners.tolist() == [0, 0, 1, 1, 2, 2]
    repeated = FEATURES[[0, 0, 0, 1, 1, 2]]
    repeated[4, 1, -1] += 1
    source = ImagePairs(RegionCaptions(write(tmp_path, repeated, "abcdeA")))
    pairs = source.collate([source.example(index, None) for index in range(6)])
    assert pairs.identity[:, 1].tolist() == [0, 0, 0, 3, 4, 5]
    assert pairs.identity[0, 0] == pairs.identity[5, 0] != pairs.identity[1, 0]
    np.testing.assert_array_equal(pairs.partners, repeated)
    assert len(pickle.dumps(source)) < FEATURES[0].nbytes
    assert pickle.loads(pickle.dumps(source)).fingerprint == source.fingerprint


@pytest.mark.parametrize(("value", "fault"), [(0, "all zeros"), (np.nan, "NaN"), (1e300, "infinity")])
def test_a_broken_row_is_a_bad_sample(tmp_path, value, fault):
    features = FEATURES.astype(np.float64)
    features[1] = value
    with pytest.raises(BadSampleError, match=f"row 1: .*{fault}"):
        RegionCaptions(write(tmp_path, features, "abc")).image(1, None)


def test_files_that_do_not_fit_are_refused(tmp_path):
    captions = write(tmp_path, FEATURES, ["a", "", "b", "c"])
    (other := tmp_path / "other.txt").write_text("x\n")
    np.save(tmp_path / "flat.npy", np.ones(4))
    for message, attempt in {
        r"4 lines \(line 2 is empty, and counts\), which the 3 rows": lambda: RegionCaptions(captions),
        "other.txt has 1 lines. Put each translation": lambda: TranslationPairs(captions, other),
        "Name its .npy file in `features`": lambda: RegionCaptions(other),
        "Name its caption file": lambda: RegionCaptions(tmp_path / "dev_ims.npy"),
        r"the shape \[4\]": lambda: RegionCaptions(captions, tmp_path / "flat.npy"),
    }.items():
        with pytest.raises(InputError, match=message):
            attempt()


def test_only_random_crops_are_mirrored(tiny_data):
    def versions(crop):
        data = open_captioned_images(tiny_data / "data/images.val.yaml", None, ClipSampling(1, 64, crop))
        plain = data.image(0, None)
        drawn = [data.image(0, np.random.default_rng(seed)) for seed in range(8)]
        return {(np.array_equal(each, plain), np.array_equal(each, plain[:, ::-1])) for each in drawn}

    assert versions("center") == {(True, False)}
    assert versions("random") == {(True, False), (False, True)}


def test_words_are_split_in_any_script():
    assert split_words("Zwei Ba\u0308ren, groß!") == ["zwei", "bären", ",", "groß", "!"]
    assert split_words("两只狗。 हिंदी \ud83d") == ["两", "只", "狗", "。", "हिंदी", "?"]


def test_rare_tokens_are_unknown_and_markers_survive_cutting():
    assert frequent_tokens(["ab c", "AB b"], by_character=False, min_count=2) == ["ab"]
    letters = Vocabulary(frequent_tokens(["ab c", "AB b"], by_character=True, min_count=2))
    a, b = 4, 5
    assert letters.word_ids(["b", "c"]) == [START, b, UNKNOWN, END]
    assert letters.spellings(["aaaa", "c", "bbbb"], 3) == [[START, a, a], [UNKNOWN, PAD, PAD], [b, b, END]]
    assert letters.spellings(["abab"], 3) == [[START, a, END]]
    assert letters.spellings([], 3) == [[START, END, PAD]]


def test_features_that_are_cut_short_during_a_run_are_an_error_and_no_crash(tmp_path):
    np.save(path := tmp_path / "ims.npy", np.ones((8, 4, 1024), np.float32))
    file = RegionFile(path)
    assert file.regions(7).shape == (4, 1024)
    os.truncate(path, 200)
    with pytest.raises(RunError, match=r"ims\.npy"):
        file.regions(7)
