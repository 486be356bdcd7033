"""Safeguards for scipy: its distributions evaluate text, and its compiled code trusts shapes."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np

from tensorpost.codecs.presets.checking import array, count, dense, indices, is_a, need
from tensorpost.registry.attributes import Attributes, Items
from tensorpost.registry.safeguards import Safeguard
from tensorpost.wire.budget import charge, spend

# A distribution makes these again from its class and the names of its shape parameters.
_DERIVED = ("_parse_arg_template", "__doc__", "vecentropy")
_PARSERS = ("_parse_args", "_parse_args_stats", "_parse_args_rvs")
_SHAPE_NAMES = re.compile(r"[A-Za-z0-9_, ]{0,256}")
_COST_OF_DISTRIBUTION = 1 << 17  # scipy compiles three small functions for each
_MOST_AXES = 30  # qhull's buffers on the stack have room for 32


def _distribution_state(_: object, state: Items) -> Items:
    """Send the name and the arguments. The process's global generator is no part of the value."""
    sent = {name: item for name, item in state.items() if name not in _DERIVED}
    if sent.get("_random_state") is np.random.mtrand._rand:
        sent["_random_state"] = None
    return sent


def _restore_distribution(distribution: Any, state: object) -> None:
    """scipy's `__setstate__` would pass a text in the state to `exec`. Write that text here."""
    need(type(state) is dict, "it has no attributes")
    spend(_COST_OF_DISTRIBUTION)
    cls, stats = type(distribution), sys.modules["scipy.stats"]
    Attributes(cls).write(distribution, _distribution_state(None, state))  # type: ignore[arg-type]
    stored = vars(distribution)
    shapes, name = stored.get("shapes"), stored.get("name")
    is_named = shapes is None or (type(shapes) is str and _SHAPE_NAMES.fullmatch(shapes))
    need(is_named, "its shapes are not a list of names")
    if stored.get("_random_state") is None:
        stored["_random_state"] = np.random.mtrand._rand
    original = vars(stats).get(name) if type(name) is str else None
    if type(original) is cls and "__doc__" in vars(original):
        stored["__doc__"] = original.__doc__
    if isinstance(distribution, stats.rv_discrete):
        methods, places = [distribution._pmf, distribution._cdf], ("loc=0", "loc, 1")
    else:
        methods, places = [distribution._pdf, distribution._cdf], ("loc=0, scale=1", "loc, scale")
    stats.rv_continuous._construct_argparser(distribution, methods, *places)
    cls._attach_methods(distribution)
    # scipy replaces the generated parsers of `poisson_binom` with functions of its own.
    for parser in _PARSERS if type(original) is cls else ():
        if getattr(original, parser).__func__.__module__ == cls.__module__:
            stored[parser] = getattr(original, parser)
    if is_a(distribution, "scipy", "rv_sample"):
        stored["vecentropy"] = distribution._entropy


def _density_state(density: Any, state: Items) -> Items:
    """A chosen bandwidth is a callable that hides a method, so send what it stands for."""
    rule: Any = state.get("covariance_factor")
    if type(rule) is MethodType and rule.__self__ is density:
        return {**state, "covariance_factor": rule.__name__}
    if callable(rule) and "dataset" in vars(density) and state.get("_bw_method") == "use constant":
        return {**state, "covariance_factor": float(density.covariance_factor())}
    return state


def _restore_density(density: Any, state: object) -> None:
    need(type(state) is dict, "it has no attributes")
    # scipy's own pickle has the bound method.
    Attributes(type(density)).write(density, _density_state(density, state))  # type: ignore[arg-type]
    rule = vars(density).get("covariance_factor")
    if type(rule) is float:
        density.covariance_factor = lambda: rule
    elif rule is not None:
        need(type(rule) is str and rule in ("scotts_factor", "silverman_factor"), "its rule is odd")
        density.covariance_factor = getattr(density, rule)


