import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[4] / "scripts/bench/gpu.py"
WITHOUT_THE_REST = """
import runpy, sys
sys.modules.update(dict.fromkeys(["fastapi", "llguidance", "numba", "uvloop", "websockets"]))
sys.argv = sys.argv[1:]
sys.path.insert(0, sys.argv[0].rpartition("/")[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("model", ["tiny", pytest.param("qwen3-0.6b", marks=pytest.mark.gpu)])
def test_the_benchmark_agrees_with_transformers_and_needs_only_the_engines_libraries(model):
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_THE_REST, SCRIPT, model], text=True)
    assert "from float32's" in output and "decode, 1 at once" in output and "prefill" in output
