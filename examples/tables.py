"""Make the NcIEMIL paper's tables 2, 3 and 4 for a cohort, as Markdown on stdout.

Run it beside labels.csv, after `wsimil tile` or `wsimil import`. What is current is not trained again, so it
can be interrupted. With --imported, the rows that need pixels are left out.
"""

import argparse
import logging
import math

import wsimil
from wsimil.models.aggregators.registry import AGGREGATORS
from wsimil.specs import DEFAULT_ENCODER

METRICS = {"accuracy": "Accuracy", "auc": "AUC", "f1": "F1"}


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", default=DEFAULT_ENCODER, help="the features that every aggregator gets")
    parser.add_argument("--imported", action="store_true", help="--encoder names features from wsimil import")
    parser.add_argument("--other", action="append", default=[], help="another encoder for table 3, e.g. ctranspath")
    parser.add_argument("--backbone", help="what is trained on pixels (default: --encoder)")
    parser.add_argument("--finetune", action="store_true", help="add the rows that train an extractor per fold")
    parser.add_argument("--annotations", help="lesion outlines, for the supervised baseline and tile AUC")
    parser.add_argument("--k", type=int, default=512)
    parser.add_argument("--other-k", type=int, nargs="*", default=[128, 288])
    parser.add_argument("--repeats", type=int, default=3, help="seeds of each aggregator")
    parser.add_argument("--recipe", choices=["default", "paper"], default="default")
    parser.add_argument("--t-test", choices=["paired", "one-sided", "welch"], default="paired")
    parser.add_argument("--set", action="append", default=[], metavar="MODEL.NAME=VALUE", help="e.g. finetune.epochs=4")
    parser.add_argument("--device", default="auto")
    for shared in ("store", "labels", "target", "normal", "splits"):
        parser.add_argument(f"--{shared}")
    return parser.parse_args()


class Study:
    def __init__(self, args):
        self.args, self.backbone = args, args.backbone or args.encoder
        self.shared = {
            name: getattr(args, name) for name in ("store", "labels", "target", "normal", "splits", "device")
        }

    def settings(self, model):
        pairs = (text.removeprefix(f"{model}.") for text in self.args.set if text.startswith(f"{model}."))
        return dict(pair.split("=", 1) for pair in pairs)

    def embed(self, encoder):
        if not self.args.imported:
            wsimil.embed(store=self.args.store, encoder=encoder, device=self.args.device)

    def select(self, **options):
        wsimil.select(**{"k": self.args.k, "features": self.args.encoder, **self.shared, **options})

    def fit(self, architecture, name=None, settings=None, **options):
        common = {"features": self.args.encoder, "repeats": self.args.repeats} if architecture in AGGREGATORS else {}
        settings = self.settings(architecture) | (settings or {})
        options = {"recipe": self.args.recipe, **common, **self.shared, **options}
        return wsimil.fit(architecture, name=name, settings=settings, **options)

    def network(self, name, settings=None, **options):
        """NcIEMIL without the scorer's own prediction, which reads every tile and would hide an ablation."""
        return self.fit("ncie", name, {"scorer_weight": 0, **(settings or {})}, **options)

    def comparison(self):
        self.embed(self.args.encoder)
        self.select()
        rows = {name: self.fit(name) for name in AGGREGATORS}
        rows["scorer's best tile"] = self.fit("scorer", features=self.args.encoder)
        if not self.args.imported:
            rows["thumbnail"] = self.fit("thumbnail", encoder=self.backbone)
        if self.args.annotations and not self.args.imported:
            rows["supervised"] = self.fit("supervised", encoder=self.backbone, annotations=self.args.annotations)
        return rows

    def ablations(self):
        rows = {"ncie": self.fit("ncie")}
        if self.args.recipe == "default":
            rows["network alone"] = self.network("ncie-network")
            rows["no guidance"] = self.network("ncie-unguided", {"guided": False})
        rows["no channel attention"] = self.network("ncie-no-channel", {"channel_attention": False})
        for number, encoder in enumerate(self.args.other):
            self.embed(encoder)
            rows[f"features of {encoder}"] = self.network(f"ncie-other{number}", features=encoder)
        for strategy in ("top", "random"):
            self.select(strategy=strategy)
            rows[f"{strategy} 2K"] = self.network(f"ncie-{strategy}")
        for k in self.args.other_k:
            self.select(k=k)
            rows[f"K = {k}"] = self.network(f"ncie-k{k}")
        return rows | (self.finetuned() if self.args.finetune else {})

    def finetuned(self):
        self.embed(self.backbone)
        self.select(features=self.backbone)
        rows = {f"{self.backbone}, frozen": self.fit("ncie", "ncie-frozen", features=self.backbone)}
        self.select(features=self.backbone, finetune=True, recipe=self.args.recipe, settings=self.settings("finetune"))
        rows[f"{self.backbone}, finetuned"] = self.fit("ncie", "ncie-finetuned", features="finetuned")
        for number, encoder in enumerate([self.backbone, *self.args.other]):
            rows[f"finetuned scorer, features of {encoder}"] = self.fit(
                "ncie", f"ncie-paired{number}", features=encoder
            )
        return rows

    def evaluate(self, rows):
        options = {name: getattr(self.args, name) for name in ("store", "annotations", "t_test", "device")}
        return wsimil.evaluate(list(rows.values()), **options)


def markdown(title, header, lines):
    print(f"\n### {title}\n")
    for cells in (header, ["---"] * len(header), *lines):
        print(f"| {' | '.join(cells)} |")


def results_table(title, rows, result, split):
    runs, pooled = (
        {(r["model"], r["metric"]): r for r in table if r["split"] == split} for table in (result.runs, result.metrics)
    )

    def cells(model):
        spread = (runs[model, metric] for metric in METRICS)
        yield from (f"{r['mean']:.3f} ± {r['sd_folds' if r['folds'] > 1 else 'sd_seeds']:.3f}" for r in spread)
        yield "{value:.3f} ({low:.3f} to {high:.3f})".format(**pooled[model, "auc"])
        yield "{value:.3f}".format(**pooled[model, "tile_auc"]) if (model, "tile_auc") in pooled else ""

    header = ["Model", *METRICS.values(), "Pooled AUC (95%)", "Tile AUC"]
    markdown(f"{title} ({split})", header, [[name, *cells(folder.name)] for name, folder in rows.items()])


def tests_table(title, rows, result, split):
    found = {(row["versus"], row["metric"]): row for row in result.comparisons if row["split"] == split}

    def cell(row):
        t_p = "none" if math.isnan(row["t_p_holm"]) else f"{row['t_p_holm']:.2g}"
        return f"{row['difference']:+.3f}; {row['p_holm']:.2g}; {t_p}"

    lines = [
        [name, *(cell(found[folder.name, metric]) for metric in METRICS)] for name, folder in list(rows.items())[1:]
    ]
    markdown(
        f"{title} ({split}): difference; bootstrap p; t-test p, both after Holm", ["Model", *METRICS.values()], lines
    )


def main():
    logging.basicConfig(format="%(message)s")
    study = Study(parse())
    models, ablations = study.comparison(), study.ablations()
    compared, ablated = study.evaluate(models), study.evaluate(ablations)
    for split in sorted({row["split"] for row in compared.metrics}):
        results_table("Table 2: models", models, compared, split)
        results_table("Table 3: ablations", ablations, ablated, split)
        tests_table("Table 4: ncie against each model", models, compared, split)


if __name__ == "__main__":
    main()
