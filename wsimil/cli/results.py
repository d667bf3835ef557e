"""Commands that use a trained model."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

import wsimil
from wsimil.cli import options as o
from wsimil.cli.console import RowPrinter, finish, print_path, print_rows, read_paths, show_table
from wsimil.cli.result_options import AllowStale, Masks, Replace
from wsimil.errors import UsageError

export = Typer(help="Write predictions, tile scores, figures or features.", no_args_is_help=True)


def predict(
    slides: Annotated[list[Path], Argument(help="Slides (or feature files), folders of them, or - for stdin.")],
    model: o.Model = None,
    labels: Annotated[Path | None, Option(help="A table of slide,patient, to recognise and group patients.")] = None,
    segmenter: o.Segmenter = None,
    annotations: Annotated[Path | None, Option(help="A folder of drawn structures, in place of a U-Net.")] = None,
    masks: Masks = None,
    slide_mpp: o.SlideMpp = None,
    device: o.Devices = "auto",
    store: o.Store = o.STORE,
    workers: o.Workers = None,
    format: o.TableFormat = None,
    shard: o.Shard = None,
    ray: o.Ray = None,
) -> None:
    """Predict slides. Prints slide,prediction,p_<class>...,seen,uncertain,unfamiliar, a row a structure if any."""
    printer = RowPrinter(format)
    result = wsimil.predict(
        read_paths(slides) or [],
        model=model,
        store=store,
        labels=labels,
        segmenter=segmenter,
        annotations=annotations,
        masks=masks,
        slide_mpp=o.parse_mpp(slide_mpp),
        device=device,
        workers=workers,
        shard=shard,
        ray=ray,
        on_rows=printer.add,
    )
    printer.close()
    finish(result.rows, result.failed)


def evaluate(
    models: Annotated[
        list[Path] | None, Argument(help="Names or folders, or - for stdin. Default: the latest.")
    ] = None,
    table: Annotated[
        Literal[
            "metrics", "runs", "comparisons", "confusion", "sizes", "calibration", "shortcuts", "predictions", "notes"
        ],
        Option(help="Which table goes to stdout."),
    ] = "metrics",
    labels: Annotated[Path | None, Option(help="The label table of an external cohort to judge on.")] = None,
    slides: Annotated[list[Path] | None, Option(help="That cohort's slides. Default: the workspace's.")] = None,
    target: Annotated[str | None, Option(help="That table's label column. Default: the model's.")] = None,
    event: o.Event = None,
    patient: o.Patient = None,
    where: o.Where = None,
    slide_mpp: o.SlideMpp = None,
    annotations: o.Annotations = None,
    segmenter: o.Segmenter = None,
    masks: Masks = None,
    t_test: Annotated[Literal["paired", "one-sided", "welch"], Option(help="The test over folds.")] = "paired",
    allow_missing: o.AllowMissing = False,
    allow_stale: AllowStale = False,
    device: o.Device = "auto",
    store: o.Store = o.STORE,
    workers: o.Workers = None,
    format: o.TableFormat = None,
) -> None:
    """Evaluate models, and compare the first with the others. Prints model,split,metric,value,low,high."""
    result = wsimil.evaluate(
        read_paths(models),
        store=store,
        labels=labels,
        target=target,
        event=event,
        patient=patient,
        where=where,
        slides=slides,
        slide_mpp=o.parse_mpp(slide_mpp),
        annotations=annotations,
        segmenter=segmenter,
        masks=masks,
        t_test=t_test,
        allow_missing=allow_missing,
        allow_stale=allow_stale,
        device=device,
        workers=workers,
    )
    if table == "comparisons" and not result.comparisons:
        raise UsageError("there is nothing to compare", "name two or more models that judged the same slides")
    if table != "notes" and not getattr(result, table):
        raise UsageError(f"these models have no {table} table", "see docs/evaluation.md for which models have it")
    print_rows(getattr(result, table), format)
    if table == "metrics" and result.runs:
        show_table(result.runs, "Over folds and seeds (--table runs)")
        if result.comparisons:
            show_table(
                result.comparisons, "Paired bootstrap over patients, and t-test over folds (--table comparisons)"
            )


def report(
    models: Annotated[
        list[Path] | None, Option("--model", help="Repeat it to compare. Default: the one fitted last.")
    ] = None,
    output: Annotated[Path, Option(help="The file to write.")] = Path("report.html"),
    studies: Annotated[list[Path] | None, Option("--study", help="A study's folder. Default: the workspace's.")] = None,
    allow_stale: AllowStale = False,
    device: o.Device = "auto",
    store: o.Store = o.STORE,
) -> None:
    """Write one HTML file on a model: its cohort, results, checks, mistakes and methods. Prints the file."""
    print_path(
        wsimil.report(models, output=output, studies=studies, allow_stale=allow_stale, device=device, store=store)
    )


@export.command()
def predictions(
    model: o.Model = None, allow_stale: AllowStale = False, store: o.Store = o.STORE, format: o.TableFormat = None
) -> None:
    """Print slide,label,prediction,p_<class>..., each from folds that never saw the slide."""
    print_rows(wsimil.export_predictions(model, store=store, allow_stale=allow_stale), format)


@export.command()
def tiles(
    model: o.Model = None,
    allow_stale: AllowStale = False,
    device: o.Device = "auto",
    store: o.Store = o.STORE,
    format: o.TableFormat = None,
) -> None:
    """Print slide,x,y,size,score, in level-0 pixels, from each slide's held-out fold."""
    print_rows(wsimil.export_tiles(model, store=store, allow_stale=allow_stale, device=device), format)


@export.command()
def figures(
    output: Annotated[Path, Option(help="The folder to write in.")],
    models: Annotated[list[Path] | None, Option("--model", help="Repeatable. Default: the one fitted last.")] = None,
    allow_stale: AllowStale = False,
    store: o.Store = o.STORE,
    force: Replace = False,
) -> None:
    """Draw confusion matrices and, for structures, their sizes and the accuracy at each. Prints the files."""
    for path in wsimil.export_figures(models, output=output, store=store, allow_stale=allow_stale, force=force):
        print_path(path)


@export.command()
def features(
    output: Annotated[Path, Option(help="The folder to write in.")],
    files: o.Files = None,
    layout: Annotated[Literal["trident", "clam", "stamp"], Option(help="Whose files to write.")] = "trident",
    features: o.Features = None,
    store: o.Store = o.STORE,
    force: Annotated[bool, Option("--force", help="Replace files that differ.")] = False,
) -> None:
    """Write features for TRIDENT (and torchmil and Patho-Bench), CLAM or STAMP. Prints the files."""
    outcome = wsimil.export_features(
        read_paths(files), output=output, layout=layout, features=features, store=store, force=force, on_done=print_path
    )
    finish(outcome.done, outcome.failed)
