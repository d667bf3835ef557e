"""Settings, validated once. Every default lives here."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic import ValidationError as _ValidationError

from wsimil.errors import UsageError

DEFAULT_STORE = "wsimil-store"
DEFAULT_ENCODER = "swin_tiny_patch4_window7_224.ms_in1k"
DEFAULT_FOLDS = 5

BagKind = Literal["slide", "patient"]
Strategy = Literal["both", "top", "random"]


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Validate a user's `values`, where None means the default."""
        try:
            return cls(**{name: value for name, value in values.items() if value is not None})
        except _ValidationError as error:
            raise setting_error(error) from None


def setting_error(error: _ValidationError) -> UsageError:
    first = error.errors()[0]
    return UsageError(f"{first['loc'][0]} cannot be {first['input']!r}", first["msg"].lower())


class TileSpec(Spec):
    """A grid of squares of `size_px` pixels at `mpp` µm/px."""

    size_px: int = Field(256, ge=16, le=4096)
    mpp: float = Field(0.5, ge=0.05, le=64)
    overlap: float = Field(0.0, ge=0, le=0.9)
    min_tissue: float = Field(0.25, gt=0, le=1)


class SelectSpec(Spec):
    """Which 2K tiles of a bag an aggregator sees."""

    k: PositiveInt = 512
    strategy: Strategy = "both"


class TrainSpec(Spec):
    """How an aggregator is trained. Each aggregator's `paper` and `tuned` settings override these."""

    optimizer: Literal["adamw", "adam", "sgd", "lookahead-radam"] = "adamw"
    lr: PositiveFloat = 3e-4
    weight_decay: NonNegativeFloat = 0.01
    momentum: NonNegativeFloat = 0.0  # Nesterov's, for sgd
    beta1: float = Field(0.9, ge=0, lt=1)
    beta2: float = Field(0.999, ge=0, lt=1)
    schedule: Literal["constant", "cosine", "step"] = "cosine"  # step: times 0.2 at half of the epochs
    min_lr: NonNegativeFloat = 0.0
    clip_norm: NonNegativeFloat = 0.0  # per child module; 0 is off
    loss: Literal["ce", "bce"] = "ce"
    batch_size: PositiveInt = 4
    balance: Literal["none", "loss", "sampling"] = "loss"
    epochs: PositiveInt = 30
    min_epochs: NonNegativeInt = 0
    patience: NonNegativeInt = 10  # epochs without a better `monitor`; 0 never stops
    monitor: Literal["loss", "auc", "balanced_accuracy", "harmonic", "last"] = "loss"
    standardize: bool = True
