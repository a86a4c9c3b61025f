"""Writing an exported model's README.md, with a description and example code."""

import json
import re
from pathlib import Path
from typing import Any

from data_utils.tokenizer import FOLDED_QUOTES
from data_utils.vocabularies import FIRST
from mastercopy.checkpoint.source import Source
from mastercopy.errors import printable
from mastercopy.formats.imports.huggingface import ADAPTER_CONFIG
from mastercopy.runs.record import RunRecord
from mastercopy.runtime.hub import hub_name, is_hub_name
from mastercopy.storage.location import Location
from model.export.folder import Export
from model.registry import family_of
from tasks.chat.task import Chat
from tasks.choices.encoding import StockClassifier
from tasks.choices.pattern import BLANK, SLOT, fill
from tasks.choices.row_task import MULTI_LABEL, REGRESSION, RowTask
from tasks.generation.decoder import USUAL_LIMIT
from tasks.seq2seq.task import Seq2Seq
from tasks.task import Task

TEXT_CLASSIFICATION, ROW_CLASSIFICATION = "text-classification", "row-classification"
SOURCE = "<source>"
_TRUST = ", trust_remote_code=True"
_CANDIDATES = {"candidates": [{"text": "the river"}]}
# An example input row for each task whose rows are more than plain text columns.
_ROWS: dict[str, dict[str, Any]] = {
    "COPA": {"premise": "It rained.", "question": "effect", "choice1": "We got wet.", "choice2": "We sang."},
    "MultiRC": {"paragraph": "It rained.", "question": "What fell?", "answer": "Rain"},
    "ReCoRD": {"passage": "Ann met Bo.", "query": "@placeholder left.", "entities": ["Ann", "Bo"]},
    "WSC": {"text": "The boat sank as it leaked.", "span1_text": "The boat", "span2_text": "it", "span2_index": 4},
    "multichoice": {"inputs_pretokenized": "Rain is [MASK].", "choices_pretokenized": [" wet", " dry"]},
}


def classifies(task: Task | None, hub_base: str | None) -> bool:
    """Return whether the card shows a pipeline for the task. An adapter of a model on the hub has none."""
    return isinstance(task, RowTask) and not hub_base


