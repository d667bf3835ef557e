"""The training loop of an encoder with a linear head, on images. It resumes where a killed run stopped."""

import time
from collections import defaultdict
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn

from wsimil.models.device import mixed_precision
from wsimil.models.encoder import Encoder
from wsimil.models.scorer import Scorer
from wsimil.models.weights import State, load_weights, nest, save_weights, under
from wsimil.progress import Meter
from wsimil.specs import PixelSpec
from wsimil.training.loop import check_loss, epoch_order, seeded
from wsimil.training.optimizers import make_optimizer, set_learning_rate
from wsimil.training.stopping import Stopping, bag_losses

CHECKPOINT_EVERY_S = 30.0


class ImageClassifier(nn.Module):
    def __init__(self, encoder: Encoder, classes: int, has_normal: bool) -> None:
        super().__init__()
        side = encoder.spec.input_px
        with torch.no_grad():
            dim = encoder.eval()(torch.zeros(1, 3, side, side)).shape[1]
        self.encoder, self.head, self.has_normal = encoder, nn.Linear(dim, classes), has_normal

    def forward(self, images: Tensor) -> Tensor:
        with mixed_precision(images.device):
            features = self.encoder(images)
        return self.head(features.float())

    def scorer(self) -> Scorer:
        return Scorer(self.head.weight.detach().clone(), self.head.bias.detach().clone(), self.has_normal)


class Lesson(Protocol):
    """What a classifier learns from. `memory` is what must survive a kill."""

    memory: dict[str, Tensor]

    def draw(self, model: ImageClassifier) -> tuple[Tensor, Tensor]:
        """An epoch's images [N, 3, P, P] and their labels [N]."""

    def examine(self, model: ImageClassifier) -> tuple[Tensor, Tensor] | None:
        """Validation logits [N, C] and their labels [N], if there is a validation set."""


def train_on_images(
    model: ImageClassifier, lesson: Lesson, spec: PixelSpec, seeds: tuple[int, int], checkpoint: Path, meter: Meter
) -> None:
    """Train `model` where it lies, and leave it with the weights of its best validation."""
    optimizer, stopping, start = make_optimizer(model.parameters(), spec), Stopping(spec), 0
    if checkpoint.exists():
        start = _resume(load_weights(checkpoint), model, optimizer, stopping, lesson)
    meter.advance(start)
    saved = time.monotonic()
    for epoch in range(start, spec.epochs):
        if stopping.exhausted:
            meter.advance(spec.epochs - epoch)
            break
        with seeded(*seeds, epoch):
            check_loss(_epoch(model, *lesson.draw(model.eval()), optimizer, spec, epoch), epoch)
            due = (epoch + 1) % spec.validate_every == 0 or epoch + 1 == spec.epochs
            if due and (validation := lesson.examine(model.eval())):
                stopping.judge(model, *validation)
        if time.monotonic() - saved >= CHECKPOINT_EVERY_S:
            save_weights(_progress(epoch + 1, model, optimizer, stopping, lesson), checkpoint, checkpoint.parent)
            saved = time.monotonic()
        meter.advance()
    stopping.restore(model)


def _epoch(
    model: ImageClassifier,
    images: Tensor,
    labels: Tensor,
    optimizer: torch.optim.Optimizer,
    spec: PixelSpec,
    epoch: int,
) -> float:
    device = model.head.weight.device
    order, targets, weights = epoch_order(labels, spec, device)
    model.train()
    for module in model.modules() if spec.freeze_batch_norm else ():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()
    total = torch.zeros((), device=device)
    for start in range(0, len(order), spec.batch_size):
        rows = slice(start, start + spec.batch_size)
        set_learning_rate(optimizer, spec, (epoch + start / len(order)) / spec.epochs)
        logits = model(_turned(images[order[rows]].to(device)))
        loss = (bag_losses(logits, targets[rows], spec) * weights[rows]).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss.detach()
    return total.item()


def _turned(images: Tensor) -> Tensor:
    """Each image under a random one of the square's eight flips and quarter turns."""
    across, down, diagonal = (torch.rand(3, len(images), 1, 1, 1) < 0.5).to(images.device)
    images = torch.where(across, images.flip(3), images)
    images = torch.where(down, images.flip(2), images)
    return torch.where(diagonal, images.mT, images).contiguous(memory_format=torch.channels_last)


def _progress(
    epochs: int, model: nn.Module, optimizer: torch.optim.Optimizer, stopping: Stopping, lesson: Lesson
) -> State:
    state = {"epochs": torch.tensor(epochs), **nest("model", model.state_dict()), **nest("lesson", lesson.memory)}
    for number, moments in optimizer.state_dict()["state"].items():
        state |= nest(f"optimizer.{number}", moments)
    return state | nest("stopping", stopping.state_dict())


def _resume(
    state: State, model: nn.Module, optimizer: torch.optim.Optimizer, stopping: Stopping, lesson: Lesson
) -> int:
    moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in under("optimizer", state).items():
        number, _, kind = name.partition(".")
        moments[int(number)][kind] = tensor
    model.load_state_dict(under("model", state))
    optimizer.load_state_dict({**optimizer.state_dict(), "state": dict(moments)})
    stopping.load_state_dict(under("stopping", state))
    lesson.memory.update(under("lesson", state))
    return int(state["epochs"])
