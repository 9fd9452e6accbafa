"""What some tests need of the machine. Without it they are skipped, but in CI they fail."""

import os
import shutil
import subprocess

import pytest

from tests.support.isolated import UNSHARE


def require(is_there, what):
    if is_there:
        return
    if os.environ.get("CI") == "true":
        pytest.fail(f"This test needs {what}, and CI skips nothing.", pytrace=False)
    pytest.skip(f"needs {what}")


def require_programs(*names):
    for name in names:
        require(shutil.which(name), name)


def require_namespaces():
    require_programs("unshare")
    require(subprocess.run([*UNSHARE, "true"]).returncode == 0, "user namespaces")
