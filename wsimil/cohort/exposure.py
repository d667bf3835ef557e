"""Which of a model's folds a patient or a slide has shaped."""

from collections import defaultdict
from collections.abc import Iterable

from wsimil.cohort.cohort import Cohort
from wsimil.cohort.split import TRAIN, VALIDATION, identities
from wsimil.store.model_folder import Recipe, Seen


def seen_slides(cohort: Cohort) -> list[Seen]:
    return [
        Seen(
            slide=file.slide,
            patient=patient,
            group=bag.group,
            label=cohort.classes[bag.label],
            fingerprints=sorted(file.fingerprints()),
            roles=bag.roles,
        )
        for bag in cohort.bags
        for file, patient in zip(bag.files, bag.patients, strict=True)
    ]


def identities_of(seen: Seen) -> set[str]:
    return identities(seen.slide, seen.patient, seen.fingerprints)


class Exposure:
    """Looks up identities among `slides`."""

    def __init__(self, slides: Iterable[Seen]) -> None:
        self._slides: dict[str, list[Seen]] = defaultdict(list)
        for seen in slides:
            for identity in identities_of(seen):
                self._slides[identity].append(seen)

    @classmethod
    def to_target(cls, recipe: Recipe) -> "Exposure":
        """The slides whose label for the model's own target it, or an ancestor, may have learned."""
        inherited = [seen for ancestor in recipe.ancestors if ancestor.same_target for seen in ancestor.slides]
        return cls(recipe.slides + inherited)

    def matches(self, names: Iterable[str]) -> list[Seen]:
        return [seen for name in names for seen in self._slides.get(name, ())]

    def shaped_folds(self, names: Iterable[str]) -> set[int]:
        return {f for seen in self.matches(names) for f, role in enumerate(seen.roles) if role in (TRAIN, VALIDATION)}


def overlaps(recipe: Recipe, judged: Iterable[Seen]) -> list[str]:
    """What a reader of the results must know: ancestors that saw `judged` slides, though not this target's labels."""
    names, notes = [identities_of(seen) for seen in judged], []
    for ancestor in recipe.ancestors:
        exposure = Exposure(ancestor.slides)
        if ancestor.target is None:
            notes.append(f"It started from {ancestor.name}, whose training slides are not known")
        elif not ancestor.same_target and (count := sum(bool(exposure.matches(each)) for each in names)):
            notes.append(f"It started from {ancestor.name}, which learned {ancestor.target!r} on {count} judged slides")
    return notes
