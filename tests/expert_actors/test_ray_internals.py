"""Ray's private API stays in one module. import-linter cannot see inside external packages."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
INTERNALS = ROOT / "expert_actors" / "ray_internals.py"
PACKAGES = "moeray", "expert_actors", "router_service"

PRIVATE_PATH = re.compile(
    r"ray\.(\w+\.)*_(?!_version__)|ray\.(core|dashboard|experimental|serve\.context|worker)\b"
)
PRIVATE_ATTRIBUTE = re.compile(r"_controller$|_get_global_client$|_internal_kv")
PRIVATE_STRING = re.compile(r"__RAY_|node:__internal")


def private_uses(source):
    """The private names of Ray's that `source` imports, reaches, passes or spells out."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = list(imported_names(nodes))
    origins = dict(imports)

    def path_of(expression):
        first, dot, rest = ast.unparse(expression).partition(".")
        return origins.get(first, first) + dot + rest

    uses = {path for _, path in imports if PRIVATE_PATH.match(path)}
    for node in nodes:
        if isinstance(node, ast.Import):
            uses |= {alias.name for alias in node.names if PRIVATE_PATH.match(alias.name)}
        elif isinstance(node, ast.Attribute):
            if PRIVATE_ATTRIBUTE.match(node.attr) or PRIVATE_PATH.match(path_of(node)):
                uses.add(path_of(node))
        elif isinstance(node, ast.Call) and path_of(node.func).startswith("ray."):
            uses |= {each.arg for each in node.keywords if each.arg and each.arg.startswith("_")}
        elif isinstance(node, ast.Constant):
            text = str(node.value)
            if PRIVATE_STRING.match(text) or PRIVATE_PATH.match(text):
                uses.add(text)
    return uses


def imported_names(nodes):
    """Each name that an import renames or takes out of a module, with its dotted path."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield alias.asname or alias.name, f"{node.module}.{alias.name}"
        elif isinstance(node, ast.Import):
            yield from ((alias.asname, alias.name) for alias in node.names if alias.asname)


def test_only_one_module_uses_rays_private_api():
    sources = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    uses = {path: private_uses(path.read_text()) for path in sources}
    assert uses.pop(INTERNALS)
    assert {path: names for path, names in uses.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import ray._private.worker",
        "from ray import _private",
        "from ray.experimental import internal_kv",
        "from ray.serve._private.constants import SOMETHING",
        "from ray.core.generated import autoscaler_pb2",
        "from ray import serve; serve.context.get()",
        "import ray as r; r._private.utils",
        "import ray; ray.init(_temp_dir='here')",
        "client._controller.get_target_groups",
        "importlib.import_module('ray._private.node')",
        "name = '__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR'",
    ],
)
def test_the_scan_finds_each_kind_of_use(source):
    assert private_uses(source)


def test_importing_the_module_does_not_import_ray():
    code = "import sys, expert_actors.ray_internals; assert 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
