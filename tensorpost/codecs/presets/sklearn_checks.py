"""Checks of the state that scikit-learn's compiled code follows without a look of its own.

An estimator compares its input's width with `n_features_in_`, and its compiled code then indexes
that input by the fitted state. So most checks hold that state to `n_features_in_`. An estimator
that is not fitted has no such state, and passes.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from tensorpost.codecs.presets.checking import Array, array, count, dense, indices, is_a, need
from tensorpost.codecs.presets.trees import depth_of
from tensorpost.registry.safeguards import Safeguard
from tensorpost.wire.budget import OBJECT_COST, charge, spend

_RESPONSES = {"predict", "predict_proba", "predict_log_proba", "decision_function"}


def _width(estimator: Any) -> int:
    return count("n_features_in_", estimator.n_features_in_, 1)


def _integers(column: Array) -> memoryview:
    is_native = column.dtype == np.int64 and column.flags.aligned
    return (column if is_native else column.astype(np.int64, casting="safe")).data


def _depth(left: Array, right: Array, feature: Array, features: int) -> int:
    """Check the nodes of a tree, and return its depth."""
    depths = np.zeros(len(left), np.int64).data
    depth = depth_of(_integers(left), _integers(right), _integers(feature), depths, features)
    need(len(left) and depth >= 0, "a node of its tree has a child or a feature out of range")
    return depth


def _tree_arguments(arguments: tuple[object, ...]) -> None:
    features, classes, outputs, *others = arguments
    width = count("n_features", features, 1)
    for categories in others:  # from scikit-learn 1.10 on, which reads one for each feature
        charge(array("n_categories", categories, width))
    sizes = array("n_classes", classes, count("n_outputs", outputs, 1))
    charge(sizes)
    need(sizes.dtype.kind == "i" and min(sizes.tolist()) > 0, "n_classes is out of range")


def _tree_state(tree: Any, state: Any) -> None:
    need(type(state) is dict, "it has no nodes")
    nodes = array("nodes", state["nodes"], count("node_count", state["node_count"]))
    charge(nodes, array("values", state["values"], len(nodes), None, None))
    depth = _depth(nodes["left_child"], nodes["right_child"], nodes["feature"], tree.n_features)
    # `decision_path` sizes its buffer by `max_depth`.
    need(depth <= count("max_depth", state["max_depth"]) <= len(nodes), "max_depth is wrong")


def _fits(estimator: Any, width: int) -> None:
    tree = estimator.tree_
    need(is_a(tree, "sklearn", "Tree"), "tree_ is not a tree")
    need(tree.n_features <= width, "its tree reads more features than it takes")


def _decision_tree(estimator: Any) -> None:
    if "tree_" in vars(estimator):
        _fits(estimator, _width(estimator))


def _gradient_boosting(model: Any) -> None:
    if "estimators_" not in vars(model):
        return
    stages = array("estimators_", model.estimators_, None, None)
    charge(stages)
    if stages.size:
        width = min(_width(model), _width(stages[0, 0]))
        for estimator in stages.flat:
            need(is_a(estimator, "sklearn", "BaseDecisionTree"), "a stage is not a tree")
            _fits(estimator, width)
    # Each column of trees adds to a column of the first prediction.
    columns, first = stages.shape[1], model.init_
    if type(first) is str:
        need(columns == count("n_trees_per_iteration_", model.n_trees_per_iteration_), _COLUMNS)
    elif columns != 1:
        need(model._loss.is_multiclass is True and len(first.classes_) == columns, _COLUMNS)
        if is_a(first, "sklearn", "DummyClassifier"):
            array("class_prior_", first.class_prior_, columns)
            need(count("n_classes_", first.n_classes_) == columns, _COLUMNS)


_COLUMNS = "it has more trees in a stage than it has outputs"


def _histogram_tree(tree: Any, features: int = 1 << 62) -> Array:
    """Check a histogram model's tree, and return its nodes that split on a category."""
    nodes = array("nodes", tree.nodes, None)
    charge(nodes)
    is_leaf = nodes["is_leaf"] != 0
    left, right = (
        np.where(is_leaf, -1, nodes[side].astype(np.int64)) for side in ("left", "right")
    )
    _depth(left, right, nodes["feature_idx"], features)
    bitsets = array("raw_left_cat_bitsets", tree.raw_left_cat_bitsets, None, 8)
    array("binned_left_cat_bitsets", tree.binned_left_cat_bitsets, len(bitsets), 8)
    by_category: Array = nodes[~is_leaf & (nodes["is_categorical"] != 0)]
    indices("bitset_idx", by_category["bitset_idx"], (None,), 0, len(bitsets))
    return by_category


