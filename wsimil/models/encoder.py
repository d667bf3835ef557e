"""Tile encoders: any timm model, with its own preprocessing and an identity that is its weights."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from wsimil.errors import LeakError, UsageError
from wsimil.models.weights import SAW_LABELS, load_weights, save_weights, saw_labels, weights_hash
from wsimil.specs import EncoderSpec
from wsimil.store.keys import Method


class Encoder(nn.Module):
    """Maps RGB tiles [B, 3, input_px, input_px], valued 0 to 255, to features [B, D].

    `name` is how the user named it, and `local` says that it cannot be fetched again by that name.
    """

    def __init__(self, network: nn.Module, spec: EncoderSpec, name: str, local: bool) -> None:
        super().__init__()
        self.network, self.spec, self.name, self.local = network, spec, name, local
        self.mean, self.std = (
            nn.Buffer(255 * torch.tensor(v).view(3, 1, 1), persistent=False) for v in (spec.mean, spec.std)
        )
        self.input_dtype = torch.float32
        self.eval()

    def forward(self, tiles: Tensor) -> Tensor:
        normalised = (tiles.float() - self.mean) / self.std
        return self.network(normalised.to(self.input_dtype))

    def rehashed(self, name: str) -> "Encoder":
        """This network, under the identity that training has given it."""
        spec = self.spec.model_copy(update={"weights_hash": weights_hash(self.network.state_dict())})
        return Encoder(self.network, spec, name, local=True)

    def method(self, tiles: Method) -> Method:
        """How this encoder's embeddings of `tiles` are keyed."""
        return Method("embeddings", 1, self.spec.model_dump(), tiles, {"encoder": self.name, "local": self.local})

    def keep(self, folder: Path, scratch: Path, supervised: bool = False) -> None:
        """Save weights that no hub has, so that a model can take them along."""
        if self.local and not (path := weights_path(folder, self.spec.weights_hash)).exists():
            save_weights(self.network.state_dict(), path, scratch, SAW_LABELS if supervised else None)


def weights_path(folder: Path, weights_hash: str) -> Path:
    return folder / f"encoder-{weights_hash}.safetensors"


def load_encoder(name: str, weights: Path | None = None) -> Encoder:
    """Load a timm name, a hub id, `ctranspath`, or a local checkpoint with timm's config.json beside it.

    `weights` is a checkpoint for the architecture `name`.
    """
    from wsimil.models import networks  # timm takes seconds to import, and steps on stored features never need it

    path = Path(name.removeprefix("local-dir:"))
    config: dict[str, Any] = {}
    if weights is None and (path.is_file() or (path / "config.json").is_file()):
        config, weights = networks.local_config(path)
    architecture = config["architecture"] if config else networks.canonical_name(name)
    arguments = config.get("model_args", {}) | (
        {"global_pool": config["global_pool"]} if "global_pool" in config else {}
    )
    network = networks.create_network(architecture, arguments, pretrained=weights is None)
    if weights is not None:
        if saw_labels(weights):
            raise LeakError(
                f"{weights} learned one fold's labels, so it cannot serve the others", "use fit --features finetuned"
            )
        networks.load_checkpoint(network, weights, architecture)
    settings = {**network.pretrained_cfg, **config.get("pretrained_cfg", {})}
    spec = EncoderSpec(
        architecture=architecture,
        arguments=arguments,
        weights_hash=weights_hash(network.state_dict()),
        input_px=settings["input_size"][-1],
        interpolation="bilinear" if settings["interpolation"] == "bilinear" else "bicubic",
        mean=settings["mean"],
        std=settings["std"],
    )
    source = str((weights if not config else path).absolute()) if weights else name
    return Encoder(network, spec, source, local=weights is not None)


def recorded_encoder(method: Method, folder: Path) -> Encoder:
    """The very encoder that made the embeddings of `method`, from `folder` if it was local."""
    from wsimil.models import networks

    spec, name = EncoderSpec(**method.settings), method.notes["encoder"]
    local = (path := weights_path(folder, spec.weights_hash)).exists() or method.notes["local"]
    network = networks.create_network(spec.architecture, spec.arguments, pretrained=not local)
    if local:
        network.load_state_dict(load_weights(path))
    if weights_hash(network.state_dict()) != spec.weights_hash:
        raise UsageError(
            f"the weights of {name} have changed since they were used", "restore them, or embed and fit again"
        )
    return Encoder(network, spec, name, local)
