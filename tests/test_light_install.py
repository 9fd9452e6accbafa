"""The clients work with only the packages that docs/install.md lists for a client-only install."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]

# The modules of the documented requirements. grpcio itself requires typing_extensions.
MODULES = {"grpcio": ["grpc", "typing_extensions"], "protobuf": ["google"], "numpy": ["numpy"]}

USE_THE_CLIENTS = """
import asyncio
import sys

installed = {*sys.stdlib_module_names, "moeray", *sys.argv[1:]}

class HideOtherPackages:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name.partition(".")[0] not in installed:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, HideOtherPackages)

from moeray import *

async def open_and_close():
    await AsyncClient().close()

Client().close()  # a client does not connect until its first call
asyncio.run(open_and_close())
"""


def documented_requirements():
    section = (ROOT / "docs/install.md").read_text().partition("## Client only")[2]
    return re.findall(r"'(.*?)'", re.search(r"^pip install .*", section, re.MULTILINE)[0])


def use_the_clients(modules):
    command = [sys.executable, "-c", USE_THE_CLIENTS, *modules]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_the_documented_versions_are_those_of_the_full_install():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(documented_requirements()) <= set(project["dependencies"])


def test_both_clients_need_only_the_documented_packages():
    packages = [re.match(r"[\w-]+", each)[0] for each in documented_requirements()]
    result = use_the_clients(module for package in packages for module in MODULES[package])
    assert result.returncode == 0, result.stderr


def test_other_packages_really_are_hidden():
    assert "ModuleNotFoundError" in use_the_clients([]).stderr
