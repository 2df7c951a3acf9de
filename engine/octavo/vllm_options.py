"""vLLM's options that Octavo lacks, as of vLLM 0.36, for `LLM` and `octavo serve` alike.

One that leaves results alone is ignored, with a notice. One that would change them, or that
restricts access, is refused unless its value is harmless. `vllm_review.py` applies these tables.
"""

from typing import Literal, NamedTuple

Form = Literal["switch", "value", "list"]


class VllmOption(NamedTuple):
    reason: str  # For a refusal, it also says what to do.
    form: Form
    is_refused: bool = False
    # Beside these, a value that is off or empty is harmless too.
    harmless_values: tuple[str | float, ...] = ()
    harmless_from: float | None = None  # So is a limit that is no stricter than this.
    harmful_key: str | None = None  # So is a JSON object without this key.


def _ignored(
    reason: str, *, switches: str = "", values: str = "", lists: str = ""
) -> dict[str, VllmOption]:
    forms: dict[Form, str] = {"switch": switches, "value": values, "list": lists}
    return {name: VllmOption(reason, form) for form in forms for name in forms[form].split()}


def _refused(reason: str, **names: str) -> dict[str, VllmOption]:
    return {
        name: VllmOption(reason, option.form, is_refused=True)
        for name, option in _ignored(reason, **names).items()
    }


def _only(*harmless_values: str | float, otherwise: str) -> VllmOption:
    return VllmOption(otherwise, "value", True, harmless_values)


_USE_CLUSTER = (
    "a server runs all of its --data-parallel-size engines itself, so give that flag alone, or "
    "use octavo cluster for several machines"
)
_ONE_MACHINE = "a model runs on one machine, so split it with --tensor-parallel-size"
_NO_PLUGINS = "Octavo loads no plugins, so remove it"
_NO_HANDOVER = "caches do not move between servers, so run whole replicas with octavo cluster"
_WEIGHTS_STAY = "weights stay on the device, so use --quantization fp8 or --tensor-parallel-size"
_OWN_KERNELS = "Octavo brings its own kernels and graphs"
_OWN_SCHEDULER = "Octavo's scheduler has no such setting"
_ALWAYS_ON = "this is always on"
_OWN_LOADER = "Octavo reads safetensors with its own loader"
_OWN_CACHES = "Octavo lays out its caches itself"
_OWN_IMAGES = "Octavo plans the memory and the caching of images itself"
_OWN_PROCESSES = "Octavo starts and connects its processes itself, on one machine"
_ONE_SPLIT = "a model is split by --tensor-parallel-size alone"
_ONE_LOG = "Octavo's log has one level and one format"
_NO_PARSER_PLUGINS = "Octavo loads no plugins, so remove it and name a built-in parser, or none"
_NO_REQUEST_LOG = "Octavo logs no line for a request unless --enable-log-requests is given"
_RECOMPUTED = "a preempted request is recomputed, and --kv-offloading-size keeps its blocks"

