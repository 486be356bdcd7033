"""The nodes of graphs, registered classes, shards and tiles, through every kind of read."""

import contextlib
import json

import numpy as np
import torch

import tensorpost as tp
from tests.fuzz.trees import resealed, unsealed
from tests.registry import test_graphs
from tests.support import format_3_samples, newer_samples
from tests.support.newer_samples import CALLS, MESSAGES, Net, Plain, activation, matrix
from tests.wire import test_runs

REGISTRY = newer_samples.REGISTRY.copy()
REGISTRY.register([*test_graphs.CLASSES, *test_runs.CLASSES])
OPTIONS = {"registry": REGISTRY, "limits": tp.Limits(max_bytes=64 << 20)}


def _target():
    return Plain(w=np.zeros(3, "i8"), net=Net(), rows=[torch.zeros(2)])


class Graphs:
    """It is also a finding if the registered function is called."""

    reshapes = True

    def seeds(self):
        kinds = "sharing", "cycles", "instances", "constructed", "standard"
        values = [test_graphs.graph(seed) for seed in range(12)]
        values += [test_runs.long_value(seed) for seed in range(30)]
        values += [format_3_samples.views(), format_3_samples.attributes()]
        values += [newer_samples.sharing(), newer_samples.Record(activation)]
        values += [[item, activation] for kind in kinds[1:] for item in MESSAGES[kind][0]()]
        messages = [tp.encode(value, registry=REGISTRY) for value in values]
        messages = [message for message in messages if len(message) < 8000]
        seeds = [seed for n, data in enumerate(messages) for seed in unsealed(data, {0, n % 4})]
        sent = _target()
        sent.w[0], sent.me, sent.again = 1, sent, sent.rows
        for base in (None, _target()):
            seeds += unsealed(tp.encode(sent, base=base, registry=REGISTRY), range(7))
        return seeds

    def check(self, mode, data):
        mode, message = resealed(mode, data)
        CALLS.clear()
        with contextlib.suppress(tp.DecodeError):
            match mode % 7:
                case 0:
                    value = tp.decode(message, **OPTIONS)
                    with contextlib.suppress(tp.EncodeError):
                        tp.encode(value, registry=REGISTRY)
                case 1:
                    tp.fetch(tp.decode(message, lazy=True, **OPTIONS))
                case 2:
                    json.dumps(tp.inspect(message))
                case 3:
                    tp.decode(message, arrays="numpy", rename=str.lower, **OPTIONS)
                case 4:
                    tp.decode(message, into=_target(), base=_target(), strict=False, **OPTIONS)
                case 5:
                    tp.decode(message, base=_target(), **OPTIONS)
                case 6:
                    tp.decode(message, select="net", base=_target(), **OPTIONS)
        assert not CALLS


class Presets:
    """Fitted models and modules, with every preset registered. Their restore code runs."""

    reshapes = True

    def __init__(self):
        self.options = {**OPTIONS, "registry": tp.Registry()}
        for name in ("sklearn", "scipy", "torch"):
            self.options["registry"].register(tp.preset(name))

    def seeds(self):
        from scipy import interpolate, spatial, stats
        from sklearn import (
            cluster,
            ensemble,
            linear_model,
            neighbors,
            pipeline,
            preprocessing,
            svm,
            tree,
        )

        points, labels = np.random.default_rng(0).random((8, 2)), np.arange(8) % 2
        models = [
            tree.DecisionTreeClassifier(),
            ensemble.GradientBoostingClassifier(n_estimators=1),
            ensemble.HistGradientBoostingClassifier(max_iter=1),
            neighbors.KNeighborsClassifier(1, algorithm="kd_tree"),
            neighbors.KernelDensity(algorithm="ball_tree"),
            cluster.BisectingKMeans(2),
            svm.SVC(),
            pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.SGDClassifier()),
        ]
        values = [model.fit(points, labels) for model in models]
        values += [spatial.cKDTree(points), stats.norm(1, 2)]
        values += [
            stats.gaussian_kde(points.T),
            stats.multivariate_normal([0, 1]),
            stats.poisson(2),
        ]
        values += [spatial.transform.Rotation.identity(), spatial.ConvexHull(points)]
        for make in interpolate.CubicSpline, interpolate.make_interp_spline:
            values.append(make(np.arange(8), points))
        for make in interpolate.RBFInterpolator, interpolate.LinearNDInterpolator:
            values.append(make(points, labels))
        values += [interpolate.RegularGridInterpolator([np.arange(8)], points)]
        values += [torch.distributions.Normal(0, 1), torch.nn.TransformerEncoderLayer(1, 1, 1)]
        network = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
        values += [network, torch.nn.LSTM(1, 1), torch.optim.Adam(network.parameters())]
        messages = [tp.encode(value, registry=self.options["registry"]) for value in values]
        return [seed for message in messages for seed in unsealed(message, range(2))]

    def check(self, mode, data):
        mode, message = resealed(mode, data)
        with contextlib.suppress(tp.DecodeError):
            tp.fetch(tp.decode(message, lazy=bool(mode % 2), **self.options))


class Shards:
    """The input is one rank's message. The other rank has the first row."""

    reshapes = True

    def __init__(self):
        self.other = tp.encode(MESSAGES["shard-0"][0]())

    def seeds(self):
        values = [MESSAGES[name][0]() for name in ("shard-1", "tiles")]
        ways = {}, {"split": 2}, {"split": 3, "dtype": "float16"}, {"split": 2, "quantize": 8}
        messages = [tp.encode(value, **way) for value in values for way in ways]
        messages.append(tp.encode(values[0], split=2, base={"w": matrix() + 1}))
        return [seed for message in messages for seed in unsealed(message, range(6))]

    def check(self, mode, data):
        mode, message = resealed(mode, data)
        options = {**OPTIONS, "base": {"w": matrix() + 1}}
        box = {"w": tp.Shard(np.zeros((3, 2), "f4"), (4, 6), (0, 2))}
        with contextlib.suppress(tp.DecodeError):
            match mode % 6:
                case 0:
                    tp.decode(message, **options)
                case 1:
                    tp.fetch(tp.decode(message, lazy=True, **options))
                case 2:
                    json.dumps(tp.inspect(message))
                case 3:
                    tp.decode(message, into=box, cast=True, **options)
                case 4:
                    tp.decode_shards([self.other, message], **options)
                case 5:
                    tp.decode_shards([message, self.other], into=box, cast=True, **options)
