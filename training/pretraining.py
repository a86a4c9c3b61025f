"""The pretraining job: predicting a corpus left to right, or by blank infilling."""

import math
import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

import torch
from torch import nn

import mpu
from arguments import Settings
from arguments.checks import split_shares
from data_utils.corpus import Corpus
from data_utils.corpus_cache import default_cache, tokenised
from data_utils.infilling import SHORTEST_CROP, BlankInfilling, Objectives
from data_utils.windows import CausalSampler, DocumentSampler
from engines.microbatch import Microbatch, global_batch_size, local_shards, token_microbatch
from mastercopy import MastercopyError, ranks
from mastercopy.run_record import Progress
from model.spec import ModelSpec
from tasks.evaluation import evaluating, gather_data_parallel, run_model
from training.job import Job

_SHORTEST_GLM_SAMPLE = 4
_EVALUATION_SEED = 0  # the same held-out samples for every run, so that losses compare

Sampler = CausalSampler | BlankInfilling


class Pretraining(Job):
    """A fixed number of iterations over a corpus. Building it tokenises the corpus, unless that is cached."""

    def __init__(self, args: Settings, spec: ModelSpec) -> None:
        spec.require_language_model("pretraining")
        if spec.config.block_lm and spec.seq_length < _SHORTEST_GLM_SAMPLE:
            raise MastercopyError(f"--block-lm needs a --seq-length of at least {_SHORTEST_GLM_SAMPLE}.")
        if args.short_seq_prob and spec.seq_length < SHORTEST_CROP + 2:
            raise MastercopyError(f"--short-seq-prob needs a --seq-length of at least {SHORTEST_CROP + 2}.")
        self._args = args
        self._spec = spec
        self.iterations = args.train_iters
        train, valid, test = self._read_splits()
        assert train is not None
        parts = {"training": train, "validation": valid, "test": test}
        sizes = [f"{name} {len(part):,} documents, {part.size:,} tokens" for name, part in parts.items() if part]
        ranks.log(f"Corpus: {'; '.join(sizes)}.")
        self.data = {"--train-data (or its --split)": train.fingerprint}
        self._train = self._sampler(train, args.seed)
        self.valid = self._sampler(valid, _EVALUATION_SEED) if valid and args.eval_iters else None
        self.test = self._sampler(test, _EVALUATION_SEED) if test and args.eval_iters else None

    def _read_splits(self) -> tuple[Corpus | None, ...]:
        args = self._args
        with ranks.all_or_fail():  # one rank of each node checks the cache, before any other maps it
            if os.environ.get("LOCAL_RANK", "0") == "0":
                for paths in filter(None, (args.train_data, args.valid_data, args.test_data)):
                    self._read(paths, verify=True)
        train_share, valid_share, test_share = split_shares(args.split)
        shares = [train_share, 0 if args.valid_data else valid_share, 0 if args.test_data else test_share]
        with ranks.all_or_fail():
            train, valid, test = self._read(args.train_data).split(shares, args.seed if args.shuffle else None)
            valid = self._read(args.valid_data) if args.valid_data else valid
            return train, valid, self._read(args.test_data) if args.test_data else test

    def _read(self, paths: Sequence[str], verify: bool = False) -> Corpus:
        cache = Path(self._args.cache_dir) if self._args.cache_dir else default_cache()
        return Corpus([tokenised(path, self._spec.tokenizer, self._args.text_key, cache, verify) for path in paths])

    def _sampler(self, corpus: Corpus, seed: int) -> Sampler:
        args, spec = self._args, self._spec
        length = spec.seq_length
        if not spec.config.block_lm:
            return CausalSampler(corpus, spec.tokenizer, length, seed, args.sample_one_document)
        text = DocumentSampler(corpus, spec.tokenizer, length, args.sample_one_document, args.non_sentence_start)
        flags = spec.flag_values(args)
        objectives = Objectives(**{field.name: flags[field.name] for field in fields(Objectives)})
        return BlankInfilling(text.draw, spec.tokenizer, objectives, seed)

    def next_batch(self, progress: Progress) -> tuple[int, list[Microbatch]]:
        indices = range(progress.samples, progress.samples + global_batch_size(self._args))
        count = self._args.gradient_accumulation_steps
        return len(indices), _microbatches(self._train, progress.iteration, indices, count)

    def validation_is_due(self, progress: Progress) -> bool:
        interval = self._args.eval_interval
        return bool(self.valid and interval) and (progress.iteration % interval == 0 or self.is_finished(progress))

    def save_is_due(self, progress: Progress) -> bool:
        return progress.iteration % self._args.save_interval == 0 or self.is_finished(progress)

    def validate(self, model: nn.Module, progress: Progress) -> tuple[str, dict[str, float]]:
        assert self.valid is not None
        return f"Validation after iteration {progress.iteration}", self.evaluate(model, self.valid)

    def evaluate(self, model: nn.Module, sampler: Sampler) -> dict[str, float]:
        """Return the mean loss and the perplexity over `--eval-iters` held-out batches."""
        args = self._args
        per_step = 1 if args.eval_batch_size else args.gradient_accumulation_steps
        size = (args.eval_batch_size or 0) * mpu.get_data_parallel_world_size() or global_batch_size(args)
        losses = []
        count = 0.0
        with evaluating(model):
            for step in range(args.eval_iters):
                for each in _microbatches(sampler, step, range(step * size, (step + 1) * size), per_step):
                    losses.append(each.loss(run_model(model, each.batch)))
                    count += each.num_targets
        total = sum(torch.stack(losses).tolist())
        total, count = map(sum, zip(*gather_data_parallel((total, count)), strict=True))
        if not count:
            raise MastercopyError("the held-out texts are too short for a span. Change --split, or set --eval-iters 0.")
        if not math.isfinite(total):
            remedy = "Lower --lr; in fp16, try --bf16 or --fp32-modules."
            raise MastercopyError(f"the held-out loss is not finite, and these weights are not saved. {remedy}")
        return {"loss": total / count, "ppl": math.exp(min(total / count, 20))}


def _microbatches(sampler: Sampler, step: int, indices: range, count: int) -> list[Microbatch]:
    shards = local_shards(len(indices), count)
    return [token_microbatch(sampler.samples(step, indices, indices[shard])) for shard in shards]