# Those of vLLM's `EngineArgs`.
ENGINE_OPTIONS = {
    **_ignored(
        "Octavo never runs a model's own code", switches="trust_remote_code", values="code_revision"
    ),
    **_ignored(
        _ALWAYS_ON,
        switches="aggregate_engine_logging async_scheduling enable_chunked_prefill",
    ),
    **_ignored(
        _OWN_LOADER,
        switches="allow_deprecated_quantization release_weight_page_cache "
        "shuffle_safetensors_files use_tqdm_on_load",
        values="max_parallel_loading_workers model_loader_extra_config pt_load_map_location "
        "safetensors_load_strategy safetensors_prefetch_block_size "
        "safetensors_prefetch_num_threads",
        lists="ignore_patterns",
    ),
    **_ignored(
        _OWN_KERNELS,
        switches="disable_custom_all_reduce enable_cumem_allocator enable_flashinfer_autotune "
        "kv_sharing_fast_prefill monokernel specialize_active_lora use_replayssm",
        values="additional_config attention_backend attention_config compilation_config "
        "gdn_prefill_backend ir_op_priority kda_decode_backend kda_prefill_backend kernel_config "
        "linear_backend lora_split_k_reduction mamba_backend mamba_prefill_backend "
        "mamba_ssu_algorithm max_cudagraph_capture_size moe_backend optimization_level "
        "performance_mode replayssm_buffer_len sparse_indexer_topk_backend",
        lists="cudagraph_capture_sizes",
    ),
    **_ignored(
        "recurrent states are kept in float32",
        switches="enable_mamba_cache_stochastic_rounding",
        values="mamba_cache_dtype mamba_cache_philox_rounds mamba_config mamba_ssm_cache_dtype",
    ),
    **_ignored(
        _OWN_CACHES,
        switches="disable_hybrid_kv_cache_manager enable_extensible_kv_cache "
        "enable_mamba_shared_prefix_checkpoint swa_bounded_replay",
        values="mamba_block_size prefix_cache_retention_interval prefix_match_unit",
    ),
    **_ignored(
        "caches are always keyed by SHA-256", values="mm_hasher_algorithm prefix_caching_hash_algo"
    ),
    **_ignored("Octavo has a host tier of its own", values="kv_offloading_backend"),
    **_ignored(
        _OWN_SCHEDULER,
        switches="enable_prefill_hold long_prefill_token_threshold_adaptive "
        "scheduler_reserve_full_isl",
        values="async_scheduling_depth cache_aware_admission_threshold "
        "cache_aware_admission_window long_prefill_token_threshold max_async_kv_loads_per_step "
        "max_num_active_seqs max_num_inflight_kv_loads max_num_scheduled_tokens "
        "pp_microbatch_min_tokens prefill_hold_max_wait prefill_hold_ttft_weight "
        "prefill_schedule_interval watermark",
    ),
    **_ignored("a request's priority always counts", values="scheduling_policy"),
    **_ignored("each token is sent as it comes", values="stream_interval"),
    **_ignored("the queue is bounded by --max-num-queued-reqs", values="max_num_queued_tokens"),
    **_ignored(
        _ONE_SPLIT,
        switches="dcp_q_replicate enable_batch_sharded_sampling enable_dbo enable_ep_weight_filter "
        "enable_eplb enable_expert_parallel enable_hc_sp",
        values="all2all_backend all2all_timeout_seconds cp_kv_cache_interleave_size "
        "dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule dcp_comm_backend "
        "dcp_kv_cache_interleave_size decode_context_parallel_size eplb_config "
        "expert_placement_strategy ubatch_size",
    ),
    **_ignored(
        _OWN_PROCESSES,
        switches="disable_nccl_for_dp_synchronization enable_shm_tensor_arena numa_bind",
        values="cpu_distributed_timeout_seconds data_parallel_address data_parallel_backend "
        "data_parallel_coordinator_startup_timeout_seconds data_parallel_rpc_port "
        "distributed_executor_backend distributed_timeout_seconds dp_sync_interval "
        "elastic_ep_max_dp_size master_addr master_port renderer_num_workers",
        lists="numa_bind_cpus numa_bind_nodes",
    ),
    **_ignored(
        "a server whose engine fails or is stuck exits, for its supervisor to restart",
        switches="enable_fault_tolerance",
        values="fault_tolerance_config watchdog_config",
    ),
    **_ignored(
        _OWN_IMAGES,
        switches="disable_chunked_mm_input enable_mm_processor_stats mm_device_do_normalize "
        "skip_mm_profiling",
        values="ec_manager_config encoder_cache_size mm_encoder_attn_backend mm_encoder_tp_mode "
        "mm_ipc_gpu_memory_gb mm_processor_cache_gb mm_processor_cache_type mm_processor_device "
        "mm_shm_cache_buffer_name mm_shm_cache_max_object_size_mb mm_tensor_ipc",
    ),
    **_ignored(
        "a vision tower's attention is never quantized",
        switches="mm_encoder_fp8_scale_save_every_wrap",
        values="mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_margin "
        "mm_encoder_fp8_scale_save_path",
    ),
    **_ignored("an image keeps its place in a message's text", switches="interleave_mm_strings"),
    **_ignored("Octavo takes no video", values="video_pruning_method video_pruning_rate"),
    **_ignored("no model that Octavo runs has such tables", values="engram_config"),
    **_ignored(
        "an adapter is split over the ranks like its projection", switches="fully_sharded_loras"
    ),
    **_ignored("an adapter is held in the model's own type", values="lora_dtype"),
    **_ignored(
        "an adapter for experts, embeddings, heads or a vision tower is refused as it is read",
        switches="enable_lora_embedding_modules enable_mixed_moe_lora_format "
        "enable_moe_shared_loras enable_tower_connector_lora",
        values="max_expert_lora_rank max_lora_cls_labels",
    ),
    **_ignored(
        "Octavo's metrics and traces have no such setting",
        switches="cudagraph_metrics enable_mfu_metrics kv_cache_metrics",
        values="custom_histogram_buckets kv_cache_metrics_sample per_request_spec_decode_metrics "
        "show_hidden_metrics_for_version",
        lists="collect_detailed_traces",
    ),
    **_ignored(
        _ONE_LOG,
        switches="enable_logging_iteration_details jit_monitor_verbose",
        values="jit_monitor_mode log_level logging_config",
    ),
    **_ignored(
        "Octavo has no profiler built in",
        switches="enable_layerwise_nvtx_tracing ray_workers_use_nsight",
        values="profiler_config",
    ),
    **_ignored("Octavo publishes no events for images", values="ec_events_config"),
    **_ignored("Octavo does not check vLLM's variables", switches="fail_on_environ_validation"),
    **_ignored(
        "Octavo's sleep has no such setting",
        switches="enable_nccl_comm_suspend sleep_mode_offload_cudagraph",
        values="sleep_mode_backend",
        lists="sleep_preserve_parameter_names",
    ),
    **_ignored(
        "it tunes the offloading of weights, which Octavo lacks",
        values="offload_backend offload_num_in_group offload_prefetch_step",
        lists="cpu_offload_params offload_params",
    ),
    "cpu_offload_gb": _only(0, otherwise=_WEIGHTS_STAY),
    "offload_group_size": _only(0, otherwise=_WEIGHTS_STAY),
    "pipeline_parallel_size": _only(1, otherwise="split the model with --tensor-parallel-size"),
    "prefill_context_parallel_size": _only(1, otherwise=_ONE_MACHINE),
    "nnodes": _only(1, otherwise=_ONE_MACHINE),
    "node_rank": _only(0, otherwise=_ONE_MACHINE),
    "data_parallel_start_rank": _only(0, otherwise=_USE_CLUSTER),
    **_refused(
        _USE_CLUSTER,
        switches="data_parallel_external_lb data_parallel_hybrid_lb "
        "data_parallel_multi_port_external_lb enable_elastic_ep",
        values="data_parallel_rank data_parallel_size_local",
    ),
    **_refused("choose the GPUs with CUDA_VISIBLE_DEVICES", values="device_ids"),
    **_refused(
        _NO_HANDOVER, switches="mm_encoder_only", values="ec_transfer_config kv_transfer_config"
    ),
    **_ignored(
        "an engine can always sleep, and --enable-training-routes lets clients ask it to",
        switches="enable_sleep_mode",
    ),
    **_refused(
        "an engine cannot be saved, so start another", switches="checkpoint_prepare_on_startup"
    ),
    **_refused(
        "give tensors to load_weights, or save them and call reload_weights",
        values="weight_transfer_config",
    ),
    **_refused(
        "weights are read from the model's files, so name their folder or repository",
        values="model_share_config model_weights",
    ),
    "worker_cls": _only("auto", otherwise=_NO_PLUGINS),
    **_refused(
        _NO_PLUGINS,
        values="io_processor_plugin model_class_overrides scheduler_cls worker_extension_cls",
        lists="logits_processors",
    ),
    **_refused(
        _NO_PARSER_PLUGINS,
        values="reasoning_parser_plugin",
    ),
    **_refused(
        "the tags around reasoning are the parser's, so choose one with --reasoning-parser",
        values="reasoning_config",
    ),
    "tokenizer_mode": _only(
        "auto", "hf", "slow", "deepseek_v32", "deepseek_v4",
        otherwise="tokenizers are read in Hugging Face's format, so leave it out",
    ),
    "config_format": _only("auto", "hf", otherwise="config.json is read, so leave it out"),
    **_refused("give the changes to config.json in --hf-overrides", values="hf_config_path"),
    **_refused(
        "windows are part of the model, so remove it and lower --max-model-len to the window",
        switches="disable_sliding_window",
    ),
    **_refused(
        "use --quantization fp8, or a checkpoint that is quantized already",
        values="quantization_config",
    ),
    **_refused(
        "all layers have one type of cache, so remove it or --kv-cache-dtype",
        lists="kv_cache_dtype_skip_layers",
    ),
    **_refused(
        "give the tokens as suppress_tokens in --override-generation-config",
        lists="masked_token_ids",
    ),
    **_refused("sampling's noise is float32, so remove it", switches="use_fp64_gumbel"),
    **_refused(
        "Octavo cannot mark its text, so remove it if unmarked text will do",
        values="watermark_config",
    ),
    **_refused("serve a model that writes token by token", values="diffusion_config"),
    **_refused(
        "answers hold only tokens and logprobs, so remove it",
        switches="enable_return_routed_experts return_sampling_mask",
        values="aux_output_config",
    ),
    **_refused("score given tokens with prompt_logprobs", switches="enable_trace_replay"),
    **_refused(
        "send text, token ids or images in place of embeddings",
        switches="enable_mm_embeds enable_prompt_embeds",
    ),
    **_refused("name an adapter of --lora-modules in each request", values="default_mm_loras"),
    "media_io_kwargs": VllmOption(
        "the decoding of images has no settings, so remove the key image",
        "value", True, harmful_key="image",
    ),
}  # fmt: skip

