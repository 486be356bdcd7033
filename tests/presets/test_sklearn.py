"""Every estimator travels with the preset alone, and a forged one is refused on both sides."""

import copy
import functools

import numpy as np
import pytest
import scipy.sparse
from sklearn import cluster, ensemble, linear_model, metrics, neighbors, svm, tree, utils

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.presets.estimators import LABELS, METHODS, TARGETS, X, fitted
from tests.presets.forging import assert_refused, carried, with_preset

pytestmark = pytest.mark.filterwarnings("ignore")
ESTIMATORS = dict(utils.all_estimators())
THREE = np.arange(len(X)) % 3
SPARSE = scipy.sparse.csr_array(X)


def outputs(estimator, data):
    names = [name for name in (*METHODS, "predict_proba") if hasattr(estimator, name)]
    found = [getattr(estimator, name)(data) for name in names]
    return [item.toarray() if scipy.sparse.issparse(item) else item for item in found]


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATORS)
def test_every_estimator_travels_with_the_preset_alone(name):
    cls = ESTIMATORS[name]
    estimator, data = fitted(name, cls)
    got = carried(estimator, "sklearn")
    assert type(got) is cls and vars(got).keys() == vars(estimator).keys()
    # BLAS may round otherwise for a copy than for a view, or for the very array that was fitted.
    for sent, back in zip(outputs(estimator, data), outputs(got, data), strict=True):
        np.testing.assert_allclose(sent, back, atol=1e-9)


HONEST = {
    "unfitted": lambda: [svm.SVC(), ensemble.GradientBoostingRegressor(), cluster.KMeans()],
    "best_first": lambda: tree.DecisionTreeRegressor(max_leaf_nodes=6).fit(X, TARGETS),
    "pruned": lambda: tree.DecisionTreeClassifier(ccp_alpha=0.03).fit(X, np.c_[THREE, LABELS]),
    "boosting": lambda: ensemble.GradientBoostingClassifier(n_estimators=2).fit(X, THREE),
    "from_zero": lambda: ensemble.GradientBoostingClassifier(n_estimators=2, init="zero").fit(
        X, THREE
    ),
    "categories": lambda: ensemble.HistGradientBoostingRegressor(
        max_iter=2, min_samples_leaf=2, categorical_features=[1]
    ).fit(X.round(), X[:, 1].round()),
    "svc": lambda: svm.SVC(probability=True).fit(X, THREE),
    "sparse_svc": lambda: svm.SVC().fit(SPARSE, THREE),
    "svr_without_vectors": lambda: svm.SVR(epsilon=99).fit(X, TARGETS),
    "sparse_svr_without_vectors": lambda: svm.SVR(epsilon=99).fit(SPARSE, TARGETS),
    "kernel_function": lambda: svm.SVC(kernel=metrics.pairwise.rbf_kernel).fit(X, LABELS),
    "brute": lambda: neighbors.KNeighborsClassifier(algorithm="brute").fit(X, THREE),
    "ball": lambda: neighbors.KNeighborsRegressor(
        algorithm="ball_tree", leaf_size=2, metric="mahalanobis", metric_params={"VI": np.eye(4)}
    ).fit(X, TARGETS),
    "density": lambda: neighbors.KernelDensity(leaf_size=3).fit(X, sample_weight=TARGETS),
    "bisecting": lambda: cluster.BisectingKMeans(3).fit(X),
    "mini_batch": lambda: cluster.MiniBatchKMeans(2).fit(X),
    "hdbscan": lambda: cluster.HDBSCAN().fit(X),
    "averaged": lambda: linear_model.SGDRegressor(average=True).fit(X, TARGETS),
    "scorer": lambda: metrics.get_scorer("roc_auc"),
}


@functools.cache
def honest(name):
    return HONEST[name]()


@pytest.mark.parametrize("name", HONEST)
def test_honest_state_passes(name):
    got = carried(honest(name), "sklearn")
    assert_same(outputs(honest(name), X.round()), outputs(got, X.round()))


@pytest.mark.parametrize("name", ["best_first", "svc", "ball"])
def test_checked_state_is_not_rounded(name):
    message = tp.encode(honest(name), registry=with_preset("sklearn"), dtype="float16", quantize=8)
    got = tp.decode(message, registry=with_preset("sklearn"))
    assert_same(outputs(honest(name), X), outputs(got, X))


