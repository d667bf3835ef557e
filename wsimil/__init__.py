"""From whole-slide images and slide labels to an honestly evaluated multiple-instance model.

Each command is a function here. They load on first use, so that importing wsimil does not import torch.
"""

from importlib import import_module
from types import FunctionType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wsimil.errors import WsimilError as WsimilError
    from wsimil.models.catalog import EncoderRecipe as EncoderRecipe
    from wsimil.models.catalog import list_encoders as list_encoders
    from wsimil.outputs.features import export_features as export_features
    from wsimil.outputs.figures import export_figures as export_figures
    from wsimil.outputs.listing import ls as ls
    from wsimil.outputs.maps.export import export_geojson as export_geojson
    from wsimil.outputs.maps.export import export_heatmaps as export_heatmaps
    from wsimil.outputs.report.page import report as report
    from wsimil.outputs.study import study as study
    from wsimil.outputs.tables import export_predictions as export_predictions
    from wsimil.outputs.tables import export_tiles as export_tiles
    from wsimil.outputs.viewer.server import view as view
    from wsimil.steps.bag_dataset import BagDataset as BagDataset
    from wsimil.steps.bag_dataset import BagItem as BagItem
    from wsimil.steps.bag_dataset import bags as bags
    from wsimil.steps.embed import embed as embed
    from wsimil.steps.evaluate import evaluate as evaluate
    from wsimil.steps.fit import fit as fit
    from wsimil.steps.importing import import_features as import_features
    from wsimil.steps.predict import predict as predict
    from wsimil.steps.pretraining.dino import pretrain_dino as pretrain_dino
    from wsimil.steps.pretraining.mim import pretrain_mim as pretrain_mim
    from wsimil.steps.pretraining.unet import pretrain_unet as pretrain_unet
    from wsimil.steps.segment import segment as segment
    from wsimil.steps.select import select as select
    from wsimil.steps.tile import tile as tile
    from wsimil.steps.upkeep.doctor import doctor as doctor
    from wsimil.steps.upkeep.prune import prune as prune
    from wsimil.steps.upkeep.repair import repair as repair

_HOMES = {
    "BagDataset": "steps.bag_dataset",
    "BagItem": "steps.bag_dataset",
    "EncoderRecipe": "models.catalog",
    "WsimilError": "errors",
    "bags": "steps.bag_dataset",
    "doctor": "steps.upkeep.doctor",
    "embed": "steps.embed",
    "evaluate": "steps.evaluate",
    "export_features": "outputs.features",
    "export_figures": "outputs.figures",
    "export_geojson": "outputs.maps.export",
    "export_heatmaps": "outputs.maps.export",
    "export_predictions": "outputs.tables",
    "export_tiles": "outputs.tables",
    "fit": "steps.fit",
    "import_features": "steps.importing",
    "list_encoders": "models.catalog",
    "ls": "outputs.listing",
    "predict": "steps.predict",
    "pretrain_dino": "steps.pretraining.dino",
    "pretrain_mim": "steps.pretraining.mim",
    "pretrain_unet": "steps.pretraining.unet",
    "prune": "steps.upkeep.prune",
    "repair": "steps.upkeep.repair",
    "report": "outputs.report.page",
    "segment": "steps.segment",
    "select": "steps.select",
    "study": "outputs.study",
    "tile": "steps.tile",
    "view": "outputs.viewer.server",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'wsimil' has no attribute {name!r}")
    public = getattr(import_module(f"wsimil.{_HOMES[name]}"), name)
    if isinstance(public, FunctionType):
        from wsimil.keywords import checked

        public = checked(public)
        public.__module__ = __name__  # so that pickle finds this function, and not the unchecked one
    globals()[name] = public
    return public
