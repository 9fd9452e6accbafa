"""The manual's links lead somewhere, and the flags and options that it names exist."""

import re
from pathlib import Path

import pytest
from typer.main import get_command

from moeray.client.options import Options
from router_service.cli.main import app

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").glob("*.md"))
FROM_VLLM = ROOT / "docs/from-vllm.md"

FENCED_CODE = re.compile(r"^ *```\w*\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
INLINE_CODE = re.compile(r"`([^`]+)`")
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")

each_page = pytest.mark.parametrize(
    "page", [README, ROOT / "CHANGELOG.md", *DOCS], ids=lambda page: page.name
)


def flags_of(command):
    names = (name for option in command.params for name in option.opts + option.secondary_opts)
    return {name for name in names if name.startswith("--")}


CLI = get_command(app)
FLAGS_BY_COMMAND = {name: flags_of(command) for name, command in CLI.commands.items()}
ALL_FLAGS = flags_of(CLI).union(*FLAGS_BY_COMMAND.values())


def prose(page):
    return FENCED_CODE.sub("", page.read_text())


def anchors(page):
    """The ids that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def relative_links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", INLINE_CODE.sub("", prose(page)))
    return [target for target in targets if "://" not in target]


def code_snippets(page):
    """Each inline code span, and each command in a code block."""
    text = prose(page)
    if page == FROM_VLLM:  # the first column of its tables has vLLM's flags
        text = re.sub(r"^\|[^|]*", "", text, flags=re.MULTILINE)
    blocks = "".join(FENCED_CODE.findall(page.read_text()))
    return INLINE_CODE.findall(text) + blocks.replace("\\\n", " ").splitlines()


def unknown_flags(snippet):
    """A flag is ours if it follows `moeray` in the same quotes, or if no program is named."""
    if call := re.search(r"(?:^|[\s=])moeray ([\w-]+)[^']*", snippet):
        known = FLAGS_BY_COMMAND.get(call[1], flags_of(CLI))
        return set(FLAG.findall(call[0])) - known - {"--help"}
    if snippet.startswith("--"):
        return set(FLAG.findall(snippet)) - ALL_FLAGS - {"--help"}
    return set()


def our_names_in_vllm_table(heading):
    """The code spans in the second column of the first table under `heading`."""
    section = FROM_VLLM.read_text().partition(f"# {heading}\n")[2].partition("\n#")[0]
    cells = re.findall(r"^\|[^|]*\|([^|]*)", section, re.MULTILINE)
    names = set(INLINE_CODE.findall(" ".join(cells)))
    assert names, f"There is no table under {heading!r}."
    return names


@each_page
def test_relative_links_and_anchors_resolve(page):
    broken = []
    for link in relative_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_links_to_every_page():
    assert {f"docs/{page.name}" for page in DOCS} <= set(relative_links(README))


@pytest.mark.parametrize("page", [README, *DOCS], ids=lambda page: page.name)
def test_our_flags_exist(page):
    """The changelog is left out, because it may name flags that have been removed."""
    assert [snippet for snippet in code_snippets(page) if unknown_flags(snippet)] == []


@pytest.mark.parametrize(
    ("snippet", "unknown"),
    [
        ("--step-tokens 8 --no-such-flag", {"--no-such-flag"}),
        ("moeray serve --quantize int8 --dry-run", {"--dry-run"}),
        ("pip install --no-deps .", set()),
    ],
)
def test_a_wrong_flag_is_noticed(snippet, unknown):
    assert unknown_flags(snippet) == unknown


def test_every_flag_is_documented():
    """Either form of an on/off flag will do."""
    documented = set(FLAG.findall((ROOT / "docs/command-line.md").read_text()))
    options = [option for command in CLI.commands.values() for option in command.params]
    forms = [option.opts + option.secondary_opts for option in options]
    missing = [names for names in forms if FLAG.match(names[0]) and documented.isdisjoint(names)]
    assert missing == []


def test_vllms_flags_map_to_flags_of_serve():
    assert our_names_in_vllm_table("Server flags") <= FLAGS_BY_COMMAND["serve"]


def test_vllms_sampling_parameters_map_to_our_options():
    assert our_names_in_vllm_table("Sampling parameters") <= Options.__annotations__.keys()