def write_card(source: Source, task: Task | None, export: Export, destination: Location, hub_base: str | None) -> None:
    """Write the model card, README.md. `hub_base` is the model on the hub that an adapter's export applies to."""
    record = RunRecord.of(source)
    folder = _literal(str(destination) if isinstance(destination, Path) else destination.name)  # URL: a local copy
    is_adapter = (export.folder / ADAPTER_CONFIG).exists()
    tag = "text-generation"
    if export.tokenizer is None:
        use = ["Its checkpoint recorded no tokenizer, so it takes the ids of the one that it was trained with."]
    elif isinstance(task, RowTask) and classifies(task, hub_base):
        tag, use = TEXT_CLASSIFICATION, _classifying(task, export, folder)
    elif family_of(export.shape).is_encoder:
        tag, use = "fill-mask", _filling(folder)
    elif isinstance(task, Chat):
        use = _chatting(task, folder, hub_base)
    else:
        use = _generating(task, export, folder, hub_base)
        if isinstance(task, RowTask):
            use.append("Export it without `--adapter` for a pipeline that applies its task's pattern.")
    if is_adapter:
        use.append("Loading the adapters needs the `peft` package. Without it, Transformers loads only their base.")
    header: dict[str, Any] = {"library_name": "peft" if is_adapter else "transformers", "tags": ["mastercopy"]}
    header["pipeline_tag"] = TEXT_CLASSIFICATION if export.labels else tag
    started_from = hub_name(str(record.flags.get("load_pretrained")).partition("@")[0])
    has_own_base = is_adapter and not hub_base  # the model that it began as would give other outputs
    if (
        record.revision
        and not has_own_base
        and re.fullmatch(r"[\w.-]+/[\w.-]+", started_from)
        and is_hub_name(started_from)
    ):
        header["base_model"] = started_from
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---"]),
        f"# {_code(destination.resolve().name)}",
        _summary(record, task, export, hub_base, is_adapter),
        "## How to call it",
        *use,
    ]
    (export.folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _summary(record: RunRecord, task: Task | None, export: Export, hub_base: str | None, is_adapter: bool) -> str:
    shape = export.shape
    kind = family_of(shape).card_text(export).kind
    text = f"A {_code(kind)} model of {shape['num_layers']} layers and a width of {shape['hidden_size']}"
    if is_adapter:
        text = f"LoRA adapters for {_code(hub_base) if hub_base else 'the model beside them'}. That is a{text[1:]}"
    text += ", exported by mastercopy."
    if task:
        text += f" Its task is {_code(Path(str(task.args.task)).stem)}."
    best = record.progress and record.progress.best
    if best and best["iteration"] == record.iteration and task and task.identity() == (record.data or {}).get("--task"):
        scores = ", ".join(f"{name} {value:.4g}" for name, value in best["metrics"].items())
        text += f" These weights were chosen on the validation split, where they scored {scores}."
    return text


def example_row(task: RowTask) -> dict[str, Any]:
    """Return a row of the task, for its card."""
    dataset = task.dataset
    if dataset.text_fields:
        return {column: f"<{column}>" for column in dataset.text_fields.values()}
    return _ROWS[dataset.name] | (_CANDIDATES if dataset.ranks_candidates else {})


def _filling(folder: str) -> list[str]:
    code = [
        "from transformers import pipeline\n",
        f'fill = pipeline("fill-mask", {folder})',
        'print(fill(f"The river {fill.tokenizer.mask_token} in the night."))',
    ]
    return [_python(code)]


def _classifying(task: RowTask, export: Export, folder: str) -> list[str]:
    dataset = task.dataset
    columns = {field: f"<{column}>" for field, column in dataset.text_fields.items()}
    name = ROW_CLASSIFICATION if family_of(export.shape).is_encoder else TEXT_CLASSIFICATION
    trust, settings = _TRUST, "top_k=None"
    row: Any = example_row(task)
    if isinstance(task.encoding, StockClassifier):
        name, trust, settings = TEXT_CLASSIFICATION, "", "top_k=None, truncation=True"
        first, second = fill(task.encoding.pattern, columns).texts
        row = {"text": first, "text_pair": second} if second else first
    elif len(columns) == 1:
        (row,) = row.values()
    code = [
        "from transformers import pipeline\n",
        f"classify = pipeline({_literal(name)}, {folder}{trust})",
        f"print(classify({_literal(row)}, {settings}))",
    ]
    notes = ["Give it a list, and `batch_size=`, for many rows."]
    labels = ", ".join(_code(str(label)) for label in dataset.labels)
    if task.problem_type == REGRESSION:
        notes.append(f"The `score` is the predicted {labels}, in its own units.")
    elif labels:
        notes.append(f"The labels are {labels}.")
    if task.problem_type == MULTI_LABEL:
        notes.append("A text has each label whose `score` is above 0.5.")
    if dataset.is_cloze:
        notes.append(_pattern_note(task, columns))
    if trust:
        notes.append("`trust_remote_code` runs the Python files that come with the model.")
    return [_python(code), " ".join(notes)]


def _pattern_note(task: RowTask, columns: dict[str, str]) -> str:
    text = "".join("[PROMPT]" if piece is SLOT else piece for piece in task.encoding.pattern)
    is_spaced = all(word.startswith(" ") for word in task.dataset.label_words())  # label words hold the space
    text = text.replace(BLANK, f" {BLANK}") if is_spaced else text
    shown = re.sub(r"(?<!\{)\{(\w+)-?\}", lambda found: columns.get(found[1], f"<{found[1]}>"), text)
    words = [word.strip() for word in task.dataset.label_words()]
    filling = f"the words {', '.join(map(_code, words))}, in the labels' order," if words else "each choice"
    return f"The pipeline puts the row into the pattern {_code(shown)}, and scores {filling} at {_code(BLANK)}."


def prompt_code(task: Task | None, export: Export) -> list[str]:
    """Return the lines that turn `text` into `inputs`, with the ids that training or `generate` gives the model."""
    assert export.tokenizer is not None
    own = export.tokenizer.own_vocabulary
    fills_blanks = family_of(export.shape).framing(export.tokenizer).fills_blanks
    plain = "tokens = tokenizer(text, add_special_tokens=False).input_ids"
    if isinstance(task, Seq2Seq):
        lines = _source_code(task, plain)
    elif own and own.frames[0][-1][0] != FIRST and not fills_blanks:  # its tokenizer would end the text
        lines = [plain, f"tokens = {export.tokenizer.start_ids} + tokens"]
    else:
        return ['inputs = tokenizer(text, return_tensors="pt", return_token_type_ids=False)']
    return [
        *lines,
        'inputs = BatchEncoding({"input_ids": [tokens], "attention_mask": [[1] * len(tokens)]}, tensor_type="pt")',
    ]


def _source_code(task: Seq2Seq, tokenising: str) -> list[str]:
    """Return the lines that frame a source. It is tokenised apart, as a tokenizer may join it to what follows."""
    before, after, space = task.frame
    text = f"{_literal(space)} + text.strip()" if space else "text.strip()"
    folding = f".translate(str.maketrans({json.dumps(FOLDED_QUOTES)}))" if task.folds_quotes else ""
    lines = [f"text = {text}{folding}", tokenising]
    kept = task.kept_length(task.room + 1)
    lines.append(
        f"tokens = tokens if len(tokens) <= {task.room} else tokens[{f'-{kept}:' if task.keeps_end else f':{kept}'}]"
    )
    if before and not task.framing.fills_blanks:
        lines.append(f"tokens = tokens[{len(before)} :] if tokens[: {len(before)}] == {before} else tokens")
    shown = task.tokenizer.decode(before) + "..." + task.tokenizer.decode(after)
    lines.append(f"tokens = {before} + tokens + {after}  # {_literal(shown)}")
    if task.padded_length:
        padding = f"[{task.tokenizer['eos']}] * ({task.padded_length} - len(tokens))"
        lines.append(f"tokens += {padding}  # it was trained to attend to the padding")
    return lines


def _generating(task: Task | None, export: Export, folder: str, hub_base: str | None) -> list[str]:
    card = family_of(export.shape).card_text(export)
    trust = _TRUST if card.has_own_code else ""
    text = card.prompt
    settings = "max_new_tokens=20"
    notes = []
    if isinstance(task, Seq2Seq):
        text = SOURCE
        settings = ", ".join(f"{name}={value}" for name, value in _decoding(task).items())
        notes.append(f"Put a source in the place of `{SOURCE}`.")
        if task.undoes_treebank:
            notes.append("Write it as plain text, without the Penn Treebank's escapes such as `-lrb-`.")
        if task.args.no_repeat_ngram_size:
            notes.append("Transformers also bans the n-grams of the source, which `mastercopy predict` does not.")
    notes += card.notes
    prompt = prompt_code(task, export)
    imported = ["AutoModelForCausalLM"] * (not hub_base) + ["AutoTokenizer"] + ["BatchEncoding"] * (len(prompt) > 1)
    code = [
        *(["from peft import AutoPeftModelForCausalLM"] if hub_base else []),  # it follows the base's revision
        f"from transformers import {', '.join(imported)}\n",
        f"tokenizer = AutoTokenizer.from_pretrained({folder}{trust})",
        f"model = Auto{'Peft' if hub_base else ''}ModelForCausalLM.from_pretrained({folder}{trust})",
        *([f"model.generation_config = model.generation_config.from_pretrained({folder})"] if hub_base else []),
        f"text = {_literal(text)}",
        *prompt,
        f"output = model.generate(**inputs, {settings})",
        "print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))",
    ]
    return [_python(code), *([" ".join(notes)] if notes else [])]


def _chatting(task: Chat, folder: str, hub_base: str | None) -> list[str]:
    loading = [f'chat = pipeline("text-generation", {folder})']
    if hub_base:
        loading = [
            f"model = AutoPeftModelForCausalLM.from_pretrained({folder})",
            f"model.generation_config = model.generation_config.from_pretrained({folder})",
            f'chat = pipeline("text-generation", model, tokenizer={folder})',
        ]
    limit = min(USUAL_LIMIT, task.spec.config.max_position_embeddings // 2)
    code = [
        *(["from peft import AutoPeftModelForCausalLM"] if hub_base else []),
        "from transformers import pipeline\n",
        *loading,
        'messages = [{"role": "user", "content": "Why does a river rise?"}]',
        f'print(chat(messages, max_new_tokens={limit})[0]["generated_text"][-1]["content"])',
    ]
    return [
        _python(code),
        "It decodes greedily, and stops at the end of its turn. `do_sample=True` varies the replies.",
    ]


def _decoding(task: Seq2Seq) -> dict[str, Any]:
    """Return the run's decoding settings as keyword arguments for Transformers' `generate`."""
    args = task.args
    settings: dict[str, Any] = {"max_new_tokens": task.target_length, "do_sample": args.samples}
    positions = task.spec.config.max_position_embeddings
    if task.target_length > task.spec.room_beside(task.source_length):
        settings["max_new_tokens"] = f"min({task.target_length}, {positions} - inputs.input_ids.shape[1])"
    optional = {"min_new_tokens": args.min_tgt_length, "no_repeat_ngram_size": args.no_repeat_ngram_size}
    settings |= {name: value for name, value in optional.items() if value}
    if args.num_beams > 1:
        settings |= {"num_beams": args.num_beams, "length_penalty": args.length_penalty}
    if args.samples:
        settings |= {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p or 1.0}
    return settings


def _literal(value: Any) -> str:
    """Format a string, or a row of strings and numbers, as a Python literal."""
    return printable(json.dumps(value, ensure_ascii=False))


def _code(text: str) -> str:
    """Wrap text in a Markdown code span, with enough backticks to enclose any that it contains."""
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{ticks} {printable(text)} {ticks}" if len(ticks) > 1 else f"`{printable(text)}`"


def _python(lines: list[str]) -> str:
    return "\n".join(["```python", *lines, "```"])
