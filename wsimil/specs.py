"""Settings, validated once. Every default lives here."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from pydantic import ValidationError as _ValidationError

from wsimil.errors import UsageError

DEFAULT_STORE = "wsimil-store"
DEFAULT_ENCODER = "swin_tiny_patch4_window7_224.ms_in1k"
DINO_ENCODER = "vit_small_patch16_224.dino"
RESIZED_ENCODER = "convnextv2_tiny.fcmae_ft_in22k_in1k"
DEFAULT_FOLDS = 5

BagKind = Literal["slide", "patient", "structure"]
Task = Literal["classes", "grades", "regression", "survival"]
NUMERIC: tuple[Task, ...] = ("regression", "survival")
Strategy = Literal["both", "top", "random"]
RecipeName = Literal["default", "paper"]
Pooling = Literal["network", "class", "class+mean"]  # the network's own output, or from a transformer's tokens


def ranks_upwards(task: Task, has_normal: bool) -> bool:
    """Whether a tile's score is for more of something, and not for whichever class is likeliest."""
    return has_normal or task != "classes"


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    paper: ClassVar[dict[str, Any]] = {}  # what `--recipe paper` changes

    @classmethod
    def under(cls, recipe: RecipeName, overrides: Mapping[str, Any] | None, **options: Any) -> Self:
        """A recipe's settings, with the user's `--set` and the `options` that are not None on top."""
        check_names(overrides or {}, list(cls.model_fields))
        given = {name: value for name, value in options.items() if value is not None}
        return cls.of(**{**(cls.paper if recipe == "paper" else {}), **(overrides or {}), **given})

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Validate a user's `values`, where None means the default."""
        try:
            return cls(**{name: value for name, value in values.items() if value is not None})
        except _ValidationError as error:
            raise setting_error(error) from None


def check_names(settings: Mapping[str, Any], choices: list[str]) -> None:
    if unknown := [name for name in settings if name not in choices]:
        raise UsageError(f"there is no setting {unknown[0]!r}", f"choose from {', '.join(choices)}")


def setting_error(error: _ValidationError) -> UsageError:
    first = error.errors()[0]
    return UsageError(f"{first['loc'][0]} cannot be {first['input']!r}", first["msg"].lower())


class TileSpec(Spec):
    """A grid of squares of `size_px` pixels at `mpp` µm/px."""

    size_px: int = Field(256, ge=16, le=4096)
    mpp: float = Field(0.5, ge=0.05, le=64)
    overlap: float = Field(0.0, ge=0, le=0.9)
    min_tissue: float = Field(0.25, gt=0, le=1)


class StructureTileSpec(Spec):
    """Squares of `size_px` pixels at `mpp` µm/px over each structure. One wider than `max_side` tiles is shrunk."""

    size_px: int = Field(224, ge=16, le=4096)
    mpp: float = Field(1.0, ge=0.05, le=64)
    max_side: PositiveInt | None = None


class SelectSpec(Spec):
    """Which 2K tiles of a bag an aggregator sees."""

    k: PositiveInt = 512
    strategy: Strategy = "both"

    @property
    def tiles(self) -> int:
        return 2 * self.k


class LoopSpec(Spec):
    """What every training loop is told."""

    optimizer: Literal["adamw", "adam", "sgd", "lookahead-radam"] = "adamw"
    lr: PositiveFloat = 5e-4
    weight_decay: NonNegativeFloat = 0.01
    momentum: float = Field(0.0, ge=0, lt=1)  # Nesterov's, for sgd
    beta1: float = Field(0.9, ge=0, lt=1)
    beta2: float = Field(0.999, ge=0, lt=1)
    schedule: Literal["constant", "cosine", "step"] = "cosine"  # step: times 0.2 at half of the epochs
    min_lr: NonNegativeFloat = 0.0
    loss: Literal["ce", "bce"] = "ce"
    smoothing: float = Field(0.1, ge=0, lt=1)  # of the labels
    batch_size: PositiveInt = 4
    balance: Literal["none", "loss", "sampling"] = "loss"
    epochs: PositiveInt = 20
    min_epochs: NonNegativeInt = 0
    patience: NonNegativeInt = 8  # validations since the epoch that is kept; 0 never stops
    monitor: Literal["loss", "auc", "balanced_accuracy", "harmonic", "last"] = "loss"
    tolerance: NonNegativeFloat = 2.0  # standard errors by which an earlier epoch's loss must beat a later one's


