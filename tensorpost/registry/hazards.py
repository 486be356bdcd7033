"""Decides what advice must not offer: what evaluates, imports, looks up or reaches the system.

The verdict comes from the target's module and name, and from the globals that its own code uses.
It errs towards refusing, and it is no proof of safety: the guard still stands behind it.
"""

from __future__ import annotations

import builtins
import dis
import enum
import inspect
import re
import sys
from collections.abc import Iterator
from types import BuiltinMethodType, CodeType, FunctionType, ModuleType

from tensorpost.registry.hooks import reduces
from tensorpost.registry.names import CALLED, label_of, library_of
from tensorpost.registry.safeguards import safeguard_of

# Any class of these modules may act on the system, or on the interpreter, when it is called.
_SYSTEM = frozenset(
    [
        "asyncio",
        "bdb",
        "bz2",
        "cProfile",
        "cffi",
        "cloudpickle",
        "code",
        "codeop",
        "concurrent",
        "configparser",
        "ctypes",
        "dbm",
        "dill",
        "doctest",
        "fcntl",
        "fileinput",
        "frozen_importlib",
        "frozen_importlib_external",
        "ftplib",
        "gc",
        "gzip",
        "http",
        "imaplib",
        "imp",
        "importlib",
        "inspect",
        "io",
        "joblib",
        "lzma",
        "mailbox",
        "marshal",
        "mmap",
        "multiprocessing",
        "nt",
        "os",
        "pdb",
        "pickle",
        "pip",
        "pkgutil",
        "poplib",
        "posix",
        "profile",
        "pty",
        "pydoc",
        "runpy",
        "shelve",
        "shutil",
        "signal",
        "smtplib",
        "socket",
        "socketserver",
        "sqlite3",
        "ssl",
        "subprocess",
        "sys",
        "tarfile",
        "telnetlib",
        "tempfile",
        "thread",
        "threading",
        "timeit",
        "tkinter",
        "trace",
        "unittest",
        "urllib",
        "venv",
        "webbrowser",
        "winreg",
        "xmlrpc",
        "yaml",
        "zipfile",
        "zipimport",
    ]
)
_HAZARDOUS_CLASSES = re.compile(
    r"_?operator\.(attrgetter|methodcaller)|string\.Formatter|(typing|annotationlib)\.ForwardRef"
    r"|builtins\.(type|function|code|module|map|filter|super|property)|argparse\.FileType"
    r"|logging\.(handlers\.|config\.|FileHandler).*|numpy\.(lib\.\S*|memmap)"
    r"|torch\.(jit|fx|package|hub|export|serialization|_dynamo|_inductor|distributed\.rpc)\..*|torch\.compile"
)
_HARMLESS_CLASSES = re.compile(
    r"http\.(HTTP\w+|cookies\.\w+|cookiejar\.(Cookie|CookieJar|\w+Policy))|urllib\.parse\.[A-Z]\w+"
    r"|inspect\.(Signature|Parameter|_ParameterKind|_empty)|subprocess\.CompletedProcess|os\.\w+_result"
    r"|(zip|tar)file\.\w+Info|signal\.Signals|functools\.partial|time\.struct_time|itertools\.\w+"
    r"|builtins\.object"
)
# The standard library has many functions that reach the system, so only these are offered.
_HARMLESS_FUNCTIONS = re.compile(
    r"(c?math|statistics|_?heapq|_?bisect|textwrap|unicodedata|base64|binascii|zlib|colorsys"
    r"|_?hashlib|_?random|_?decimal|_?datetime|_?collections|fractions|uuid|re|copy)\.[\w.]+"
    r"|_?operator\.(?!call$)\w+|json\.(dumps|loads)|logging\.getLogger|time\.(time|monotonic)"
    r"|builtins\.(abs|all|any|ascii|bin|callable|chr|divmod|hash|hex|id|isinstance|issubclass|len"
    r"|max|min|oct|ord|pow|print|repr|round|sorted|sum"
    r"|(str|bytes|int|float|list|tuple|dict|set)\.(?!format|_)\w+)"
)
_HAZARDOUS_NAMES = re.compile(
    r"(^|_)(eval|exec|system|popen|spawn|shell|import|unpickle$|pickle|getattr|attrgetter"
    r"|locate|download|urlopen|memmap|fromfile|tofile|genfromtxt|loadtxt|savetxt|savez|fromregex"
    r"|sympify|lambdify|query|instantiate)($|_)|^_?(load|loads|save|dump|open|read_\w+|from_file)$"
)
_HAZARDOUS_BUILTINS = frozenset(["eval", "exec", "compile", "__import__", "open", "breakpoint"])
_LOOKUPS = frozenset(["getattr", "setattr", "delattr", "globals"])
_HARMLESS_USES = re.compile(
    r"os\.(path|environ|getenv|getpid|cpu_count|sep|PathLike|fspath|name)|sys\.(?!modules$)\w+"
    r"|(_?io|inspect|threading|_thread|gc|ctypes|asyncio|urllib|http|gzip|bz2|lzma|signal)\."
    r"(?!open$|request|client|server|CDLL$|cdll$)[\w.]+"
)


