"""Time and peak memory of the commands on synthetic inputs, at one size and at ten times its tiles.

python benchmarks/commands.py [--device cuda] [--slides 60] [--tiles 700]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from wsimil.slides.synthetic import Disc, Scanner, draw_section, encode_tile, write_pyramid

WIDTH = 1024


def make_bags(folder, slides, tiles):
    """Noise, in which twenty tiles of every second bag are moved in one direction."""
    rng = np.random.default_rng(0)
    pool, lesion = rng.standard_normal((2 * tiles, WIDTH), np.float32), rng.standard_normal(WIDTH)
    (folder / "bags").mkdir()
    for number in range(slides):
        bag = np.roll(pool[: rng.integers(tiles // 2, 3 * tiles // 2)], number, 1).astype(np.float16)
        bag[:20] += 0.5 * lesion * (number % 2)
        np.save(folder / "bags" / f"{number}.npy", bag)
    (folder / "labels.csv").write_text("slide,label\n" + "".join(f"{n},{n % 2}\n" for n in range(slides)))


def make_slide(path, side):
    """A 40x pyramid, `side` pixels square, that is all tissue."""
    scanner = Scanner(0.25, 512)
    tile = encode_tile(draw_section(128, 0.25, Disc(64, 64, 100), None, 0), scanner)
    widths = [side // 4**level for level in range(4)]
    write_pyramid(path, [(width, width, [tile] * (-(-width // 512)) ** 2) for width in widths], scanner)


def measure(command, folder):
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, "-m", "wsimil", *command.split()], cwd=folder, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--slides", type=int, default=60)
    parser.add_argument("--tiles", type=int, default=700, help="in the smaller cohort's average bag")
    args = parser.parse_args()
    models = ["select", "select --k 128", "fit ncie", "fit abmil --set epochs=2", "predict bags"]
    commands = ["--help", "tile a.svs --store one", "import bags", "ls"]
    commands += [f"{command} --device {args.device}" for command in models] + ["evaluate ncie abmil"]
    commands += ["export features --layout clam --output out"]
    results = []
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            make_bags(Path(scratch), args.slides, scale * args.tiles)
            make_slide(Path(scratch, "a.svs"), round(100_000 * (scale / 10) ** 0.5))
            results.append([measure(command, scratch) for command in commands])
    print("| Command | s | GiB | s at 10x | GiB at 10x | Time ratio |\n|---|---|---|---|---|---|")
    for command, (small, small_gib), (large, large_gib) in zip(commands, *results, strict=True):
        name = command.partition(" --device")[0]
        print(f"| `{name}` | {small:.1f} | {small_gib:.1f} | {large:.1f} | {large_gib:.1f} | {large / small:.1f} |")


if __name__ == "__main__":
    main()
