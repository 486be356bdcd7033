"""A library's `__setstate__` checks little, so a state of any other form must never reach it."""

import contextlib
import copyreg
import io
import pickle

import numpy as np
import pytest
import torch
from scipy import interpolate, spatial
from sklearn import isotonic, metrics, neighbors, tree

import tensorpost as tp
from tests.presets.forging import assert_refused, with_preset

POINTS = np.random.default_rng(0).random((9, 2))
ODD = [
    None,
    -1,
    2**40,
    "text",
    (),
    np.zeros(0),
    np.zeros((0, 0)),
    np.zeros((9, 0)),
    POINTS * np.nan,
]
VALUES = {
    "KDTree": lambda: neighbors.KDTree(POINTS, 2),
    "BallTree": lambda: neighbors.BallTree(POINTS, 2, "seuclidean", V=np.ones(2)),
    "Mahalanobis": lambda: metrics.DistanceMetric.get_metric("mahalanobis", V=np.eye(2)),
    "Tree": lambda: tree.DecisionTreeRegressor().fit(POINTS, POINTS).tree_,
    "cKDTree": lambda: spatial.cKDTree(POINTS, 2),
}


class Forged:
    """It pickles as `value` does, but with another state."""

    def __init__(self, value, state):
        self.value, self.state = value, state

    @property
    def __class__(self):  # pickle compares it with the class that it is to make
        return type(self.value)

    def __reduce_ex__(self, protocol):
        return *self.value.__reduce_ex__(protocol)[:2], self.state


def other_forms(state):
    items = list(state.items() if type(state) is dict else enumerate(state))
    changed = [items[:n] for n in range(len(items))]
    for n, (key, _) in enumerate(items):
        changed += [[*items[:n], (key, odd), *items[n + 1 :]] for odd in ODD]
    return [dict(one) if type(state) is dict else tuple(dict(one).values()) for one in changed]


@pytest.mark.parametrize("name", VALUES)
def test_a_short_or_odd_state_never_ends_the_process(name):
    state = (honest := VALUES[name]()).__getstate__()
    registry = with_preset("scipy" if name == "cKDTree" else "sklearn")

    def load(state):
        forged = pickle.dumps(Forged(honest, state))
        return tp.load(io.BytesIO(forged), registry=registry)

    assert type(load(state)) is type(honest)
    with pytest.raises(tp.DecodeError, match="state is not valid"):
        load(other_forms(state)[1])
    for other in other_forms(state):
        with contextlib.suppress(tp.DecodeError):
            value = load(other)
            with contextlib.suppress(ValueError):
                getattr(value, "query", len)(POINTS)


def endless():
    """numpy would fill all memory to find the shape of this list."""
    rows = []
    rows += [rows, rows]
    return rows


@pytest.mark.parametrize(
    ("preset", "make", "changes"),
    [
        ("scipy", spatial.transform.Rotation.identity, {"_quat": endless()}),
        ("scipy", lambda: interpolate.RBFInterpolator(POINTS, POINTS), {"d": endless()}),
        ("scipy", lambda: spatial.ConvexHull(POINTS), {"_qhull": io.BytesIO()}),
        ("scipy", lambda: spatial.Delaunay(POINTS), {"_qhull": io.BytesIO()}),
        ("sklearn", isotonic.IsotonicRegression, {"X_thresholds_": endless()}),
        ("torch", lambda: torch.nn.GRU(1, 1), {"_all_weights": [[0]], "num_layers": 2**40}),
    ],
)
def test_what_restore_code_would_convert_count_or_close_is_checked_first(preset, make, changes):
    value = make()
    if not hasattr(value, "__dict__"):
        pytest.skip("in this version the class is compiled, so no sender can hold such a state")
    vars(value).update(changes)
    assert_refused(value, preset)


def test_a_trees_arguments_are_checked_on_both_sides():
    honest = VALUES["Tree"]()
    cls, (features, classes, outputs, *others), state = honest.__reduce__()
    forms = [(features, classes * 0, outputs, *others)]
    forms += [(features + 1, classes, outputs, *others)] if others else []
    for arguments in forms:
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(copyreg.dispatch_table, cls, lambda _, a=arguments: (cls, a, state))
            assert_refused(honest, "sklearn")
