"""An outside corpus of values, where a folder `shared/corpus` lies beside the checkout."""

import importlib.util
import os
import sys

import pytest
from safetensors import safe_open

import tensorpost as tp
from tests.registry.following import carried_by_advice
from tests.support.fobs_setup import register_nvflare_decomposers
from tests.support.processes import ROOT

CORPUS = ROOT.parent / "shared" / "corpus"
if not CORPUS.is_dir():
    pytest.skip("there is no corpus beside the checkout", allow_module_level=True)

pytestmark = pytest.mark.filterwarnings("ignore")


def module(name):
    spec = importlib.util.spec_from_file_location(f"corpus_{name}", CORPUS / f"{name}.py")
    loaded = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile((CORPUS / f"{name}.py").read_text("utf-8"), spec.origin, "exec"), vars(loaded))
    return loaded


sys.modules["same"] = module("same")  # the name under which `everyday` imports it
cases, everyday, difference = module("cases"), module("everyday"), sys.modules["same"].difference
libraries = module("libraries")
OPTIONS = {"registry": tp.Registry()}
for cls in cases.USER_TYPES:
    OPTIONS["registry"].register(cls)


@pytest.fixture(scope="module")
def server():
    with tp.serve() as running:
        yield running


@pytest.mark.parametrize("name", cases.CASES)
def test_every_case_every_way(name, server, tmp_path):
    from tensorpost.integrations.nvflare import Parcel, ParcelDecomposer

    try:
        value, path = cases.CASES[name](), tmp_path / "case.safetensors"
    except AttributeError as error:
        if os.environ.get("TENSORPOST_REQUIRE_ALL"):
            raise
        pytest.skip(f"this numpy or torch is too old for the value: {error}")
    referenced = tp.encode(value, provider=server, inline_limit=0, **OPTIONS)
    tp.save(value, path, **OPTIONS)
    safe_open(path, "pt")
    fobs = register_nvflare_decomposers(
        ParcelDecomposer(encode_options=OPTIONS, decode_options=OPTIONS)
    )
    ways = {
        "attached": tp.decode(tp.encode(value, **OPTIONS), **OPTIONS),
        "by reference": tp.decode(referenced, source=server.url, **OPTIONS),
        "lazy": tp.fetch(tp.decode(referenced, source=server, lazy=True, **OPTIONS)),
        "delta": tp.decode(
            tp.encode(value, base=value, compress=True, **OPTIONS), base=value, **OPTIONS
        ),
        "file": tp.load(path, **OPTIONS),
        "FOBS": fobs.loads(fobs.dumps(Parcel(value))).value,
    }
    assert {way: difference(value, got) for way, got in ways.items()} == dict.fromkeys(ways)


@pytest.mark.parametrize("name", everyday.CASES)
def test_everyday_values_need_no_pickle(name, server, tmp_path):
    case, registry, path = everyday.CASES[name], tp.Registry(), tmp_path / "case.safetensors"
    try:
        case.build()
        for target in case.register():
            registry.register(target)
    except ImportError as error:
        if os.environ.get("TENSORPOST_REQUIRE_ALL"):
            raise
        pytest.skip(f"the value needs a library of the dependency group `ci`: {error}")

    def attached(value):
        return tp.decode(tp.encode(value, registry=registry), registry=registry)

    def by_reference(value):
        message = tp.encode(value, provider=server, inline_limit=0, registry=registry)
        return tp.decode(message, source=server.url, registry=registry)

    def saved(value):
        tp.save(value, path, registry=registry)
        return tp.load(path, registry=registry)

    assert [everyday.check(case, trip) for trip in (attached, by_reference, saved)] == [None] * 3


@pytest.mark.slow
@pytest.mark.parametrize("name", libraries.CASES)
def test_libraries_objects_need_only_the_lines_that_the_errors_give(name):
    build, check = libraries.CASES[name]
    try:
        value = build()
    except ImportError as error:
        pytest.skip(f"the value needs another library: {error}")
    trusted = ["statsmodels.base.data.PandasData"] if name == "statsmodels.formula" else []
    got, line = carried_by_advice(value, trusted)
    assert check(value, got)
    if name.partition(".")[0] in ("sklearn", "scipy", "torch") and "hf_" not in name:
        assert "[" not in line  # the presets alone cover it


@pytest.mark.parametrize("name", cases.REFUSED)
def test_refusals_have_a_path(name):
    with pytest.raises(tp.EncodeError, match=r'obj\["here"\]'):
        tp.encode({"here": cases.REFUSED[name]()}, **OPTIONS)


def test_what_fobs_itself_carries_is_read_from_its_bytes():
    from tensorpost.integrations.fobs import read_fobs

    fobs, carried = register_nvflare_decomposers(), {}
    for name, build in cases.CASES.items():
        try:
            data = fobs.dumps(value := build())
            if difference(value, fobs.loads(data)) is not None:
                continue
        except Exception:
            continue
        carried[name] = difference(value, read_fobs(data, types=cases.USER_TYPES))
    print(f"FOBS carries {len(carried)} of {len(cases.CASES)}")
    assert len(carried) > 40 and carried == dict.fromkeys(carried)
