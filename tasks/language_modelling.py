"""Zero-shot evaluation: LAMBADA's last words, and perplexity."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

from arguments import PREDICT, Settings
from data_utils.batching import Sample, pack
from data_utils.readers.files import read_lines
from data_utils.readers.records import holds_rows, read_texts
from data_utils.readers.saved_datasets import saved_files
from mastercopy import MastercopyError
from mastercopy.runtime import ranks
from model.spec import ModelSpec
from tasks.evaluation import map_batches, run_model
from tasks.metrics import Metric
from tasks.task import DEV, STEMS, Evaluation, Task

_LARGEST_EXPONENT = 700  # exp() of much more overflows a float
_STRIDES_IN_A_WINDOW = 16  # the default stride is at least 1/16 of a window, which bounds the cost


def perplexity(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_EXPONENT))


class _ZeroShot(Task):
    trains = False
    own_flags: Sequence[str] = ("valid_data", "unidirectional")

    def __init__(self, args: Settings, spec: ModelSpec) -> None:
        super().__init__(args, spec)
        spec.require_language_model(f"--task {args.task}")
        if args.program == PREDICT:
            raise MastercopyError(f"--task {args.task} has scores and no predictions. Run it with `finetune`.")
        if not args.valid_data:
            raise MastercopyError(f"--task {args.task} needs --valid-data, the file to evaluate.")

    def files(self, split: str) -> list[Path]:
        names = self.args.valid_data if split == DEV else ()
        return [path for name in names for path in saved_files(Path(name), STEMS[DEV])]

    def _sample(self, text: Sequence[int], scored: int, is_whole: bool = False) -> Sample:
        return self.framing.passage_sample(text, scored, is_whole, self.args.unidirectional)

    def _log_protocol(self, protocol: str) -> None:
        ranks.log(f"Protocol: {protocol}; read {self.framing.describe_reading(self.args.unidirectional)}.")


class Lambada(_ZeroShot):
    scored_by = (Metric.ACCURACY, Metric.PERPLEXITY)

    def load(self, split: str) -> int:
        self._samples = []
        cut = 0
        room = self.spec.seq_length - self.framing.passage_overhead()
        passages = (each for path in self.files(split) for each in read_texts(path, "text", self.args.data_encoding))
        for where, text in passages:
            context, space, word = text.rstrip().rpartition(" ")
            before = self.tokenizer.unstarted(self.tokenizer.encode(context))
            last = self.tokenizer.encode(space + word, continuing=True)
            if not (before and 0 < len(last) < room):
                raise MastercopyError(f"{where}: the text needs a context, and a last word shorter than --seq-length.")
            cut += len(before + last) > room
            self._samples.append(self._sample((before + last)[-room:], len(last), is_whole=True))
        if not self._samples:
            raise MastercopyError(f"{self.files(split)[0]} holds no passage.")
        passages_read = f"{len(self._samples):,} passages ({cut:,} shortened)"
        rule = "right if each token of the whole last word is the likeliest"
        self._log_protocol(f"{passages_read}, {rule}; perplexity is per last word")
        return len(self._samples)

    def evaluate(self, model: nn.Module, split: str) -> Evaluation:
        results = map_batches(model, self._samples, self.eval_batch_size, partial(self._judge, model))
        right, losses = zip(*results, strict=True)
        accuracy = 100.0 * sum(right) / len(right)
        return Evaluation({"accuracy": accuracy, "ppl": perplexity(sum(losses) / len(losses))}, {})

    @staticmethod
    def _judge(model: nn.Module, samples: Sequence[Sample]) -> list[tuple[bool, float]]:
        logits = run_model(model, replace(pack(samples), targets=None)).logits.cpu()
        results = []
        for rows, sample in zip(logits.split([len(sample.scored) for sample in samples]), samples, strict=True):
            targets = torch.from_numpy(sample.targets)
            loss = float(nn.functional.cross_entropy(rows, targets, reduction="sum"))
            results.append((torch.equal(rows.argmax(1), targets), loss))
        return results


def detokenised(text: str) -> str:
    """Undo WikiText's tokenisation: the spaces around punctuation, and its @-@ escapes."""
    text = re.sub(r" @([-,.])@ ", r"\1", text)
    text = re.sub(r" ([,.:;!?)\]}]|'s)(?=\s)", r"\1", text)
    text = re.sub(r"([(\[{]) ", r"\1", text)
    text = re.sub(r'" ([^"\n]*?) "', r'"\1"', text)
    return re.sub(r" ?\n ?", "\n", re.sub(r"(?<==) (?==)", "", text))