class TrainSpec(LoopSpec):
    """How an aggregator is trained. Each aggregator's `paper` and `tuned` settings override these."""

    clip_norm: NonNegativeFloat = 0.0  # per child module; 0 is off
    standardize: bool = True
    whiten: NonNegativeInt = 64  # how many of the normal tiles' main directions standardising damps
    shift: NonNegativeFloat = 0.5  # deviation of the random offset that each bag gets in training
    # By default 0.5, but 0 where a class is normal, because the one tile that shows a lesion must stay.
    tile_dropout: float | None = Field(None, ge=0, lt=1)
    min_steps: NonNegativeInt = 0  # in an epoch; a small cohort gets smaller batches to reach it
    min_tiles: NonNegativeInt = 0  # that tile dropout leaves of a bag
    early_stopping: bool = True  # without it, the validation bags are trained on too, and the last epoch is kept
    # The weight of the scorer's own prediction in the model's logits. "auto" goes by where each fold finds the label.
    scorer_weight: Annotated[float, Field(ge=0, le=1)] | Literal["auto"] = 0.0

    def keyed(self) -> dict[str, Any]:
        """What a model records and is keyed by. Optional steps that are off do not enter it."""
        optional = {"min_steps", "min_tiles", "early_stopping", "scorer_weight"}
        return self.model_dump(exclude=optional) | self.model_dump(include=optional, exclude_defaults=True)


class PixelSpec(LoopSpec):
    """How an encoder and its head are trained on images. As it stands, the thumbnail classifier's recipe."""

    lr: PositiveFloat = 1e-4
    batch_size: PositiveInt = 32
    epochs: PositiveInt = 30
    validate_every: PositiveInt = 1
    freeze_batch_norm: bool = True


class SupervisedSpec(PixelSpec):
    """The tile classifier that learns from lesion annotations."""

    epoch_tiles: PositiveInt = 2000
    top: NonNegativeInt = 3  # a slide's probability is the mean over this many of its best tiles; 0 is all
    calibrate: bool = True  # on the validation slides; among hundreds of normal tiles, some always look abnormal

    paper: ClassVar[dict[str, Any]] = {"top": 0, "calibrate": False}


class ResizedSpec(PixelSpec):
    """The classifier of whole structures, each resized to one image."""

    size_px: int = Field(512, ge=32, le=2048)
    epochs: PositiveInt = 15
    epoch_tiles: PositiveInt = 2000


class FinetuneSpec(PixelSpec):
    """Weakly supervised training of the encoder itself."""

    lr: PositiveFloat = 2e-5
    epochs: PositiveInt = 8
    validate_every: PositiveInt = 2
    top: PositiveInt = 4  # tiles of each slide that are trained on in an epoch
    scored_tiles: NonNegativeInt = 256  # tiles of each slide that are scored in an epoch; 0 is all
    warm: bool = True  # start from the scorer on stored embeddings, and end by fitting one on the new ones

    paper: ClassVar[dict[str, Any]] = {
        "optimizer": "adam",
        "lr": 1e-4,
        "weight_decay": 1e-4,
        "schedule": "constant",
        "smoothing": 0,
        "batch_size": 128,
        "balance": "none",
        "epochs": 100,
        "patience": 0,
        "monitor": "balanced_accuracy",
        "validate_every": 10,
        "freeze_batch_norm": False,
        "top": 1,
        "scored_tiles": 0,
        "warm": False,
    }


class PoolSpec(Spec):
    """A scorer as a model of its own."""

    top: NonNegativeInt | None = None  # as for `SupervisedSpec`; by default 1 with a normal class, otherwise all


class UnetSpec(Spec):
    """How the U-Net is trained."""

    backbone: str = "resnet18.a1_in1k"
    pretrained: bool = True
    mpp: float = Field(2.0, ge=0.05, le=64)
    rim_px: float = Field(2.0, ge=0.5, le=32)  # taken off each outline in training, and put back afterwards
    crop_px: int = Field(256, ge=96, le=4096)  # at most
    cross_entropy: bool = True  # beside the Dice loss, with more weight on the gaps between neighbours
    lr: PositiveFloat = 2e-3
    weight_decay: NonNegativeFloat = 0.01
    batch_size: int = Field(8, ge=2)
    epochs: PositiveInt = 60
    epoch_crops: PositiveInt = 1024  # at most; an epoch otherwise covers the drawn area once
    validation: float = Field(0.15, ge=0, le=0.5)  # the share of the patients that only measure the result

    paper: ClassVar[dict[str, Any]] = {
        "pretrained": False,
        "mpp": 1.0,
        "rim_px": 3.0,
        "crop_px": 1024,
        "cross_entropy": False,
        "lr": 1e-3,
        "epochs": 100,
    }


