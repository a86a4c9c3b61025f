"""The DeepSpeed settings that we support or refuse. The lists cover the whole configuration of the tested version."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from mastercopy.errors import Unsupported
from mastercopy.live.notes import split_of
from mastercopy.live.wrappers import is_a
from mastercopy.live.zero import is_tested_version

# Config sections that are safe to enable: the stores can still find the weights, masters and moments.
UNDERSTOOD_SECTIONS = {
    *("fp16", "bf16", "bfloat16", "torch_autocast", "hybrid_engine", "tensor_parallel", "pipeline"),
    *("data_efficiency", "autotuning", "activation_checkpointing", "checkpoint", "datastates", "aio"),
    *("tensorboard", "wandb", "csv_monitor", "comet", "comms_logger", "flops_profiler", "timers"),
}
# Supported keys of `zero_optimization`, without their `stage3_` prefix.
UNDERSTOOD_ZERO_KEYS = {
    # These settings move the state, in ways that the `Store` classes handle.
    *("stage", "sub_group_size", "round_robin_gradients", "parameter_alignment", "zero_hpz_partition_size"),
    *("offload_optimizer", "offload_param", "cpu_offload", "cpu_offload_param", "save_muon_momentum_buffer_in_memory"),
    "zero_quantized_nontrainable_weights",  # `Stage3Store` raises if a weight is actually quantised
    # These control how gradients and weights are communicated, and how long gathered copies are kept.
    *("contiguous_gradients", "reduce_scatter", "reduce_bucket_size", "use_multi_rank_bucket_allreduce"),
    *("allgather_partitions", "allgather_bucket_size", "allgather_sequential", "overlap_comm", "compute_grad_norm"),
    *("retain_gpu_grad_partition_until_step", "ignore_unused_parameters", "cpu_offload_use_pin_memory"),
    *("prefetch_bucket_size", "param_persistence_threshold", "model_persistence_threshold", "max_live_parameters"),
    *("max_reuse_distance", "module_granularity_threshold", "use_all_reduce_for_fetch_params", "leaf_module"),
    *("zero_quantized_weights", "zero_quantized_gradients", "memory_efficient_linear", "override_module_apply"),
    # These concern only DeepSpeed's own checkpoints and diagnostics.
    *("load_from_fp32_weights", "elastic_checkpoint", "legacy_stage1", "pipeline_loading_checkpoint"),
    *("gather_16bit_weights_on_model_save", "gather_fp16_weights_on_model_save"),
    *("log_trace_cache_warnings", "enable_sanity_checks"),
}
REFUSED_ZERO_KEYS = {
    "zenflow": "it updates some values apart from the masters",
    "reflow": "it keeps the masters in a form of its own",
}


def refusals(config: Mapping[str, Any]) -> Iterator[str]:
    """Yield an error message for each DeepSpeed setting that is unknown, or that puts state where we cannot read it."""

    def section(*path: str) -> Mapping[str, Any]:
        found: Any = config
        for key in path:
            found = found.get(key) if isinstance(found.get(key), Mapping) else {}
        return found

    for key, value in section("zero_optimization").items():
        if key in REFUSED_ZERO_KEYS and value is not None:
            yield f"zero_optimization.{key} is not supported: {REFUSED_ZERO_KEYS[key]}"
        elif key.removeprefix("stage3_") not in UNDERSTOOD_ZERO_KEYS and value not in (None, False, "auto"):
            yield f"zero_optimization.{key} is not supported: it is not a setting that mastercopy knows"
    for key in ("offload_optimizer", "offload_param"):
        if section("zero_optimization", key).get("device") == "nvme":
            yield f"zero_optimization.{key}.device nvme is not supported: the state is then in files"
    if section("zero_optimization", "offload_optimizer").get("super_offload"):
        yield "zero_optimization.offload_optimizer.super_offload is not supported: another process holds the moments"
    if section("weight_quantization").get("quantized_initialization"):
        yield "weight_quantization is not supported: quantised weights have no exact master"
    if section("compile").get("deepcompile"):
        yield "compile.deepcompile is not supported: it keeps copies of the weights where they cannot be checked"
    if section("expert_parallel").get("enabled"):
        yield "expert_parallel is not supported: each rank holds other experts"
    for key in sorted(config.keys() - UNDERSTOOD_SECTIONS - {"expert_parallel"}):
        # The tested DeepSpeed version ignores unknown sections, such as a user's own. Another version may not.
        if section(key).get("enabled") and not is_tested_version():
            yield f"{key} is not supported: it is not a setting that mastercopy knows"


def refuse_unknown_engine(engine: Any, tensors: Sequence[Tensor]) -> None:
    for refusal in refusals(engine._config._param_dict):
        raise Unsupported(f"DeepSpeed's {refusal}. Remove it from the configuration.")
    if is_a(engine, "deepspeed", "PipelineEngine") and engine.num_stages > 1:
        raise Unsupported("DeepSpeed's pipeline parallelism is not supported: a rank holds only its stage's layers.")
    for name, module in engine.module.named_modules():
        if is_a(module, "deepspeed", "MoE") and module.ep_size > 1:
            raise Unsupported(f"DeepSpeed's expert parallelism is not supported: {name} has ep_size {module.ep_size}.")
    if engine.mp_world_size > 1 and engine.autotp_size() <= 1 and not any(map(split_of, tensors)):
        raise Unsupported(
            f"this engine's mpu splits the model over {engine.mp_world_size} of {dist.get_world_size()} ranks, and its "
            "layers do not say how. Use mastercopy's parallel layers, or DeepSpeed's tensor_parallel."
        )
