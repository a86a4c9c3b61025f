"""Training and evaluating on any multiple-choice or classification dataset."""

import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from arguments import PREDICT, Settings
from data_utils.batching import PackedBatch, pack, share_context
from data_utils.readers.finding import split_files
from data_utils.readers.records import ROW_SUFFIXES, read_rows
from data_utils.readers.saved_datasets import saved_files
from engines.microbatch import Microbatch, empty_microbatch, token_microbatch
from mastercopy import MastercopyError
from mastercopy.runtime import ranks
from mastercopy.runtime.device import to_device
from mastercopy.runtime.messages import quiet
from model.backbone import ModelOutput
from model.spec import ModelSpec
from tasks.choices.dataset import Dataset, Example
from tasks.choices.encoding import Text, choose_encoding
from tasks.choices.pattern import Cut
from tasks.evaluation import map_batches, run_model
from tasks.task import DEV, STEMS, TEST, TRAIN, Evaluation, Task

_FLAGS = ("cloze_eval", "pattern_id", "multi_token", "few_superglue", "valid_data", "test_data")
_PROMPT_FLAGS = ("continuous_prompt", "num_prompt_tokens", "prefix_prompt", "prompt_func", "prompt_init")
ABSENT_CHOICE = -10000.0

Choice = tuple[int, Sequence[float]]  # (index of the model's pick, probability of each option)


class ChoiceTask(Task):
    def __init__(self, make_dataset: Callable[[Settings], Dataset], args: Settings, spec: ModelSpec) -> None:
        super().__init__(args, spec)
        self.dataset = dataset = make_dataset(args)
        self.encoding = choose_encoding(dataset, spec)
        self.scored_by = dataset.scored_by
        self.trains = dataset.trains
        self.task_file = dataset.task_file
        self.own_flags = [*_FLAGS, "data_dir", *dataset.own_flags]
        if dataset.task_file:
            dataset.folds_quotes = spec.fold_quotes
            self.own_flags += ["fold_quotes"]
        if not dataset.is_cloze:
            self.num_classes = 1 if dataset.has_own_choices else len(dataset.labels)
            self.own_flags += ["pool_token", "output_dropout", "trust_head"]
        else:
            self.prompt = self.encoding.prompt
            words = self.tokenizer.encode_batch(dataset.label_words(), continuing=True)
            self.label_tokens = list(chain.from_iterable(words))
            self.own_flags += _PROMPT_FLAGS
        if not dataset.is_generative:
            self.own_flags += ["loss_func"]
        compares_answers = self.encoding.sums_tokens and not dataset.is_generative
        self.length_penalty = args.length_penalty if compares_answers else 0.0
        if compares_answers:
            self.own_flags += ["length_penalty"]
        # --truncation matters only if there are several answers or several pieces that can be cut.
        if compares_answers or sum(isinstance(piece, Cut) for piece in self.encoding.pattern if piece) > 1:
            self.own_flags += ["truncation"]
        self.examples: dict[str, list[Example]] = {}
        self.texts: dict[str, list[list[Text]]] = {}
        self._as_trained: dict[str, tuple[list[Example], list[list[Text]]]] = {}

    def files(self, split: str) -> list[Path]:
        given = {DEV: self.args.valid_data, TEST: self.args.test_data}.get(split)
        if given:
            each = (self._named(name) if name in STEMS else saved_files(Path(name), STEMS[split]) for name in given)
            return list(chain.from_iterable(each))
        return self._named(split) if self.args.data_dir or split != TEST else []

    def _named(self, split: str) -> list[Path]:
        stems = STEMS[split]
        if self.args.few_superglue and split != TRAIN:
            stems = ("dev32",) if split == DEV and self.dataset.name != "ReCoRD" else STEMS[DEV]
        return split_files(self.data_dir, stems, ROW_SUFFIXES)

    def _read(self, split: str, training: bool) -> list[Example]:
        keys = self.dataset.key_fields
        rows = (row for path in self.files(split) for row in read_rows(path, *keys, encoding=self.args.data_encoding))
        return self.dataset.in_order(self.dataset.examples(rows, training))

    def load(self, split: str) -> int:
        paths = self.files(split)
        examples = self._read(split, training=split == TRAIN)
        if not examples:
            raise MastercopyError(f"{paths[0]} holds no examples{' to train on' if split == TRAIN else ''}.")
        unlabelled = [example for example in examples if example.label is None]
        if unlabelled and (split == TRAIN or len(unlabelled) < len(examples)):
            where = unlabelled[0].where
            raise MastercopyError(f"{where}: the label is missing. Label every row, or in a test file none.")
        self.examples[split] = examples
        self.texts[split] = self.encoding.encode(examples)
        cut = sum(any(text.truncated for text in choices) for choices in self.texts[split])
        names = ", ".join(map(str, paths))
        ranks.log(f"{names}: {len(examples):,} examples, {cut:,} shortened to {self.spec.seq_length} tokens.")
        return len(examples)

    def identity(self) -> str:
        words = self.dataset.label_words() if self.dataset.is_cloze else ()
        return json.dumps([self.dataset.name, self.encoding.pattern, list(self.dataset.labels), words])

    def fingerprints(self, split: str) -> dict[str, str]:
        return self.dataset.fingerprints()

    def is_labelled(self, split: str) -> bool:
        return self.examples[split][0].label is not None

    def majority_metrics(self, split: str) -> dict[str, float]:
        if not (self.dataset.labels and self.is_labelled(split)):
            return {}
        return self.dataset.majority_score(Counter(self.dataset.outcome(each, 0) for each in self.examples[split]))

    def batch(self, examples: Sequence[list[Text]]) -> tuple[PackedBatch, Callable[[ModelOutput], Tensor]]:
        """Pack examples into a batch. Also return a function that maps the model's output to choice scores."""
        sums_tokens = self.encoding.sums_tokens
        shares_context = sums_tokens and self.framing.shares_context
        samples = [[self.encoding.sample(text) for text in choices] for choices in examples]
        packed = chain.from_iterable(map(share_context, samples) if shares_context else samples)
        scored = [[len(sample.scored) for sample in choices] for choices in samples]

        def scores(output: Any) -> Tensor:
            if not sums_tokens and not self.dataset.has_own_choices:
                return output.logits
            return choice_scores(output.log_probs if sums_tokens else output.logits, scored, self.length_penalty)

        return pack(list(packed), self.encoding.label_ids), scores

    def training_length(self, example: int) -> int:
        choices = self.texts[TRAIN][example]
        return sum(map(len, choices[0].pieces)) + sum(len(text.answer) for text in choices)

    def trainable_examples(self, split: str) -> int:
        # Training makes other examples of some rows than scoring does: in ReCoRD, one for each right answer.
        if split not in self._as_trained:
            with quiet():
                examples = self._read(split, training=True)
            self._as_trained[split] = examples, self.encoding.encode(examples)
        return len(self._as_trained[split][0])

    def microbatch(self, examples: Sequence[int], epoch: int, split: str = TRAIN) -> Microbatch:
        labelled, encoded = (self.examples[TRAIN], self.texts[TRAIN]) if split == TRAIN else self._as_trained[split]
        texts = [encoded[index] for index in examples]
        if not texts:
            return empty_microbatch(self.encoding.label_ids)
        if self.dataset.is_generative:
            return token_microbatch([self.encoding.sample(choices[0]) for choices in texts])
        batch, scores_of = self.batch(texts)
        labels = torch.tensor([labelled[index].label for index in examples])
        return Microbatch(batch, lambda output: summed_loss(scores_of(output), labels, self.args.loss_func), len(texts))

    def scores(self, model: nn.Module, examples: Sequence[list[Text]]) -> Tensor:
        """Return the score of each choice, as [examples, choices]."""
        batch, scores_of = self.batch(examples)
        if not self.dataset.is_generative:
            return scores_of(run_model(model, batch))
        assert batch.targets is not None
        is_right = run_model(model, replace(batch, targets=None)).logits.argmax(1).cpu() == batch.targets
        lengths = [len(self.encoding.sample(choices[0]).scored) for choices in examples]
        return torch.tensor([[0.5, float(right.all())] for right in is_right.split(lengths)])

    def _choose(self, model: nn.Module, examples: Sequence[list[Text]]) -> list[Choice | None]:
        scores = self.scores(model, examples).cpu().double()
        probabilities = scores.softmax(1)
        if self.dataset.is_generative and self.args.program == PREDICT:  # report P(generating the choice)
            batch, scores_of = self.batch(examples)
            written = scores_of(run_model(model, batch)).cpu().double().exp()
            probabilities = torch.cat([1 - written, written], 1)
        pairs = zip(scores.argmax(1).tolist(), probabilities.tolist(), strict=True)
        return [None if math.isnan(sum(shares)) else (best, shares) for best, shares in pairs]

    def choose(self, model: nn.Module, examples: Sequence[Example], texts: Sequence[list[Text]]) -> list[Choice]:
        """Return each example's predicted label index and label probabilities. Every rank must call this."""
        results = map_batches(model, texts, self.eval_batch_size, partial(self._choose, model))
        if None in results:
            where = examples[results.index(None)].where
            raise MastercopyError(f"{where}: the model's scores are NaN. In fp16, try --bf16 or --fp32-modules.")
        dataset = self.dataset
        return [(dataset.label_index(best), dataset.label_probabilities(each)) for best, each in filter(None, results)]

    def evaluate(self, model: nn.Module, split: str) -> Evaluation:
        examples = self.examples[split]
        predicted = [index for index, _ in self.choose(model, examples, self.texts[split])]
        lines = "".join(json.dumps(line) + "\n" for line in self.dataset.prediction_lines(examples, predicted))
        metrics = self.dataset.metrics(examples, predicted) if self.is_labelled(split) else {}
        return Evaluation(metrics, {f"{self.dataset.name.lower()}-{split}.jsonl": lines})


