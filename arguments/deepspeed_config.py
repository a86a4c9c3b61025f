"""Reading DeepSpeed's JSON config. Keys that match a flag override it; the rest go to DeepSpeed."""

import difflib
from dataclasses import replace
from pathlib import Path
from typing import Any

from arguments.no_effect import report_no_effect
from arguments.settings import Settings, flag_name
from data_utils.readers.json_files import read_object
from data_utils.readers.row import plain
from mastercopy.errors import MastercopyError, did_you_mean
from mastercopy.live.zero.settings import UNDERSTOOD_SECTIONS, UNDERSTOOD_ZERO_KEYS, refusals
from mastercopy.runtime import ranks

_OVERRIDES: dict[str, tuple[str, type]] = {
    "train_micro_batch_size_per_gpu": ("batch_size", int),
    "gradient_accumulation_steps": ("gradient_accumulation_steps", int),
    "gradient_clipping": ("clip_grad", float),
    "optimizer.params.lr": ("lr", float),
    "optimizer.params.eps": ("adam_eps", float),
    "optimizer.params.weight_decay": ("weight_decay", float),
    "fp16.loss_scale": ("loss_scale", float),
    "fp16.loss_scale_window": ("loss_scale_window", float),
    "fp16.hysteresis": ("hysteresis", int),
    "fp16.min_loss_scale": ("min_scale", float),
    "zero_optimization.stage": ("zero_stage", int),
}
_OUR_SECTIONS = {key.partition(".")[0] for key in _OVERRIDES} | {"train_batch_size", "bf16", "bfloat16"}
_REFUSED = {
    "scheduler": "the schedule comes from --lr-decay-style and --warmup",
    "amp.enabled": "use --fp16 or --bf16",
    "torch_autocast.enabled": "use --fp16 or --bf16, with --fp32-modules",
    "data_types.keep_in_fp32_modules": "use --fp32-modules",
    "tensor_parallel": "use --model-parallel-size",
}
# These keys are dropped. They affect only speed, memory or DeepSpeed's own logging.
_WITHOUT_EFFECT = ("activation_checkpointing", "steps_per_print", "optimizer.params.torch_adam")
# Maps each key to its proper path. DeepSpeed silently ignores misplaced keys, and unknown top-level keys.
_PLACES = {
    key.rpartition(".")[2]: key
    for key in (
        *_OUR_SECTIONS,
        *_OVERRIDES,
        *("optimizer.params", "fp16.initial_scale_power"),
        *(f"optimizer.params.{key}" for key in ("betas", "adam_w_mode", "bias_correction")),
        *(f"zero_optimization.{key}" for key in UNDERSTOOD_ZERO_KEYS),
    )
}
_TOP_LEVEL_KEYS = UNDERSTOOD_SECTIONS | {
    *("zero_optimization", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "disable_allgather"),
    *("communication_data_type", "seq_parallel_communication_data_type", "data_types", "gradient_allreduce_op"),
    *("prescale_gradients", "gradient_predivide_factor", "managed_gradient_accumulation", "disable_python_gc"),
    *("wall_clock_breakdown", "memory_breakdown", "dump_state", "log_level", "compile", "amp", "dataloader_drop_last"),
}


