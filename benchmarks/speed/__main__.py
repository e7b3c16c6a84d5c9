"""Times metaloom against its peers and baselines: python -m benchmarks.speed [PART ...] [--device cuda]"""

import argparse
import os
import tempfile
from pathlib import Path

import torch

from benchmarks.speed.clips import Clips

PARTS = ["loaders", "handover", "images", "videos", "steps", "towers", "zero-shot", "saves"]
MSRVTT = Path(os.environ.get("DATA", "data"), "msrvtt")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all of {', '.join(PARTS)}")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument(
    "--rounds", type=int, default=3, help="turns for each contender; loaders get 3 times this"
)
parser.add_argument(
    "--peak-tflops", type=float, help="the GPU's rated bf16 speed, such as 989 for an H100 SXM"
)
parser.add_argument(
    "--videos",
    type=Path,
    default=MSRVTT / "videos",
    help="a folder of short mp4 files; by default $DATA/msrvtt/videos",
)
parser.add_argument(
    "--captions",
    type=Path,
    default=MSRVTT / "videos_captions.json",
    help="{stem: [text]}; by default $DATA/msrvtt/videos_captions.json",
)
parser.add_argument(
    "--released", type=Path, help="a checkout of commit 64a4913, to time its videos and steps"
)
parser.add_argument("--towers", default="google/siglip2-base-patch16-224", help="a SigLIP's name or folder")
options = parser.parse_args()
parts = options.parts or PARTS
if not set(parts) <= set(PARTS):
    parser.error(f"choose parts from {', '.join(PARTS)}")
if not (options.captions.is_file() and any(options.videos.glob("*.mp4"))):
    parser.error(f"it needs mp4 files in {options.videos}, and {options.captions}. Set $DATA, or both flags")
if options.device == "cuda" and not torch.cuda.is_available():
    parser.error("this torch sees no GPU")

with tempfile.TemporaryDirectory() as folder:
    os.environ["METALOOM_CACHE"] = f"{folder}/cache"
    clips = Clips(options.videos, options.captions, Path(folder))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    if "loaders" in parts:
        from benchmarks.speed.loaders import compare_loaders

        compare_loaders(clips, 3 * options.rounds)
    if "handover" in parts:
        from benchmarks.speed.loaders import time_handover

        time_handover(clips, 50 * options.rounds)
    if "images" in parts:
        from benchmarks.speed.images import compare_image_loaders

        compare_image_loaders(clips, 3 * options.rounds)
    if "videos" in parts:
        from benchmarks.speed.videos import compare_video_readers

        compare_video_readers(clips, options.rounds, options.released)
    torch.set_num_threads(threads)
    if "steps" in parts:
        from benchmarks.speed.steps import compare_steps

        compare_steps(clips, options.rounds, options.device, options.peak_tflops, options.released)
    if {"towers", "zero-shot"} & set(parts):
        from benchmarks.speed.towers import compare_towers

        compare_towers(clips, parts, options.rounds, options.device, options.towers, options.peak_tflops)
    if "saves" in parts:
        from benchmarks.speed.saves import compare_saves

        compare_saves(clips, options.rounds, options.device)