def choice_scores(output: Tensor, scored: Sequence[Sequence[int]], length_penalty: float) -> Tensor:
    """Sum per-token scores into [examples, choices]. `scored` holds each choice's number of tokens."""
    # One gather, padded with zeros, serves all choices, so kernel launches do not grow with the batch size.
    counts = pad_sequence([torch.tensor(example) for example in scored], batch_first=True)
    is_scored = torch.arange(int(counts.max())) < counts.unsqueeze(2)
    indices = (is_scored.flatten().cumsum(0) * is_scored.flatten()).view(is_scored.shape)
    indices, counts = (to_device(each, output.device) for each in (indices, counts))
    sums = F.pad(output.flatten(), (1, 0)).index_select(0, indices.flatten()).view(indices.shape).sum(2)
    return (sums / counts.clamp(min=1) ** length_penalty).masked_fill(counts == 0, ABSENT_CHOICE)


def summed_loss(scores: Tensor, labels: Tensor, kind: str) -> Tensor:
    labels = to_device(labels, scores.device)
    gold = scores.gather(1, labels.unsqueeze(1))
    if kind == "hinge":
        return (1 + scores - gold).clamp(min=0).scatter(1, labels.unsqueeze(1), 0.0).sum()
    if kind == "generative":
        return -gold.sum()
    cross_entropy = F.cross_entropy(scores, labels, reduction="sum")
    return cross_entropy - gold.sum() if kind == "mix" else cross_entropy