def test_a_precomputed_kernel_passes():
    model = svm.SVC(kernel="precomputed").fit(X @ X.T, LABELS)
    assert_same(model.predict(X @ X.T), carried(model, "sklearn").predict(X @ X.T))


def with_state(value, key, change):
    """Give compiled code a state that it does not check."""
    state = value.__getstate__()
    state = state if type(state) is dict else list(state)
    state[key] = change(copy.copy(state[key]))
    value.__setstate__(state if type(state) is dict else tuple(state))


def changed(field, at, item):
    def change(nodes):
        nodes[field][at] = item
        return nodes

    return change


def node(field, at, item):
    return lambda model: with_state(model.tree_, "nodes", changed(field, at, item))


def setting(name, make):
    return lambda model: setattr(model, name, make(getattr(model, name)))


FORGED = {
    "child past the end": ("best_first", node("left_child", 0, 1 << 30)),
    "negative child": ("best_first", node("right_child", 0, -7)),
    "loop": ("best_first", node("right_child", 0, 0)),
    "shared child": ("best_first", node("right_child", 0, 1)),
    "feature": ("best_first", node("feature", 0, 4)),
    "negative feature": ("best_first", node("feature", 0, -2)),
    "depth": ("best_first", lambda model: with_state(model.tree_, "max_depth", lambda _: 1)),
    "narrow input": ("best_first", setting("n_features_in_", lambda _: 1)),
    "no width": ("best_first", lambda model: delattr(model, "n_features_in_")),
    "no tree": ("boosting", lambda model: setattr(model.estimators_[1, 0], "tree_", None)),
    "more columns": ("boosting", setting("estimators_", lambda trees: trees.reshape(1, 6))),
    "more columns than zeros": ("from_zero", setting("n_trees_per_iteration_", lambda _: 1)),
    "histogram child": ("categories", lambda m: changed("left", 0, 99)(m._predictors[0][0].nodes)),
    "bitset": ("categories", lambda m: changed("bitset_idx", 0, 9)(m._predictors[0][0].nodes)),
    "histogram feature": (
        "categories",
        lambda model: changed("feature_idx", 0, 4)(model._predictors[0][0].nodes),
    ),
    "counts of vectors": ("svc", setting("_n_support", lambda sizes: sizes * [9, 1, 1])),
    "coefficients": ("svc", setting("_dual_coef_", lambda matrix: matrix[:1])),
    "intercepts": ("svc", setting("_intercept_", lambda vector: vector[:1])),
    "probabilities": ("svc", setting("_probB", lambda vector: vector[:1])),
    "vectors": ("svc", setting("support_vectors_", lambda matrix: matrix[:2])),
    "sparse vectors": ("sparse_svc", setting("_dual_coef_", lambda matrix: matrix[:1])),
    "support": ("kernel_function", setting("support_", lambda rows: rows + 99)),
    "labels": ("brute", setting("_y", lambda labels: labels + 3)),
    "index": ("ball", lambda model: with_state(model._tree, 1, lambda order: order + 1)),
    "leaf": ("ball", lambda model: with_state(model._tree, 2, changed("is_leaf", -1, 0))),
    "range": ("ball", lambda model: with_state(model._tree, 2, changed("idx_end", -1, 999))),
    "weights": ("density", lambda model: with_state(model.tree_, 12, lambda w: w[:3].copy())),
    "centers": ("mini_batch", setting("cluster_centers_", lambda matrix: matrix[:, :1])),
    "nested center": ("bisecting", lambda m: setattr(m._bisecting_tree.left, "center", np.ones(1))),
    "linkage": ("hdbscan", setting("_single_linkage_tree_", changed("left_node", 0, 999))),
    "average": ("averaged", setting("_standard_coef", lambda vector: vector[:1])),
    "response": ("scorer", setting("_response_method", lambda _: "set_params")),
}


@pytest.mark.parametrize("name", FORGED)
def test_forged_state_is_refused(name):
    kind, forge = FORGED[name]
    model = copy.deepcopy(honest(kind))
    forge(model)
    assert_refused(model, "sklearn")


def test_the_checks_do_not_depend_on_the_preset(registry):
    model = copy.deepcopy(honest("best_first"))
    node("feature", 0, 4)(model)
    registry.register([type(model), type(model.tree_)])
    with pytest.raises(tp.EncodeError, match="out of range"):
        tp.encode(model, registry=registry)