def is_hazardous_name(name: str) -> bool:
    """Judge a dotted name of the standard library, torch or numpy, without importing it."""
    is_called, name = name.endswith(CALLED), name.removesuffix(CALLED)
    library, last = name.partition(".")[0], name.rpartition(".")[2]
    if _HAZARDOUS_CLASSES.fullmatch(name):
        return True
    if _HARMLESS_CLASSES.fullmatch(name):
        return False
    is_class = last.lstrip("_")[:1].isupper()
    if library.lstrip("_") in _SYSTEM:
        return not (is_class and last.endswith(("Error", "Exception", "Expired")))
    if library in sys.stdlib_module_names:
        return not (is_class or _HARMLESS_FUNCTIONS.fullmatch(name))
    if library in ("torch", "numpy") and not is_class:
        return is_called or _HAZARDOUS_NAMES.search(last) is not None
    return False


def is_hazardous_class(cls: type) -> bool:
    """Judge a class by its module, and by the code that restoring an instance would run."""
    # Exceptions, named tuples and enums only hold data, wherever they are defined.
    if not issubclass(cls, (BaseException, tuple, enum.Enum)):
        if any(_HAZARDOUS_CLASSES.fullmatch(label_of(base)) for base in cls.__mro__):
            return True
        if library_of(cls).lstrip("_") in _SYSTEM:
            return not _HARMLESS_CLASSES.fullmatch(label_of(cls))
    if safeguard_of(cls) is not None:
        return False
    hooks = ["__new__", "__setstate__", *(["__init__"] if reduces(cls) else [])]
    return any(_uses_hazards(getattr(cls, name, None), False, 0) for name in hooks)


def is_hazardous_function(function: object) -> bool:
    """Judge a function that a message could place where the program later calls it."""
    label = label_of(function)
    library, last = label.partition(".")[0], label.rpartition(".")[2]
    if library in sys.stdlib_module_names or library in _SYSTEM:
        return not _HARMLESS_FUNCTIONS.fullmatch(label)
    if _HAZARDOUS_CLASSES.fullmatch(label):
        return True
    is_readable = isinstance(_unwrapped(function), FunctionType)
    is_large_library = library in ("torch", "numpy", "pandas", "scipy", "sympy", "hydra")
    if (is_large_library or not is_readable) and _HAZARDOUS_NAMES.search(last):
        return True
    return _uses_hazards(function, True, 0 if is_large_library else 2)


def is_offered_constructor(function: object, cls: type) -> bool:
    """Whether a function is the own and harmless rebuilding function of the library of `cls`."""
    library = library_of(function).lstrip("_")
    is_own = any(library_of(base).lstrip("_") == library for base in cls.__mro__)
    # Some of torch's and numpy's unpickle, or call what they are given.
    if library in ("torch", "numpy", "builtins") or not is_own:
        return False
    if not hasattr(function, "__qualname__"):  # a reduction may make such a callable anew each time
        return False
    is_zone = any(label_of(base) == "zoneinfo.ZoneInfo" for base in cls.__mro__)
    if is_zone and isinstance(function, BuiltinMethodType) and function.__name__ == "_unpickle":
        return True  # it only looks up a key in the time zone database
    if isinstance(function, type):
        return not (is_hazardous_class(function) or _uses_hazards(function.__init__, True, 0))  # type: ignore[misc]
    return not is_hazardous_function(function)


def _unwrapped(function: object) -> object:
    function = getattr(function, "__func__", function)
    return inspect.unwrap(function) if callable(function) else function


def _uses_hazards(target: object, with_lookups: bool, depth: int) -> bool:
    """Look at the globals that a function uses, and at its own library's functions among them."""
    function = _unwrapped(target)
    if not isinstance(function, FunctionType):
        return False
    for name, attribute, is_fixed in _globals_used(function.__code__):
        found = function.__globals__.get(name, vars(builtins).get(name, sys.modules.get(name)))
        if found is vars(builtins).get(name, ...):
            if name in _HAZARDOUS_BUILTINS or (with_lookups and name in _LOOKUPS and not is_fixed):
                return True
            continue
        if isinstance(found, ModuleType):
            label, found = f"{found.__name__}.{attribute}", vars(found).get(attribute)
        elif callable(found):
            label = label_of(found)
        elif found is None and name in _SYSTEM:  # the function imports it, and has not yet run
            label = f"{name}.{attribute}"
        else:
            continue
        if _is_hazardous_use(label):
            return True
        is_helper = isinstance(found, FunctionType) and library_of(found) == library_of(function)
        if depth and is_helper and _uses_hazards(found, with_lookups, depth - 1):
            return True
    return False


def _is_hazardous_use(label: str) -> bool:
    if label.partition(".")[0].lstrip("_") in _SYSTEM:
        return not _HARMLESS_USES.fullmatch(label.lstrip("_"))
    return label in ("torch.load", "numpy.load", "pandas.read_pickle") or label.endswith(
        ("operator.attrgetter", "operator.methodcaller")
    )


def _globals_used(code: CodeType) -> Iterator[tuple[str, str, bool]]:
    """Yield each global or imported name, its attribute, and whether a fixed text follows it."""
    steps = list(dis.get_instructions(code))
    imported = {step.argval for step in steps if step.opname == "IMPORT_NAME"}
    for at, step in enumerate(steps):
        following = steps[at + 1 : at + 6]
        is_global = step.opname == "LOAD_GLOBAL"
        is_local_import = step.opname.startswith("LOAD_FAST") and step.argval in imported
        is_from = step.opname == "IMPORT_NAME" and following[0].opname == "IMPORT_FROM"
        if is_global or is_local_import or is_from:
            has_attribute = following[0].opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
            operands = [s for s in following if s.opname not in ("LOAD_ATTR", "PUSH_NULL")][1:2]
            is_fixed = any(s.opname == "LOAD_CONST" and type(s.argval) is str for s in operands)
            yield step.argval, following[0].argval if has_attribute else "", is_fixed
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_used(constant)
