"""Transformers' Trainer, saving exact fp32 weights and resuming under any ZeRO stage and number of ranks."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import rotate_checkpoints

from mastercopy import api, ranks, trainer_folder
from mastercopy.disk import unused_name
from mastercopy.errors import CheckpointError, some_of
from mastercopy.live import zero
from mastercopy.live.autocast import keep_out_of_autocast
from mastercopy.live.patterns import matching_layers
from mastercopy.live.state import LiveState
from mastercopy.live.wrappers import is_a
from mastercopy.loading import load_optimizer, load_weights
from mastercopy.saving import Save
from mastercopy.sources.base import Source
from mastercopy.sources.deepspeed import DeepSpeedCheckpoint
from mastercopy.sources.opening import DEEPSPEED, identify, open_identified
from mastercopy.sources.views import View

__all__ = ["Trainer", "TrainerMixin"]
_SCHEDULE_FILE = "scheduler.pt"


class TrainerMixin:
    """Put it before a subclass of Transformers' Trainer: `class Mine(TrainerMixin, Seq2SeqTrainer)`.

    Layers that match `fp32_modules` keep fp32 weights and arithmetic under mixed precision.
    """

    args: Any
    state: Any
    model: Any
    model_wrapped: Any
    optimizer: Any
    lr_scheduler: Any
    accelerator: Any
    is_deepspeed_enabled: bool
    _resumed: Source | None = None

    def __init__(self, *args: Any, fp32_modules: Sequence[str] = (), **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._fp32_modules = [fp32_modules] if isinstance(fp32_modules, str) else list(fp32_modules)
        matching_layers(self.model, self._fp32_modules)  # a misspelt pattern fails now
        if self.args.save_on_each_node:
            raise CheckpointError("save_on_each_node is not supported. Give output_dir a folder that all nodes share.")
        if ranks.launched_size() != self.args.world_size:
            ranks.warn(
                "Transformers counts other ranks than were launched, so they share no data. Set use_cpu=True on a CPU."
            )
        if self.is_deepspeed_enabled:
            zero.import_deepspeed()

    @property
    def _stock(self) -> Any:
        return super()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **keywords: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _newest_whole(Path(self.args.output_dir))
        self._resumed = _portable_state(Path(resume_from_checkpoint)) if resume_from_checkpoint else None
        return self._stock.train(resume_from_checkpoint and str(resume_from_checkpoint), *args, **keywords)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self._resumed is None:
            self._stock._load_from_checkpoint(resume_from_checkpoint, model)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        builds_engine = self.is_deepspeed_enabled and self.model_wrapped is self.model
        for layer in matching_layers(self.model, self._fp32_modules):
            keep_out_of_autocast(layer)
        if builds_engine and self._fp32_modules:
            zero.use_autocast(self.accelerator.state.deepspeed_plugin.deepspeed_config, self.model)
        elif builds_engine:
            api.remember_fp32(self.model)
        stock_resume = resume_from_checkpoint if self._resumed is None else None
        prepared = self._stock._prepare_for_training(max_steps, train_dataloader, stock_resume)
        if builds_engine and not stock_resume:
            api.restore_fp32(self.model_wrapped)
        elif builds_engine:
            self._live_state().drop_needless_notes()
        if self._resumed is not None and resume_from_checkpoint:
            self._continue_from(Path(resume_from_checkpoint), self._resumed)
        return prepared

    def _live_state(self) -> LiveState:
        return LiveState(self.model_wrapped, self.optimizer)

    def _take_weights(self, source: Source) -> LiveState:
        state = self._live_state()
        # Stock DeepSpeed's frozen weights are rounded, and the model's own are not.
        load_weights(
            state, View(source, source.tensors.keys() - (source.widened & state.frozen)), may_lack=state.frozen
        )
        return state

    def _continue_from(self, folder: Path, source: Source) -> None:
        state, stock = self._take_weights(source), source if isinstance(source, DeepSpeedCheckpoint) else None
        if (folder / "optimizer.pt").exists():
            self._stock._load_optimizer_and_scheduler(str(folder))
        elif source.record["has_optimizer"]:
            load_optimizer(state, source)
            schedule = (
                stock.schedule if stock and stock.schedule else torch.load(folder / _SCHEDULE_FILE, weights_only=True)
            )
            self._restore_schedule(schedule, source.record.get("rates") or schedule.get("_last_lr", []))
        else:
            ranks.warn(f"{folder} holds no optimizer state: the optimizer and the schedule start afresh.")
        if self.is_deepspeed_enabled:
            zero.load_loss_scale(self.model_wrapped, stock.loss_scale if stock else source.record["loss_scale"])
        else:
            self._stock._load_scaler(str(folder))

    def _restore_schedule(self, saved: dict[str, Any], rates: list[float]) -> None:
        groups = self.optimizer.param_groups
        if len(rates) != len(groups):  # DeepSpeed drops groups without parameters
            saved = {key: value for key, value in saved.items() if not isinstance(value, list)}
            saved, rates = self.lr_scheduler.state_dict() | saved, rates[:1] * len(groups)
        self.lr_scheduler.load_state_dict(saved)
        if not rates:  # DeepSpeed's own schedules set the rate themselves
            self.lr_scheduler.scheduler.step(saved["last_batch_iteration"])
        for group, rate in zip(groups, rates, strict=False):
            group["lr"] = rate

    def _load_best_model(self) -> None:
        folder = Path(self.state.best_model_checkpoint)
        if trainer_folder.is_ours(folder):
            self._take_weights(trainer_folder.open_state(folder))
        else:
            self._stock._load_best_model()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """All ranks call."""
        folder, writes = output_dir or self.args.output_dir, ranks.rank() == 0
        with api.whole_fp32(self.model_wrapped, self.optimizer, on_this_rank=writes) as model, ranks.together():
            if writes and (is_a(model, "transformers", "PreTrainedModel") or is_a(model, "peft", "PeftModel")):
                self._stock._save(folder)
            elif writes:  # safetensors refuses tensors that share memory
                self._stock._save(folder, {name: value.clone() for name, value in model.state_dict().items()})
                if hasattr(model, "save_pretrained"):
                    model.save_pretrained(folder)
        if self.args.push_to_hub and not _internal_call:
            self._stock.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        state = self._live_state()
        if state.unsaved_optimizer_state and state.is_collective:
            raise CheckpointError(
                f"sharded optimizer state that lacks its parameter's shape cannot be saved: "
                f"{some_of(state.unsaved_optimizer_state)}. Use AdamW, or save_only_model."
            )
        if state.unsaved_optimizer_state:
            self._stock._save_optimizer_and_scheduler(output_dir)
        elif self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, _SCHEDULE_FILE))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        run = Path(self._stock._get_output_dir(trial=trial))
        folder = run / f"checkpoint-{self.state.global_step}"
        ranks.decided_once(lambda: _begin(folder))
        # Older checkpoints must outlive this one's writing.
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            self._stock._save_checkpoint(model, trial)
        finally:
            self.args.save_total_limit = limit
        ranks.total(0)  # every rank has written its random state
        state = self._live_state()
        with_optimizer = not (self.args.save_only_model or state.unsaved_optimizer_state)
        record = {
            "iteration": self.state.global_step,
            "has_optimizer": with_optimizer,
            "rates": [float(group["lr"]) for group in self.optimizer.param_groups],
            "loss_scale": zero.loss_scale_state(self.model_wrapped) if self.is_deepspeed_enabled else {},
            "trainer_files": ranks.decided_once(lambda: trainer_folder.seal(folder)),
        }
        changing = View(state, state.tensors.keys() - state.frozen)
        Save(folder / trainer_folder.STATE, changing, record, with_optimizer=with_optimizer).now()
        ranks.decided_once(lambda: rotate_checkpoints(str(run), limit, self.state.best_model_checkpoint))


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` with the same arguments, and `fp32_modules`."""


