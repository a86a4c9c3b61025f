"""Writing an exported model's README.md, with a description and example code."""

import json
import re
from pathlib import Path
from typing import Any

from mastercopy.checkpoint.source import Source
from mastercopy.errors import printable
from mastercopy.runs.record import RunRecord
from mastercopy.runtime.hub import is_hub_name, model_file
from mastercopy.storage.location import Location
from model.export.folder import Export
from model.registry import family_of
from tasks.choices.pattern import BLANK, SLOT, fill
from tasks.choices.task import ChoiceTask
from tasks.seq2seq.task import Seq2Seq
from tasks.task import Task

TEXT_CLASSIFICATION, ROW_CLASSIFICATION = "text-classification", "row-classification"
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


def write_card(source: Source, task: Task | None, export: Export, destination: Location, base: str | None) -> None:
    """Write the model card, README.md. `base` names the base model if the export is an adapter."""
    record = RunRecord.of(source)
    folder = _literal(str(destination) if isinstance(destination, Path) else destination.name)  # URL: a local copy
    choices = task if isinstance(task, ChoiceTask) and export.tokenizer else None
    is_on_hub_model = base is not None and not (export.folder / "base").exists()
    if export.tokenizer is None:
        use = ["Its checkpoint recorded no tokenizer, so it takes the ids of the one that it was trained with."]
    elif export.labels or (choices and not is_on_hub_model):
        use = _classifying(choices, export, folder)
    else:
        use = _generating(task, export, folder)
        use += ["Export it without `--adapter` for a pipeline that applies its task's pattern."] if choices else []
    if base:
        use.append("Loading the adapters needs the `peft` package.")
        if not is_on_hub_model:
            use[-1] += " If you move this folder, put the new path of its `base/` into `adapter_config.json`."
    started_from = str(record.flags.get("load_pretrained"))
    header: dict[str, Any] = {"library_name": "peft" if base else "transformers", "tags": ["mastercopy"]}
    header["pipeline_tag"] = TEXT_CLASSIFICATION if choices or export.labels else "text-generation"
    has_hub_name = re.fullmatch(r"[\w.-]+/[\w.-]+", started_from) and is_hub_name(started_from)
    if has_hub_name and model_file(started_from, "config.json", download=False):  # checks only the local cache
        header["base_model"] = started_from
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---"]),
        f"# {_code(destination.resolve().name)}",
        _summary(record, task, export, base),
        "## How to call it",
        *use,
    ]
    (export.folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _summary(record: RunRecord, task: Task | None, export: Export, base: str | None) -> str:
    shape = export.shape
    kind = family_of(shape).card_text(export).kind
    text = f"A {_code(kind)} model of {shape['num_layers']} layers and a width of {shape['hidden_size']}"
    text = f"LoRA adapters for {_code(base)}. That is a{text[1:]}" if base else text
    text += ", exported by mastercopy."
    if task:
        text += f" Its task is {_code(Path(str(task.args.task)).stem)}."
    best = record.progress and record.progress.best
    if best and best["iteration"] == record.iteration and task and task.identity() == (record.data or {}).get("--task"):
        scores = ", ".join(f"{name} {value:.4g}" for name, value in best["metrics"].items())
        text += f" These weights were chosen on the validation split, where they scored {scores}."
    return text


def _classifying(task: ChoiceTask | None, export: Export, folder: str) -> list[str]:
    is_encoder = family_of(export.shape).is_encoder
    dataset = task and task.dataset
    columns = {field: f"<{column}>" for field, column in dataset.text_fields.items()} if dataset else {}
    name, trust, settings = TEXT_CLASSIFICATION, _TRUST, "top_k=None"
    row: Any = "<text>"
    if task is None or (is_encoder and columns):  # use Transformers' built-in pipeline
        trust = "" if is_encoder else _TRUST
        settings += ", truncation=True"
        if task:
            first, second = fill(task.encoding.pattern, columns).texts
            row = {"text": first, "text_pair": second} if second else first
    elif columns:
        row = {column: f"<{column}>" for column in task.dataset.text_fields.values()}
        row = row if len(row) > 1 else next(iter(row.values()))
    else:
        name = ROW_CLASSIFICATION if is_encoder else name
        row = _ROWS[task.dataset.name] | (_CANDIDATES if task.dataset.ranks_candidates else {})
    code = [
        "from transformers import pipeline\n",
        f"classify = pipeline({_literal(name)}, {folder}{trust})",
        f"print(classify({_literal(row)}, {settings}))",
    ]
    notes = ["Give it a list, and `batch_size=`, for many rows."]
    if labels := list(map(str, dataset.labels)) if dataset else export.labels:
        notes.append(f"The labels are {', '.join(map(_code, labels))}.")
    if task and task.dataset.is_cloze:
        notes.append(_pattern_note(task, columns))
    if trust:
        notes.append("`trust_remote_code` runs the Python files that come with the model.")
    return [_python(code), " ".join(notes)]


def _pattern_note(task: ChoiceTask, columns: dict[str, str]) -> str:
    text = "".join("[PROMPT]" if piece is SLOT else piece for piece in task.encoding.pattern)
    is_spaced = all(word.startswith(" ") for word in task.dataset.label_words())  # label words hold the space
    text = text.replace(BLANK, f" {BLANK}") if is_spaced else text
    shown = re.sub(r"(?<!\{)\{(\w+)-?\}", lambda found: columns.get(found[1], f"<{found[1]}>"), text)
    words = [word.strip() for word in task.dataset.label_words()]
    filling = f"the words {', '.join(map(_code, words))}, in the labels' order," if words else "each choice"
    return f"The pipeline puts the row into the pattern {_code(shown)}, and scores {filling} at {_code(BLANK)}."


def _generating(task: Task | None, export: Export, folder: str) -> list[str]:
    assert export.tokenizer is not None
    card = family_of(export.shape).card_text(export)
    trust = _TRUST if card.has_own_code else ""
    text = _literal(card.prompt)
    settings = "max_new_tokens=20"
    notes = []
    padding = []
    if isinstance(task, Seq2Seq):
        before, after = map(export.tokenizer.decode, (task.frame.before, task.frame.after))
        text = f"{_literal(f'{before}{task.frame.space}<source>{after}')}, add_special_tokens=False"
        settings = ", ".join(f"{name}={value}" for name, value in _decoding(task).items())
        notes.append(f"Put a source in the place of `<source>`. It was trained on up to {task.source_length} tokens.")
        if task.args.no_repeat_ngram_size:
            notes.append("Transformers also bans the n-grams of the source, which `mastercopy predict` does not.")
        if task.spec.attend_padding:
            text += f', padding="max_length", max_length={task.source_length}'
            padding = ["inputs.attention_mask[:] = 1  # it was trained to attend to the padding"]
    notes += card.notes
    code = [
        "from transformers import AutoModelForCausalLM, AutoTokenizer\n",
        f"tokenizer = AutoTokenizer.from_pretrained({folder}{trust})",
        f"model = AutoModelForCausalLM.from_pretrained({folder}{trust})",
        f'inputs = tokenizer({text}, return_tensors="pt")',
        *padding,
        f"output = model.generate(**inputs, {settings})",
        "print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))",
    ]
    return [_python(code), *([" ".join(notes)] if notes else [])]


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
