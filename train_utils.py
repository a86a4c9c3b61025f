"""Building a model and its engine, and taking one training step. The 2021 codebase's API is at the end."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import mpu
from arguments import Fact, Settings, as_settings, report_lack, report_no_effect
from engines.ddp import DDPEngine, with_masters
from engines.engine import Engine, StepResult, retry_overflows
from engines.microbatch import Counts, Microbatch
from engines.optimizers import ParamGroups, build_optimizer, parameter_groups
from engines.registry import choose_engine
from engines.schedule import AnnealingLR
from engines.script_step import ScriptStep
from fp16 import DynamicLossScaler, FP16_Optimizer
from mastercopy import MastercopyError
from mastercopy.formats import glm_names
from mastercopy.live.masters import skip_fp32_backups
from mastercopy.live.notes import note, notes
from mastercopy.live.state import LiveState
from mastercopy.live.wrappers import is_a, unwrap
from mastercopy.runtime import ranks
from mastercopy.runtime.device import current_device, sum_on_device, to_device
from model.backbone import Backbone, PromptConfig
from model.initial_weights import RandomWeights, load_initial_weights, start_prompt_from_words
from model.spec import ModelSpec, resolve_model_spec, with_new_models_rate
from model.tuning import lora
from utils import loads_only_weights, open_loaded, open_pretrained, open_source

Args = Settings | Namespace
UNUSED_OPTIMIZER = "Notice: its optimizer state is unused. To continue that run, give it to --load."


def build_engine(args: Settings, spec: ModelSpec, trains: bool = True, padded: bool = False) -> Engine:
    """Build the model in its engine, with an optimizer if `trains`. The caller must initialise or load the weights."""
    engine = choose_engine(args, trains)
    if args.deepspeed and isinstance(engine, DDPEngine):
        report_lack(args, Fact.TRAINING_ENGINE)
        if "zero_stage" not in args.explicit:
            report_no_effect(["the ZeRO stage of --deepspeed"], Fact.TRAINING_ENGINE.value)
    if trains and args.deterministic and not args.is_rank_invariant:
        where = "under DeepSpeed" if args.deepspeed else "in your own loop"
        ranks.log(f"Notice: {where}, --deterministic gives the same bits only on the same number of ranks and layout.")
    module = _build_module(args, spec, engine, padded)
    backbone: Any = unwrap(module)
    if engine.may_join_layers and not padded:  # a user's script may wrap or save any layer
        backbone.join_layers()
    groups = parameter_groups(module, args.head_lr_scale, args.optimizer) if trains else None
    engine.set_up(module, groups)
    backbone.restore_buffers(engine.gathered_dtype)
    if not trains:
        skip_fp32_backups(module.parameters())
    return engine


def _build_module(args: Settings, spec: ModelSpec, engine: Engine, padded: bool) -> nn.Module:
    with engine.building():
        module = spec.family.build(spec.config, spec.run_options(args), padded)
        if spec.config.lora:
            lora.add_adapters(module, spec.config.lora)
    module.tokenizer = spec.optional_tokenizer
    if spec.config.lora:
        _freeze(module, 0)
    elif args.freeze_transformer:
        _freeze(module, args.tune_prefix_layers or 0)
    return engine.in_precision(module, spec.family)


def _freeze(module: Backbone, trained_layers: int) -> None:
    """Freeze everything except the first `trained_layers` blocks, the head, the prompt and LoRA adapters."""
    added = (*glm_names.HEAD_PREFIXES, glm_names.PROMPT_PREFIX)
    trained = {parameter for block in module.blocks()[:trained_layers] for parameter in block.parameters()}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if not (name.startswith(added) or lora.is_adapter_tensor(name) or tensor in trained):
            tensor.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise MastercopyError("--freeze-transformer leaves nothing to train here. Add --tune-prefix-layers N.")


def draw_weights(live: LiveState, seed: int) -> None:
    """Randomly initialise the weights and fp32 masters, as the model family specifies. Every rank must call this."""
    with live.writing():
        live.write_from(RandomWeights(live, seed), live.tensors)


def build_schedule(optimizer: Any, args: Settings, iterations: int) -> AnnealingLR:
    length = max(1, args.lr_decay_iters or iterations)
    warmup = min(args.warmup, 0.5) * length if length > 1 else 0  # a 1-step run would train at lr 0
    style = (args.lr_decay_style or "constant").lower()  # a user's script may pass upper case
    return AnnealingLR(optimizer, args.lr, warmup, length, style, args.lr_decay_ratio, args.lr_decay_fraction)


def run_step(
    engine: Engine,
    schedule: AnnealingLR,
    microbatches: list[Microbatch],
    counts: Counts,
    prefetch_next_batch: Callable[[], object] = lambda: None,
    between_microbatches: Callable[[], object] = lambda: None,
    own_votes: Callable[[], Sequence[float]] = tuple,
) -> StepResult:
    """Run this rank's microbatches forward and backward, then update the weights. Every rank must call this.

    `counts` covers this rank only. The loss is normalised only here, to the mean over all ranks' target tokens.
    The host calls `prefetch_next_batch` while the device is still busy with the backward pass.
    It then calls `own_votes`, whose numbers join the step's sum over the ranks, and so cost no collective.
    """
    model_parallel_size = mpu.get_model_parallel_world_size()  # tensor-parallel ranks see the same samples
    num_targets = (sum_on_device(_on_device(counts.targets))[0] / model_parallel_size).clamp(min=1)
    weight = (engine.gradient_divisor / num_targets).float()

    def run(microbatch: Microbatch) -> Tensor:
        output = engine.model(microbatch.batch.to(current_device()))
        loss = microbatch.loss(output)
        if output.auxiliary_loss is not None:
            loss = loss + microbatch.num_targets * output.auxiliary_loss
        del output  # the backward pass does not need its logits
        loss = loss * weight
        engine.backward(loss)
        return loss.detach()

    total_loss = engine.run_microbatches(microbatches, run, between_microbatches, prefetch_next_batch)
    values = torch.cat([total_loss.view(1), _on_device(*counts, *own_votes())])
    result, totals = _finish_step(engine, schedule, values, engine.args.clip_grad)
    all_counts = Counts(*(total / model_parallel_size for total in totals[: len(counts)]))
    return result._replace(counts=all_counts, votes=tuple(totals[len(counts) :]))


def _on_device(*numbers: float) -> Tensor:
    return to_device(torch.tensor(numbers, dtype=torch.float64), current_device())


def _finish_step(engine: Engine, schedule: Any, values: Tensor, max_norm: float) -> tuple[StepResult, list[float]]:
    """Update the weights. `values` is this rank's loss, followed by numbers to sum over ranks and return."""
    scale = engine.scaler.loss_scale
    norm, (loss, *totals) = engine.update(max_norm, values)
    # The loss was computed in fp32, so it is reported with no more digits than that.
    result = StepResult(torch.tensor(loss / ranks.world_size()).item(), norm, scale)
    if schedule is not None and not result.skipped:
        schedule.step()
    return result, totals


