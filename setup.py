"""Compile the core with Cython: each module that has a `.pxd` file beside it.

Without a C compiler or Python's headers the package is installed as plain Python, which is slower.
TENSORPOST_COMPILE=1 makes that an error, and TENSORPOST_COMPILE=0 asks for it.
"""

import os
import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

WANTED = os.environ.get("TENSORPOST_COMPILE")
DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,  # annotations are for mypy, and C types are in the .pxd files
    "auto_pickle": False,
}


def extensions():
    modules = []
    for declarations in sorted(Path("tensorpost").rglob("*.pxd")):
        twin = declarations.with_suffix(".pyx")
        source = twin if twin.exists() else declarations.with_suffix(".py")
        name = ".".join(declarations.with_suffix("").parts)
        # CFLAGS replaces Python's own flags, without which its headers check every access.
        flags = [] if os.name == "nt" else ["-g0", "-DNDEBUG"]
        if sys.platform == "linux":
            flags.append("-fno-plt")  # nearly every line calls into Python's own library
        modules.append(Extension(name, [source.as_posix()], extra_compile_args=flags))
    if WANTED == "0":
        return modules
    return cythonize(modules, build_dir="build/c", compiler_directives=DIRECTIVES, quiet=True)


class AllOrNothing(build_ext):
    """Compiled modules reach into each other, so none may be left if one fails."""

    def run(self):
        self.parallel = self.parallel or os.cpu_count()
        try:
            if WANTED == "0":
                raise RuntimeError("TENSORPOST_COMPILE is 0")
            super().run()
        except Exception as error:
            if WANTED == "1":
                raise
            print(f"tensorpost is not compiled, and will be slower: {error}", file=sys.stderr)
            for extension in self.extensions:
                for folder in (self.build_lib, "."):
                    Path(folder, self.get_ext_filename(extension.name)).unlink(missing_ok=True)
            self.extensions = []


setup(ext_modules=extensions(), cmdclass={"build_ext": AllOrNothing})
