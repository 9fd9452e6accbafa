"""`pip install -c constraints.txt .` must work on a machine that has only the public index.

A local wheel, such as a CPU build of torch, has other requirements and would hide a conflict. uv
resolves for any Python from the index's metadata alone, whereas pip can only do so for its own.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest
from uv import find_uv_bin

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
CONSTRAINTS = ROOT / "constraints.txt"


def resolve(python, *flags, constraints=CONSTRAINTS):
    """Only wheels count, so that an install needs no compiler."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    command = [
        *(find_uv_bin(), "pip", "compile", "--no-config", "--no-header", "--no-annotate"),
        *("--only-binary", ":all:", "--constraints", constraints.name, ROOT / "pyproject.toml"),
        *("--python-version", python, "--python-platform", "x86_64-manylinux_2_31", *flags),
    ]
    # uv would read a space in the path of the constraints as the start of another path.
    options = {"cwd": constraints.parent, "env": variables}
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.parametrize("extras", [[], ["--all-extras"]], ids=["plain", "dev, aws and gcp"])
@pytest.mark.parametrize("python", ["3.11", "3.12"])
def test_the_pinned_versions_resolve(python, extras):
    result = resolve(python, *extras)
    assert result.returncode == 0, result.stderr
    pins = re.findall(r"^(?:torch|triton|numba|ray)==.*", CONSTRAINTS.read_text(), re.M)
    assert len(pins) == 4
    assert set(pins) <= set(result.stdout.split())
    assert "nvidia-cublas" in result.stdout, "This is not the index's own torch."


def test_a_triton_that_torch_does_not_ask_for_is_found(tmp_path):
    changed = tmp_path / "constraints.txt"
    changed.write_text(re.sub(r"(?m)^triton==.*", "triton==3.9.0", CONSTRAINTS.read_text()))
    result = resolve("3.11", constraints=changed)
    assert result.returncode != 0
    assert re.search(r"torch.*depends\s+on\s+triton", result.stderr, re.S), result.stderr