# Those of `vllm serve` alone.
SERVER_OPTIONS = {
    **_ignored(
        _ALWAYS_ON, switches="enable_auto_tool_choice enable_prompt_tokens_details"
    ),
    **_ignored("content reaches the template as text", values="chat_template_content_format"),
    **_ignored(
        _NO_REQUEST_LOG,
        switches="disable_uvicorn_access_log log_error_stack",
        values="disable_access_log_for_endpoints uvicorn_log_level",
    ),
    **_ignored("answers are never logged", switches="enable_log_deltas enable_log_outputs"),
    **_ignored(
        "Octavo has one front end for all its engines",
        values="api_server_count data_parallel_supervisor_port dp_supervisor_probe_interval_s "
        "dp_supervisor_probe_failure_threshold dp_supervisor_probe_timeout_s",
    ),
    **_ignored(
        "load and timings are in /metrics",
        switches="enable_per_request_metrics enable_server_load_tracking",
    ),
    **_ignored("answers have no system_fingerprint", values="fingerprint_mode fingerprint_value"),
    **_ignored("a stream sends nothing between tokens", values="sse_keep_alive_interval"),
    **_ignored(
        "Octavo has neither Cohere's chat API nor its format",
        switches="cohere_is_reasoning_model",
        values="cohere_format",
    ),
    **_ignored("Octavo has no late-interaction models", switches="enable_flash_late_interaction"),
    **_ignored("Octavo loads no plugins", values="endpoint_plugin_stop_timeout"),
    **_refused(
        "/docs loads its scripts from the web, so remove it or use --disable-fastapi-docs",
        switches="enable_offline_docs",
    ),
    **_refused(_ONE_MACHINE, switches="headless", values="headless_client_handshake_address"),
    **_refused("Octavo speaks only HTTP, so use --port", switches="grpc", values="grpc_port"),
    **_refused("Octavo listens only on TCP, so use --host 127.0.0.1 and --port", values="uds"),
    **_refused("restart the server when its certificate changes", switches="enable_ssl_refresh"),
    **_refused("Octavo loads no plugins, so do its work in a proxy", lists="middleware"),
    **_refused(
        _NO_PARSER_PLUGINS,
        values="tool_parser_plugin",
    ),
    **_refused("Octavo runs no tools, so run them in the client", values="tool_server"),
    "tool_strict_level": _only(
        "auto", otherwise='send tool_choice "required" to have the calls constrained'
    ),
    **_refused(
        "leave the tools out of such a request", switches="exclude_tools_when_tool_choice_none"
    ),
    **_refused(
        "a client cannot bring a template, so give it in --chat-template",
        switches="trust_request_chat_template",
    ),
    **_refused(
        "send return_tokens_as_token_ids in each request", switches="return_tokens_as_token_ids"
    ),
    **_refused("send the effort that the template knows", values="reasoning_effort_map"),
    "anthropic_disabled_thinking_effort": _only(
        "auto", otherwise="set the template's variable in --default-chat-template-kwargs"
    ),
    "response_role": _only("assistant", otherwise="answers are the assistant's, so remove it"),
    **_refused(
        "use --skip-tokenizer-init, and send token ids to /v1/completions", switches="tokens_only"
    ),
    **_refused(
        _NO_HANDOVER,
        switches="enable_prompt_token_ids enable_scale_out",
        values="mm_tensor_refs_config",
    ),
    **_refused(
        "the limit on /tokenize is fixed, so remove it and bound the bodies in a proxy",
        values="max_tokenize_tokens",
    ),
    "h11_max_incomplete_event_size": VllmOption(
        "headers are limited to 64 KiB, so set a lower limit in a proxy",
        "value", True, harmless_from=64 * 2**10,
    ),
    "h11_max_header_count": VllmOption(
        "headers are limited by size alone, so limit their number in a proxy",
        "value", True, harmless_from=256,
    ),
}  # fmt: skip

