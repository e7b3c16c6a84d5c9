"""Times metaloom against its peers and baselines: python -m benchmarks.speed [PART ...] [--device cuda]"""

import argparse
import os
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.generated import write_videos
from benchmarks.processes import give_back_memory
from benchmarks.speed.clips import Clips
from metaloom.engine.cards import card_of_device
from metaloom.tools.selftest import random_models

PEERS = {
    "tars": "torchcodec",
    "train-videos": "sentence_transformers",
    "train-images": "open_clip",
    "embedding": "sentence_transformers",
}
"""The parts that run on a CPU beside a library that needs torchvision, and that library."""
OF_READING = ["loaders", "handover", "images", "videos", "tars"]
OF_TOWERS = ["towers", "zero-shot", "host", "train-videos", "train-images", "embedding"]
PARTS = [*OF_READING, "steps", "saves", *OF_TOWERS]
MSRVTT = Path(os.environ.get("DATA", "data"), "msrvtt")
TOWERS = "google/siglip2-base-patch16-224"


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"by default all that can run of {', '.join(PARTS)}")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--rounds", type=int, default=3, help="turns for each contender; loaders get 3 times this")
    add("--seconds", type=float, default=0.5, help="of CPU time in a loader's turn")
    add("--peak-tflops", type=float, help="the GPU's rated bf16 speed, where metaloom does not know it")
    add("--videos", type=Path, default=MSRVTT / "videos", help="short mp4 files; $DATA/msrvtt/videos")
    add(
        "--captions",
        type=Path,
        default=MSRVTT / "videos_captions.json",
        help="{stem: [text]}; $DATA/msrvtt/videos_captions.json",
    )
    add("--towers", help=f"a SigLIP's name or folder; {TOWERS}")
    add("--generated", action="store_true", help="make up the videos and the towers' weights: no downloads")
    options = parser.parse_args()
    absent = [part for part, peer in PEERS.items() if not find_spec(peer)]
    if missing := [PEERS[part] for part in options.parts if part in absent]:
        parser.error(f"{missing[0]} is not installed. `make bench` installs it")
    options.parts = options.parts or [part for part in PARTS if part not in absent]
    if not set(options.parts) <= set(PARTS):
        parser.error(f"choose parts from {', '.join(PARTS)}")
    if not (options.generated or (options.captions.is_file() and any(options.videos.glob("*.mp4")))):
        parser.error(
            f"it needs mp4 files in {options.videos}, and {options.captions}. "
            "Set $DATA or both flags, or give --generated"
        )
    if options.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("this torch sees no GPU")
        if not options.peak_tflops and (card := card_of_device(torch.cuda.get_device_name())):
            options.peak_tflops = card.tflops
    return options


def run_part(part: str, clips: Clips, options: argparse.Namespace) -> None:
    """Each part imports its peers only when it runs."""
    rounds, device, peak = options.rounds, options.device, options.peak_tflops
    turns = 3 * rounds, options.seconds
    if options.generated and not options.towers and part in OF_TOWERS:
        options.towers = str(clips.folder / "random-siglip")
        random_models.write_siglip(Path(options.towers), is_full_size=True)
    towers = options.towers or TOWERS
    module, function, *arguments = {
        "loaders": ("loaders", "compare_loaders", *turns),
        "handover": ("loaders", "time_handover", 50 * rounds),
        "images": ("images", "compare_image_loaders", *turns),
        "videos": ("videos", "compare_video_readers", rounds),
        "tars": ("tars", "compare_tar_loaders", *turns),
        "steps": ("steps", "compare_steps", rounds, device, peak),
        "saves": ("saves", "compare_saves", rounds, device),
        "towers": ("towers", "compare_towers", part, rounds, device, towers, peak),
        "zero-shot": ("towers", "compare_towers", part, rounds, device, towers, peak),
        "host": ("host", "time_host", rounds, towers),
        "train-videos": ("trainers", "compare_on_videos", rounds, towers),
        "train-images": ("trainers", "compare_on_images", rounds, towers),
        "embedding": ("embedding", "compare_embedding", rounds, towers),
    }[part]
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if part in OF_READING else threads)
    getattr(import_module(f"benchmarks.speed.{module}"), function)(clips, *arguments)
    torch.set_num_threads(threads)


def main() -> None:
    options = read_options()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["METALOOM_CACHE"] = str(folder / "cache")
        media = write_videos(folder) if options.generated else (options.videos, options.captions)
        clips = Clips(*media, folder)
        for part in options.parts:
            run_part(part, clips, options)
            give_back_memory()


if __name__ == "__main__":
    main()
