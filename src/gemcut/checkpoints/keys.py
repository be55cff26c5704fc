"""Keys of quantisation configs that several producers write, and that do not change a stored weight.

A reader refuses any key that is neither here nor among its own, since it may change the numbers.
"""

# Who wrote the checkpoint.
PROVENANCE = (
    "quant_method", "method", "meta", "producer", "provider", "quantizer", "autoround_version",
    "model_name_or_path", "model_file_base_name", "comment", "_comment", "description", "notes",
)  # fmt: skip
# How the values were found. The tensors hold the result.
CALIBRATION = (
    "act_group_aware", "amp", "batch_size", "cache_block_outputs", "damp_auto_increment", "damp_percent",
    "dataset", "enable_alg_ext", "enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input",
    "gradient_accumulate_steps", "iters", "low_gpu_mem_usage", "lr", "minmax_lr", "model_seqlen", "mse",
    "module_name_preceding_first_block", "nsamples", "n_samples", "pad_token_id", "scale_dtype", "seqlen",
    "static_groups", "tokenizer", "train_bs", "true_sequential", "use_quant_input", "device",
    "offload_to_disk", "offload_to_disk_path", "pack_impl", "smoothquant_val", "enable_full_range",
    "disable_opt_rtn", "mock_quantization",
)  # fmt: skip
# Which layers are quantised. The tensors show that too.
COVERAGE = (
    "block_name_to_quantize", "exclude_modules", "ignore", "ignored_layers", "lm_head", "modules_to_convert",
    "modules_in_block_to_quantize", "modules_to_not_convert", "quant_block_list", "to_quant_block_names",
    "supported_types",
)  # fmt: skip
# Which of another library's kernels to run.
KERNELS = (
    "backend", "dequantize", "disable_exllama", "do_fuse", "exllama_config", "fuse_max_seq_len",
    "max_input_length", "modules_to_fuse", "run_compressed", "use_cuda_fp16", "use_exllama",
    "use_optimized_inference",
)  # fmt: skip
# How to round activations and the KV cache, both of which keep the model's dtype here.
ACTIVATIONS = (
    "act_bits", "act_data_type", "act_dynamic", "act_group_size", "act_sym", "activation",
    "activation_scale_ub", "activation_scheme", "kv_cache_deployment_supported", "kv_cache_quant_algo",
    "kv_cache_quantized_layers", "kv_cache_schema_version", "kv_cache_scheme", "static_attention_dtype",
    "static_attention_granularity", "static_kv_dtype", "static_kv_granularity",
)  # fmt: skip
HARMLESS = frozenset((*PROVENANCE, *CALIBRATION, *COVERAGE, *KERNELS, *ACTIVATIONS))

_ROTATION = "the model must rotate its activations as it runs, which gemcut does not do"
# Keys that are known to change the numbers, and how.
REFUSED = {
    "rotation": _ROTATION,
    "rotation_config": _ROTATION,
    "hadamard_config": _ROTATION,
    "spinquant_config": _ROTATION,
    "adapter": "the weights are meant to be corrected by an EoRA adapter, which gemcut does not read",
    "moe_sparsity_config": "its layers have different numbers of experts, which gemcut does not build",
    "is_marlin_format": "the weights are in Marlin's layout, and gemcut reads only the plain one",
    "pre_quant_scale": "each layer's input must be scaled first, which gemcut does not do",
}