class DistillSpec(Spec):
    """What DINO and MIM-MIL share. Warm-ups are shares of the run."""

    epochs: PositiveInt
    batch_size: int = Field(ge=2)
    lr: PositiveFloat
    warmup: float = Field(0.1, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 0.04
    final_weight_decay: NonNegativeFloat = 0.4
    momentum: float = Field(0.996, ge=0, le=1)  # the teacher's, which is lowered for a run of few steps
    temperature: PositiveFloat = 0.04  # the teacher's
    final_temperature: PositiveFloat = 0.04
    temperature_warmup: float = Field(0.15, ge=0, le=1)
    sinkhorn: bool = True  # balances the teacher's outputs over each batch, in place of centring alone
    hidden: PositiveInt = 2048
    bottleneck: PositiveInt = 256
    prototypes: int = Field(8192, ge=2, le=2**20)


class DinoSpec(DistillSpec):
    """How a tile encoder is pretrained."""

    epochs: PositiveInt = 30
    batch_size: int = Field(64, ge=2)
    lr: PositiveFloat = 1.25e-4
    epoch_tiles: PositiveInt = 16384
    mpps: Annotated[
        tuple[Annotated[float, Field(ge=0.05, le=64)], ...],
        BeforeValidator(lambda given: given.split(",") if isinstance(given, str) else given),
        Field(min_length=1),
    ] = (2.0, 1.0, 0.5)
    small_views: NonNegativeInt = 8
    batch_norm: bool = True  # in the head; without it, what all patches share drowns their differences at first
    drop_path: float = Field(0.1, ge=0, lt=1)
    pretrained: bool = True

    paper: ClassVar[dict[str, Any]] = {
        "pretrained": False,
        "epochs": 100,
        "epoch_tiles": 12_000_000,
        "batch_size": 256,
        "lr": 5e-4,
        "sinkhorn": False,
        "batch_norm": False,
        "prototypes": 65536,
    }


class MimSpec(DistillSpec):
    """How a `tba` is pretrained."""

    epochs: PositiveInt = 60
    batch_size: int = Field(64, ge=2)
    lr: PositiveFloat = 5e-4
    hidden: PositiveInt = 512
    bottleneck: PositiveInt = 128
    prototypes: int = Field(512, ge=2, le=2**20)
    mask: float = Field(0.3, ge=0, lt=1)  # the largest share of a bag's tiles that is hidden
    most_tiles: int = Field(512, ge=2)  # in a view of a slide's bag
    standardize: bool = True
    shift: NonNegativeFloat = 0.5  # as for `TrainSpec`

    paper: ClassVar[dict[str, Any]] = {
        "epochs": 200,
        "batch_size": 128,
        "lr": 1e-4,
        "warmup": 0.05,
        "final_temperature": 0.07,
        "sinkhorn": False,
        "hidden": 2048,
        "bottleneck": 256,
        "prototypes": 8192,
        "standardize": False,
        "shift": 0,
    }


class SegmenterSpec(Spec):
    """All that decides which structures a trained U-Net finds."""

    backbone: str
    weights_hash: str
    mpp: PositiveFloat
    rim_px: PositiveFloat
    min_area_um2: NonNegativeFloat
    keep_cut: bool = False  # structures that the slide's edge cuts


class EncoderSpec(Spec):
    """All that decides an encoder's vectors. A tile is resized to `input_px`, and then cut to any `crop_px`."""

    architecture: str
    arguments: dict[str, Any]
    weights_hash: str
    input_px: PositiveInt
    interpolation: Literal["bilinear", "bicubic"]
    mean: list[float]
    std: list[float]
    pooling: Pooling = "network"
    crop_px: PositiveInt | None = None

    def keyed(self) -> dict[str, Any]:
        """What enters a key. Fields at their defaults do not, so that a new field changes no older key."""
        return self.model_dump(exclude_defaults=True)
