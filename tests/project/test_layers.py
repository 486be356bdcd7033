import ast
import graphlib
import re

import pytest

from tests.support.processes import ROOT, python

PACKAGE = ROOT / "tensorpost"
LAYERS = [
    re.findall(r"`(\w+)`", row)
    for row in re.findall(
        r"^\| (`.*?`) \|",
        (ROOT / "docs/architecture.md").read_text("utf-8").split("\n## ")[0],
        re.M,
    )
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names}
FILES = [
    path.relative_to(PACKAGE)
    for path in sorted(PACKAGE.rglob("*.py"))
    if path.parent != PACKAGE or not path.name.startswith("__")
]


def imports(file):
    """Of every depth, those inside functions too."""
    for node in ast.walk(ast.parse((PACKAGE / file).read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer(file):
    return file.parts[0].removesuffix(".py")


def test_a_layer_imports_only_from_those_above_it():
    upward = [
        (str(file), name)
        for file in FILES
        for name in imports(file)
        if (found := re.match(r"tensorpost\.([a-z]+)", name))
        and found[1] != layer(file)
        and RANKS[found[1]] >= RANKS[layer(file)]
    ]
    assert len(FILES) > 100 and upward == []


def dotted(file):
    return ".".join(["tensorpost", *file.with_suffix("").parts]).removesuffix(".__init__")


def find_ring(imported):
    """`imported` has, for each module, the dotted names that it imports."""
    graph = {
        importer: {name if name in imported else name.rpartition(".")[0] for name in names}
        for importer, names in imported.items()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]


def test_no_two_files_import_each_other_directly_or_in_a_ring():
    assert find_ring({dotted(file): list(imports(file)) for file in FILES}) is None


def test_a_ring_is_found_however_it_is_spelled():
    chain = {"p.a": ["p.b.Name"], "p.b": ["p.c", "os"], "p.c": []}
    assert find_ring(chain) is None
    assert set(find_ring({**chain, "p.c": ["p.a.function"]})) == set(chain)


def test_the_format_needs_no_torch_and_no_network():
    used = {name.split(".")[0] for f in FILES if layer(f) == "wire" for name in imports(f)}
    assert "msgpack" in used and used.isdisjoint({"torch", "socket", "http", "ssl"})


def test_integrations_import_only_the_public_package():
    used = {name for f in FILES if layer(f) == "integrations" for name in imports(f)}
    # The folder of ranks is a stored format, so the DCP adapter shares its one implementation.
    private = r"tensorpost\.(?!integrations|checkpoint\.ranks)"
    assert [name for name in used if re.match(private, name)] == []


def test_features_import_nothing_of_the_engines_stages():
    outside = [(str(f), name) for f in FILES if layer(f) != "engine" for name in imports(f)]
    assert any(name == "tensorpost.engine.read" for _, name in outside)
    assert [row for row in outside if re.match(r"tensorpost\.engine\.\w+\.", row[1])] == []


def test_numpy_alone_loads_no_torch_and_no_network_library(monkeypatch):
    for name in ("COVERAGE_PROCESS_CONFIG", "COVERAGE_PROCESS_START"):  # it imports socket itself
        monkeypatch.delenv(name, raising=False)
    loaded = python("""
        import sys, numpy, tensorpost as tp
        tp.decode(tp.encode({"a": numpy.ones(3)}))
        print(*sys.modules)
    """).split()
    heavy = {"torch", "socket", "ssl", "http", "asyncio", "fsspec", "cloudpickle", "safetensors"}
    assert "xxhash" in loaded and heavy.isdisjoint(loaded)


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("blake3", "sign", "tp.encode(ones, key=bytes(16))"),
        ("zstandard", "compress", "tp.encode(ones, compress=True)"),
        ("zstandard", "compress", "tp.encode(ones, base=ones)"),
        ("zstandard", "compress", "tp.DeltaEncoder()"),
        ("tqdm", "progress", "tp.decode(tp.encode(ones), progress=True)"),
        ("fsspec", "remote", "tp.Store('memory://bodies')"),
        ("hypothesis", "testing", "tp.testing.arrays()"),
        ("torch", "torch", "tp.decode(tp.encode(ones), arrays='torch')"),
        ("torch", "torch", "import tensorpost.integrations.distributed"),
        ("flwr", "flower", "import tensorpost.integrations.flower"),
        ("lightning", "lightning", "import tensorpost.integrations.lightning"),
        ("nvflare", "nvflare", "import tensorpost.integrations.nvflare"),
    ],
)
def test_a_missing_extra_gives_its_install_command(module, extra, use):
    said = python(f"""
        import sys; sys.modules[{module!r}] = None
        import numpy, tensorpost as tp
        ones = numpy.ones(3)
        try:
            {use}
        except (tp.TensorpostError, ImportError) as error:
            print(error)
    """)
    assert f'pip install "tensorpost[{extra}]"' in said
    assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text("utf-8")
