"""Overrides of the methods with which Transformers' Trainer saves and resumes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.integrations.deepspeed import deepspeed_load_checkpoint
from transformers.trainer_utils import rotate_checkpoints

from mastercopy import api
from mastercopy.checkpoint.saving import CheckpointWriter, write_and_publish
from mastercopy.checkpoint.source import Source, View
from mastercopy.errors import CheckpointError, MastercopyError, Unsupported, refuse_url, some_of
from mastercopy.formats import trainer_folder
from mastercopy.formats.imports.deepspeed import DeepSpeedCheckpoint
from mastercopy.hf import folders, model_files
from mastercopy.hf.attendance import on_all_ranks_or_rank_0
from mastercopy.hf.model_files import frozen_base, model_to_save, write_model
from mastercopy.hf.restricted_loading import restricted_loading
from mastercopy.hf.schedule import restore_schedule
from mastercopy.hf.stock_saving import flaw_of_stock_save, is_in_engine, load_own_buffers, save_own_buffers
from mastercopy.live import zero
from mastercopy.live.checks import check_masters
from mastercopy.live.dtensor import is_distributed
from mastercopy.live.fp32_layers import keep_out_of_autocast, matching_layers
from mastercopy.live.loading import load_weights
from mastercopy.live.masters import set_master
from mastercopy.live.notes import split_of
from mastercopy.live.optimizer_loading import check_optimizer_fits, load_optimizer
from mastercopy.live.recovery import recover, recover_frozen
from mastercopy.live.state import LiveState
from mastercopy.live.wrappers import is_a, replacing
from mastercopy.runtime import ranks
from mastercopy.storage.atomic_folder import FolderDraft

_SCHEDULE_FILE = "scheduler.pt"


@dataclass
class _SavePlan:
    """What mastercopy will write in one save. Transformers' own ("stock") code writes the rest."""

    state: LiveState | None = None
    model_names: frozenset[str] = frozenset()  # the tensors that go into the Hugging Face model files
    state_names: frozenset[str] = frozenset()  # the tensors that go into the mastercopy checkpoint
    with_optimizer: bool = False


def _is_sharded_at_load(model: Any) -> bool:
    return getattr(model, "is_distributed_loading_by_transformers", False)