# The functions below keep the 2021 codebase's API for users' scripts. mastercopy's commands do not call them.


def get_model(
    args: Args,
    model_type: str | None = None,
    multi_token: bool = True,
    num_labels: int | None = None,
    spell_length: int | None = None,
) -> nn.Module:
    """Build a model with random weights in the run's precision. Wrap it in DDP unless `args.deepspeed` is set."""
    args = as_settings(args)
    if args.fsdp:
        raise MastercopyError("get_model cannot shard a model for --fsdp. Call setup_model_and_optimizer.")
    engine = DDPEngine(args)
    module = _build_module(args, _script_spec(args, model_type, num_labels, spell_length), engine, padded=True)
    backbone: Any = unwrap(module)
    backbone.restore_buffers()
    draw_weights(LiveState(module), args.seed)
    return module if args.deepspeed else engine.data_parallel(module)


def setup_model_and_optimizer(
    args: Args,
    model_type: str | None = None,
    multi_token: bool = True,
    num_labels: int | None = None,
    spell_length: int | None = None,
) -> tuple[nn.Module, Any, AnnealingLR]:
    """Build a model with random weights, in the flags' engine. Return it with its optimizer and schedule."""
    args = as_settings(args)
    if not (args.load_pretrained or args.load):
        args = with_new_models_rate(args)
    engine = build_engine(args, _script_spec(args, model_type, num_labels, spell_length), padded=True)
    draw_weights(LiveState(engine.model, engine.optimizer), args.seed)
    if not isinstance(engine, DDPEngine):
        note(engine.optimizer, engine=engine)
    return engine.model, engine.optimizer, get_learning_rate_scheduler(engine.optimizer, args)


def _script_spec(args: Settings, model_type: str | None, num_labels: int | None, spell_length: int | None) -> ModelSpec:
    if model_type not in (None, "generation", "multiple_choice", "classification"):
        raise MastercopyError(f"model_type {model_type!r} is not None, generation, multiple_choice or classification.")
    sources = [source for source in (open_pretrained(args), open_loaded(args) if args.load else None) if source]
    continued = sources[-1] if args.load and not loads_only_weights(args, sources[-1]) else None
    spec = resolve_model_spec(args, sources, continued, needs_tokenizer=False)
    if spell_length:
        spec.require_language_model("spell_length")
        prefix = min(args.prefix_prompt, spell_length)
        spec = spec.with_prompt(PromptConfig(prefix, spell_length - prefix, args.prompt_func))
    return spec if model_type in (None, "generation") or args.cloze_eval else spec.with_head(num_labels or 1)


