"""Keys. A result is done when its inputs and settings are the same, never because a file exists."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

Kind = Literal["regions", "tiles", "embeddings", "views", "selected", "scores", "spare"]


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Method:
    """How a result is made, whatever the slide. `notes` are kept with it but are no part of its `id`."""

    kind: Kind
    version: int
    settings: dict[str, Any]
    parent: "Method | None" = None
    notes: dict[str, Any] = field(default_factory=dict, compare=False)

    @cached_property
    def id(self) -> str:
        return digest(self.kind, self.version, self.settings, self.parent and self.parent.id)

    @property
    def imported(self) -> bool:
        """Whether another tool made it, so that it derives from a feature file and not from the slide."""
        return self.parent.imported if self.parent else "imported" in self.settings

    @property
    def chain(self) -> list["Method"]:
        """This method, its parent, and so on."""
        return [self, *(self.parent.chain if self.parent else [])]

    @property
    def root(self) -> "Method":
        return self.chain[-1]

    @property
    def of_structures(self) -> bool:
        return self.root.kind == "regions" and not self.of_tissue

    @property
    def of_tissue(self) -> bool:
        """Whether it starts from a slide's tissue, be that detected (by any version) or supplied as a mask."""
        return self.root.kind == "regions" and self.root.settings in (TISSUE.settings, MASKED.settings)

    @property
    def detector(self) -> int:
        """The version of tissue detection behind it. For masks, that is the one that stands in for a missing mask."""
        return self.root.notes.get("detector", self.root.version)

    @property
    def weights_name(self) -> str:
        """The file of the encoder or segmenter behind it, where no hub has that."""
        return f"{'segmenter' if self.kind == 'regions' else 'encoder'}-{self.settings['weights_hash']}.safetensors"

    def on(self, root: "Method") -> "Method":
        """The same steps, from other regions."""
        return replace(self, parent=self.parent.on(root)) if self.parent else root

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        return cls(**{**fields, "parent": fields["parent"] and cls.parse(fields["parent"])})


def unique(methods: Iterable[Method]) -> list[Method]:
    return list({method.id: method for method in methods}.values())


TISSUE = Method("regions", 2, {"method": "tissue"})
MASKED = Method("regions", 1, {"method": "masks"}, notes={"detector": TISSUE.version})  # tissue that the user supplied
DRAWN = Method("regions", 1, {"method": "annotations"})
# The thumbnail classifier's one tile. No detection shapes it, so its key stays the same when the detector changes.
WHOLE_SLIDE = Method("tiles", 1, {"whole_slide": True, "size_px": 1024}, replace(TISSUE, version=1))