def _density(density: Any) -> None:
    axes, rows = array("dataset", density.dataset, None, None).shape
    need((count("d", density.d), count("n", density.n)) == (axes, rows), "d or n is wrong")
    array("weights", density.weights, rows)


def _index_state(_: object, state: tuple[object, ...]) -> tuple[object, ...]:
    """The buffer of nodes holds the sender's addresses, and the receiver builds its own."""
    return None, *state[1:]


def _rebuild_index(index: Any, state: Any) -> None:
    _, data, _, _, leaf_size, _, _, _, box, _ = state
    charge(*[array("data", data, None, None)] * 16)  # sorting reads it many times
    box = None if box is None else array("boxsize", box, data.shape[1])
    leaf_size = count("leafsize", leaf_size, 1)
    sys.modules["scipy.spatial"].cKDTree.__init__(index, data, leaf_size, boxsize=box)


def _finished_hull(_: object, state: Any) -> None:
    """Its `__del__` calls a method of `_qhull`, long after the decode."""
    need(type(state) is dict and state.get("_qhull") is None, "it is still taking points")


def _triangulation(mesh: Any) -> None:
    rows, axes = array("points", mesh.points, None, None).shape
    total = len(indices("simplices", mesh.simplices, (None, axes + 1), 0, rows))
    sizes = [count(name, getattr(mesh, name)) for name in ("npoints", "ndim", "nsimplex")]
    need(sizes == [rows, axes, total] and 0 < axes <= _MOST_AXES, "its sizes are wrong")
    indices("neighbors", mesh.neighbors, (total, axes + 1), -1, total)
    array("equations", mesh.equations, total, axes + 2)
    array("min_bound", mesh.min_bound, axes)
    array("max_bound", mesh.max_bound, axes)
    near = array("coplanar", mesh.coplanar, None, 3)
    # qhull may add one point at infinity, which lies in no simplex.
    indices("coplanar", near[:, 0], (None,), 0, rows + 1)
    indices("coplanar", near[:, 2], (None,), 0, rows + 1)
    if mesh._transform is not None:
        array("transform", mesh._transform, total, axes + 1, axes)
    if mesh._vertex_to_simplex is not None:
        indices("vertex_to_simplex", mesh._vertex_to_simplex, (rows,), -1, rows + total)
    if mesh._vertex_neighbor_vertices is not None:
        starts, neighbours = mesh._vertex_neighbor_vertices
        indices("vertex_neighbor_vertices", neighbours, (None,), 0, rows)
        indices("vertex_neighbor_vertices", starts, (rows + 1,), 0, len(neighbours) + 1)


def _on_triangulation(function: Any) -> None:
    need(is_a(function.tri, "scipy", "Delaunay"), "tri is not a triangulation")
    rows, axes = function.tri.points.shape
    array("points", function.points, rows, axes)
    array("values", function.values, rows, None)


def _converter(function: Any) -> None:
    """An interpolator's properties call its `_asarray`, so look at that before reading them."""
    convert = getattr(function, "_asarray", np.asarray)
    is_function = type(convert) in (FunctionType, BuiltinFunctionType)
    need(is_function and convert.__name__ == "asarray", "_asarray is another function")


def _is_facade(function: object) -> bool:
    """From scipy 1.18 on, a spline or a polynomial passes its calls to one of a private class."""
    return isinstance(getattr(type(function), "extrapolate", None), property)


def _facade_state(inner_class: str, function: object, state: Any) -> None:
    """The state is the inner object, which has its own checks, and an array for its namespace."""
    if _is_facade(function):
        is_dict = type(state) is dict
        need(not is_dict or "_xp_internal" not in state, "it has a namespace of its own")
        inner, sample = (state["_delegate_to"], state["_xp"]) if is_dict else state
        need(is_a(inner, "scipy", inner_class), "it holds no function of its kind")
        array("its sample", sample, 0)


