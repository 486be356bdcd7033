"""The backend against the base classes, the factory and the plug-in loader of vLLM's own wheel."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.frameworks import only_in_ci
from tests.support.processes import ROOT, run

WHEEL = Path(os.environ.get("TENSORPOST_VLLM", ROOT / ".vllm"))


@pytest.mark.slow
def test_the_backend_with_the_real_base_classes(tmp_path):
    only_in_ci("vLLM")
    if sys.version_info < (3, 11):
        pytest.skip("vLLM's base classes need Python 3.11")
    import tomllib

    assert (WHEEL / "vllm").is_dir(), "install vLLM's wheel there, as .ci/run does"
    # The installed package's metadata may be older than the checkout, so it is made from that.
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["entry-points"]
    target = groups["vllm.general_plugins"]["tensorpost"]
    (info := tmp_path / "checkout-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: checkout\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[vllm.general_plugins]\ntensorpost = {target}\n")
    settings = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT, WHEEL, tmp_path])),
        "VLLM_PLUGINS": "tensorpost",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CACHE_ROOT": str(tmp_path),
        "VLLM_CONFIG_ROOT": str(tmp_path),
    }
    said = run([sys.executable, "-m", "tests.integrations.vllm_worker", tmp_path], env=settings)
    assert said.count("passed: ") == 5
