"""Commands that work slide by slide."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import wsimil
from wsimil.cli import options as o
from wsimil.cli.console import finish, print_path, print_rows, read_paths
from wsimil.specs import DEFAULT_ENCODER, TileSpec

_TILES = {name: field.default for name, field in TileSpec.model_fields.items()}


def tile(
    slides: Annotated[list[Path], Argument(help="Slides, folders of them, or - to read paths from stdin.")],
    mpp: Annotated[float, Option(help="The tiles' µm/px.")] = _TILES["mpp"],
    size: Annotated[int, Option(help="A tile's side in pixels.")] = _TILES["size_px"],
    overlap: Annotated[float, Option(help="The share of its side that a tile has in common with the next.")] = _TILES[
        "overlap"
    ],
    min_tissue: Annotated[float, Option(help="The share of a tile that must be tissue.")] = _TILES["min_tissue"],
    slide_mpp: o.SlideMpp = None,
    store: o.Store = o.STORE,
    workers: o.Workers = None,
    force: o.Force = False,
) -> None:
    """Find the tissue and lay a grid of tiles on it. Prints the slide files."""
    outcome = wsimil.tile(
        read_paths(slides) or [],
        store=store,
        mpp=mpp,
        size=size,
        overlap=overlap,
        min_tissue=min_tissue,
        slide_mpp=o.parse_mpp(slide_mpp),
        workers=workers,
        force=force,
        on_done=print_path,
    )
    finish(outcome.done, outcome.failed)


def embed(
    files: o.Files = None,
    encoder: Annotated[str, Option(help="A timm name, hf-hub:ID, ctranspath, or a checkpoint.")] = DEFAULT_ENCODER,
    weights: o.Weights = None,
    device: o.Device = "auto",
    batch_size: Annotated[int | None, Option(min=1, help="Default: chosen for the device.")] = None,
    store: o.Store = o.STORE,
    workers: o.Workers = None,
    force: o.Force = False,
) -> None:
    """Give every tile a feature vector. Prints the slide files."""
    outcome = wsimil.embed(
        read_paths(files),
        store=store,
        encoder=encoder,
        weights=weights,
        device=device,
        batch_size=batch_size,
        workers=workers,
        force=force,
        on_done=print_path,
    )
    finish(outcome.done, outcome.failed)


def import_features(
    paths: Annotated[list[Path], Argument(help="Feature files, folders of them, or - to read paths from stdin.")],
    encoder: Annotated[
        str | None, Option(help="What to call the features. Default: as the files say, or imported.")
    ] = None,
    slide_mpp: Annotated[str | None, Option(metavar="NUMBER|TABLE", help="The slides' µm/px.")] = None,
    store: o.Store = o.STORE,
    workers: o.Workers = None,
    force: o.Force = False,
) -> None:
    """Import features from CLAM, TRIDENT, STAMP, .pt or .npy. Prints the slide files."""
    outcome = wsimil.import_features(
        read_paths(paths) or [],
        encoder=encoder,
        store=store,
        slide_mpp=o.parse_mpp(slide_mpp),
        workers=workers,
        force=force,
        on_done=print_path,
    )
    finish(outcome.done, outcome.failed)


def ls(
    verify: Annotated[bool, Option("--verify", help="Check every checksum; exit 3 if a slide has failed.")] = False,
    store: o.Store = o.STORE,
    format: o.TableFormat = None,
) -> None:
    """List the workspace's slides, with their state and any failure."""
    rows = wsimil.ls(store=store, verify=verify)
    print_rows(rows, format)
    if verify and any(row["status"] == "failed" for row in rows):
        raise Exit(3)
