"""The optimisers and schedules of the published recipes."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from wsimil.specs import LoopSpec

_LOOKAHEAD_STEPS = 6


def make_optimizer(parameters: Iterable[Tensor], spec: LoopSpec) -> torch.optim.Optimizer:
    parameters, betas = list(parameters), (spec.beta1, spec.beta2)
    if spec.optimizer == "sgd":
        nesterov = spec.momentum > 0
        return torch.optim.SGD(parameters, spec.lr, spec.momentum, weight_decay=spec.weight_decay, nesterov=nesterov)
    if spec.optimizer == "lookahead-radam":
        radam = torch.optim.RAdam(
            parameters, spec.lr, betas, weight_decay=spec.weight_decay, decoupled_weight_decay=True
        )
        return _with_lookahead(radam)
    kind = torch.optim.AdamW if spec.optimizer == "adamw" else torch.optim.Adam
    return kind(parameters, spec.lr, betas, weight_decay=spec.weight_decay, fused=True)


def _with_lookahead(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Every sixth step, slow weights move halfway to the fast ones, which restart from there (Zhang et al., 2019).

    The slow weights are part of the optimiser's state, which also counts the steps, so that a checkpoint holds both.
    """
    first_weights: dict[Tensor, Tensor] = {}  # RAdam starts a parameter's state only while that is empty

    def note_first_weights(*_: object) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and "slow" not in optimizer.state[parameter]:
                    first_weights[parameter] = parameter.detach().clone()

    @torch.no_grad()
    def synchronise(*_: object) -> None:
        for parameter, state in optimizer.state.items():
            if parameter in first_weights:
                state["slow"] = first_weights.pop(parameter)
            if parameter.grad is not None and int(state["step"]) % _LOOKAHEAD_STEPS == 0:
                parameter.copy_(state["slow"].lerp_(parameter, 0.5))

    optimizer.register_step_pre_hook(note_first_weights)
    optimizer.register_step_post_hook(synchronise)
    return optimizer


def cosine(start: float, end: float, progress: float, warmup: float = 0.0) -> float:
    """From `start` to `end` along a half cosine, after a rise from 0 over the first `warmup` of the run."""
    if progress < warmup:
        return start * progress / warmup
    return end + (start - end) * (1 + math.cos(math.pi * (progress - warmup) / (1 - warmup))) / 2


def set_learning_rate(optimizer: torch.optim.Optimizer, spec: LoopSpec, progress: float) -> None:
    """The rate once `progress` (0 to 1) of the epochs are done."""
    rate = {
        "constant": spec.lr,
        "cosine": cosine(spec.lr, spec.min_lr, progress),
        "step": spec.lr * (0.2 if progress >= 0.5 else 1),
    }[spec.schedule]
    for group in optimizer.param_groups:
        group["lr"] = rate