# Those that vLLM has dropped, and that published command lines still carry.
RETIRED_OPTIONS = {
    **_ignored(_ALWAYS_ON, switches="enable_reasoning use_v2_block_manager"),
    **_ignored(
        _OWN_KERNELS,
        switches="disable_cascade_attn",
        values="max_context_len_to_capture max_seq_len_to_capture override_attention_dtype",
        lists="cuda_graph_sizes",
    ),
    **_ignored(
        _OWN_SCHEDULER,
        switches="disable_async_output_proc multi_step_stream_outputs",
        values="max_long_partial_prefills max_num_partial_prefills num_lookahead_slots "
        "num_scheduler_steps scheduler_delay_factor",
    ),
    **_ignored(_RECOMPUTED, values="preemption_mode swap_space"),
    **_ignored(_OWN_CACHES, values="mamba_cache_mode"),
    **_ignored(
        _OWN_IMAGES,
        switches="disable_mm_preprocessor_cache enable_multimodal_encoder_data_parallel",
    ),
    **_ignored(
        _OWN_PROCESSES,
        switches="disable_frontend_multiprocessing engine_use_ray worker_use_ray",
        values="tokenizer_pool_extra_config tokenizer_pool_size tokenizer_pool_type",
    ),
    **_ignored(
        _ONE_SPLIT,
        switches="eplb_log_balancedness",
        values="eplb_step_interval eplb_window_size num_redundant_experts",
    ),
    **_ignored(
        "constrained output always uses llguidance",
        switches="guided_decoding_disable_fallback",
        values="guided_decoding_backend",
    ),
    **_ignored(_ONE_LOG, values="log_config_file"),
    **_ignored("Octavo loads no plugins", values="logits_processor_pattern"),
    **_ignored(
        "an adapter with more tokens or biases is refused as it is read",
        switches="enable_lora_bias",
        values="lora_extra_vocab_size",
    ),
    **_refused(
        "use --structured-outputs-config",
        switches="guided_decoding_disable_additional_properties "
        "guided_decoding_disable_any_whitespace",
    ),
    **_refused(
        "use --speculative-config",
        values="ngram_prompt_lookup_max ngram_prompt_lookup_min num_speculative_tokens "
        "speculative_disable_by_batch_size speculative_draft_tensor_parallel_size "
        "speculative_max_model_len speculative_model",
    ),
    **_refused(
        "the scales of an FP8 cache are not measured, so remove it",
        switches="calculate_kv_scales",
        values="quantization_param_path",
    ),
    **_refused("use a LoRA adapter", switches="enable_prompt_adapter", lists="prompt_adapters"),
    # `vllm_review.py` gives these to the options that replaced them, where it can.
    **_refused("give it as an object in --hf-overrides", values="rope_scaling rope_theta"),
    **_refused("give it as an object in --pooler-config", values="override_pooler_config"),
    "task": _only("auto", otherwise="use --runner and --convert"),
}

