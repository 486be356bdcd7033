"""Set up a virtual environment in `.venv`, and run a job in it. It needs only Python.

python run.py demo [FILE_OR_HUB_NAME]
python run.py test [PYTEST_OPTIONS]
python run.py ci [PYTEST_OPTIONS]    (the tests on heavy frameworks too; .ci/run calls it)
python run.py lint
python run.py benchmark [OPTIONS]
python run.py gpu [--offline]    (--offline uses this Python as it is, and installs nothing)
"""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
FLOWER_ENVIRONMENT = ROOT / ".venv-flower"
GPU_ENVIRONMENT = ROOT / ".venv-gpu"  # the others have torch's CPU build
INTERPRETER = "Scripts/python.exe" if os.name == "nt" else "bin/python"
PYTHON = str(ENVIRONMENT / INTERPRETER)
TORCH = "torch==2.13.0"
WORKERS = min(4, (os.cpu_count() or 1) + 1)  # one more than the cores, as many tests wait
PYTEST = [
    "-m",
    "pytest",
    f"--numprocesses={WORKERS}",
    "--dist=loadfile",
    "--no-loadscope-reorder",  # tests/conftest.py sets the order
]

# Each job has a dependency group of its name in pyproject.toml.
JOBS = {
    "demo": [[str(ROOT / "examples" / "demo.py")]],
    "test": [PYTEST],
    "ci": [PYTEST],
    "lint": [
        ["-m", "ruff", "check"],
        ["-m", "ruff", "format", "--check"],
        ["-m", "mypy", "--strict"],
        ["-m", "mkdocs", "build", "--strict", "--quiet"],
    ],
    "benchmark": [["-m", "benchmarks"]],
}


def pip(*arguments: str) -> list[str]:
    return [PYTHON, "-m", "pip", "install", "--quiet", *arguments]


def install_cpu_torch() -> None:
    """On Linux a plain install brings gigabytes of CUDA libraries, so that is the last resort."""
    if sys.platform == "linux":
        if subprocess.run(pip(f"{TORCH}+cpu"), capture_output=True).returncode == 0:
            return
        subprocess.run(pip("uv"), check=True)  # it knows where torch publishes its CPU builds
        uv = [PYTHON, "-m", "uv", "pip", "install", "--python", PYTHON, "--torch-backend=cpu"]
        if subprocess.run([*uv, TORCH]).returncode == 0:
            return
    subprocess.run(pip(TORCH), check=True)


def site_packages(python: str) -> Path:
    code = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return Path(subprocess.check_output([python, "-c", code], text=True).strip())


def install_flower() -> None:
    """Flower gets its own environment, which finds all else, torch too, in the main one."""
    venv.create(FLOWER_ENVIRONMENT, clear=True)
    python = str(FLOWER_ENVIRONMENT / INTERPRETER)
    link = f"import site; site.addsitedir({str(site_packages(PYTHON))!a})\n"
    (site_packages(python) / "main-environment.pth").write_text(link)
    install = [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    subprocess.run([*install, "--group", "flower"], cwd=ROOT, check=True)


def is_current(stamp: Path, files: list[Path], setting: str = "") -> tuple[bool, str]:
    """Whether `stamp` was written for these files as they are now, and what it should hold."""
    wanted = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest() + setting
    return stamp.exists() and stamp.read_text() == wanted, wanted


def build() -> None:
    """Install the package in place. A compiled module hides its source, so a change rebuilds."""
    declarations = sorted(ROOT.glob("tensorpost/**/*.pxd"))
    sources = [file for one in declarations for file in sorted(one.parent.glob(one.stem + ".p*"))]
    files = [
        ROOT / "pyproject.toml",
        ROOT / "setup.py",
        *(f for f in sources if f.suffix != ".pyd"),
    ]
    stamp, setting = ENVIRONMENT / "package.ready", os.environ.get("TENSORPOST_COMPILE", "")
    current, wanted = is_current(stamp, files, setting)
    if not current:
        print("building tensorpost", flush=True)
        subprocess.run(pip("--editable", "."), cwd=ROOT, check=True)
        stamp.write_text(wanted)


def prepare(job: str) -> None:
    stamp = ENVIRONMENT / f"{job}.ready"
    current, wanted = is_current(stamp, [ROOT / "pyproject.toml"])
    if not current:
        print(f"installing what `{job}` needs in {ENVIRONMENT}", flush=True)
        if not os.path.exists(PYTHON):
            venv.create(ENVIRONMENT, with_pip=True)
        subprocess.run(pip("pip>=25.1"), check=True)
        install_cpu_torch()
        subprocess.run(pip("--group", job, TORCH), cwd=ROOT, check=True)
        if job == "ci":
            install_flower()
        stamp.write_text(wanted)
    build()


def gpu(offline: bool) -> int:
    """The CUDA and NCCL checks, and then the GPU benchmark."""
    python = sys.executable
    if not offline:
        if not shutil.which("nvidia-smi"):  # said before gigabytes are installed
            print("no GPU: nvidia-smi is not on the PATH, so nothing was tested", file=sys.stderr)
            return 1
        python = str(GPU_ENVIRONMENT / INTERPRETER)
        if not os.path.exists(python):
            venv.create(GPU_ENVIRONMENT, with_pip=True)
        install = [python, "-m", "pip", "install", "--quiet", "--editable", ".[compress]", TORCH]
        if subprocess.run(install, cwd=ROOT).returncode:
            print("the installation failed; see above, or pass --offline", file=sys.stderr)
            return 1
    for module in ("tests.gpu", "benchmarks.gpu"):
        if code := subprocess.run([python, "-m", module], cwd=ROOT).returncode:
            return code
    return 0


def main() -> int:
    job, *arguments = sys.argv[1:] or [""]
    if job == "gpu" and arguments in ([], ["--offline"]) and sys.version_info >= (3, 10):
        return gpu(offline=bool(arguments))
    if job not in JOBS or sys.version_info < (3, 10):
        print(__doc__, "It needs Python 3.10 or later.", sep="\n", file=sys.stderr)
        return 2
    try:
        prepare(job)
    except subprocess.CalledProcessError:
        print("the installation failed; see above, then run this again", file=sys.stderr)
        return 1
    for command in JOBS[job]:
        folder = None if job == "demo" else ROOT  # the demo takes a path from the caller's folder
        if code := subprocess.run([PYTHON, *command, *arguments], cwd=folder).returncode:
            return code
    return 0


if __name__ == "__main__":
    sys.exit(main())
