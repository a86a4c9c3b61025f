"""A Transformers pipeline that classifies like `mastercopy predict`. Exported by mastercopy, under Apache-2.0.

The task's settings are under `mastercopy_task` in config.json. Negative ids stand for trained prompt vectors.
"""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Pipeline
from transformers.utils import cached_file

from .pattern import fill, pattern_from_json, shortened
from .remote_rows import Question, question_of


class Sample(NamedTuple):
    """One input sequence, which scores either a single choice or all labels at once."""

    tokens: list[int]
    types: list[int]  # a BERT's token types, or a GLM's positions within the blank
    scored: list[int]  # indices of the positions whose output is scored
    targets: list[int]
    blank: int = 0  # for a GLM, the index of the [MASK] token


class RowEncoder:
    """Turns a row into the model's inputs, as in training."""

    def __init__(self, spec: dict[str, Any], tokenizer: Any) -> None:
        self.spec = spec
        self.pattern = pattern_from_json(spec["pattern"])
        stored = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        self.encoders = {kind: Tokenizer.from_str(json.dumps(stored | each)) for kind, each in spec["stages"].items()}

    def _encode(self, text: str, kind: str = "continuing") -> list[int]:
        return self.encoders[kind].encode(text, add_special_tokens=False).ids if text.strip() else []

    def samples(self, question: Question) -> Iterator[Sample]:
        """Fill the pattern for each choice, and truncate it to the sequence length used in training."""
        spec = self.spec
        has_answers = spec["scoring"] in ("infilling", "left_to_right")
        texts = (question.answers or spec["label_words"]) if has_answers else [""] * max(1, len(question.choices))
        answers = [self._encode(text) for text in texts]
        prefix, slots = spec["prompt_prefix"], spec["prompt_slots"]
        for choice, answer in zip(question.choices or [""] * len(answers), answers, strict=True):
            filled = fill(self.pattern, question.fields | {"choice": choice})
            first = next((index for index, text in enumerate(filled.texts) if text or index == filled.blank), 0)
            kinds = ["opening" if i == first or filled.blank < 0 else "continuing" for i in range(len(filled.texts))]
            pieces = [slots.get(str(i)) or self._encode(text, kinds[i]) for i, text in enumerate(filled.texts)]
            answer_length = max(map(len, answers)) if spec["truncation"] == "longest" else len(answer)
            kept = shortened(list(map(len, pieces)), filled.cuttable, spec["room"] - answer_length, spec["truncation"])
            if kept is None:
                raise ValueError("The row is too long for the model, even with its texts shortened.")
            pieces = [piece[:length] for piece, length in zip(pieces, kept, strict=True)]
            if filled.blank < 0:
                yield self._for_head(*pieces)
            else:
                before, after = (sum(part, []) for part in (pieces[: filled.blank], pieces[filled.blank :]))  # noqa: RUF017
                frame = self._left_to_right if spec["scoring"] == "left_to_right" else self._infilling
                yield frame(prefix + before, answer, after)

    def _for_head(self, first: list[int], second: list[int]) -> Sample:
        frame = self.spec["frames"]["pair" if second else "single"]
        typed = [(each, kind) for token, kind in frame for each in {-1: first, -2: second}.get(token, [token])]
        return Sample([token for token, _ in typed], [kind for _, kind in typed], [], [])

    def _infilling(self, before: list[int], answer: list[int], after: list[int]) -> Sample:
        ids = self.spec["tokens"]
        part_a = [ids["ENC"], *before, ids["MASK"], *after, ids["eos"]]
        targets = [*answer, ids["eop"]] if self.spec["ends_answers"] or not answer else answer
        tokens = [*part_a, ids["sop"], *targets[:-1]]
        types = [0] * len(part_a) + list(range(1, len(targets) + 1))
        return Sample(tokens, types, list(range(len(part_a), len(tokens))), targets, 1 + len(before))

    def _left_to_right(self, before: list[int], answer: list[int], after: list[int]) -> Sample:
        start = self.spec["start_tokens"]
        before = (before if before[: len(start)] == start else start + before) or [self.spec["tokens"]["eos"]]
        tokens = before + answer + ([] if self.spec["verdict"] == "written" else after)
        scored = [index - 1 for index in range(len(before), len(tokens)) if tokens[index] >= 0]
        return Sample(tokens[:-1], [0] * (len(tokens) - 1), scored, [tokens[index + 1] for index in scored])


