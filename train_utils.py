"""Building a model and its optimizer, giving it pretrained weights, and taking one training step."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from arguments import GENERATE, Settings, as_settings
from fp16 import FP16_Module, FP16_Optimizer
from fp16.apex import apex_adam
from mastercopy import ranks
from mastercopy.device import current_device
from mastercopy.errors import MastercopyError
from mastercopy.glm_names import HEAD_PREFIXES, optimizer_groups
from mastercopy.live.masters import skip_fp32_backups
from mastercopy.live.patterns import matching_layers
from mastercopy.live.state import LiveState
from mastercopy.live.wrappers import unwrap
from mastercopy.sources.base import Source
from model import GLMModel, RunOptions
from model.classifier import Backbone
from model.encoder import EncoderClassifier
from training import deepspeed_engine, precision
from training.blueprint import Blueprint, settle
from training.ddp import data_parallel
from training.engines import engine_of, register
from training.origin import Origin, given_origin, open_source
from training.schedule import AnnealingLR
from training.weights import draw_weights, take_weights

Args = Settings | Namespace
ForwardStep = Callable[[Any, nn.Module, Any, Any, Any], tuple[Tensor, Any, Any]]


def get_model(
    args: Args,
    model_type: str | None = None,
    multi_token: bool = True,
    num_labels: int | None = None,
    spell_length: int | None = None,
    *,
    for_inference: Blueprint | None = None,
) -> nn.Module:
    """A model with fresh weights, in its precision and under DDP where there are several ranks.

    One built `for_inference` has neither, and will keep no fp32 values: load its weights next.
    """
    if for_inference:
        return _build_for_inference(for_inference)
    blueprint = _blueprint_for_script(as_settings(args), model_type, num_labels, spell_length)
    settings = replace(blueprint.args, deepspeed=False, zero_stage=None)
    model = _build(replace(blueprint, args=settings))
    draw_weights(LiveState(model), settings.seed)
    return model if as_settings(args).deepspeed else data_parallel(model, precision.reduces_in_fp32(settings))


def setup_model_and_optimizer(
    args: Args,
    model_type: str | None = None,
    multi_token: bool = True,
    num_labels: int | None = None,
    spell_length: int | None = None,
    *,
    blueprint: Blueprint | None = None,
    fresh_weights: bool = True,
) -> tuple[nn.Module, Any, AnnealingLR]:
    """The model under its engine, the optimizer and the schedule. Without `fresh_weights`, load some next."""
    settings = as_settings(args)
    blueprint = blueprint or _blueprint_for_script(settings, model_type, num_labels, spell_length)
    model = _build(blueprint)
    if settings.deepspeed:
        adam = _adam(get_optimizer_param_groups(model), settings)
        engine = deepspeed_engine.DeepSpeedEngine(model, adam, precision.loss_scaler(settings), settings)
        register(engine)
        model, optimizer = engine.model, engine.optimizer
    else:
        model = data_parallel(model, precision.reduces_in_fp32(settings))
        optimizer = get_optimizer(get_optimizer_param_groups(model), settings)
    if fresh_weights:
        draw_weights(LiveState(model, optimizer), settings.seed)
    return model, optimizer, get_learning_rate_scheduler(optimizer, settings)


def _blueprint_for_script(
    args: Settings, model_type: str | None, num_labels: int | None, spell_length: int | None
) -> Blueprint:
    if spell_length is not None:
        raise MastercopyError("spell_length is refused: continuous prompts are not supported.")
    if model_type not in (None, "generation", "multiple_choice", "classification"):
        raise MastercopyError(f"model_type {model_type!r} is not None, generation, multiple_choice or classification.")
    origin = given_origin(args) if args.load_pretrained or args.load or args.pretrained_bert else Origin()
    blueprint = settle(args, origin, needs_tokenizer=False)
    if model_type in (None, "generation") or args.cloze_eval:
        return blueprint
    return blueprint.with_head(num_labels or 1)


def _build(blueprint: Blueprint) -> nn.Module:
    args = blueprint.args
    options = RunOptions(
        args.hidden_dropout,
        args.attention_dropout,
        args.output_dropout,
        args.attention_scale,
        args.checkpoint_num_layers if args.checkpoint_activations else 0,
        args.compile,
    )
    with _creating_weights(args):
        module = (EncoderClassifier if blueprint.config.encoder else GLMModel)(blueprint.config, options)
    module.tokenizer = blueprint.tokenizer
    if args.freeze_transformer:
        _freeze(module, args.tune_prefix_layers or 0)
    if not (args.fp16 or args.bf16):
        return module
    patterns = precision.fp32_patterns(args)
    for layer in matching_layers(module, patterns):
        layer.float()
    rounded = precision.weight_dtype(args) != torch.float32
    return FP16_Module(module, precision.compute_dtype(args), patterns, rounded)


@contextmanager
def _creating_weights(args: Settings) -> Iterator[None]:
    """Layers that are built in this context are at once where they will stay, in their dtype.

    Their values come later. Built in fp32 on the host, they would cost every rank 4 bytes a parameter there.
    """
    if args.zero_stage == 3:
        with deepspeed_engine.partitioning(args):
            yield
        return
    usual = torch.get_default_dtype()
    torch.set_default_dtype(precision.weight_dtype(args))
    try:
        with current_device():
            yield
    finally:
        torch.set_default_dtype(usual)


def _build_for_inference(blueprint: Blueprint) -> nn.Module:
    """Of DeepSpeed's stages only the third divides anything that inference has."""
    args = blueprint.args
    if args.zero_stage == 3:
        model = deepspeed_engine.for_inference(_build(blueprint), args)
    else:
        if args.deepspeed:
            ranks.log(f"Notice: ZeRO stage {args.zero_stage} has no effect where nothing is trained.")
        model = _build(replace(blueprint, args=replace(args, deepspeed=False, zero_stage=None)))
    skip_fp32_backups(model.parameters())
    return model


