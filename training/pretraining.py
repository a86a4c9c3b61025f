"""The pretraining job: predicting a corpus left to right, or by blank infilling."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

import torch
from torch import nn

import mpu
from arguments import Fact, Settings, report_lack
from data_utils.infilling import SHORTEST_CROP
from data_utils.windows import Sampler
from engines.microbatch import Division, Microbatch, global_batch_size, token_microbatch
from mastercopy import MastercopyError
from mastercopy.runs.record import Progress, RunRecord
from mastercopy.runtime import ranks
from model.spec import ModelSpec
from tasks.evaluation import evaluating, gather_data_parallel, run_model
from tasks.language_modelling import perplexity
from training.job import Job
from training.pretraining_data import TRAINING_DATA, Blend, read_splits

_EVALUATION_SEED = 0  # every run gets the same held-out samples, so losses are comparable


class HeldOut(NamedTuple):
    """One corpus's validation or test sampler, with the corpus's share of the blend."""

    name: str
    share: float
    sampler: Sampler


class Pretraining(Job):
    """Trains for a fixed number of steps on weighted corpora. The constructor tokenises any uncached text."""

    def __init__(self, args: Settings, spec: ModelSpec, continued: RunRecord | None = None) -> None:
        spec.framing.check_pretraining_length(spec.seq_length)
        if args.short_seq_prob and spec.seq_length < SHORTEST_CROP + 2:
            raise MastercopyError(f"--short-seq-prob needs a --seq-length of at least {SHORTEST_CROP + 2}.")
        self._args = args
        self._spec = spec
        self.iterations = args.train_iters
        continued = continued or RunRecord()
        train, valid, test = read_splits(args, spec, is_new=continued.progress is None)
        assert train is not None
        splits = {"training": train, "validation": valid, "test": test}
        ranks.log(f"Corpus: {'; '.join(f'{name} {blend.describe()}' for name, blend in splits.items() if blend)}.")
        self._blend = train
        self._has_same_corpora = train.go_on_from(continued)
        self.blend = asdict(train.position)
        self._log_blend(continued.progress or Progress())
        self.data = {TRAINING_DATA: train.position.fingerprint}
        self._train = self._sampler(train, args.seed)
        self.valid = self._held_out(valid)
        self.test = self._held_out(test)
        if not (valid and args.eval_iters):
            report_lack(args, Fact.VALIDATION)
        if not (test or (valid and args.eval_interval)):
            report_lack(args, Fact.EVALUATION)
        if not (valid or test):
            report_lack(args, Fact.HELD_OUT_TEXT)

    def changed_data(self, record: RunRecord) -> list[str]:
        if self._args.resume_if_same:  # with this flag, changed corpus weights count as a different run
            return super().changed_data(record)
        return [] if self._has_same_corpora else [TRAINING_DATA]

    def _passes(self, samples: int) -> dict[str, float]:
        """Return how many epochs of each corpus `samples` samples amount to. Empty if there is only one corpus."""
        given = self._blend.position.given(samples)
        parts = zip(self._blend.parts, self._blend.position.corpora, strict=True)
        passes = {part.name: given[corpus] * self._spec.seq_length / part.corpus.size for part, corpus in parts}
        return passes if len(passes) > 1 else {}

    def _log_blend(self, progress: Progress) -> None:
        passes = self._passes(progress.samples + self.steps_left(progress) * global_batch_size(self._args))
        for part, share in zip(self._blend.parts, self._blend.shares, strict=True):
            if part.name in passes:
                size = f"{len(part.corpus):,} documents, {part.corpus.size:,} tokens"
                ranks.log(f"  {part.name}: share {100 * share:.4g}%, {size}, {passes[part.name]:.3g} passes in the run")

    def _held_out(self, blend: Blend | None) -> list[HeldOut]:
        if not (blend and self._args.eval_iters):
            return []
        parts = zip(blend.parts, blend.shares, strict=True)
        return [HeldOut(part.name, share, self._sampler(Blend([part]), _EVALUATION_SEED)) for part, share in parts]

    def _sampler(self, blend: Blend, seed: int) -> Sampler:
        corpora = [part.corpus for part in blend.parts]
        return self._spec.framing.sampler(corpora, blend.position, self._args, self._spec.seq_length, seed)

    def next_batch(self, progress: Progress) -> tuple[int, list[Microbatch]]:
        indices = range(progress.samples, progress.samples + global_batch_size(self._args))
        division = Division.of_step(self._args, len(indices))
        return len(indices), _microbatches(self._train, progress.iteration, indices, division)

    def validation_is_due(self, progress: Progress) -> bool:
        interval = self._args.eval_interval
        return bool(self.valid and interval) and (progress.iteration % interval == 0 or self.is_finished(progress))

    def save_is_due(self, progress: Progress) -> bool:
        return progress.iteration % self._args.save_interval == 0 or self.is_finished(progress)

    def validate(self, model: nn.Module, progress: Progress) -> tuple[str, dict[str, float]]:
        passes = {f"passes/{name}": count for name, count in self._passes(progress.samples).items()}
        return f"Validation after iteration {progress.iteration}", self.evaluate(model, self.valid) | passes

    def evaluate(self, model: nn.Module, held_out: Sequence[HeldOut]) -> dict[str, float]:
        """Return the mean loss and the perplexity over `--eval-iters` held-out batches.

        Each corpus gets the same number of batches. The overall loss weights each corpus's loss by its share.
        """
        batches = math.ceil(self._args.eval_iters / len(held_out))
        losses = {each.name: self._mean_loss(model, each.sampler, batches) for each in held_out}
        loss = sum(each.share * losses[each.name] for each in held_out)
        by_corpus = {f"loss/{name}": own for name, own in losses.items() if len(losses) > 1}
        return {"loss": loss, "ppl": perplexity(loss), **by_corpus}

    def _evaluation_batch(self) -> tuple[int, Division]:
        """Return the samples in a held-out batch over all ranks, and their division."""
        args = self._args
        size = global_batch_size(args)
        if not args.eval_batch_size:
            return size, Division.of_step(args, size)
        if args.is_rank_invariant:
            return size, Division.by_size(size, args.eval_batch_size)
        return args.eval_batch_size * mpu.get_data_parallel_world_size(), Division.for_each_rank(1)

    def _mean_loss(self, model: nn.Module, sampler: Sampler, batches: int) -> float:
        size, division = self._evaluation_batch()
        losses = []
        counts = []
        with evaluating(model):
            for step in range(batches):
                for each in _microbatches(sampler, step, range(step * size, (step + 1) * size), division):
                    losses.append(each.loss(run_model(model, each.batch)))
                    counts.append(each.num_targets)
        by_rank = gather_data_parallel(list(zip(torch.stack(losses).tolist(), counts, strict=True)))
        scored = [(loss, count) for own in by_rank for loss, count in own if count]
        total = math.fsum(loss for loss, _ in scored)  # exact, so the ranks' order does not matter
        count = sum(count for _, count in scored)
        if not count:
            raise MastercopyError("the held-out texts are too short for a span. Change --split, or set --eval-iters 0.")
        if not math.isfinite(total):
            remedy = "Lower --lr; in fp16, try --bf16 or --fp32-modules."
            raise MastercopyError(f"the held-out loss is not finite, and these weights are not saved. {remedy}")
        return total / count


def _microbatches(sampler: Sampler, step: int, indices: range, division: Division) -> list[Microbatch]:
    shards = division.local_shards(len(indices))
    return [token_microbatch(sampler.samples(step, indices, indices[shard])) for shard in shards]
