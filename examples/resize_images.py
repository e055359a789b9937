"""Shrinks a folder of images on a pool of processes, one of which is killed on the way."""

import argparse
import os
import signal
from pathlib import Path

from PIL import Image, ImageOps
from tqdm import tqdm

from shmres import Pool


def shrink(job):
    """It may run twice, so it never leaves half a file under the final name."""
    source, target, size = job
    target.parent.mkdir(parents=True, exist_ok=True)
    unfinished = target.with_name(f"{target.name}.part")
    with Image.open(source) as image:
        small = ImageOps.exif_transpose(image)
        small.thumbnail((size, size))
        small.save(unfinished, image.format)
    unfinished.replace(target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--size", type=int, default=256, help="of the longer side, in pixels")
    options = parser.parse_args()
    if options.target.resolve().is_relative_to(options.source.resolve()):
        parser.error("the target must lie outside the source, or originals would be overwritten")
    paths = [p for p in options.source.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg", ".png")]
    if not paths:
        parser.error(f"there are no JPEG or PNG files in {options.source}")
    jobs = [(p, options.target / p.relative_to(options.source), options.size) for p in paths]
    with Pool() as pool:
        for done, _ in enumerate(tqdm(pool.imap_unordered(shrink, jobs), total=len(jobs))):
            if done == len(jobs) // 10:
                os.kill(pool.stats()["worker_pids"][0], signal.SIGKILL)
        replaced = pool.stats()["workers_replaced"]
    print(f"{len(jobs)} images shrunk, {replaced} worker replaced")


if __name__ == "__main__":
    main()