class RowClassificationPipeline(Pipeline):
    """Classifies a text, a row (dict), or a list of either. `top_k=None` returns every label's probability."""

    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_video_processor = _load_feature_extractor = False

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.spec = self.model.config.mastercopy_task
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.encoder = RowEncoder(self.spec, self.tokenizer)
        self.prompt = None
        if self.spec["prompt_prefix"] or self.spec["prompt_slots"]:
            self.prompt = load_file(cached_file(self.model.config.name_or_path, "prompt.safetensors"))["vectors"]

    def __call__(self, inputs: Any, **settings: Any) -> Any:
        result = super().__call__(list(inputs) if isinstance(inputs, tuple) else inputs, **settings)
        return [result] if isinstance(inputs, str) and "top_k" not in settings else result  # as the stock pipeline does

    def _sanitize_parameters(self, **settings: Any) -> tuple[dict[str, Any], ...]:
        if unknown := settings.keys() - {"top_k", "truncation", "padding", "max_length", "trust_remote_code"}:
            raise TypeError(f"This pipeline has no setting {unknown.pop()!r}. It shortens and pads as in training.")
        if (settings.get("max_length") or math.inf) < self.model.config.mastercopy_task["room"]:
            raise ValueError("This pipeline shortens texts to the length of training. Leave max_length out.")
        return {}, {}, {"top_k": settings["top_k"]} if "top_k" in settings else {}

    def preprocess(self, row: Any) -> dict[str, Any]:
        question = question_of(row, self.spec)
        samples = [each._asdict() for each in self.encoder.samples(question)]
        return {"item": {"choices": question.choices, "samples": samples}}

    def _forward(self, inputs: dict[str, Any]) -> dict[str, Any]:
        is_batch = isinstance(inputs["item"], list)
        items = inputs["item"] if is_batch else [inputs["item"]]
        outputs = iter(self._run([Sample(**each) for item in items for each in item["samples"]]))
        ranked = [self._rank(item["choices"], [next(outputs) for _ in item["samples"]]) for item in items]
        return {"ranked": ranked if is_batch else ranked[0]}

    def _run(self, samples: list[Sample]) -> list[tuple[Tensor, bool]]:
        """Run the model. Return each sample's scores, and whether greedy decoding would produce its targets."""

        def padded(rows: list[list[int]], value: int = 0) -> Tensor:
            return pad_sequence([torch.tensor(row) for row in rows], True, value).to(self.device)

        tokens = padded([each.tokens for each in samples])
        types = padded([each.types for each in samples])
        inputs = {"attention_mask": padded([[1] * len(each.tokens) for each in samples])}
        if self.spec["scoring"] == "head":
            inputs |= {"token_type_ids": types} if "token_type_ids" in self.tokenizer.model_input_names else {}
            return [(logits.float(), False) for logits in self.model(tokens, **inputs).logits]
        table = self.model.get_input_embeddings()
        if self.prompt is None and self.spec["scoring"] == "left_to_right":
            inputs["input_ids"] = tokens
        else:
            inputs["inputs_embeds"] = table(tokens.clamp(min=0))
        if self.prompt is not None:
            inputs["inputs_embeds"][tokens < 0] = self.prompt.to(table.weight)[~tokens[tokens < 0]]
        if self.spec["scoring"] == "left_to_right":
            logits = self.model(**inputs).logits
            return [self._score(each, row[each.scored]) for each, row in zip(samples, logits, strict=True)]
        positions = torch.arange(tokens.shape[1], device=self.device) * inputs["attention_mask"]
        blanks = padded([[each.blank] for each in samples])
        inputs |= {"positions": torch.where(types > 0, blanks, positions), "block_positions": types}
        rows = zip(samples, self.model.base_model(**inputs).last_hidden_state, strict=True)
        return [self._score(each, F.linear(hidden[each.scored], table.weight)) for each, hidden in rows]

    def _score(self, sample: Sample, logits: Tensor) -> tuple[Tensor, bool]:
        if self.spec["scoring"] == "label_words":
            return logits[0, self.spec["label_tokens"]].float(), False
        targets = torch.tensor(sample.targets, device=logits.device)
        likelihood = -F.cross_entropy(logits.float(), targets, reduction="sum")
        return likelihood[None] / len(targets) ** self.spec["length_penalty"], torch.equal(logits.argmax(1), targets)

    def _rank(self, choices: tuple[str, ...], outputs: list[tuple[Tensor, bool]]) -> list[dict[str, Any]]:
        """Return the labels with their probabilities: the predicted label first, then by falling probability."""
        scores = torch.cat([each for each, _ in outputs]).cpu().double()
        by_type = {"regression": scores, "multi_label_classification": scores.sigmoid()}
        probabilities = by_type.get(self.model.config.problem_type, scores.softmax(0)).tolist()
        best = int(scores.argmax())
        if verdict := self.spec["verdict"]:  # WSC: True if the model generates the referent or ranks it first
            true = float(scores.exp()) if verdict == "written" else probabilities[0]
            best = int(outputs[0][1] if verdict == "written" else best == 0)
            probabilities = [1 - true, true]
        labels = self.spec["labels"] or (choices if self.spec["name"] == "ReCoRD" else range(len(choices)))
        order = sorted(range(len(labels)), key=lambda index: (index != best, -probabilities[index]))
        return [{"label": str(labels[index]), "score": probabilities[index]} for index in order]

    def postprocess(self, outputs: dict[str, Any], **settings: Any) -> Any:
        return outputs["ranked"][: settings["top_k"]] if settings else outputs["ranked"][0]
