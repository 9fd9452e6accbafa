"""A kernel cache that is damaged, or cannot be written to, costs a compilation and nothing else."""

import os
import subprocess
import sys
import tempfile

import pytest

from moeray.kernels.cache_files import writable_folder
from moeray.kernels.jit import kernel

TRITON = """
import os, pathlib, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from moeray.kernels.triton.disk_cache import use_checked_cache

@triton.jit
def fill(out):
    tl.store(out, 1.0)

def build():
    source = triton.compiler.ASTSource(fill, {"out": "*fp32"})
    return triton.compile(source, GPUTarget("cuda", 90, 32))

hits = []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
environment = dict(os.environ)
use_checked_cache()
first = build()
assert os.environ == environment
paths = {name.rpartition(".")[2]: pathlib.Path(path) for name, path in first.metadata_group.items()}
for damage in (
    lambda: None,
    lambda: paths["cubin"].write_bytes(first.kernel[:100]),
    lambda: paths["json"].write_text("{"),
    paths["cubin"].unlink,
    lambda: None,
):
    damage()
    assert build().kernel == first.kernel
assert hits == [False, True, False, False, False, True], hits
"""


def double(x):
    return 2 * x


def was_compiled():
    """Run `double` as a new process would, and say whether the disk did not have it."""
    compiled = kernel(double)
    assert compiled(21) == 42
    return bool(compiled.stats.cache_misses)


@pytest.fixture
def unwritable(tmp_path, monkeypatch):
    """A path under a file, which stops root too."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "file").touch()
    return tmp_path / "file" / "folder"


def flip_middle(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda _: b"", lambda content: content[:-9], flip_middle])
@pytest.mark.parametrize("files", ["*.nbc", "*.sha256"])
def test_damaged_file_is_compiled_again_and_replaced(damage, files, tmp_path, monkeypatch):
    monkeypatch.setenv("MOERAY_KERNEL_CACHE", str(tmp_path))
    assert [was_compiled(), was_compiled()] == [True, False]
    [path] = tmp_path.rglob(files)
    path.write_bytes(damage(path.read_bytes()))
    assert [was_compiled(), was_compiled()] == [True, False]


@pytest.mark.parametrize("variable", ["HOME", "MOERAY_KERNEL_CACHE"])
def test_unwritable_cache_gives_way_to_a_temporary_one(variable, unwritable, monkeypatch):
    for name in "XDG_CACHE_HOME", "MOERAY_KERNEL_CACHE":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(unwritable))
    assert [was_compiled(), was_compiled()] == [True, False]


def test_kernel_runs_though_it_cannot_be_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("MOERAY_KERNEL_CACHE", str(tmp_path))
    was_compiled()
    [path] = tmp_path.rglob("*.nbc")
    path.unlink()
    path.mkdir()
    assert was_compiled()


def test_temporary_cache_that_others_can_write_to_is_not_used(unwritable, tmp_path):
    planted = tmp_path / f"moeray-kernels-{os.getuid()}"
    planted.mkdir()
    planted.chmod(0o777)
    folder = writable_folder(unwritable)
    assert folder != planted
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
@pytest.mark.triton
def test_triton_compiles_again_too(unwritable, tmp_path):
    (script := tmp_path / "script.py").write_text(TRITON)  # Triton reads a kernel's source
    variables = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": unwritable, "TMPDIR": tmp_path}
    subprocess.run([sys.executable, script], env=os.environ | variables, check=True)