def _freeze(module: Backbone, trained_layers: int) -> None:
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name.startswith(HEAD_PREFIXES))
    for block in module.blocks()[:trained_layers]:
        block.requires_grad_(True)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise MastercopyError("--freeze-transformer leaves nothing to train here. Add --tune-prefix-layers N.")


def get_optimizer_param_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Matrices and embeddings, which decay; then biases and LayerNorm parameters, which do not."""
    trained = {name: parameter for name, parameter in unwrap(model).named_parameters() if parameter.requires_grad}
    decayed, plain = ([trained[name] for name in names] for names in optimizer_groups(list(trained)))
    return [{"params": decayed}, {"params": plain, "weight_decay": 0.0}]


def _adam(param_groups: Iterable[dict[str, Any]], args: Settings) -> torch.optim.Optimizer:
    betas = args.adam_beta1, args.adam_beta2
    settings: dict[str, Any] = {"lr": args.lr, "betas": betas, "eps": args.adam_eps, "weight_decay": args.weight_decay}
    if _suits_apex(args) and (fused_adam := apex_adam()):
        return fused_adam(param_groups, **settings)
    return torch.optim.AdamW(param_groups, fused=True, **settings)


def _suits_apex(args: Settings) -> bool:
    """Whether Apex's Adam is right for this run.

    It cannot run on the host. At ZeRO stage 0 it makes DeepSpeed flatten the masters in a way of its own.
    It counts a step for each call, and stage 3 calls it once for each sub-group of the parameters.
    """
    return not (args.no_apex or args.cpu_optimizer) and (not args.deepspeed or args.zero_stage in (1, 2))


def get_optimizer(param_groups: Iterable[dict[str, Any]], args: Args) -> FP16_Optimizer:
    settings = as_settings(args)
    scaler = precision.loss_scaler(settings)
    optimizer = FP16_Optimizer(_adam(param_groups, settings), dynamic_loss_scale=settings.fp16)
    optimizer.loss_scaler = scaler
    return optimizer


def get_learning_rate_scheduler(optimizer: Any, args: Args) -> AnnealingLR:
    settings = as_settings(args)
    length = max(1, settings.lr_decay_iters or settings.train_iters)
    warmup = min(settings.warmup, 0.5) * length
    return AnnealingLR(
        optimizer, settings.lr, warmup, length - warmup, settings.lr_decay_style, -1, settings.lr_decay_ratio
    )


def load_pretrained(model: nn.Module, checkpoint_path: str | Source, args: Args, task_tokens: Any = None) -> None:
    """Set the masters and the weights from a checkpoint or a Hugging Face GPT-2. All ranks call."""
    if task_tokens is not None:
        raise MastercopyError("task_tokens is refused: continuous prompts are not supported.")
    source = (
        checkpoint_path if isinstance(checkpoint_path, Source) else open_source(str(checkpoint_path), prefer_best=True)
    )
    take_weights(LiveState(model), source, as_settings(args))
    if source.moments and as_settings(args).program != GENERATE:
        ranks.log("Notice: its optimizer state is unused. To continue that run, give it to --load.")


def train_step(
    data_iterator: Any,
    model: nn.Module,
    optimizer: Any,
    lr_scheduler: Any,
    args: Args,
    timers: Any,
    forward_step_func: ForwardStep,
    mems: Any = None,
    single_step: bool = False,
) -> tuple[Tensor, int, Any]:
    """One update, from a call of `forward_step_func(data_iterator, model, args, timers, mems)` for each pass.

    Gives the loss averaged over passes and ranks, 1 if the update was skipped, and `mems`. With
    `single_step` it makes one pass, and updates when enough of them have been made.
    """
    settings, engine = as_settings(args), engine_of(model, optimizer)
    needed, losses, skipped = settings.gradient_accumulation_steps, [], False
    mems = [] if mems is None else mems
    for _ in range(1 if single_step else needed - engine.passes):
        engine.passes += 1
        with engine.one_pass(last=engine.passes == needed):
            loss, mems, _ = forward_step_func(data_iterator, model, args, timers, mems)
            engine.backward(loss / needed)
        losses.append(loss.detach().float().view(()))
    # Read before the update is queued, so that a GPU runs that while the host prepares the next step.
    (total,) = ranks.all_sum(float(torch.stack(losses).mean()))
    if engine.passes == needed:
        skipped = engine.update(settings.clip_grad).skipped
        if lr_scheduler is not None and not skipped:
            lr_scheduler.step()
    return torch.tensor(total / ranks.world_size()), int(skipped), mems
