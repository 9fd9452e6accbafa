"""A `rope_scaling` block that a user adds to a config changes the scaling and nothing else."""

import pytest

from moeray.errors import StartupError
from tests.support.specs import published_spec

YARN = {"factor": 4.0, "original_max_position_embeddings": 32768}
PLAIN = {"rope_type": "default", "rope_theta": 1e7}
FAMILIES = "granitemoe", "mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "deepseek_v3", "glm4_moe"


def spec(family="qwen3_moe", **changes):
    return published_spec(family, **{"rope_theta": None, "rope_scaling": None} | changes)


@pytest.mark.parametrize("family", [*FAMILIES, "gpt_oss"])
@pytest.mark.parametrize("spelling", ["rope_type", "type"])
def test_theta_is_kept(family, spelling):
    merged = spec(family, rope_parameters=PLAIN, rope_scaling=YARN | {spelling: "yarn"})
    assert merged == spec(family, rope_parameters=PLAIN | YARN | {"rope_type": "yarn"})
    rope = merged.layers[0].rope
    assert rope.frequencies[1] == pytest.approx(1e7 ** (-2 / rope.width))
    assert rope.frequencies[-1] == pytest.approx(1e7 ** (2 / rope.width - 1) / 4)


@pytest.mark.parametrize(
    "given",
    [
        {"rope_theta": 1e7},
        {"rope_theta": 1e7, "rope_parameters": {"rope_type": "default"}},
        {"rope_theta": 1e4, "rope_parameters": PLAIN},  # as in transformers, the newer key wins
        {"rope_parameters": {"type": "default", "rope_theta": 1e7}},
        {"rope_parameters": PLAIN | {"rope_type": "linear", "factor": 9.0, "beta_fast": 2.0}},
    ],
)
def test_theta_is_found_wherever_it_is(given):
    expected = spec(rope_parameters=PLAIN | YARN | {"rope_type": "yarn"})
    assert spec(**given, rope_scaling=YARN | {"type": "yarn"}) == expected


def test_other_parameters_are_kept():
    partial = PLAIN | {"partial_rotary_factor": 0.25}
    scaling = YARN | {"type": "yarn"}
    glm = spec(
        "glm4_moe", partial_rotary_factor=None, rope_parameters=partial, rope_scaling=scaling
    )
    assert glm.layers[0].rope.width == 32
    own = PLAIN | YARN | {"rope_type": "yarn", "truncate": False}
    longer = spec("gpt_oss", rope_parameters=own, rope_scaling={"factor": 8.0})
    assert longer == spec("gpt_oss", rope_parameters=own | {"factor": 8.0})


BY_LAYER = {"full_attention": PLAIN, "sliding_attention": PLAIN | {"rope_theta": 2e4}}


def test_each_type_of_layer_keeps_its_theta():
    mimo = {"swa_rope_theta": None, "rope_parameters": BY_LAYER}
    layers = spec("mimo_v2_flash", **mimo, rope_scaling={"type": "default"}).layers
    assert [each.rope.frequencies[16] ** -2 for each in layers[:2]] == pytest.approx([1e7, 2e4])
    with pytest.raises(StartupError, match="RoPE scaling"):
        spec("mimo_v2_flash", **mimo, rope_scaling=YARN | {"type": "yarn"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": PLAIN, "rope_scaling": YARN}, "no rope_type"),
        ({"rope_parameters": PLAIN | YARN | {"type": "yarn"}}, "disagree"),
        ({"rope_parameters": BY_LAYER}, "for each type of layer"),
        ({"rope_parameters": PLAIN, "rope_scaling": "yarn"}, "not valid"),
    ],
)
def test_what_would_be_ignored_is_refused(changes, message):
    with pytest.raises(StartupError, match=message):
        spec(**changes)