def _with_inner(inner_class: str, check: Callable[[Any], None]) -> Safeguard:
    """Return the safeguard of a class that is a facade in some versions of scipy."""
    return Safeguard(
        check_state=partial(_facade_state, inner_class),
        check_value=lambda function: None if _is_facade(function) else check(function),
    )


def _piecewise(function: Any) -> None:
    _converter(function)
    breaks, coefficients = array("x", function.x, None), function.c
    array("c", coefficients, None, len(breaks) - 1, *coefficients.shape[2:])
    need(len(breaks) > 1 and len(coefficients), "it has no pieces")


def _knots(knots: object, coefficients: Any, degree: int) -> None:
    pieces = len(array("t", knots, None)) - degree - 1
    rows = len(array("c", coefficients, *coefficients.shape))
    need(degree < pieces <= rows, "its knots, coefficients and degree do not agree")


def _b_spline(spline: Any) -> None:
    _converter(spline)
    _knots(spline.t, spline.c, count("k", spline.k))


def _fitpack_spline(spline: Any) -> None:
    knots, coefficients, degree = spline._eval_args
    need(count("k", degree) <= 5, "its degree is above 5")
    _knots(knots, coefficients, degree)


def _on_grid(function: Any) -> None:
    _converter(function)
    sizes = [len(array("grid", axis, None)) for axis in function.grid]
    need(all(sizes), "its grid is empty")
    array("values", function.values, *sizes, *function.values.shape[len(sizes) :])


def _radial_state(_: object, state: Any) -> None:
    if type(state) is not dict:  # a recent `__setstate__` converts these
        points, values, _, _, _, smoothing, *_ = state[0]
        dense("y, d or smoothing", points, values, smoothing)


def _radial(function: Any) -> None:
    rows, axes = array("y", function.y, None, None).shape
    outputs = array("d", function.d, rows, None).shape[1]
    terms = len(array("powers", function.powers, None, axes))
    array("smoothing", function.smoothing, rows)
    if function.neighbors is None:
        array("_coeffs", function._coeffs, rows + terms, outputs)
        array("_shift", function._shift, axes)
        array("_scale", function._scale, axes)


def _rotation_state(_: object, state: Any) -> None:
    need(type(state) is tuple, "it has no state")
    dense("its quaternions", state[0])


def _rotation(rotation: Any) -> None:
    quaternions = getattr(rotation, "_quat", None)
    quaternions = rotation.__getstate__()[0] if quaternions is None else quaternions
    need(quaternions.ndim and quaternions.shape[-1] == 4, "its quaternions have the wrong shape")
    need(not rotation.single or quaternions.shape in ((4,), (1, 4)), "it is not a single one")


SAFEGUARDS = {
    "rv_generic": Safeguard(get_state=_distribution_state, set_state=_restore_distribution),
    "gaussian_kde": Safeguard(
        check_value=_density, get_state=_density_state, set_state=_restore_density
    ),
    "cKDTree": Safeguard(get_state=_index_state, set_state=_rebuild_index),
    "_QhullUser": Safeguard(check_state=_finished_hull),
    "Delaunay": Safeguard(check_state=_finished_hull, check_value=_triangulation),
    "LinearNDInterpolator": Safeguard(check_value=_on_triangulation),
    "_PPolyBase": Safeguard(check_value=_piecewise),
    "PPoly": _with_inner("_PPoly", _piecewise),
    "BPoly": _with_inner("_BPoly", _piecewise),
    "_BSpline": Safeguard(check_value=_b_spline),
    "BSpline": _with_inner("_BSpline", _b_spline),
    "UnivariateSpline": Safeguard(check_value=_fitpack_spline),
    "RegularGridInterpolator": Safeguard(check_value=_on_grid),
    "RBFInterpolator": Safeguard(check_state=_radial_state, check_value=_radial),
    "Rotation": Safeguard(check_state=_rotation_state, check_value=_rotation),
}