VLLM_OPTIONS = ENGINE_OPTIONS | SERVER_OPTIONS | RETIRED_OPTIONS

# Options of vLLM's `EngineArgs` that only the server honours.
SERVER_ONLY = _ignored(
    "only octavo serve has it",
    switches="disable_log_stats enable_log_requests",
    values="max_logprobs max_num_queued_reqs otlp_traces_endpoint shutdown_timeout",
    lists="served_model_name",
)

# Values for which an option's default gives the same results, and why.
_MISTRAL = "the same model is read from the repository's files in Hugging Face's format"
_LOADERS = ("fastsafetensors", "hf", "instanttensor", "npcache", "runai_streamer")
EQUIVALENT_VALUES = {
    "config_format": {"mistral": _MISTRAL},
    "tokenizer_mode": {"mistral": _MISTRAL},
    "load_format": {
        "mistral": _MISTRAL,
        **dict.fromkeys(_LOADERS, _OWN_LOADER),
    },
}

SHORT_FLAGS = {
    "api_server_count": "-asc",
    "attention_config": "-ac",
    "compilation_config": "-cc",
    "data_parallel_address": "-dpa",
    "data_parallel_backend": "-dpb",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_multi_port_external_lb": "-dpm",
    "data_parallel_rank": "-dpn",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_size_local": "-dpl",
    "data_parallel_start_rank": "-dpr",
    "decode_context_parallel_size": "-dcp",
    "diffusion_config": "-dc",
    "enable_expert_parallel": "-ep",
    "nnodes": "-n",
    "node_rank": "-r",
    "optimization_level": "-O",
    "pipeline_parallel_size": "-pp",
    "prefill_context_parallel_size": "-pcp",
}
