"""Commands that show where a model looked."""

import platform
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, echo

import wsimil
from wsimil.cli import options as o
from wsimil.cli.console import finish, print_path, read_paths
from wsimil.cli.result_options import AllowStale, Masks, Replace
from wsimil.progress import log

Slides = Annotated[
    list[Path] | None,
    Argument(help="Slide ids, new slides or folders of them, or - for stdin. Default: the model's cohort."),
]
Output = Annotated[Path, Option(help="The folder to write in.")]
Patients = Annotated[Path | None, Option(help="A table of slide,patient, to recognise and group new slides' patients.")]
Drawn = Annotated[Path | None, Option(help="A folder of drawn structures, in place of a U-Net.")]


def heatmaps(
    output: Output,
    slides: Slides = None,
    model: o.Model = None,
    format: Annotated[Literal["png", "svg"], Option(help="png is at 300 dpi; svg keeps the text editable.")] = "png",
    force: Replace = False,
    labels: Patients = None,
    segmenter: o.Segmenter = None,
    annotations: Drawn = None,
    masks: Masks = None,
    slide_mpp: o.SlideMpp = None,
    allow_stale: AllowStale = False,
    device: o.Device = "auto",
    store: o.Store = o.STORE,
    workers: o.Workers = None,
) -> None:
    """Draw each slide's heatmap and a gallery of its tiles or structures, from held-out folds. Prints the files."""
    outcome = wsimil.export_heatmaps(
        read_paths(slides),
        output=output,
        model=model,
        format=format,
        force=force,
        store=store,
        labels=labels,
        segmenter=segmenter,
        annotations=annotations,
        masks=masks,
        slide_mpp=o.parse_mpp(slide_mpp),
        allow_stale=allow_stale,
        device=device,
        workers=workers,
        on_done=print_path,
    )
    finish(outcome.done, outcome.failed)


def geojson(
    output: Output,
    slides: Slides = None,
    model: o.Model = None,
    hot: Annotated[
        float | None,
        Option(min=0, help="Where hot regions start. Default: probability 0.5, attention 2 or percentile 90."),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace files that differ.")] = False,
    labels: Patients = None,
    segmenter: o.Segmenter = None,
    annotations: Drawn = None,
    masks: Masks = None,
    slide_mpp: o.SlideMpp = None,
    allow_stale: AllowStale = False,
    device: o.Device = "auto",
    store: o.Store = o.STORE,
    workers: o.Workers = None,
) -> None:
    """Write scored tiles, and hot regions or classified structures, for QuPath. Prints the files."""
    outcome = wsimil.export_geojson(
        read_paths(slides),
        output=output,
        model=model,
        hot=hot,
        force=force,
        store=store,
        labels=labels,
        segmenter=segmenter,
        annotations=annotations,
        masks=masks,
        slide_mpp=o.parse_mpp(slide_mpp),
        allow_stale=allow_stale,
        device=device,
        workers=workers,
        on_done=print_path,
    )
    finish(outcome.done, outcome.failed)


def view(
    model: Annotated[Path | None, Option(help="A model's name or folder. Default: the latest, if any.")] = None,
    port: Annotated[int, Option(min=0, max=65535, show_default=False, help="Default: any free one.")] = 0,
    bare: Annotated[bool, Option("--bare", help="Show the slides' tiles or structures, and no model.")] = False,
    device: o.Device = "auto",
    store: o.Store = o.STORE,
) -> None:
    """Browse the slides and their heatmaps at any power. Prints the address, and serves until Ctrl-C."""
    with wsimil.view(model, store=store, port=port, bare=bare, device=device) as viewer:
        echo(viewer.url)
        tunnel = f"ssh -L {viewer.port}:127.0.0.1:{viewer.port} {platform.node()}"
        log.info("Open that address in a browser; from another machine, first run %s. Ctrl-C stops.", tunnel)
        viewer.wait()