class TrainerMixin:
    """A mixin that gives a Transformers Trainer exact fp32 checkpoints, which resume under any engine.

    List it before the Trainer class: `class Mine(TrainerMixin, Seq2SeqTrainer)`. Layers that match
    `fp32_modules` keep fp32 weights and arithmetic under mixed precision.
    """

    args: Any
    state: Any
    model: Any
    model_wrapped: Any
    optimizer: Any
    lr_scheduler: Any
    accelerator: Any
    is_deepspeed_enabled: bool
    is_fsdp_enabled: bool

    def __init__(self, *args: Any, fp32_modules: Sequence[str] = (), **keywords: Any) -> None:
        self._resumed: Source | None = None
        self._checkpoint_plan: _SavePlan | None = None
        self._frozen_at_start: dict[str, int] = {}
        self._left_to_stock: set[str] = set()
        self._checks_first_step = False
        given = (*args, *keywords.values())
        settings = [each for each in given if isinstance(each, transformers.TrainingArguments)]
        for each in settings:
            refuse_url(each.output_dir, "output_dir")
        # Transformers refuses a model that was sharded on loading unless `save_only_model` is set, so set it briefly.
        is_sharded = any(isinstance(each, torch.nn.Module) and _is_sharded_at_load(each) for each in given)
        with replacing(settings[0], save_only_model=True) if settings and is_sharded else nullcontext():
            super().__init__(*args, **keywords)
        self._fp32_modules = [fp32_modules] if isinstance(fp32_modules, str) else list(fp32_modules)
        matching_layers(self.model, self._fp32_modules)  # called only to reject a misspelt pattern early
        if self._fp32_modules and self.is_fsdp_enabled and (self.args.fp16 or self.args.bf16):
            raise Unsupported("fp32_modules is not supported under FSDP, which rounds whole units. Use ZeRO or DDP.")
        if ranks.launched_size() != self.args.world_size:
            problem = f"Transformers sees {self.args.world_size} of the {ranks.launched_size()} ranks"
            raise MastercopyError(f"{problem}, so each would train a model of its own. Set use_cpu=True on a CPU.")
        if self.is_deepspeed_enabled:
            zero.import_deepspeed()

    @property
    def _stock(self) -> Any:
        """Return `super()`, untyped, for calls to Transformers' own methods."""
        return super()

    @property
    def _engine_name(self) -> str:
        if self.is_deepspeed_enabled:
            return trainer_folder.ZERO
        return trainer_folder.FSDP if self.is_fsdp_enabled else trainer_folder.PLAIN

    def _live_state(self) -> LiveState:
        if self.args.save_on_each_node:
            raise Unsupported("save_on_each_node is not supported. Give output_dir a folder that all nodes share.")
        state = LiveState(model_to_save(self), self.optimizer)
        # Before training, ranks may hold different random values for a new layer. The engine will broadcast rank 0's.
        state.weights_may_differ = self.model_wrapped is self.model and not self.state.global_step
        return state

    def _leave_to_stock(self, what: str, reason: object) -> None:
        """Warn once that Transformers' own code will save `what`. Raise if Transformers cannot save it either."""
        saves_optimizer = not self.args.save_only_model and self.args.save_strategy != "no"
        if saves_optimizer and _is_sharded_at_load(self.model):
            remedy = "Transformers' own code cannot save this optimizer either: set save_only_model."
            raise Unsupported(f"{reason} {remedy}")
        if what not in self._left_to_stock:
            self._left_to_stock.add(what)
            ranks.warn(f"saving {what} is left to Transformers' own code, so a resume needs the same layout: {reason}")

    def _leave_all_to_stock(self, reason: object) -> None:
        if flaw := flaw_of_stock_save(self):
            raise Unsupported(f"{reason} Transformers' own code cannot save this model either: its weights {flaw}.")
        self._leave_to_stock("checkpoints", reason)

    def _restricted(self, folder: Path | str | None) -> AbstractContextManager[None]:
        return restricted_loading(Path(folder), self.is_deepspeed_enabled) if folder else nullcontext()

    # Starting and resuming

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **keywords: Any) -> Any:
        if not isinstance(resume_from_checkpoint, bool):
            refuse_url(resume_from_checkpoint, "resume_from_checkpoint")
        folder = None
        self._resumed = None
        if resume_from_checkpoint and self.args.save_on_each_node:
            folder = folders.find_on_each_node(resume_from_checkpoint, self.args.output_dir)
        elif resume_from_checkpoint is True:
            folder, self._resumed = folders.open_latest(Path(self.args.output_dir))
        elif resume_from_checkpoint:
            folder = Path(resume_from_checkpoint)
            self._resumed = folders.open_portable_state(folder)
        with ranks.all_or_fail():
            if folder and self._resumed is None:
                folders.check_stock_engine(folder, self._engine_name)
        return self._stock.train(folder and str(folder), *args, **keywords)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self._resumed is None:
            with self._restricted(resume_from_checkpoint):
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
        with self._restricted(stock_resume):
            prepared = self._stock._prepare_for_training(max_steps, train_dataloader, stock_resume)

        state = self._attach_to_engine(restores_masters=builds_engine and not stock_resume)
        if state is not None:  # hash before resuming, so that frozen weights which the resume changes are saved again
            self._frozen_at_start = model_files.frozen_fingerprints(state)
        if self._resumed is not None and resume_from_checkpoint:
            self._continue_from(Path(resume_from_checkpoint), self._resumed, state)
            self._resumed.close()
        if stock_resume:
            load_own_buffers(self.model, Path(stock_resume))
            # Transformers' resume may have changed any frozen weight, except those of a PEFT adapter's base model.
            base = set() if state is None else frozen_base(self, state)
            self._frozen_at_start = {name: mark for name, mark in self._frozen_at_start.items() if name in base}
        self._checks_first_step = self.is_deepspeed_enabled and state is not None
        return prepared

    def _maybe_log_save_evaluate(self, *args: Any, **keywords: Any) -> None:
        """After the first step, check that the masters match the weights, which a callback may have set directly."""
        if self._checks_first_step:
            self._checks_first_step = False
            try:
                state = self._live_state()
                check_masters(state, state.tensors)
            except Unsupported as reason:
                self._leave_all_to_stock(reason)
        self._stock._maybe_log_save_evaluate(*args, **keywords)

    def _attach_to_engine(self, restores_masters: bool) -> LiveState | None:
        """Return a `LiveState` for the newly built engine, or None if mastercopy does not support its layout."""
        try:
            state = self._live_state()
            self._refuse_hidden_masters(state)
            if restores_masters:
                recover(state, state.tensors)
        except Unsupported as reason:
            self._leave_all_to_stock(reason)
            for tensor in (*self.model.parameters(), *self.model.buffers()):
                set_master(tensor, None)
            return None
        state.drop_unused_backups(state.tensors)
        if state.unreachable_state and not self.args.save_only_model:
            self._leave_to_stock("the optimizer", f"our checkpoints cannot hold {some_of(state.unreachable_state)}.")
        return state

    def _refuse_hidden_masters(self, state: LiveState) -> None:
        """Raise if the optimizer's fp32 masters cannot be found, or if its `eval()` would change them alone."""
        trained = [name for name in state.tensors if name not in state.frozen and name not in state.buffers]
        tensors = [state.tensor(name) for name in trained]
        if state.store.other_trained_params(tensors) and (half := list(filter(state.is_only_half, trained))):
            raise Unsupported(f"the optimizer steps copies of {some_of(half)}, and nothing says which is which.")
        has_masters = any(state.store.live_master(tensor) is not None for tensor in tensors)
        if has_masters and hasattr(state.store.optimizer, "eval") and self.args.eval_strategy != "no":
            raise Unsupported(
                "this optimizer's eval() changes the masters and not the weights, so nothing could be saved after an "
                "evaluation. Use it without DeepSpeed, or set eval_strategy to 'no'."
            )

    def _continue_from(self, folder: Path, source: Source, state: LiveState | None) -> None:
        """Restore the weights, optimizer and schedule from `folder`, falling back to Transformers' own loading."""
        saved_by_stock = isinstance(source, DeepSpeedCheckpoint)
        if saved_by_stock and (state is None or state.unreachable_state):
            self._resume_by_stock(folder)
            return
        if state is None:
            raise CheckpointError(f"{folder} cannot be resumed under this layout, for the reason that was just given.")
        if source.record["has_optimizer"]:
            check_optimizer_fits(state, source)
            self._restore_weights(state, source, folder)
            self._restore_optimizer(state, source, folder)
            return
        if trainer_folder.stock_optimizer_files(folder):
            self._resume_by_stock(folder)
        else:
            ranks.warn(f"{folder} holds no optimizer state: the optimizer and the schedule start afresh.")
        self._restore_weights(state, source, folder)

    def _restore_weights(self, state: LiveState, source: Source, folder: Path) -> None:
        weights = model_files.WithFrozen(source, folder, state)
        load_weights(state, weights, may_lack={*state.frozen, *weights.present, *source.record.get("left_out", ())})

    def _restore_optimizer(self, state: LiveState, source: Source, folder: Path) -> None:
        stock = source if isinstance(source, DeepSpeedCheckpoint) else None
        schedule = (stock and stock.schedule) or torch.load(folder / _SCHEDULE_FILE, weights_only=True)
        restore_schedule(self.lr_scheduler, schedule, state, source)
        load_optimizer(state, source)
        if self.is_deepspeed_enabled:
            zero.load_loss_scale(self.model_wrapped, stock.loss_scale if stock else source.record["loss_scale"])
        else:
            self._stock._load_scaler(str(folder))

    def _resume_by_stock(self, folder: Path) -> None:
        folders.check_stock_engine(folder, self._engine_name)
        with self._restricted(folder):
            if self.is_deepspeed_enabled:
                is_adapter = is_a(self.model, "peft", "PeftModel")
                deepspeed_load_checkpoint(self.model_wrapped, str(folder), load_module_strict=not is_adapter)
            self._stock._load_optimizer_and_scheduler(str(folder))
            self._stock._load_scaler(str(folder))

    def _load_best_model(self) -> None:
        folder = Path(self.state.best_model_checkpoint)
        if trainer_folder.is_ours(folder):
            self._restore_weights(self._live_state(), trainer_folder.open_state(folder), folder)
        else:
            with self._restricted(folder):
                self._stock._load_best_model()

    # Saving

    def _plan(self, for_checkpoint: bool) -> _SavePlan:
        """Decide what mastercopy can save, running every check before anything is written."""
        try:
            state = self._live_state()
            base = frozen_base(self, state)
            model_names = frozenset(state.tensors.keys() - base)
            state_names: frozenset[str] = frozenset()
            if for_checkpoint:
                unchanged = model_files.unchanged_frozen(state, self._frozen_at_start)
                # A resume does not read PEFT's adapter files, so their tensors must also go into our checkpoint.
                state_names = frozenset(state.tensors.keys() - (unchanged & base if base else unchanged))
            names = [name for name in state.tensors if name in model_names or name in state_names]
            recover_frozen(state, names)
            state.check(names, with_optimizer=False)
        except Unsupported as reason:
            self._leave_all_to_stock(reason)
            return _SavePlan()
        plan = _SavePlan(state, model_names, state_names)
        if for_checkpoint and not self.args.save_only_model:
            try:
                state.check(names, with_optimizer=True)
                plan.with_optimizer = True
            except Unsupported as reason:
                self._leave_to_stock("the optimizer", reason)
        return plan

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the Hugging Face model files in fp32.

        Every rank must call this, except that rank 0 may call it alone if each rank holds the whole model.
        """
        refuse_url(output_dir, "output_dir")
        is_sharded = any(is_distributed(each) or split_of(each) for each in self.model.parameters())
        if self._checkpoint_plan or self._engine_name != trainer_folder.PLAIN or is_sharded:
            self._save_model(output_dir, _internal_call)
        elif self.args.save_on_each_node:  # each node's first rank may be the only one to call
            with ranks.alone():
                self._save_model(output_dir, _internal_call)
        else:
            on_all_ranks_or_rank_0(self.state.global_step, lambda: self._save_model(output_dir, _internal_call))

    def _save_model(self, output_dir: str | None, _internal_call: bool) -> None:
        plan = self._checkpoint_plan or self._plan(for_checkpoint=False)
        if plan.state is None:
            # Under DeepSpeed, Transformers saves the engine's module even if `self.model` has been replaced.
            is_outside = self.is_deepspeed_enabled and not is_in_engine(self)
            model = model_to_save(self)
            model = self.model if model is self.model_wrapped else model
            with replacing(self, model=model, is_deepspeed_enabled=self.is_deepspeed_enabled and not is_outside):
                self._stock.save_model(output_dir, _internal_call)
            return
        write_model(self, plan.state, plan.model_names, output_dir or self.args.output_dir)
        if self.args.push_to_hub and not _internal_call:
            self._stock.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not (self._checkpoint_plan and self._checkpoint_plan.with_optimizer):
            self._stock._save_optimizer_and_scheduler(output_dir)
        elif self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, _SCHEDULE_FILE))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        plan = self._plan(for_checkpoint=True)
        run = Path(self._stock._get_output_dir(trial=trial))
        folder = run / f"checkpoint-{self.state.global_step}"
        if not self.args.save_on_each_node:
            folders.prepare_for_saving(folder, is_ours=plan.state is not None)
        # Turn off Transformers' deletion of old checkpoints until the mastercopy subfolder is written.
        limit = self.args.save_total_limit
        stock_limit = limit if plan.state is None else None
        with replacing(self, _checkpoint_plan=plan), replacing(self.args, save_total_limit=stock_limit):
            self._stock._save_checkpoint(model, trial)
        if plan.state is None:
            save_own_buffers(self.model, folder)
            return
        ranks.all_sum(0)  # wait until every rank has written its random state
        record = {
            "iteration": self.state.global_step,
            "has_optimizer": plan.with_optimizer,
            "left_out": sorted(plan.state.tensors.keys() - plan.state_names),
            "loss_scale": zero.loss_scale_state(self.model_wrapped) if self.is_deepspeed_enabled else {},
            "trainer_files": ranks.run_on_rank_0(lambda: trainer_folder.sync_and_checksum(folder)),
        }
        tensors = View(plan.state, plan.state_names)
        draft = FolderDraft(folder / trainer_folder.STATE)
        write_and_publish(CheckpointWriter(draft, tensors, record, with_optimizer=plan.with_optimizer))
        ranks.run_on_rank_0(lambda: rotate_checkpoints(str(run), limit, self.state.best_model_checkpoint))


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` with exact fp32 checkpoints. It takes the same arguments, plus `fp32_modules`."""
