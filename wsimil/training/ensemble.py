"""A trained model, loaded: its folds' scorers and classifiers, applied to slide files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wsimil.models.aggregators.base import BagOutput, Shape
from wsimil.models.classifier import Classifier
from wsimil.models.scorer import Scorer, most_suspicious
from wsimil.models.weights import load_weights, under
from wsimil.store.keys import Method
from wsimil.store.model_folder import Member, Recipe, member_name
from wsimil.store.slide_file import SlideFile
from wsimil.training.feed import Tiles, collate, read_bag


class Ensemble:
    """`members` are indices into the recipe's. Each is loaded once, when it is first asked for."""

    def __init__(self, folder: Path, recipe: Recipe, device: torch.device) -> None:
        self.folder, self.recipe, self.device = folder, recipe, device
        self._loaded: dict[int, tuple[Scorer | None, Classifier | None]] = {}

    def members_of(self, folds: Sequence[int] | set[int]) -> list[int]:
        return [index for index, member in enumerate(self.recipe.members) if member.fold in folds]

    @torch.no_grad()
    def probabilities(self, name: str, files: Sequence[SlideFile], members: Sequence[int]) -> NDArray[np.float64]:
        """The class probabilities [members, C] of the bag `name`."""
        bag = _Bag(files, self.device)
        return np.array([self._probabilities(index, name, bag).cpu().numpy() for index in members])

    @torch.no_grad()
    def tile_scores(self, files: Sequence[SlideFile], members: Sequence[int]) -> NDArray[np.float64]:
        """A score for every tile, averaged over `members`: the scorer's probability, or else the aggregator's score."""
        bag, scores = _Bag(files, self.device), []
        for index in members:
            member, (scorer, classifier) = self.recipe.members[index], self._load(index)
            if scorer:
                scores.append(scorer.scores(bag[member.scored].features).double().sigmoid())
            else:
                scores.append(_run(classifier, bag[member.features]).scores[0].double())
        return torch.stack(scores).mean(0).cpu().numpy()

    def _probabilities(self, index: int, name: str, bag: "_Bag") -> Tensor:
        member, (scorer, classifier) = self.recipe.members[index], self._load(index)
        if scorer and not classifier:
            logits = most_suspicious(scorer(bag[member.scored].features), self.recipe.options["top"], scorer.has_normal)
            return logits.double().softmax(1).mean(0)
        tiles = bag[member.features]
        if scorer and self.recipe.selection:
            tiles = tiles.select(scorer.scores(bag[member.scored].features).cpu().numpy(), self.recipe.selection, name)
        return _run(classifier, tiles).logits[0].double().softmax(0)

    def _load(self, index: int) -> tuple[Scorer | None, Classifier | None]:
        if index not in self._loaded:
            recipe, member = self.recipe, self.recipe.members[index]
            state, scorer, classifier = member_weights(self.folder, member), None, None
            if head := under("scorer", state):
                scorer = Scorer(head["weight"], head["bias"], recipe.has_normal).to(self.device)
            if weights := under("classifier", state):
                dim, rank = weights["standardizer.directions"].shape
                selected = recipe.selection.tiles if recipe.selection else None
                shape = Shape(dim, len(recipe.classes), recipe.has_normal, selected)
                classifier = Classifier(recipe.architecture, shape, recipe.options, rank)
                classifier.load_state_dict(weights)
                classifier.to(self.device).eval()
            self._loaded[index] = scorer, classifier
        return self._loaded[index]


def member_weights(folder: Path, member: Member) -> dict[str, Tensor]:
    return load_weights(folder / f"{member_name(member.seed, member.fold)}.safetensors")


def _run(classifier: Classifier | None, tiles: Tiles) -> BagOutput:
    assert classifier
    return classifier(collate([tiles]))


class _Bag:
    """Reads each kind of a bag's features once."""

    def __init__(self, files: Sequence[SlideFile], device: torch.device) -> None:
        self._files, self._device = files, device
        self._tiles: dict[str, Tiles] = {}

    def __getitem__(self, method: Method | None) -> Tiles:
        assert method
        if method.id not in self._tiles:
            self._tiles[method.id] = read_bag(self._files, method).to(self._device)
        return self._tiles[method.id]
