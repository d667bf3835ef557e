"""Training through recorded CUDA graphs learns what plain training does."""

import pytest
import torch
from torch.testing import assert_close

from wsimil.models import recording
from wsimil.models.aggregators.base import Bags, Shape
from wsimil.models.aggregators.registry import AGGREGATORS, resolve_settings
from wsimil.models.classifier import Classifier
from wsimil.progress import Meter
from wsimil.training.feed import BagSource, Tiles
from wsimil.training.goals import Examples
from wsimil.training.loop import seeded, train

on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
every_recordable = pytest.mark.parametrize("name", [name for name, kind in AGGREGATORS.items() if kind.recordable])
DIM, BAGS = 32, 22


@every_recordable
def test_a_recordable_aggregator_reads_no_values(name):
    with torch.device("meta"):
        model = AGGREGATORS[name](Shape(DIM, 3, selected=20), **resolve_settings(name, False, {})[1]).train()
        bags = Bags(torch.empty(2, 20, DIM), torch.empty(2, 20).bool(), torch.empty(2, 20, 2), torch.empty(2, 20))
        output = model(bags, torch.empty(2).long())
    assert output.logits.shape == (2, 3)


def trained(name, task, length, monkeypatch, recordable):
    monkeypatch.setattr(AGGREGATORS[name], "recordable", recordable)
    device, (spec, options) = torch.device("cuda", 0), resolve_settings(name, False, {"optimizer": "sgd", "lr": 0.01})
    with seeded(0):
        lengths = torch.randint(length // 2, length, (BAGS,)).tolist()
        bags = [Tiles(torch.randn(n, DIM).half() + n % 2, torch.zeros(n, 2).int(), torch.randn(n)) for n in lengths]
        values = torch.rand(BAGS, 2) if task == "survival" else None
        examples = Examples(list(range(BAGS)), [n % 2 for n in lengths], task, values)
        model = Classifier(name, Shape(DIM, 2, selected=length), options, 4).to(device)
        spec = spec.model_copy(update={"epochs": 6})
        history = train(model, BagSource(bags.__getitem__, device), examples, Examples([], []), spec, Meter("", "", 0))
    return model.state_dict(), [figures["train_loss"] for figures in history]


@on_gpu
@every_recordable
@pytest.mark.parametrize(("task", "length"), [("classes", 3000), ("grades", 40), ("survival", 40)])
def test_replayed_training_gives_the_plain_weights(name, task, length, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    plain, replayed = (trained(name, task, length, monkeypatch, recordable) for recordable in (False, True))
    assert len(replays) > 4
    assert_close(replayed, plain, atol=1e-3, rtol=1e-3)


@on_gpu
def test_work_with_no_room_for_its_graph_is_still_done_once_a_call():
    total = torch.zeros(3, device="cuda")

    def add(factor, values):
        total.add_(factor * values)
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError

    replays = recording.Replays(add)
    for number in range(6):
        replays(2, torch.full((3,), number, device="cuda"))
    assert total.tolist() == [30] * 3
