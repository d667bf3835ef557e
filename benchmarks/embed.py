"""Time `embed` against the plain loop that most tools run, and against the encoder alone, in one run.

    python benchmarks/embed.py [--device cuda] [--encoder TIMM_NAME] [--source REAL_SLIDE]

Weights are random, which changes no timing. Slides are mosaics of a pool of crops.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import openslide
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torchvision import transforms

import wsimil
from wsimil import progress
from wsimil.machine import cores
from wsimil.models.device import pick_device
from wsimil.slides.synthetic import Disc, Scanner, draw_section, encode_tile, write_pyramid
from wsimil.specs import DEFAULT_ENCODER
from wsimil.store.slide_file import SlideFile

SCANNERS = {
    "rgb20x": Scanner(0.5, 240, True),
    "rgb40x": Scanner(0.25, 256, True),
    "ycbcr20x": Scanner(0.5, 512, False),
    "odd40x": Scanner(0.2634, 240, True),
}


def texture(source):
    if source:
        with openslide.OpenSlide(source) as slide:
            return np.asarray(slide.read_region((0, 0), 0, slide.dimensions).convert("RGB"))
    drawn = draw_section(1000, 0.5, Disc(500, 500, 720), Disc(500, 500, 300), seed=0)
    return (drawn + np.random.default_rng(0).normal(0, 8, drawn.shape)).clip(0, 255).astype(np.uint8)


def make_slides(folder, scanner, pixels, grid, count):
    """`count` names for one slide of `grid` x `grid` tiles."""
    rng, side, pool = np.random.default_rng(0), scanner.tile_px, []
    while len(pool) < 200:
        y, x = rng.integers(np.array(pixels.shape[:2]) - side)
        if (crop := pixels[y : y + side, x : x + side]).mean() < 195:
            pool.append(encode_tile(crop, scanner))
    widths = [round(grid * 128 / scanner.mpp) // 4**level for level in range(3)]
    levels = [(w, w, [pool[i] for i in rng.integers(len(pool), size=(-(-w // side)) ** 2)]) for w in widths]
    write_pyramid(folder / "0.svs", levels, scanner)
    for number in range(1, count):
        os.link(folder / "0.svs", folder / f"{number}.svs")


class PlainTiles(torch.utils.data.Dataset):
    def __init__(self, path, coords, side, config):
        self.path, self.coords, self.side, self.slide = path, coords, side, None
        self.size = config["input_size"][1:]
        self.transform = transforms.Compose(
            [transforms.ToTensor(), transforms.Normalize(config["mean"], config["std"])]
        )

    def __len__(self):
        return len(self.coords)

    def __getitem__(self, index):
        self.slide = self.slide or openslide.OpenSlide(self.path)
        tile = self.slide.read_region(tuple(self.coords[index]), 0, (self.side, self.side)).convert("RGB")
        return self.transform(tile.resize(self.size, Image.Resampling.BICUBIC))


@torch.inference_mode()
def plain_loop(network, file, device, most):
    """OpenSlide, Pillow and a DataLoader at batch 64: autocast on a GPU, float32 on a CPU. Gives tiles/s."""
    tiles = file.latest("tiles")
    coords = file.read(tiles, "coords")[:most].tolist()
    data = PlainTiles(file.source.source, coords, round(tiles.details["side"]), network.pretrained_cfg)
    times = []
    for batch in torch.utils.data.DataLoader(data, 64, num_workers=min(12, cores()), pin_memory=device.type == "cuda"):
        with torch.autocast(device.type, enabled=device.type == "cuda"):
            network(batch.to(device, non_blocking=True)).cpu()
        times.append((time.perf_counter(), len(batch)))
    return steady_rate(times, times[-1][0])


def steady_rate(times, end):
    """Tiles/s from the end of the first tenth of the batches."""
    warm = len(times) // 10
    return sum(count for _, count in times[warm + 1 :]) / (end - times[warm][0])


def time_embed(**options):
    """Tiles/s in steady state, up to the last file's commit, and the seconds before the first batch."""
    times = []

    class Stopwatch(progress.Meter):
        def advance(self, count=1):
            times.append((time.perf_counter(), count))

    progress.new_meter, start = Stopwatch, time.perf_counter()
    outcome = wsimil.embed(**options)
    end, progress.new_meter = time.perf_counter(), progress.Meter
    assert not outcome.failed
    return steady_rate(times, end), times[0][0] - start, sum(count for _, count in times), end - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--source", type=Path, help="a small real slide to crop from (default: synthetic texture)")
    parser.add_argument("--scanners", nargs="+", choices=SCANNERS, default=["rgb20x", "rgb40x"])
    parser.add_argument("--grid", type=int, help="tiles along a slide's side (default: 128 on a GPU, 16 on a CPU)")
    parser.add_argument("--slides", type=int, help="default: 6 on a GPU, 3 on a CPU")
    args = parser.parse_args()
    device = pick_device(args.device)
    grid, count = (128, 6) if device.type == "cuda" else (16, 3)
    network = timm.create_model(args.encoder, num_classes=0).eval()
    print(f"{args.encoder}, {torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}, {cores()} cores")
    print("| Slides | Tiles | Plain loop, tiles/s | wsimil, tiles/s | Ratio | Start-up, s | Whole job, s |")
    for name in args.scanners:
        with tempfile.TemporaryDirectory() as scratch:
            slides, store, weights = (Path(scratch, part) for part in ("slides", "store", "weights.safetensors"))
            save_file(network.cpu().state_dict(), weights)
            make_slides(slides, SCANNERS[name], texture(args.source), args.grid or grid, args.slides or count)
            first = SlideFile.open(wsimil.tile(slides, store=store).done[0])
            plain = plain_loop(network.to(device), first, device, 8192 if device.type == "cuda" else 256)
            rate, startup, tiles, total = time_embed(
                store=store, encoder=args.encoder, weights=weights, device=args.device
            )
        print(
            f"| {name} | {tiles:,} | {plain:,.1f} | {rate:,.1f} | {rate / plain:.1f}x | {startup:.1f} | {total:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
