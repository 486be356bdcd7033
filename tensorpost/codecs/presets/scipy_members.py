"""The preset "scipy": distributions, interpolators, spatial indexes and results."""

from __future__ import annotations

import numpy as np
from scipy import interpolate, special, stats

from tensorpost.codecs.presets.finding import classes_in, methods_of
from tensorpost.registry.functions import is_function

_RESULTS = r"\w+Result|ConfidenceInterval"
_CLASSES = {
    "scipy.stats._distn_infrastructure": r"rv_\w*(frozen|sample|discrete|continuous)",
    "scipy.stats._continuous_distns": r"\w+_gen|rv_histogram",
    "scipy.stats._discrete_distns": r"\w+_(gen|frozen)",
    "scipy.stats._levy_stable": r"\w+_(gen|frozen)",
    "scipy.stats._multivariate": r"\w+_(gen|frozen)|_PSD",
    "scipy.stats._covariance": r"Cov\w+",
    "scipy.stats._kde": "gaussian_kde",
    "scipy.stats._stats_py": _RESULTS,
    "scipy.stats._stats_mstats_common": _RESULTS,
    "scipy.stats._morestats": _RESULTS,
    "scipy.stats._mannwhitneyu": _RESULTS,
    "scipy.stats._resampling": _RESULTS,
    "scipy.stats._binomtest": _RESULTS,
    "scipy.stats._common": _RESULTS,
    "scipy.stats.contingency": _RESULTS,
    "scipy.interpolate": (
        r"interp1d|PPoly|BPoly|BSpline|Cubic(Hermite)?Spline|\w*UnivariateSpline"
        r"|(Pchip|Akima1D|RBF|RegularGrid|Barycentric|Krogh|NearestND|LinearND)Interpolator"
    ),
    "scipy.interpolate._interpolate": "_[PB]Poly",
    "scipy.spatial": "c?KDTree|Delaunay|ConvexHull|Voronoi",
    "scipy.spatial.transform": "Rotation|Slerp",
    "scipy.optimize": "OptimizeResult|LbfgsInvHessProduct|Bounds|LinearConstraint|RootResults",
    "scipy.cluster.hierarchy": "ClusterNode",
}


def spline_members() -> list[object]:
    """List what a B-spline needs. In scipy 1.17 it keeps a function that makes its arrays."""
    sample = interpolate.BSpline(np.arange(4.0), np.ones(2), 1)
    inner = classes_in({"scipy.interpolate._bsplines": "_BSpline"})  # from scipy 1.18 on
    return [interpolate.BSpline, *inner, *filter(is_function, vars(sample).values())]


def members() -> list[object]:
    """List the members of the preset."""
    families = (stats.rv_continuous, stats.rv_discrete)
    on_grid = interpolate.RegularGridInterpolator([np.arange(2.0)], np.ones(2))
    return [
        *classes_in(_CLASSES),
        *(type(item) for item in vars(stats).values() if isinstance(item, families)),
        *spline_members(),
        *filter(is_function, vars(on_grid).values()),
        *methods_of(interpolate.interp1d, r"_call_\w+"),
        *methods_of(stats._distn_infrastructure.rv_sample, "_entropy"),
        *methods_of(stats.gaussian_kde, r"\w+_factor"),
        special.expit,
        special.logit,
    ]
