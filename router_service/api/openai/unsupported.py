"""The fields of other servers' requests that would change the answer, and are not implemented.

Each has the values that change nothing, besides null and empty ones. Any other value is refused.
A field that only tunes one of these, as mirostat_tau does mirostat_mode, needs no entry.
"""

from collections.abc import Mapping

Unsupported = Mapping[str, tuple[object, ...]]


def _unless(*values: object, names: str) -> Unsupported:
    """Returns entries that refuse each of `names`, unless it has one of `values`."""
    return dict.fromkeys(names.split(), values)


_OPENAI: Unsupported = {
    **_unless(names="audio functions moderation suffix web_search_options"),
    "function_call": ("none",),
    "verbosity": ("medium",),
    "modalities": (["text"],),
}
_VLLM: Unsupported = {
    **_unless(
        names="allowed_token_ids bad_words chat_template documents ec_transfer_params "
        "guided_grammar guided_whitespace_pattern kv_transfer_params logits_processors "
        "logprob_token_ids prompt_embeds prompt_logprobs repetition_detection structural_tag "
        "truncate_prompt_tokens vllm_xargs"
    ),
    **_unless(
        False,
        names="continue_final_message include_stop_str_in_output min_tokens return_prompt_text "
        "return_token_ids return_token_offsets return_tokens_as_token_ids "
        "routed_experts_prompt_start use_beam_search watermarking",
    ),
    **_unless(True, names="add_generation_prompt include_reasoning skip_special_tokens"),
    "length_penalty": (1,),
    "thinking_token_budget": (-1,),
}
_SGLANG: Unsupported = {
    **_unless(
        names="custom_logit_processor custom_params ebnf extra_key input_ids json_schema lora_path "
        "max_new_tokens regex session_params stop_regex task thinking"
    ),
    **_unless(
        False,
        names="min_new_tokens no_stop_trim return_cached_tokens_details return_hidden_states "
        "return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask return_meta_info "
        "return_input_ids_in_sglext return_output_ids_in_sglext return_prompt_token_ids "
        "return_sampling_mask return_spec_tokens_details routed_experts_start_len watermark",
    ),
    **_unless(True, names="separate_reasoning stream_reasoning"),
}
_LLAMA_CPP: Unsupported = {
    **_unless(
        names="generation_prompt grammar image_data input_extra input_prefix input_suffix lora "
        "logits_processor n_predict preserved_tokens response_fields samplers stopping_criteria"
    ),
    **_unless(
        0,
        names="dry_multiplier dynatemp_range mirostat mirostat_mode n_indent n_probs "
        "post_sampling_probs reasoning_control return_tokens xtc_probability",
    ),
    **_unless(1, names="n_cmpl parse_tool_calls repeat_penalty tfs_z typical_p"),
    **_unless(-1, names="adaptive_target reasoning_budget_tokens thinking_budget_tokens"),
    **_unless(-1, 0, names="t_max_predict_ms top_n_sigma"),
    "logit_bias_type": ("input_ids",),
    "min_keep": (0, 1),
    "reasoning_format": ("auto", "deepseek"),
}
_OTHERS: Unsupported = {
    **_unless(names="choices template_variables tool_name"),  # our own gRPC's
    **_unless(names="enable_thinking reasoning"),
    **_unless(0, names="no_repeat_ngram_size top_a"),
}
_IN_A_BODY: Unsupported = {**_OPENAI, **_VLLM, **_SGLANG, **_LLAMA_CPP, **_OTHERS}

IN_A_CHAT: Unsupported = {**_IN_A_BODY, **_unless(False, names="add_special_tokens echo")}
IN_A_COMPLETION: Unsupported = {
    **_IN_A_BODY,
    **_unless(names="messages tools"),
    "add_special_tokens": (True,),
    "top_logprobs": (0,),
}
IN_TOKENIZE: Unsupported = {
    **_unless(False, names="return_token_strs with_deltas"),
    **_unless(True, names="add_special parse_special"),
}
IN_DETOKENIZE: Unsupported = _unless(False, names="skip_special_tokens")
IN_STREAM_OPTIONS: Unsupported = _unless(False, names="include_internal_content")
IN_A_MESSAGE: Unsupported = {
    **_unless(names="audio function_call images refusal tools"),
    **_unless(False, names="partial prefix"),
}
IN_A_TOOL: Unsupported = _unless(False, names="defer_loading key_order")

# llama.cpp's limits on how far back a penalty looks. They are refused only beside a penalty.
PENALTY_WINDOWS = "repeat_last_n", "last_n_tokens_size"
