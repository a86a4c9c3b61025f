"""Pretraining on a corpus: left to right, or by blank infilling."""

import math
import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from torch import nn

import mpu
from arguments import Settings
from arguments.checks import split_shares
from data_utils.corpus import Corpus
from data_utils.corpus_cache import default_cache, tokenised
from data_utils.infilling import BlankInfilling, Objectives
from data_utils.tokenizer import Tokenizer
from data_utils.windows import FramedText, LeftToRight
from mastercopy import ranks
from mastercopy.errors import MastercopyError
from training.evaluation import evaluating, from_each_copy, run
from training.job import Job, Pass, Progress, global_batch_size, own_shares, token_pass
from training.loop import Trainer

_SHORTEST_GLM_SAMPLE = 4
_EVALUATION_SEED = 0  # the same held-out samples for every run, so that losses compare

Sampler = LeftToRight | BlankInfilling


class Pretraining(Job):
    def __init__(self, args: Settings, tokenizer: Tokenizer) -> None:
        if args.pretrained_bert:
            raise MastercopyError("a BERT or RoBERTa can be finetuned here, but not pretrained.")
        if args.block_lm and args.seq_length < _SHORTEST_GLM_SAMPLE:
            raise MastercopyError(f"--block-lm needs a --seq-length of at least {_SHORTEST_GLM_SAMPLE}.")
        self._args, self._tokenizer, self.iterations = args, tokenizer, args.train_iters
        shares = split_shares(args.split)
        shares[1:] = [0 if args.valid_data else shares[1], 0 if args.test_data else shares[2]]
        with ranks.all_or_fail():  # one rank of each node checks the cache, before any other maps it
            if os.environ.get("LOCAL_RANK", "0") == "0":
                for paths in filter(None, (args.train_data, args.valid_data, args.test_data)):
                    self._read(paths, verify=True)
        with ranks.all_or_fail():
            train, valid, test = self._read(args.train_data).divided(shares, args.seed if args.shuffle else None)
            valid = self._read(args.valid_data) if args.valid_data else valid
            test = self._read(args.test_data) if args.test_data else test
        assert train is not None
        parts = {"training": train, "validation": valid, "test": test}
        ranks.log(
            "Corpus: " + "; ".join(f"{n} {len(c):,} documents, {c.size:,} tokens" for n, c in parts.items() if c) + "."
        )
        self.data = {"--train-data (or its --split)": train.fingerprint}
        self._train = self._sampler(train, args.seed)
        self.valid, self.test = (
            self._sampler(c, _EVALUATION_SEED) if c and args.eval_iters else None for c in (valid, test)
        )

    def _read(self, paths: Sequence[str], verify: bool = False) -> Corpus:
        cache = Path(self._args.cache_dir) if self._args.cache_dir else default_cache()
        return Corpus([tokenised(path, self._tokenizer, self._args.text_key, cache, verify) for path in paths])

    def _sampler(self, corpus: Corpus, seed: int) -> Sampler:
        args, tokenizer = self._args, self._tokenizer
        if not args.block_lm:
            return LeftToRight(corpus, tokenizer, args.seq_length, seed, args.sample_one_document)
        text = FramedText(corpus, tokenizer, args.seq_length, args.sample_one_document, args.non_sentence_start)
        objectives = Objectives(**{field.name: getattr(args, field.name) for field in fields(Objectives)})
        return BlankInfilling(text.draw, tokenizer, objectives, seed)

    def is_finished(self, progress: Progress) -> bool:
        return progress.iteration >= self.iterations

    def next_step(self, progress: Progress) -> tuple[int, list[Pass]]:
        numbers = range(progress.samples, progress.samples + global_batch_size(self._args))
        return len(numbers), _passes(self._train, progress.iteration, numbers, self._args.gradient_accumulation_steps)

    def after_step(self, trainer: Trainer) -> None:
        args, iteration = self._args, trainer.progress.iteration
        last = self.is_finished(trainer.progress)
        if self.valid and args.eval_interval and (iteration % args.eval_interval == 0 or last):
            trainer.log.validation(f"Validation after iteration {iteration}", self.evaluate(trainer.model, self.valid))
        if iteration % args.save_interval == 0 or last:
            trainer.save()

    def evaluate(self, model: nn.Module, sampler: Sampler) -> dict[str, float]:
        args = self._args
        passes = 1 if args.eval_batch_size else args.gradient_accumulation_steps
        size = (args.eval_batch_size or 0) * mpu.get_data_parallel_world_size() or global_batch_size(args)
        total, count = 0.0, 0
        with evaluating(model):
            for step in range(args.eval_iters):
                for each in _passes(sampler, step, range(step * size, (step + 1) * size), passes):
                    total, count = total + float(each.loss(run(model, each.batch))), count + each.terms
        totals, counts = zip(*from_each_copy((total, count)), strict=True)
        loss = sum(totals) / sum(counts) if sum(counts) else math.nan
        if not math.isfinite(loss):
            raise MastercopyError(
                "the held-out loss is not finite, and these weights are not saved. "
                "Lower --lr; in fp16, try --bf16 or --fp32-modules."
                if sum(counts)
                else "the held-out texts are too short to hide a span in. Change --split, or give --eval-iters 0."
            )
        return {"loss": loss, "ppl": math.exp(min(loss, 20))}


def _passes(sampler: Sampler, step: int, numbers: range, count: int) -> list[Pass]:
    return [token_pass(sampler.samples(step, numbers, numbers[share])) for share in own_shares(len(numbers), count)]
