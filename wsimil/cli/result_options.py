"""The options of the commands that show a model's results, or apply it to new slides."""

from pathlib import Path
from typing import Annotated

from typer import Option

Masks = Annotated[
    Path | None,
    Option(help="A folder of tissue masks or outlines, as for tile; or none, to detect the tissue."),
]
AllowStale = Annotated[
    bool,
    Option("--allow-stale", help="Show results whose labels, patients or slides have changed, marked as stale."),
]
Replace = Annotated[bool, Option("--force", help="Replace files that wsimil did not write, or that were edited.")]
