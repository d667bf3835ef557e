"""`demo`: the real steps, on a small synthetic cohort."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import wsimil
from wsimil.cli import options as o
from wsimil.cli.console import print_rows, show_table
from wsimil.errors import UsageError
from wsimil.progress import log

_MARKER = "SYNTHETIC.txt"


def demo(
    folder: Annotated[Path, Argument(help="Where the cohort and its workspace go.")] = Path("wsimil-demo"),
    device: o.Device = "auto",
) -> None:
    """Draw a synthetic cohort with lesions, and take it from slides to predictions."""
    from wsimil.models.device import pick_device
    from wsimil.steps.demo_cohort import draw_cohort

    pick_device(device)
    if folder.exists() and any(folder.iterdir()) and not (folder / _MARKER).exists():
        raise UsageError(f"{folder} holds files that are not the demo's", "name a new folder")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).write_text("These slides are drawings made by `wsimil demo`. They are not tissue.\n")
    log.info("Drawing a synthetic cohort in %s. Each step below can be typed there.", folder)
    draw_cohort(folder)
    store = folder / o.STORE
    log.info("$ wsimil tile slides/")
    wsimil.tile(folder / "slides", store=store)
    log.info("$ wsimil embed")
    wsimil.embed(store=store, device=device)
    log.info("$ wsimil select --k 8")
    wsimil.select(store=store, labels=folder / "labels.csv", k=8, device=device)
    log.info("$ wsimil fit ncie")
    model = wsimil.fit("ncie", store=store, labels=folder / "labels.csv", device=device)
    log.info("$ wsimil evaluate --annotations lesions/")
    metrics = wsimil.evaluate(model, store=store, annotations=folder / "lesions", device=device).metrics
    show_table(metrics, "Synthetic slides: this says nothing about real tissue")
    log.info("$ wsimil predict new/")
    print_rows(wsimil.predict(folder / "new", model=model, store=store, device=device).rows, None)
