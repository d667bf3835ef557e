"""The AUC of logistic regression on each bag's mean feature, on the folds and features of a fitted model.

python benchmarks/bag_mean.py [MODEL]
"""

import sys

import numpy as np
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from wsimil.stats.metrics import measure
from wsimil.store.model_folder import Recipe, find_model
from wsimil.store.workspace import Workspace

workspace = Workspace.at()
recipe = Recipe.load(find_model(sys.argv[1] if sys.argv[1:] else None, workspace) / "recipe.json")
slides = [seen for seen in recipe.slides if seen.split == "cv"]
files = [workspace.slide_file(seen.slide) for seen in slides]
method = recipe.members[0].methods[0]
means = np.stack([file.read(file.require(method), "features").mean(0, dtype=np.float64) for file in files])
labels = np.array([recipe.classes.index(seen.label) for seen in slides])
roles = np.array([list(seen.roles) for seen in slides]).T
regressions = {
    "C = 1": LogisticRegression(max_iter=5000),
    "C chosen within each training set": LogisticRegressionCV(max_iter=5000, scoring="neg_log_loss"),
}
for name, regression in regressions.items():
    probabilities = np.zeros((len(slides), len(recipe.classes)))
    for fold in roles:
        trained = np.isin(fold, ["t", "v"])
        model = make_pipeline(StandardScaler(), regression).fit(means[trained], labels[trained])
        probabilities[fold == "h"] = model.predict_proba(means[fold == "h"])
    print(f"{name}: AUC {measure(labels, probabilities)['auc']:.3f}")