def _histogram_boosting(model: Any) -> None:
    if "_predictors" not in vars(model):
        return
    width = _width(model)
    is_categorical = array("is_categorical_", model._bin_mapper.is_categorical_, width)
    need(is_a(model._bin_mapper, "sklearn", "_BinMapper"), "_bin_mapper is not one")
    need(set(is_categorical.tolist()) <= {0, 1}, "is_categorical_ is out of range")
    for stage in model._predictors:
        for tree in stage:
            need(is_a(tree, "sklearn", "TreePredictor"), "a stage is not a tree")
            features = _histogram_tree(tree, width)["feature_idx"]
            need(is_categorical[features].all(), "a tree splits a number as a category")
    # The trees read what the preprocessor gives, so that must keep every column.
    preprocessor = getattr(model, "_preprocessor", None)
    if preprocessor is not None:
        need(is_a(preprocessor, "sklearn", "ColumnTransformer"), "_preprocessor is not one")
        (_, encoder, first), (_, checker, second) = preprocessor.transformers_[:2]
        is_whole = (array("columns", first, width) != array("columns", second, width)).all()
        need(is_whole and first.dtype == second.dtype == bool, "_preprocessor drops columns")
        need(is_a(encoder, "sklearn", "OrdinalEncoder"), "_preprocessor drops columns")
        function = checker.func.func if type(checker.func) is partial else None
        need(getattr(function, "__name__", "") == "check_array", "_preprocessor drops columns")


def _has_state(length: int, arrays: range, _: object, state: Any) -> None:
    """The compiled `__setstate__` indexes its state unchecked, and takes None for an array."""
    need(type(state) is tuple and len(state) == length, f"it has no state of {length} parts")
    dense("a part of it", *(state[place] for place in arrays))


def _metric(metric: Any) -> None:
    _, vector, matrix, *_ = metric.__getstate__()
    if type(metric).__name__.startswith("Mahalanobis"):
        array("its matrix", matrix, len(matrix), len(matrix))
        need(len(vector) in (1, len(matrix)) or not len(vector), "its vector has the wrong shape")


def _neighbour_index(index: Any) -> None:
    data, order, nodes, bounds, leaf_size, _, total, *_, metric, weights = index.__getstate__()
    rows, width = array("data", data, None, None).shape
    need(rows and width and leaf_size > 0 and total > 0, "it is empty")
    indices("idx_array", order, (rows,), 0, rows)
    is_ball = type(index).__name__.startswith("Ball") or is_a(index, "sklearn", "BallTree64")
    array("node_bounds", bounds, 1 if is_ball else 2, total, width)
    if weights is not None:
        array("sample_weight", weights, rows)
    charge(array("node_data", nodes, total))
    starts, ends = nodes["idx_start"], nodes["idx_end"]
    indices("a node's range", np.stack([starts, ends - starts, ends]), (3, total), 0, rows + 1)
    # The children of the node i are 2i + 1 and 2i + 2, and they split its range.
    parents = np.flatnonzero(nodes["is_leaf"] == 0)
    left, right = 2 * parents + 1, 2 * parents + 2
    need((right < total).all(), "a node's child is out of range")
    is_split = starts[left] == starts[parents]
    is_split &= (ends[left] == starts[right]) & (ends[right] == ends[parents])
    need(is_split.all(), "a node's children do not split its range")
    need(metric is not None, "it has no metric")
    metric._validate_data(data)


def _neighbours(model: Any) -> None:
    if "_fit_X" not in vars(model):
        return
    rows, width = model._fit_X.shape
    need(count("n_samples_fit_", model.n_samples_fit_) == rows, "n_samples_fit_ is wrong")
    if model._tree is None:
        need(width == _width(model), "_fit_X has the wrong shape")
    if "classes_" in vars(model) and not getattr(model, "outputs_2d_", False):
        indices("_y", model._y, (rows,), 0, len(array("classes_", model.classes_, None)))