get_optimizer_param_groups = parameter_groups


def get_optimizer(param_groups: ParamGroups, args: Args) -> FP16_Optimizer:
    """Build AdamW over fp32 masters, with the loss scaling that the flags ask for."""
    engine = choose_engine(as_settings(args))
    return with_masters(engine, build_optimizer(param_groups, engine.args, engine.suits_apex))


def get_learning_rate_scheduler(optimizer: Any, args: Args) -> AnnealingLR:
    args = as_settings(args)
    return build_schedule(optimizer, args, args.train_iters)


def load_pretrained(model: nn.Module, checkpoint_path: str, args: Args, task_tokens: Any = None) -> None:
    """Load the weights and fp32 masters from a checkpoint or a Hugging Face model. Every rank must call this.

    `task_tokens` are the label words' ids. With `args.prompt_init`, they initialise a new prompt.
    """
    source = open_source(str(checkpoint_path), prefer_best=True)
    args = as_settings(args)
    live = LiveState(model)
    load_initial_weights(live, source, args)
    if args.prompt_init and isinstance(live.module, Backbone) and live.module.config.prompt:
        start_prompt_from_words(live, [int(token) for token in ([] if task_tokens is None else task_tokens)], args)
    if source.moments:
        ranks.log(UNUSED_OPTIMIZER)


def train_step(
    data_iterator: Any,
    model: nn.Module,
    optimizer: Any,
    lr_scheduler: Any,
    args: Args,
    timers: Any,
    forward_step_func: Callable[..., tuple[Tensor, Any, Any]],
    mems: Any = None,
    single_step: bool = False,
) -> tuple[Tensor, int, Any]:
    """Take one step, calling `forward_step_func(data_iterator, model, args, timers, mems)` for each microbatch.

    Return the loss averaged over microbatches and ranks, 1 if the update was skipped (else 0), and `mems`.
    With `single_step`, run one microbatch per call, and update once the accumulation is complete.
    After an overflow, rerun `forward_step_func` on the same batches, unless `args.on_overflow` is "skip".
    """
    settings = as_settings(args)
    engine = _script_engine(model, optimizer, settings)
    retries = settings.on_overflow == "retry" and isinstance(engine.scaler, DynamicLossScaler)
    needed = settings.gradient_accumulation_steps
    inputs = data_iterator, args, [] if mems is None else mems

    def forward(data: Any, args: Args, mems: Any) -> tuple[Tensor, Any, Any]:
        return forward_step_func(data, model, args, timers, mems)

    step = engine.script_step = engine.script_step or ScriptStep(engine, needed)
    step.run(forward, inputs, 1 if single_step else needed - step.done, records=retries)
    if step.done < needed:
        return torch.tensor(float(sum_on_device(step.losses()[0])) / ranks.world_size()), 0, step.mems
    engine.script_step = None
    totals: list[float] = []  # the step's total loss in each try

    def attempt() -> StepResult:
        if totals:
            step.run_again()
        result, (total,) = _finish_step(engine, lr_scheduler, step.losses(), settings.clip_grad)
        totals.append(total)
        step.check_same_batches(totals[0], total)
        return result

    result = retry_overflows(attempt, engine.scaler) if retries else attempt()
    return torch.tensor(result.loss), int(result.skipped), step.mems


def _script_engine(model: nn.Module, optimizer: Any, args: Settings) -> Engine:
    """Return the engine attached to `optimizer`. Create one if the user's script built its own model or optimizer."""
    engine = notes(optimizer).get("engine")
    if engine and not isinstance(engine, DDPEngine):
        return engine
    if engine and engine.model is model:
        engine.scaler = engine.optimizer.loss_scaler  # the script may have replaced the scaler
        return engine
    if is_a(model, "deepspeed", "DeepSpeedEngine"):
        raise MastercopyError("a DeepSpeed model must come from setup_model_and_optimizer to be trained here.")
    if args.fsdp:
        raise MastercopyError("with --fsdp, the model and its optimizer must come from setup_model_and_optimizer.")
    adopted = DDPEngine(args)
    adopted.adopt(model, engine.optimizer if engine else optimizer)
    note(optimizer, engine=adopted)
    return adopted
