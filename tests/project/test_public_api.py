"""Lines may be added to public_api.txt, and options to a line. Nothing may leave or change."""

import ast
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import tensorpost as tp
from tests.support.processes import ROOT

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = [
    "",
    ".testing",
    ".integrations.dcp",
    ".integrations.distributed",
    ".integrations.fobs",
    ".integrations.nvflare",
]
READ_FROM_SOURCE = ["flower", "kombu", "lightning", "vllm"]  # their frameworks may be absent
MADE_BY_US = (tp.Server, tp.Connection, tp.Delivery, tp.Lazy)


def public():
    for suffix in MODULES:
        module = importlib.import_module("tensorpost" + suffix)
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__)


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def lines(name, value):
    if not isinstance(value, type):
        yield name + (signature(value) if callable(value) else "")
        return
    bases = [base for base in value.__mro__[1:] if base.__name__ in tp.__all__]
    yield f"class {name}({', '.join(base.__name__ for base in bases)})"
    if inspect.isfunction(value.__init__) and value not in MADE_BY_US:
        yield name + signature(value.__init__)
    ours = [base for base in value.__mro__ if base.__module__.startswith("tensorpost")]
    for member in sorted({m for base in ours if base not in bases for m in vars(base)}):
        if not member.startswith("_"):
            yield from lines(f"{name}.{member}", getattr(value, member))


def source_lines(integration):
    """Its functions, and the constructors and methods that the module gives its classes."""
    source = ROOT / f"tensorpost/integrations/{integration}.py"
    tree = ast.parse(source.read_text("utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
    defined = {node.name: node for node in tree.body if hasattr(node, "name")}
    assigned = (node for node in tree.body if isinstance(node, ast.Assign))
    (names,) = (node.value for node in assigned if ast.unparse(node.targets[0]) == "__all__")
    for name in ast.literal_eval(names):
        node, full = defined[name], f"tensorpost.integrations.{integration}.{name}"
        if isinstance(node, ast.FunctionDef):
            yield f"{full}({ast.unparse(node.args)})"
            continue
        yield f"class {full}()"
        owners = [*filter(None, (defined.get(ast.unparse(base)) for base in node.bases)), node]
        methods = {m.name: m for o in owners for m in o.body if isinstance(m, ast.FunctionDef)}
        for member, method in sorted(methods.items()):
            arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(method.args))
            if member == "__init__":
                yield f"{full}({arguments})"
            elif not member.startswith("_"):
                yield f"{full}.{member}({arguments})"


def surface():
    imported = [line for name, value in public() for line in lines(name, value)]
    return imported + [line for name in READ_FROM_SOURCE for line in source_lines(name)]


def test_names_and_signatures_are_kept():
    assert surface() == PINNED.read_text("utf-8").splitlines()


def test_the_api_page_has_every_name_and_option():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text("utf-8")))
    for name, value in public():
        wanted = {name.rpartition(".")[2]}
        if inspect.isfunction(value) or dataclasses.is_dataclass(value):
            wanted |= set(inspect.signature(value).parameters) - {"options"}
        assert wanted <= words


def test_an_option_has_one_default_everywhere():
    functions = [tp.encode, tp.encode_frames, tp.decode, tp.save, tp.load, tp.fetch, tp.iter_fetch]
    functions += [tp.serve, tp.connect, tp.Server.receive, tp.Connection.receive, tp.Delivery.wait]
    defaults = {}
    for function in [*functions, tp.inspect, tp.Provider.relay, tp.MemoryProvider, tp.Store]:
        for name, option in inspect.signature(function).parameters.items():
            if option.default is not option.empty:
                assert defaults.setdefault(name, option.default) == option.default, name
    assert set(tp.__all__) <= set(dir(tp)) and not hasattr(tp, "encod")