def _support_vectors(model: Any) -> None:
    if "support_" not in vars(model):
        return
    need(vars(model).keys().isdisjoint(("_impl", "_sparse_kernels")), "it changes its own kind")
    rows = count("shape_fit_", model.shape_fit_[0], 1)
    total = len(indices("support_", model.support_, (None,), 0, rows))
    sizes = array("_n_support", model._n_support, None)
    if model._impl in ("c_svc", "nu_svc"):
        indices("_n_support", sizes, (None,), 0, total + 1)
        need(len(sizes) > 1 and sizes.sum() == total, "_n_support does not count the vectors")
    else:
        need(len(sizes) == 2, "_n_support has the wrong shape")
    pairs = len(sizes) * (len(sizes) - 1) // 2
    array("_intercept_", model._intercept_, pairs)
    has_probabilities = len(model._probA) or getattr(model, "_effective_probability", False)
    for name in "_probA", "_probB":
        array(name, getattr(model, name), pairs if has_probabilities else 0)
    need(type(model._sparse) is bool, "_sparse is not a bool")
    if model._sparse:
        need(is_a(model.support_vectors_, "scipy", "_csr_base"), "support_vectors_ is not CSR")
        need(model.support_vectors_.shape[0] == total, "support_vectors_ has the wrong shape")
        array("_dual_coef_", model._dual_coef_.data, (len(sizes) - 1) * total)
        need(model.kernel != "precomputed", "a sparse model has no precomputed kernel")
        return
    array("_dual_coef_", model._dual_coef_, len(sizes) - 1, total)
    if callable(model.kernel):
        fitted = model._BaseLibSVM__Xfit
        need((fitted.shape[0] if hasattr(fitted, "shape") else len(fitted)) == rows, _SAMPLES)
    elif type(model.kernel) is not str or model.kernel != "precomputed":
        array("support_vectors_", model.support_vectors_, total, _width(model))


_SAMPLES = "it has another number of samples than it was fitted on"


def _k_means(model: Any) -> None:
    if "cluster_centers_" not in vars(model):
        return
    width = _width(model)
    clusters = len(array("cluster_centers_", model.cluster_centers_, None, width))
    need(clusters, "it has no clusters")
    if "_counts" in vars(model):
        array("_counts", model._counts, clusters)
    pending, seen = [model._bisecting_tree] if "_bisecting_tree" in vars(model) else [], set()
    while pending:
        node = pending.pop()
        need(id(node) not in seen, "_bisecting_tree is not a tree")
        seen.add(id(node))
        spend(OBJECT_COST)
        array("a cluster's center", node.center, width)
        pending += [] if node.left is None else [node.left, node.right]


def _gradient_descent(model: Any) -> None:
    """`partial_fit` goes on with these arrays."""
    for name in "coef_", "_standard_coef", "_average_coef":
        weights = vars(model).get(name)
        if weights is not None and "n_features_in_" in vars(model):
            need(weights.shape[-1] == _width(model), f"{name} has the wrong shape")


def _single_linkage(model: Any) -> None:
    if "_single_linkage_tree_" in vars(model):
        merges = array("_single_linkage_tree_", model._single_linkage_tree_, None)
        rows = max(len(merges) + 1, len(model.labels_))
        for side in "left_node", "right_node":
            indices(side, merges[side], (None,), 0, 2 * rows - 1)


def _isotonic_state(_: object, state: Any) -> None:
    """`__setstate__` builds an interpolator from these."""
    dense("a threshold", *(state[name] for name in _THRESHOLDS if name in (state or ())))


_THRESHOLDS = "X_thresholds_", "y_thresholds_"


def _scorer(scorer: Any) -> None:
    """A scorer looks this name up on the estimator, and calls what it finds."""
    asked = getattr(scorer, "_response_method", "predict")
    names = [asked] if type(asked) is str else asked
    need(names is None or _RESPONSES.issuperset(names), "its response method is unknown")


SAFEGUARDS = {
    "Tree": Safeguard(check_arguments=_tree_arguments, check_state=_tree_state),
    "BaseDecisionTree": Safeguard(check_value=_decision_tree),
    "BaseGradientBoosting": Safeguard(check_value=_gradient_boosting),
    "TreePredictor": Safeguard(check_value=_histogram_tree),
    "BaseHistGradientBoosting": Safeguard(check_value=_histogram_boosting),
    "NeighborsBase": Safeguard(check_value=_neighbours),
    "BaseLibSVM": Safeguard(check_value=_support_vectors),
    "_BaseKMeans": Safeguard(check_value=_k_means),
    "BaseSGD": Safeguard(check_value=_gradient_descent),
    "HDBSCAN": Safeguard(check_value=_single_linkage),
    "IsotonicRegression": Safeguard(check_state=_isotonic_state),
    "_BaseScorer": Safeguard(check_value=_scorer),
}
_INDEX = Safeguard(None, partial(_has_state, 13, range(4)), _neighbour_index)
_METRIC = Safeguard(None, partial(_has_state, 3, range(1, 3)), _metric)
# This one also has the user's function and its keywords.
_FUNCTION_METRIC = Safeguard(None, partial(_has_state, 5, range(1, 3)), _metric)
for _bits in "", "32", "64":
    SAFEGUARDS[f"BinaryTree{_bits}"] = _INDEX
    SAFEGUARDS[f"DistanceMetric{_bits}"] = _METRIC
    SAFEGUARDS[f"PyFuncDistance{_bits}"] = _FUNCTION_METRIC
