"""The preset "sklearn": every estimator, and the helpers and functions that fitted ones hold."""

from __future__ import annotations

import functools

import numpy as np
from sklearn.utils import all_estimators  # type: ignore[import-untyped, unused-ignore]

from tensorpost.codecs.presets.finding import classes_in, functions_in
from tensorpost.codecs.presets.scipy_members import spline_members

_ALL = r"\w+"
_CLASSES = {
    "sklearn._loss._loss": r"Cy\w+",
    "sklearn._loss.link": _ALL,
    "sklearn._loss.loss": _ALL,
    "sklearn.calibration": r"_\w+",
    "sklearn.cluster._birch": r"_CF\w+",
    "sklearn.cluster._bisect_k_means": "_BisectingTree",
    "sklearn.compose._column_transformer": "make_column_selector|_RemainderColsList",
    "sklearn.ensemble._hist_gradient_boosting.binning": "_BinMapper",
    "sklearn.ensemble._hist_gradient_boosting.predictor": "TreePredictor",
    "sklearn.gaussian_process._gpc": _ALL,
    "sklearn.gaussian_process.kernels": _ALL,
    "sklearn.impute._iterative": _ALL,
    "sklearn.linear_model._sgd_fast": r"\w*(Hinge|Huber|Insensitive|Loss|Log)",
    # A PyFuncDistance calls a function from compiled code.
    "sklearn.metrics._dist_metrics": r"(?!PyFunc)[A-Z]\w*Distance(32|64)?",
    "sklearn.metrics._scorer": r"_\w*Scorer",
    "sklearn.model_selection._classification_threshold": "_CurveScorer",  # in scikit-learn 1.5
    "sklearn.model_selection._search": r"Parameter\w+",
    "sklearn.model_selection._search_successive_halving": _ALL,
    "sklearn.model_selection._split": _ALL,
    "sklearn.multiclass": "_ConstantPredictor",
    "sklearn.neighbors._ball_tree": "BallTree(32|64)?",
    "sklearn.neighbors._kd_tree": "KDTree(32|64)?",
    "sklearn.neural_network._stochastic_optimizers": _ALL,
    "sklearn.tree._tree": "Tree",
    "sklearn.utils._bunch": "Bunch",
    "sklearn.utils._metadata_requests": r"\w*Metadata(Request|Router)|Method\w+|RouterMappingPair",
}
_FUNCTIONS = {
    "sklearn.cluster._kmeans": "_kmeans_single_(lloyd|elkan)",
    "sklearn.feature_extraction.text": r"strip_\w+",
    "sklearn.feature_selection": r"(f|r|mutual_info)_(classif|regression)|chi2",
    "sklearn.metrics": r"\w+_(score|error|loss|deviance|corrcoef)",
    "sklearn.metrics._scorer": r"\w+_likelihood_ratio",
    "sklearn.metrics.pairwise": r"[a-z]\w+_kernel|(cosine|euclidean|manhattan)_[a-z]+",
    "sklearn.utils": "check_array",
    "numpy": "a?(max|min)|(nan)?(mean|median|std|sum|var)|asarray|clip|nan_to_num|ravel|round",
}


def members() -> list[object]:
    """List the members of the preset."""
    return [
        *(cls for _, cls in all_estimators()),
        *classes_in(_CLASSES),
        *functions_in(_FUNCTIONS),
        *(item for item in vars(np).values() if type(item) is np.ufunc),
        # `make_column_selector` chooses columns by these.
        *(np.number, np.integer, np.floating, object),
        *spline_members(),
        functools.partial,
    ]