class _Document:
    """A DeepSpeed JSON config. Keys are removed as they become settings, and DeepSpeed gets what is left in `rest`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.rest: dict[str, Any] = self._normalised(read_object(Path(path)))

    def _normalised(self, section: dict[str, Any]) -> dict[str, Any]:
        """Normalise the keys' spelling as DeepSpeed does. Drop null and "auto" values, so that the flags apply."""
        keys = [plain(key) for key in section]
        if repeated := [key for key in set(keys) if keys.count(key) > 1]:
            raise self.error(f"{repeated[0]} is there twice. Remove one")
        given = {plain(key): value for key, value in section.items() if value not in ("auto", None)}
        return {key: self._normalised(value) if isinstance(value, dict) else value for key, value in given.items()}

    def error(self, problem: str) -> MastercopyError:
        return MastercopyError(f"{self.path}: {problem}.")

    def take(self, key: str) -> Any:
        """Remove a dotted key and return its value, or None."""
        *parents, last = key.split(".")
        section: Any = self.rest
        for parent in parents:
            section = section.get(parent, {})
            if not isinstance(section, dict):
                raise self.error(f"{parent} must be a JSON object")
        return section.pop(last, None)

    def switch(self, key: str) -> bool | None:
        """Remove a boolean key (true, false, 1 or 0) and return its value, or None if it is absent."""
        value = self.take(key)
        if value is not None and plain(value) not in ("true", "false", "1", "0"):
            raise self.error(f"{key} must be true or false, not {value!r}")
        return None if value is None else plain(value) in ("true", "1")

    def number(self, key: str, value: Any, kind: type) -> Any:
        if isinstance(value, bool) or not isinstance(value, int | float) or (kind is int and value % 1):
            raise self.error(f"{key} must be {'a whole' if kind is int else 'a'} number, not {value!r}")
        return kind(value)


def with_deepspeed_config(args: Settings) -> Settings:
    """Apply `--deepspeed_config` over the flags, with a notice for each given flag that it overrides."""
    if not args.deepspeed and args.zero_stage is None:
        return args
    changes: dict[str, Any] = {"deepspeed": True}
    if args.deepspeed_config:
        document = _Document(args.deepspeed_config)
        _refuse_misplaced_keys(document, document.rest)
        changes |= _overrides(document) | _precision(document, args) | _offload(document)
        if args.global_batch_size:  # this flag sets the accumulation, on any number of ranks
            changes.pop("gradient_accumulation_steps", None)
        has_total = "train_batch_size" in document.rest
        changes |= _batch(document, replace(args, **changes), changes)
        if args.zero_stage is not None:
            changes["zero_stage"] = args.zero_stage
        _drop_our_sections(document)
        overridden = [name for name in changes if name in args.explicit and changes[name] != getattr(args, name)]
        for name in overridden:
            ranks.log(f"Notice: {document.path} overrides {flag_name(name)} with {changes[name]}.")
        changes["decided"] = args.decided.union(changes, ["global_batch_size"] if has_total else [])
        changes["deepspeed_extra"] = document.rest
    settings = replace(args, **changes)
    return replace(settings, zero_stage=settings.zero_stage or 0)


def _refuse_misplaced_keys(document: _Document, section: dict[str, Any], prefix: str = "") -> None:
    for name, value in section.items():
        key = prefix + name
        if _PLACES.get(name, key) != key:
            place = _PLACES[name] if "." in _PLACES[name] else "the top level"
            raise document.error(f"DeepSpeed does not read {key}. Move it to {place}")
        if isinstance(value, dict) and key in ("optimizer", "optimizer.params", "fp16", "zero_optimization"):
            _refuse_misplaced_keys(document, value, f"{key}.")


def _overrides(document: _Document) -> dict[str, Any]:
    for key, reason in _REFUSED.items():
        if document.take(key):
            raise document.error(f"{key} is not supported: {reason}")
    if document.take("compile.deepcompile"):  # DeepCompile needs `engine.compile`, which is never called
        report_no_effect([f"compile.deepcompile in {document.path}"], "here")
    for refusal in refusals(document.rest):
        raise document.error(refusal)
    for key in document.rest.keys() - _OUR_SECTIONS:
        if difflib.get_close_matches(key, _OUR_SECTIONS, cutoff=0.9):
            raise document.error(f"{key} is not a key of DeepSpeed's.{did_you_mean(key, _OUR_SECTIONS)}".rstrip("?"))
    kind = document.take("optimizer.type")
    variations = [document.switch(f"optimizer.params.{key}") for key in ("adam_w_mode", "bias_correction")]
    if plain(kind or "adam") not in ("adam", "adamw") or False in variations:
        raise document.error("the optimizer must be Adam or AdamW, with bias correction and decoupled weight decay")
    changes = {}
    for key, (name, number) in _OVERRIDES.items():
        if (value := document.take(key)) is not None:
            changes[name] = document.number(key, value, number)
    if changes.get("zero_stage", 0) not in range(4):
        raise document.error("zero_optimization.stage must be 0, 1, 2 or 3")
    if (betas := document.take("optimizer.params.betas")) is not None:
        if not isinstance(betas, list) or len(betas) != 2:
            raise document.error("optimizer.params.betas must be a list of two numbers")
        changes["adam_beta1"], changes["adam_beta2"] = (document.number("betas", beta, float) for beta in betas)
    if (power := document.take("fp16.initial_scale_power")) is not None:
        changes["initial_loss_scale"] = 2.0 ** min(document.number("initial_scale_power", power, int), 127)
    return changes


