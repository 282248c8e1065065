import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_gpu_benchmark_runs_at_minimal_size_on_cpu(real_data):
    pytest.importorskip("torchgeo")
    command = [sys.executable, Path(__file__).parent / "benchmarks" / "run.py", "gpu"]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert process.returncode == 0, process.stderr
    assert "samples/s" in process.stdout and "Mpx/s" in process.stdout


def test_benchmark_imports_resolve():
    trees = [ast.parse(path.read_text("utf-8")) for path in (Path(__file__).parent / "benchmarks").glob("*.py")]
    imports = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    statements = [ast.unparse(node) for node in imports if node.module.startswith("vegseg")]
    assert len(statements) > 20
    exec("\n".join(statements), {})
