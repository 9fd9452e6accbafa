"""The configs and tensor names of real models, as their publishers give them."""

import re

import pytest

from moeray.checkpoint.tensors import Checkpoint
from moeray.errors import StartupError
from moeray.model.spec import Activation, GateSpec
from tests.support.specs import published_spec


@pytest.mark.parametrize(
    ("family", "billions", "grid", "format"),
    [
        ("mimo_v2_flash", 309, (47, 256), "fp8"),
        ("granitemoe", 1.38, (24, 32), "plain"),  # 1.33, and the router's own copy of the head
        ("mixtral", 46.7, (32, 8), "plain"),
        ("qwen2_moe", 14.3, (24, 60), "plain"),
        ("qwen3_moe", 30.5, (48, 128), "plain"),
        ("olmoe", 6.92, (16, 64), "plain"),
        ("deepseek_v3", 671, (58, 256), "fp8"),
        ("glm4_moe", 107, (45, 128), "plain"),
        ("gpt_oss", 20.9, (24, 32), "mxfp4"),
    ],
)
def test_each_has_its_advertised_size(family, billions, grid, format):
    spec = published_spec(family)
    assert (spec.grid, spec.experts.format.name) == (grid, format)
    parameters = spec.router_parameters + grid[0] * grid[1] * spec.experts.parameters
    assert parameters / 1e9 == pytest.approx(billions, rel=0.005)


def test_mimo_is_read_from_its_own_keys():
    spec = published_spec("mimo_v2_flash")
    full, near = spec.layers[:2]
    assert [n for n, layer in enumerate(spec.layers) if layer == full] == [0, *range(5, 48, 6)]
    assert (full.kv_heads, full.window, full.sinks, full.rope.width) == (4, None, False, 64)
    assert (near.kv_heads, near.window, near.sinks, near.value_scale) == (8, 129, True, 0.707)
    assert [a.rope.frequencies[16] ** -2 for a in (full, near)] == pytest.approx([5e6, 1e4])
    assert spec.gate == GateSpec("sigmoid", bias="choice")


def test_the_quirks_of_the_others():
    deepseek, gpt_oss, glm = map(published_spec, ["deepseek_v3", "gpt_oss", "glm4_moe"])
    assert deepseek.layers[0].kv_width == 576
    assert deepseek.layers[0].scale == pytest.approx(0.135234, abs=1e-6)
    assert deepseek.gate == GateSpec("sigmoid", True, 2.5, "choice", 8, 4)
    assert (gpt_oss.windows, gpt_oss.experts.activation) == ((128, None), Activation(1.702, 7, 1))
    assert gpt_oss.layers[0].rope.amplitude == pytest.approx(1.34657, abs=1e-5)
    assert (glm.layers[0].rope.width, glm.layers[0].bias, glm.layers[0].output_bias) == (
        64,
        True,
        False,
    )
    assert published_spec("qwen2_moe").windows == (None,)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert published_spec("qwen3_moe", rope_scaling=yarn).max_positions == 131072


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mimo_v2_flash", {"model_type": "mimo_v2"}, "'mimo_v2', is not supported"),
        ("mimo_v2_flash", {"n_shared_experts": 1}, "n_shared_experts, 1"),
        ("mimo_v2_flash", {"num_hidden_layers": 4}, "need an entry for each layer"),
        ("mimo_v2_flash", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "RoPE scaling"),
        ("mimo_v2_flash", {"rms_norm_eps": 0.1}, "layernorm_epsilon and rms_norm_eps disagree"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func, 'softmax'"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method, 'greedy'"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq, 2"),
        ("deepseek_v3", {"index_topk": 2048}, "index_topk, 2048"),
        ("deepseek_v3", {"n_group": 7}, "cannot choose 4 of 7 groups"),
        ("deepseek_v3", {"first_k_dense_replace": 61}, "no layer has experts"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv, 8.0"),
        ("mixtral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor, 0.5"),
        ("qwen3_moe", {"dual_chunk_attention_config": {}}, "dual_chunk_attention_config"),
        ("gpt_oss", {"layer_types": ["linear_attention"] * 24}, "'linear_attention'"),
        (
            "glm4_moe",
            {"quantization_config": {"quant_method": "compressed-tensors"}},
            "'compressed",
        ),
        ("qwen3_moe", {"quantization_config": {"quant_method": "fp8"}}, "weight_block_size, None"),
        (
            "qwen3_moe",
            {"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}},
            "fmt, 'e5m2'",
        ),
        ("qwen3_moe", {"quantization_config": "fp8"}, "config.json is not valid"),
    ],
)
def test_what_would_change_the_arithmetic_is_refused_by_name(family, changes, message):
    with pytest.raises(StartupError, match=message):
        published_spec(family, **changes)


def scaled(*names):
    return [f"{name}.{part}" for name in names for part in ("weight", "weight_scale_inv")]


# The names within a layer, as loaders and listings of the real files have them.
PUBLISHED_NAMES = {
    "fp8_mimo": [
        *scaled("self_attn.k_proj", "mlp.up_proj", "mlp.experts.N.down_proj"),
        *("self_attn.attention_sink_bias", "mlp.gate.weight", "mlp.gate.e_score_correction_bias"),
    ],
    "mixtral": ["block_sparse_moe.gate.weight", "block_sparse_moe.experts.N.w3.weight"],
    "qwen2_moe": [
        *("self_attn.q_proj.bias", "mlp.experts.N.gate_proj.weight"),
        *("mlp.shared_expert.up_proj.weight", "mlp.shared_expert_gate.weight"),
    ],
    "qwen3_moe": ["self_attn.q_norm.weight", "mlp.gate.weight", "mlp.experts.N.up_proj.weight"],
    "olmoe": ["self_attn.k_norm.weight", "mlp.gate.weight", "mlp.experts.N.up_proj.weight"],
    "fp8_deepseek": [
        *scaled("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa", "self_attn.kv_b_proj"),
        *scaled("mlp.shared_experts.down_proj", "mlp.experts.N.gate_proj"),
        *("self_attn.kv_a_layernorm.weight", "mlp.gate.e_score_correction_bias", "eh_proj.weight"),
    ],
    "glm4_moe": ["self_attn.v_proj.bias", "mlp.gate.e_score_correction_bias"],
    "mxfp4_gpt_oss": [
        *("self_attn.sinks", "self_attn.o_proj.bias", "mlp.router.weight", "mlp.router.bias"),
        *(f"mlp.experts.gate_up_proj_{part}" for part in ("blocks", "scales", "bias")),
    ],
}


@pytest.mark.parametrize("name", PUBLISHED_NAMES)
def test_the_tiny_checkpoints_use_the_published_names(checkpoints, name):
    names = Checkpoint.open(checkpoints(name)[0]).names
    within = {re.sub(r"\.\d+\.", ".N.", each).removeprefix("model.layers.N.") for each in names}
    assert set(PUBLISHED_NAMES[name]) <= within