def _precision(document: _Document, args: Settings) -> dict[str, Any]:
    changes = {}
    for name, key in (("fp16", "fp16"), ("bf16", "bf16"), ("bf16", "bfloat16")):
        enabled = document.switch(f"{key}.enabled")
        if enabled is None:
            continue
        contradicting = ({"fp16", "bf16"} - {name} if enabled else {name}) & args.explicit
        if contradicting:
            raise document.error(f"{key}.enabled contradicts --{contradicting.pop()}. Change one of them")
        changes[name] = enabled
    return changes


def _offload(document: _Document) -> dict[str, Any]:
    retired = document.switch("zero_optimization.cpu_offload")
    device = plain(document.take("zero_optimization.offload_optimizer.device"))
    zero = document.rest.get("zero_optimization", {})
    if document.switch("zero_optimization.cpu_offload_params"):
        zero["offload_param"] = {"device": "cpu"}
    if document.switch("zero_optimization.cpu_offload_use_pin_memory"):
        zero.setdefault("offload_optimizer", {})["pin_memory"] = True
    if device not in ("none", "cpu"):
        raise document.error("offload goes to the device 'cpu' only")
    return {"cpu_optimizer": True} if retired or device == "cpu" else {}


def _batch(document: _Document, args: Settings, changes: dict[str, Any]) -> dict[str, Any]:
    total = document.take("train_batch_size")
    if total is None:
        return {}
    total = document.number("train_batch_size", total, int)
    replicas = ranks.launched_size() // args.model_parallel_size
    if args.global_batch_size not in (None, total):
        raise document.error(f"train_batch_size contradicts --global-batch-size {args.global_batch_size}. Remove one")
    if args.global_batch_size:
        return {}
    free = "gradient_accumulation_steps" if "batch_size" in changes else "batch_size"
    fixed = max(1, replicas * (args.gradient_accumulation_steps if free == "batch_size" else args.batch_size))
    if total % fixed or changes.get(free, total // fixed) != total // fixed:
        raise document.error(
            f"train_batch_size {total} is not batch size x accumulation steps x {replicas} data-parallel ranks. "
            "Remove it, or make the three agree"
        )
    return {free: total // fixed}


def _drop_our_sections(document: _Document) -> None:
    for key in _WITHOUT_EFFECT:
        value = document.take(key)
        if isinstance(value, dict) and any(value.values()):
            report_no_effect([f"{key} in {document.path}"], "here")
    sections = {name: document.rest.pop(name, {}) for name in ("fp16", "bf16", "bfloat16")}
    sections["optimizer"] = document.rest.pop("optimizer", {})
    sections["optimizer.params"] = sections["optimizer"].pop("params", {})
    left = [f"{name}.{key}" for name, section in sections.items() for key, value in section.items() if value]
    unknown = {key: document.rest.pop(key) for key in list(document.rest) if key not in _TOP_LEVEL_KEYS}
    left += [key for key, value in unknown.items() if value]
    report_no_effect(left, f"in {document.path}")
