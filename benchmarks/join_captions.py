"""Peak memory and CPU time of joining a caption file of WebVid's shape to media by key.

    python benchmarks/join_captions.py 100000 1000000 [--form csv|jsonl|json|parquet]

Each row count is joined in a process of its own. The media are in another order than the captions, and one
caption in twenty has none. The files go under TMPDIR, and take about 1 GB for each million rows.
"""

import argparse
import csv
import json
import resource
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from metaloom.datasets.captions.join import CaptionJoin
from metaloom.datasets.captions.reader import read_caption_files
from metaloom.datasets.captions.records import CaptionOptions
from metaloom.datasets.storage.tsv.joined_captions import write_caption_tsv

_PRIME = 1_000_000_007


def key_of(number: int) -> int:
    return 1_000_000_000 + number * 48_271 % _PRIME


def records(rows: int) -> Iterator[dict[str, object]]:
    for number in range(rows):
        key = key_of(number)
        yield {
            "videoid": key,
            "contentUrl": f"https://example.com/videos/{key}/stock-footage-aerial-view-of-a-harbour.mp4",
            "duration": f"PT00H00M{number % 60:02}S",
            "page_dir": f"{number // 5000 * 50 + 1:06}_{number // 5000 * 50 + 50:06}",
            "name": f"Aerial view of a harbour at sunset, with boats and a café on the quay, take {key}",
        }


def write(path: Path, rows: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow.csv
        import pyarrow.parquet

        write(path.with_suffix(".csv"), rows)
        pyarrow.parquet.write_table(pyarrow.csv.read_csv(path.with_suffix(".csv")), path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, list(next(records(1))))
            writer.writeheader()
            writer.writerows(records(rows))
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(record) + "\n" for record in records(rows))
        else:
            file.writelines(("," if n else "[") + json.dumps(each) for n, each in enumerate(records(rows)))
            file.write("]")


def join(path: Path, rows: int) -> tuple[int, float, float]:
    """The captions joined, peak megabytes and CPU seconds."""
    media = (f"{key_of(number)}.mp4" for number in reversed(range(rows)) if number % 20)
    with CaptionJoin(read_caption_files([path], CaptionOptions()), media, "the media") as joined:
        cells = ([entry.caption for entry in entries] for entries in joined.rows())
        write_caption_tsv(path.with_name("joined.tsv"), zip(joined.media(), cells, strict=True))
        joined.report()
    with path.with_name("joined.tsv").open() as file:
        right = sum(f'take {line.partition(".")[0]}"' in line for line in file)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return right, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="+")
    parser.add_argument("--form", choices=["csv", "jsonl", "json", "parquet"], default="csv")
    arguments = parser.parse_args()
    print("| rows | file, MB | joined | peak memory, MB | CPU, s |\n|---|---|---|---|---|")
    for rows in arguments.rows:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
        ):
            path = Path(folder) / f"captions.{arguments.form}"
            pool.submit(write, path, rows).result()
            right, memory, seconds = pool.submit(join, path, rows).result()
            size = path.stat().st_size / 2**20
            print(f"| {rows:,} | {size:,.0f} | {right:,} | {memory:,.0f} | {seconds:.0f} |")


if __name__ == "__main__":
    main()
