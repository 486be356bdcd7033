"""Fits every estimator of scikit-learn on a small problem that suits it."""

import inspect

import numpy as np
from sklearn import utils
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

X = np.random.default_rng(0).random((40, 4))
LABELS = np.arange(40) % 2
X[:, 0] += LABELS
TARGETS = X.sum(axis=1)
METHODS = "predict", "transform", "decision_function", "score_samples"
# Settings that make a fit quick, for the estimators that have them.
SMALL = {"n_estimators": 2, "max_iter": 3, "n_components": 2, "n_clusters": 2, "random_state": 0}
SMALL |= {"n_resampling": 2, "max_subpopulation": 20, "n_init": 1, "cv": 2, "perplexity": 3}
SETTINGS = {
    "ColumnTransformer": {"transformers": [("scale", StandardScaler(), [0, 1])]},
    "FeatureUnion": {"transformer_list": [("scale", StandardScaler())]},
    "Pipeline": {"steps": [("scale", StandardScaler()), ("model", Ridge())]},
    "SparseCoder": {"dictionary": np.eye(4)},
    "SelectKBest": {"k": 2},
    "TSNE": {"max_iter": 250},
    "SpectralBiclustering": {"n_best": 1},
    "SelfTrainingClassifier": {"estimator": LogisticRegression()},
    "LinearDiscriminantAnalysis": {"n_components": 1},
    "PatchExtractor": {"patch_size": (2, 2)},
    "StackingClassifier": {"final_estimator": LogisticRegression()},
}


def _estimator(name, cls):
    parameters = inspect.signature(cls).parameters
    inner = Ridge() if "Regress" in name else LogisticRegression()
    needed = {"estimator": inner, "estimators": [("inner", inner)]}
    needed |= {key: {"C": [0.1, 1]} for key in ("param_grid", "param_distributions")}
    settings = {key: item for key, item in SMALL.items() if key in parameters}
    for key, parameter in parameters.items():
        if key in needed and (parameter.default is parameter.empty or "Chain" in name):
            settings[key] = needed[key]
    if name == "FrozenEstimator":
        inner.fit(X, LABELS)
    if "Chain" in name:
        del settings["cv"]
    return cls(**settings | SETTINGS.get(name, {}))


def _data(name, estimator):
    """The arguments of `fit`."""
    tags = utils.get_tags(estimator)
    y = TARGETS if tags.estimator_type == "regressor" else LABELS
    if "Chain" in name or name.startswith(("Multi", "PLS", "CCA")):
        y = y if name == "MultinomialNB" else np.c_[y, y[::-1]]
    if name == "MultiLabelBinarizer":
        return ([[1, 2], [3]],)
    if name.startswith("Label") and tags.estimator_type is None:
        return (LABELS,)
    if tags.input_tags.dict or name == "FeatureHasher":
        return [{"a": 1.0}, {"b": 2.0}], None
    if name.endswith("Vectorizer"):
        return ["the cat sat", "the dog ran"], None
    if name == "PatchExtractor":
        return X.reshape(10, 4, 4), None
    if name == "IsotonicRegression":
        return X[:, 0], y
    if name.endswith("Encoder") or name == "CategoricalNB":
        return X.round(), y
    return (X @ X.T if tags.input_tags.pairwise else X), y


def fitted(name, cls):
    """The fitted estimator, and an input for its methods."""
    estimator = _estimator(name, cls)
    data = _data(name, estimator)
    estimator.fit(*data)
    return estimator, data[0]
