"""scipy's objects travel with the preset alone, and no text in them is evaluated."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import interpolate, optimize, spatial, special, stats
from scipy.stats._distr_params import distcont, distdiscrete

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.presets.forging import assert_refused, carried, with_preset
from tests.registry.test_classes import carry
from tests.registry.test_constructors import from_record

pytestmark = pytest.mark.filterwarnings("ignore")
POINTS = np.random.default_rng(0).random((20, 2))
STEPS, HEIGHTS, AT = np.arange(20.0), POINTS[:, 0], [[0.5, 0.5]]
RGI = interpolate.RegularGridInterpolator
PARAMETERS = {name: shapes for name, shapes in [*distcont, *distdiscrete] if type(name) is str}


@pytest.mark.slow
def test_every_distribution_travels():
    for name, shapes in PARAMETERS.items():
        sent = getattr(stats, name)(*shapes)
        got = carried(sent, "scipy")
        assert type(got.dist) is type(sent.dist)
        assert repr(sent.support()) == repr(got.support()), name
        density = "pdf" if hasattr(sent.dist, "pdf") else "pmf"
        assert_same(getattr(sent, density)(1), getattr(got, density)(1))


def test_a_distribution_is_its_name_its_arguments_and_its_own_generator():
    sent = stats.gamma(2, scale=3)
    assert len(tp.encode(sent, registry=with_preset("scipy"))) < 1500
    assert carried(sent, "scipy").random_state is sent.random_state
    sent.random_state = 7
    assert carried(sent, "scipy").rvs() == sent.rvs()


class Ramp(stats.rv_continuous):
    def _pdf(self, x, slope):
        return slope * x


def test_a_users_distribution_and_a_pickled_one_take_the_same_way():
    assert carry(Ramp(a=0, b=1)).pdf(0.5, 2) == 1
    sent = stats.norm(1, 2).dist
    sent._parse_arg_template += "\nraise SystemExit"
    assert from_record(sent, with_preset("scipy")).cdf(1, 1, 2) == 0.5
    sent.shapes = "a=print()"
    with pytest.raises(tp.DecodeError, match="not a list of names"):
        from_record(sent, with_preset("scipy"))


def used(mesh):
    return (mesh.transform, mesh.vertex_to_simplex, mesh.vertex_neighbor_vertices, mesh)[-1]


# Each makes a value, and uses it.
HONEST = {
    "histogram": (lambda: stats.rv_histogram(np.histogram(HEIGHTS)), lambda d: d.cdf(0.5)),
    "sample": (lambda: stats.rv_discrete(values=([1, 2], [0.3, 0.7])), lambda d: d.entropy()),
    "dirichlet": (lambda: stats.dirichlet([1, 2]), lambda d: d.mean()),
    "kde": (lambda: stats.gaussian_kde(HEIGHTS), lambda d: d(0.5)),
    "kde_rule": (lambda: stats.gaussian_kde(HEIGHTS, "silverman"), lambda d: d.covariance_factor()),
    "kde_width": (lambda: stats.gaussian_kde(HEIGHTS, 0.2), lambda d: d.covariance_factor()),
    "test": (lambda: stats.linregress(STEPS, HEIGHTS), lambda r: (r.slope, r.intercept_stderr)),
    "cubic": (lambda: interpolate.CubicSpline(STEPS, POINTS), lambda f: f(1.5)),
    "bernstein": (lambda: interpolate.BPoly(POINTS.T[:, 1:], STEPS), lambda f: f(1.5)),
    "b_spline": (lambda: interpolate.make_interp_spline(STEPS, HEIGHTS), lambda f: f(1.5)),
    "fitpack": (lambda: interpolate.UnivariateSpline(STEPS, HEIGHTS), lambda f: f(1.5)),
    "interp1d": (lambda: interpolate.interp1d(STEPS, HEIGHTS, "cubic"), lambda f: f(1.5)),
    "grid": (lambda: RGI((STEPS, [0, 1]), POINTS), lambda f: f(AT)),
    "radial": (lambda: interpolate.RBFInterpolator(POINTS, HEIGHTS), lambda f: f(AT)),
    "local": (lambda: interpolate.RBFInterpolator(POINTS, HEIGHTS, neighbors=5), lambda f: f(AT)),
    "linear": (lambda: interpolate.LinearNDInterpolator(POINTS, HEIGHTS), lambda f: f(AT)),
    "index": (lambda: spatial.KDTree(POINTS, 2, boxsize=1), lambda tree: tree.query(AT, 3)),
    "mesh": (lambda: used(spatial.Delaunay(POINTS)), lambda mesh: mesh.find_simplex(AT)),
    "hull": (lambda: spatial.ConvexHull(POINTS), lambda hull: hull.vertices),
    "rotation": (lambda: spatial.transform.Rotation.random(2, 0), lambda r: r.as_matrix()),
    "result": (lambda: optimize.minimize(optimize.rosen, [1, 2]), lambda r: r.x),
}


@pytest.mark.parametrize("name", HONEST)
def test_honest_state_passes(name):
    make, use = HONEST[name]
    sent = make()
    assert_same(use(sent), use(carried(sent, "scipy")))


@pytest.mark.parametrize(
    ("name", "attribute", "change"),
    [
        ("kde", "_weights", lambda weights: weights[:1]),
        ("cubic", "x", lambda breaks: breaks[:1]),
        ("bernstein", "x", lambda breaks: breaks[:1]),
        ("b_spline", "k", lambda _: 99),
        ("fitpack", "_eval_args", lambda parts: (*parts[:2], 30)),
        ("grid", "_values" if hasattr(RGI, "values") else "values", lambda values: values[:1]),
        ("radial", "_coeffs", lambda matrix: matrix[:1]),
        ("linear", "values", lambda values: values[:1]),
        ("mesh", "neighbors", lambda indices: indices + 99),
        ("mesh", "simplices", lambda indices: indices - 1),
        ("mesh", "nsimplex", lambda total: total + 1),
    ],
)
def test_forged_state_is_refused(name, attribute, change):
    value = copy.deepcopy(HONEST[name][0]())
    holder = getattr(value, "_delegate_to", value)
    setattr(holder, attribute, change(getattr(holder, attribute)))
    assert_refused(value, "scipy")


@pytest.mark.parametrize("name", ["cubic", "bernstein", "b_spline"])
def test_a_facade_holds_only_its_own_kind_of_function(name):
    value = HONEST[name][0]()
    if not hasattr(value, "_delegate_to"):
        pytest.skip("this scipy's interpolators hold their arrays themselves")
    value._delegate_to = SimpleNamespace(t=STEPS, x=STEPS, c=STEPS[:1], k=99)
    assert_refused(value, "scipy")


def test_a_spatial_index_is_built_again_from_its_points():
    sent = spatial.cKDTree(POINTS, 2)
    expected = sent.query(AT, 3)
    sent.indices.flags.writeable = True
    sent.indices[:] = 1 << 40
    assert_same(expected, carried(sent, "scipy").query(AT, 3))
    assert_same(expected, from_record(sent, with_preset("scipy")).query(AT, 3))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: interpolate.CubicSpline(x, x),
        lambda x: interpolate.make_interp_spline(x, x),
        lambda x: interpolate.RegularGridInterpolator([x], x),
    ],
)
def test_a_check_calls_nothing_that_the_message_put_in_an_interpolator(make):
    function = make(np.arange(5.0))
    if not hasattr(function, "_asarray"):
        pytest.skip("this scipy's interpolators hold no function")
    for planted in function, special.expit:
        function._asarray = planted
        assert_refused(function, "scipy")


class Stages:
    """It stands where a check expects a list."""

    def __iter__(self):
        return iter(eval("[]"))


def test_a_registered_class_is_guarded_while_a_check_reads_it():
    function = interpolate.RegularGridInterpolator([np.arange(5.0)], np.arange(5.0))
    setattr(function, "_grid" if "_grid" in vars(function) else "grid", Stages())
    sender, receiver = with_preset("scipy", trusted=True).copy(), with_preset("scipy").copy()
    for registry in sender, receiver:
        registry.register(Stages)
    with pytest.raises(tp.DecodeError, match="tried to evaluate text"):
        tp.decode(tp.encode(function, registry=sender), registry=receiver)
