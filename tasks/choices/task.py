"""Training and evaluating on any multiple-choice or classification dataset."""

import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arguments import Settings
from data_utils.readers.finding import split_files
from data_utils.readers.records import ROW_SUFFIXES, read_rows
from data_utils.readers.saved_datasets import saved_files
from engines.microbatch import Microbatch, empty_microbatch, token_microbatch
from mastercopy import MastercopyError
from mastercopy.runtime import ranks
from mastercopy.runtime.device import to_device
from mastercopy.runtime.messages import quiet
from model.spec import ModelSpec
from tasks.choices.dataset import Dataset, Example
from tasks.choices.encoding import Choices, choose_encoding
from tasks.choices.pattern import Cut
from tasks.choices.row_task import RowTask, nan_error
from tasks.evaluation import map_batches, run_model
from tasks.task import DEV, STEMS, TEST, TRAIN, Evaluation

_FLAGS = ("cloze_eval", "pattern_id", "multi_token", "few_superglue", "valid_data", "test_data")
_PROMPT_FLAGS = ("continuous_prompt", "num_prompt_tokens", "prefix_prompt", "prompt_func", "prompt_init")

Choice = tuple[int, Sequence[float]]  # (index of the model's pick, probability of each option)


class ChoiceTask(RowTask):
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
            self.own_flags += ["pool_token", "output_dropout", "head_lr_scale", "trust_head"]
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
        self.texts: dict[str, list[Choices]] = {}
        self._as_trained: dict[str, tuple[list[Example], list[Choices]]] = {}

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
        cut = sum(choices.truncated for choices in self.texts[split])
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

    def training_length(self, example: int) -> int:
        choices = self.texts[TRAIN][example]
        return sum(map(len, choices[0].pieces)) + sum(map(len, choices.answers.tokens))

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

    def scores(self, model: nn.Module, examples: Sequence[Choices]) -> Tensor:
        """Return the score of each choice, as [examples, choices]."""
        batch, scores_of = self.batch(examples)
        if not self.dataset.is_generative:
            return scores_of(run_model(model, batch))
        assert batch.targets is not None
        is_right = run_model(model, replace(batch, targets=None)).logits.argmax(1).cpu() == batch.targets
        lengths = [len(self.encoding.sample(choices[0]).scored) for choices in examples]
        return torch.tensor([[0.5, float(right.all())] for right in is_right.split(lengths)])

    def _choose(self, model: nn.Module, with_probabilities: bool, examples: Sequence[Choices]) -> list[Choice | None]:
        scores = self.scores(model, examples).cpu().double()
        probabilities = scores.softmax(1)
        dataset = self.dataset
        if dataset.is_generative and with_probabilities:  # report P(generating the choice)
            batch, scores_of = self.batch(examples)
            written = scores_of(run_model(model, batch)).cpu().double().exp()
            probabilities = torch.cat([1 - written, written], 1)
        results: list[Choice | None] = []
        for best, shares in zip(scores.argmax(1).tolist(), probabilities.tolist(), strict=True):
            choice = dataset.label_index(best), dataset.label_probabilities(shares) if with_probabilities else ()
            results.append(None if math.isnan(sum(shares)) else choice)
        return results

    def choose(
        self, model: nn.Module, examples: Sequence[Example], texts: Sequence[Choices], with_probabilities: bool
    ) -> list[Choice]:
        """Return each example's predicted label index, and any label probabilities. Every rank must call this."""
        results = map_batches(model, texts, self.eval_batch_size, partial(self._choose, model, with_probabilities))
        if None in results:
            raise nan_error(examples[results.index(None)].where)
        return list(filter(None, results))

    def evaluate(self, model: nn.Module, split: str) -> Evaluation:
        examples = self.examples[split]
        predicted = [index for index, _ in self.choose(model, examples, self.texts[split], with_probabilities=False)]
        lines = "".join(json.dumps(line) + "\n" for line in self.dataset.prediction_lines(examples, predicted))
        metrics = self.dataset.metrics(examples, predicted) if self.is_labelled(split) else {}
        return Evaluation(metrics, {f"{self.dataset.name.lower()}-{split}.jsonl": lines})


def summed_loss(scores: Tensor, labels: Tensor, kind: str) -> Tensor:
    labels = to_device(labels, scores.device)
    gold = scores.gather(1, labels.unsqueeze(1))
    if kind == "hinge":
        return (1 + scores - gold).clamp(min=0).scatter(1, labels.unsqueeze(1), 0.0).sum()
    if kind == "generative":
        return -gold.sum()
    cross_entropy = F.cross_entropy(scores, labels, reduction="sum")
    return cross_entropy - gold.sum() if kind == "mix" else cross_entropy