class Perplexity(_ZeroShot):
    """Sliding-window perplexity. Each line is one document, or with `whole_files` each file, as in WikiText."""

    scored_by = (Metric.MEAN_LOSS, Metric.PERPLEXITY, Metric.ADJUSTED_PERPLEXITY)
    own_flags = (*_ZeroShot.own_flags, "overlapping_eval")

    def __init__(self, whole_files: bool, args: Settings, spec: ModelSpec) -> None:
        super().__init__(args, spec)
        self._whole_files = whole_files
        self._window = spec.seq_length - 1
        self._stride = args.overlapping_eval
        if not (args.is_set("overlapping_eval") or args.is_set("seq_length")):
            self._stride = max(self._stride, spec.seq_length // _STRIDES_IN_A_WINDOW)
        if self._stride >= self._window:
            raise MastercopyError(f"--overlapping-eval must be below {self._window}, which is --seq-length - 1.")

    def _is_tokenised(self, path: Path) -> bool:
        return self._whole_files and ".raw" not in path.suffixes

    def _documents(self, path: Path) -> list[str]:
        encoding = self.args.data_encoding
        if self._whole_files and not holds_rows(path, encoding):
            return ["".join(f"{line}\n" for _, line in read_lines(path, encoding))]
        return [text for _, text in read_texts(path, "text", encoding)]

    def load(self, split: str) -> int:
        self._windows: list[tuple[list[int], int, int]] = []
        self._words = 0
        for path in self.files(split):
            documents = self._documents(path)
            texts = list(map(detokenised, documents)) if self._is_tokenised(path) else documents
            encoded = map(self.tokenizer.unstarted, self.tokenizer.encode_batch(texts))
            for document, tokens in zip(documents, encoded, strict=True):
                self._words += len(document.strip().split(" ")) - 1
                self._windows += [(tokens, end, scored) for end, scored in self._slide(len(tokens))]
        if not self._windows:
            raise MastercopyError(f"{self.files(split)[0]} holds no text of two tokens or more.")
        unit = "file" if self._whole_files else "line"
        count = sum(scored for *_, scored in self._windows)
        form = "detokenised" if any(map(self._is_tokenised, self.files(split))) else "as it is"
        window = f"a window of {self._window} tokens moves by {self._stride}"
        scoring = f"each of {count:,} tokens is scored once"
        self._log_protocol(f"each {unit} is one text, taken {form}; {window}, and {scoring}")
        return len(self._windows)

    def _slide(self, length: int) -> Iterator[tuple[int, int]]:
        """Yield each window's end offset, and how many of its final tokens no earlier window has scored."""
        ends = [*range(self._window, length, self._stride), length] if length > 1 else []
        return ((end, end - done) for done, end in pairwise([1, *ends]))

    def evaluate(self, model: nn.Module, split: str) -> Evaluation:
        def losses(windows: Sequence[tuple[list[int], int, int]]) -> list[float]:
            samples = [self._sample(text[max(0, end - self._window) : end], scored) for text, end, scored in windows]
            log_probs = run_model(model, pack(samples)).log_probs.cpu()
            return [-float(part.sum()) for part in log_probs.split([scored for *_, scored in windows])]

        total = sum(map_batches(model, self._windows, self.eval_batch_size, losses))
        loss = total / sum(scored for *_, scored in self._windows)
        per_word = total / max(1, self._words)
        return Evaluation({"avg loss": loss, "ppl": perplexity(loss), "adjusted ppl": perplexity(per_word)}, {})
