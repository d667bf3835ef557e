"""What a model is called. A name belongs to one target, so that a second target never displaces the first's model."""

import re
from typing import NamedTuple

from wsimil.errors import StoreError, UsageError
from wsimil.store.keys import digest
from wsimil.store.model_folder import Recipe
from wsimil.store.workspace import Workspace


class Purpose(NamedTuple):
    """A model replaces only one that has the same."""

    target: str
    apart: str | None


def model_name(given: str | None, architecture: str, purpose: Purpose, workspace: Workspace) -> str:
    """The `given` name. By default it is the architecture's, with a suffix if that names a model of another purpose."""
    if given is not None:
        owner = _purpose_of(given, workspace)
        if owner and owner.target != purpose.target:
            raise UsageError(
                f"the model {given} predicts {owner.target}, and this one would predict {purpose.target}",
                "choose another --name",
            )
        return given
    split = f"-apart-{purpose.apart}" if purpose.apart else "-ordinary"
    with_target = name_for_target(architecture, purpose.target)
    unique = f"{with_target}-{digest(purpose)[:6]}"  # ER+ and ER- have one suffix
    names = [architecture, architecture + split, with_target, with_target + split, unique]
    owners = {name: _purpose_of(name, workspace) for name in names}
    for name, owner in owners.items():
        if owner == purpose:
            return name
    holder = owners[architecture]
    if holder is None:
        return architecture
    if holder.target == purpose.target:
        wanted = [architecture + split]
    else:
        wanted = [with_target + split] if purpose.apart else [with_target, with_target + split]
    return next((name for name in wanted if owners[name] is None), unique)


def name_for_target(name: str, target: str) -> str:
    suffix = re.sub(r"\W+", "-", target.casefold()).strip("-")[:24]
    return f"{name}-{suffix or 'target'}"


def _purpose_of(name: str, workspace: Workspace) -> Purpose | None:
    try:
        recipe = Recipe.load(workspace.models / name / "recipe.json")
    except StoreError:
        return None
    return Purpose(recipe.target, recipe.apart)
