"""Tile encoders: any timm model, with its own preprocessing and an identity that is its weights."""

import json
import sys
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from wsimil.errors import UsageError, some
from wsimil.models.ctranspath import ConvStem
from wsimil.models.weights import load_weights, save_weights, weights_hash
from wsimil.specs import EncoderSpec
from wsimil.store.keys import Method

_CTRANSPATH = "ctranspath"
_CTRANSPATH_HUB = "1aurent/swin_tiny_patch4_window7_224.CTransPath"
_WRAPPER_PREFIXES = ("module.", "backbone.", "model.")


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
        self.eval()

    def forward(self, tiles: Tensor) -> Tensor:
        normalised = (tiles.float() - self.mean) / self.std
        return self.network(normalised.to(next(self.network.parameters()).dtype))

    def rehashed(self, name: str) -> "Encoder":
        """This network, under the identity that training has given it."""
        spec = self.spec.model_copy(update={"weights_hash": weights_hash(self.network.state_dict())})
        return Encoder(self.network, spec, name, local=True)

    def method(self, tiles: Method) -> Method:
        """How this encoder's embeddings of `tiles` are keyed."""
        return Method("embeddings", 1, self.spec.model_dump(), tiles, {"encoder": self.name, "local": self.local})

    def keep(self, folder: Path, scratch: Path) -> None:
        """Save weights that no hub has, so that a model can take them along."""
        if self.local and not (path := weights_path(folder, self.spec.weights_hash)).exists():
            save_weights(self.network.state_dict(), path, scratch)


def weights_path(folder: Path, weights_hash: str) -> Path:
    return folder / f"encoder-{weights_hash}.safetensors"


def load_encoder(name: str, weights: Path | None = None) -> Encoder:
    """Load a timm name, a hub id, `ctranspath`, or a local checkpoint with timm's config.json beside it.

    `weights` is a checkpoint for the architecture `name`.
    """
    path = Path(name.removeprefix("local-dir:"))
    config: dict[str, Any] = {}
    if weights is None and (path.is_file() or (path / "config.json").is_file()):
        config, weights = _local_config(path)
    architecture = config["architecture"] if config else _architecture(name)
    arguments = config.get("model_args", {}) | (
        {"global_pool": config["global_pool"]} if "global_pool" in config else {}
    )
    network = _create(architecture, arguments, pretrained=weights is None)
    if weights is not None:
        _load_checkpoint(network, weights, architecture)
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
    spec, name = EncoderSpec(**method.settings), method.notes["encoder"]
    local = (path := weights_path(folder, spec.weights_hash)).exists() or method.notes["local"]
    network = _create(spec.architecture, spec.arguments, pretrained=not local)
    if local:
        network.load_state_dict(load_weights(path))
    if weights_hash(network.state_dict()) != spec.weights_hash:
        raise UsageError(
            f"the weights of {name} have changed since they were used", "restore them, or embed and fit again"
        )
    return Encoder(network, spec, name, local)


def _architecture(name: str) -> str:
    """One spelling for each model, so that its aliases share stored features."""
    bare = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if bare.lower() in (_CTRANSPATH, _CTRANSPATH_HUB.lower()):
        return _CTRANSPATH
    if Path(bare).suffix in (".safetensors", ".pt", ".pth", ".bin", ".ckpt"):
        raise UsageError(f"the checkpoint {bare} does not exist", "check the path")
    short = bare.removeprefix("timm/")
    if "/" in short:
        return f"hf-hub:{bare}"
    if not timm.is_model(short):
        near = timm.list_models(f"*{short[:8]}*", pretrained=True)
        raise UsageError(f"timm has no model {name!r}", f"try {some(near)}" if near else "see timm.list_models()")
    return short


def _create(architecture: str, arguments: dict[str, Any], pretrained: bool) -> Any:
    if architecture == _CTRANSPATH:
        hub = {"hf_hub_id": _CTRANSPATH_HUB, "url": "", "num_classes": 0}
        architecture, arguments = (
            "swin_tiny_patch4_window7_224",
            {"embed_layer": ConvStem, "pretrained_cfg_overlay": hub},
        )
    try:
        return timm.create_model(architecture, pretrained=pretrained, **{**arguments, "num_classes": 0})
    except Exception as error:  # timm and the hub client share no base class
        raise UsageError(
            f"cannot load the encoder {architecture} ({_first_line(error)})",
            "check its name and your access to it (hf auth login), or pass a checkpoint with --weights",
        ) from None


def _local_config(path: Path) -> tuple[dict[str, Any], Path]:
    folder = path if path.is_dir() else path.parent
    try:
        config = json.loads((folder / "config.json").read_bytes())
        config["architecture"] = _architecture(config["architecture"])
    except (OSError, ValueError, KeyError):
        raise UsageError(
            f"{path} has no timm config.json to name its architecture", f"pass --encoder TIMM_NAME --weights {path}"
        ) from None
    candidates = [folder / name for name in ("model.safetensors", "pytorch_model.bin")] if path.is_dir() else [path]
    return config, next((file for file in candidates if file.exists()), candidates[0])


def _load_checkpoint(network: nn.Module, path: Path, architecture: str) -> None:
    """Load every weight or refuse: timm's own loader leaves what is missing at its random start."""
    try:
        state = timm.models.load_state_dict(str(path), weights_only=True)
        for prefix in _WRAPPER_PREFIXES:
            state = {name.removeprefix(prefix): tensor for name, tensor in state.items()}
        if convert := getattr(sys.modules[type(network).__module__], "checkpoint_filter_fn", None):
            state = convert(state, network)
        missing, extra = network.load_state_dict(state, strict=False)
    except Exception as error:  # every format and converter fails in its own way
        raise UsageError(
            f"cannot load {path} into {architecture} ({_first_line(error)})", "check that it holds that model's weights"
        ) from None
    extra = [name for name in extra if not name.startswith(("head", "fc.", "classifier", "mask_token"))]
    if missing or extra:
        detail = f"lacks {some(missing, 3)}" if missing else f"also holds {some(extra, 3)}"
        raise UsageError(f"{path} does not fit {architecture}: it {detail}", "name its architecture with --encoder")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
