import json

from tests.datasets.media.video_files import write_numbered

import metaloom
from metaloom.tools.embeddings.embed import embed_dataset


def test_key_frames_are_recorded_and_have_a_cache_of_their_own(tiny_data, tmp_path):
    write_numbered(tmp_path / "a.mp4", "mp4", range(30))
    (tmp_path / "files.tsv").write_text("a\ta.mp4\nb\ta_0.4_1.mp4\n")
    (tmp_path / "captions.tsv").write_text("a\ta circle\nb\ta square\n")
    (data := tmp_path / "files.yaml").write_text("img: files.tsv\ncaption: captions.tsv\n")
    entry = f"{{data: {data}, frames: 2, batch: 2, objectives: [vtc], crop: center, cache: true}}"
    settings = ["train=null", f"train.a={entry}", f"train.b={entry}", "train.b.key_frames=true", "val=null"]
    settings += [
        "steps=0",
        "model.vision.freeze=true",
        f"cache_dir={tmp_path}/cache",
        f"output={tmp_path}/run",
    ]
    metaloom.train(tiny_data / "config.yaml", settings)
    assert len({path.read_bytes() for path in tmp_path.glob("cache/*/features.npy")}) == 2

    for given, recorded in (([], None), (["key_frames=true"], True)):
        [result] = metaloom.evaluate(tmp_path / "run", data, ["evaluate=retrieval", *given])
        embed_dataset(tmp_path / "run", data, given, out := tmp_path / str(recorded))
        assert result["protocol"].get("key_frames") is recorded
        assert json.loads((out / "embeddings.json").read_text())["settings"].get("key_frames") is recorded