def _portable_state(folder: Path) -> Source | None:
    """The masters and moments of our folder, or of the stock Trainer's under ZeRO. None leaves it to the stock code."""
    if not (folder / "trainer_state.json").exists():
        raise CheckpointError(f"{folder} has no trainer_state.json. Give a whole checkpoint-N folder of a Trainer.")
    if trainer_folder.is_ours(folder):
        return trainer_folder.open_state(folder)
    with ranks.together():
        kind, where = identify(str(folder), prefer_masters=True)
        source = open_identified(kind, where) if kind == DEEPSPEED else None
    return source if source and source.moments else None


def _begin(folder: Path) -> None:
    if folder.exists():
        os.rename(folder, unused_name(folder.parent, f"superseded-{folder.name}"))
    (folder / trainer_folder.STATE).mkdir(parents=True)  # empty, it marks the folder as unfinished


def _newest_whole(run: Path) -> str:
    def listed() -> list[tuple[int, str]]:
        matches = (re.fullmatch(r"checkpoint-([0-9]+)", path.name) for path in run.glob("checkpoint-*"))
        return sorted(((int(match[1]), str(run / match[0])) for match in matches if match), reverse=True)

    for _, name in ranks.decided_once(listed):
        folder = Path(name)
        try:
            _portable_state(folder)
        except CheckpointError as error:
            ranks.warn(f"resuming passes over {folder}: {error}")
            ranks.decided_once(lambda: os.rename(folder, unused_name(run, f"damaged-{folder.name}")))  # noqa: B023
        else:
            return name
    raise CheckpointError(
        f"{run} holds no whole checkpoint to resume from. Leave resume_from_checkpoint out to start afresh."
    )
