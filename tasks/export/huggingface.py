"""`export --format hf` for mastercopy checkpoints: the model, the task's pipeline and prompt, and a model card."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from mastercopy import MastercopyError
from mastercopy.checkpoint.source import Source, View
from mastercopy.checkpoint.values import dtype_name
from mastercopy.formats.exports.tensors import Rounded, write_json
from mastercopy.formats.glm_names import HEAD_OUTPUTS, HEAD_PREFIXES, PROMPT_PREFIX
from mastercopy.formats.imports.huggingface import read_json
from mastercopy.runtime import ranks
from mastercopy.storage.location import Location
from model.export.folder import Export, head_size, recorded_tokenizer
from model.export.peft import write_adapter
from model.registry import family_of
from model.tuning import lora, prompt
from tasks.chat.task import Chat
from tasks.choices.encoding import StockClassifier
from tasks.choices.pattern import pattern_to_json
from tasks.choices.row_task import REGRESSION, RowTask
from tasks.export.model_card import ROW_CLASSIFICATION, TEXT_CLASSIFICATION, write_card
from tasks.export.proof import prove_export
from tasks.seq2seq.task import GenerationTask
from tasks.table.targets import Targets
from tasks.table.task import TableTask
from tasks.task import Task

# These files are copied into the export's folder. remote_pipeline.py imports the other two.
_PIPELINE_FILES = ("export/remote_pipeline.py", "export/remote_rows.py", "choices/pattern.py")
_COARSEST_STEP = 0.03  # between two numbers that a regression's export can give, in standard deviations
_OUTPUT_BIAS = f"{HEAD_OUTPUTS}bias"


def export_model(
    source: Source, task: Task | None, folder: Path, destination: Location, dtype: torch.dtype, as_adapter: bool
) -> None:
    """Export a checkpoint into the staging `folder`, and prove it. The caller then moves it to `destination`."""
    choices = task if isinstance(task, RowTask) else None
    whole = lora.Base(source) if as_adapter else lora.merged(source)  # merge LoRA before casting to `dtype`
    left_out = {name for name in whole.tensors if name.startswith(PROMPT_PREFIX)}
    if task is None and (left_out or head_size(source)):
        part = "continuous prompt" if left_out else "classifier head"
        problem = f"{source.location} has a {part}, and does not record the task that it was trained on"
        remedy = "give --task, its flags, and for a head --trust-head"
        first = "" if "tokenizer" in source.record else "`mastercopy import` it with its --tokenizer-type, then "
        raise MastercopyError(f"{problem}. Either {first}{remedy}; or use --format safetensors.")
    if left_out and task and not task.prompt:
        ranks.warn("the continuous prompt is left out, as it is of use only in the pattern of its task.")
    if task and not task.num_classes:
        left_out |= {name for name in whole.tensors if name.startswith(HEAD_PREFIXES)}
    if isinstance(task, TableTask) and task.problem_type == REGRESSION:
        _check_precision(task.targets, dtype)
        whole = _InOwnUnits(whole, task.targets.mean, task.targets.scale)
    weights = Rounded(View(whole, whole.tensors.keys() - left_out), dtype)
    export = Export(
        weights, folder, dtype, recorded_tokenizer(source), decodes_plainly=isinstance(task, GenerationTask | Chat)
    )
    export = _with_head(export, choices)
    write_whole = partial(_write_whole, source, choices)
    if as_adapter:
        hub_base = write_adapter(source, export, write_whole)
    else:
        hub_base = None
        write_whole(export)
    write_card(source, task, export, destination, hub_base)
    prove_export(source, task, export, hub_base)


def _check_precision(targets: Targets, dtype: torch.dtype) -> None:
    """Refuse a dtype in which a regression's numbers, such as years, would be rounded to one value or overflow."""
    limits = torch.finfo(dtype)
    is_too_coarse = limits.eps * abs(targets.mean) > _COARSEST_STEP * targets.scale
    if is_too_coarse or abs(targets.mean) + 4 * targets.scale > limits.max:
        problem = f"{dtype_name(dtype)} cannot hold numbers of {targets.mean:.6g} +/- {targets.scale:.3g} finely enough"
        remedy = (
            "Subtract a constant from the column, and train again" if dtype == torch.float32 else "Use --dtype fp32"
        )
        raise MastercopyError(f"{problem}. {remedy}.")


class _InOwnUnits(View):
    """A regression's weights, with a last layer that gives the numbers themselves and not their standard scores."""

    def __init__(self, source: Source, mean: float, scale: float) -> None:
        super().__init__(source, source.tensors.keys())
        self._mean, self._scale = mean, scale
        if _OUTPUT_BIAS not in source.tensors:
            raise MastercopyError(f"the head of {source.location} has no bias to hold the mean. Use `predict`.")

    def read(self, name: str) -> Tensor:
        value = self.inner.read(name)
        if not name.startswith(HEAD_OUTPUTS):
            return value
        return (value.double() * self._scale + self._mean * (name == _OUTPUT_BIAS)).float()


def _with_head(export: Export, task: RowTask | None) -> Export:
    if task is None or not head_size(export.source):
        return export
    export = replace(export, pool_token=task.args.pool_token, problem_type=task.problem_type)
    template = family_of(export.shape).classifier_template(task.tokenizer, export.pool_token)
    dataset = task.dataset
    # Training reserves the worst-case number of special tokens; Transformers' max_length counts the actual number.
    special = sum(token >= 0 for token, _ in (template.pair if dataset.text_pair[1] else template.single))
    length = task.spec.seq_length - task.encoding.added_tokens() + special
    length = task.encoding.max_length if isinstance(task.encoding, StockClassifier) else length
    labels = ["choice"] if dataset.has_own_choices else list(map(str, dataset.labels))
    return replace(export, template=template, labels=labels, max_length=length, folds_quotes=dataset.folds_quotes)


def _write_whole(source: Source, task: RowTask | None, export: Export) -> None:
    family = family_of(export.shape)
    family.write_huggingface(export)
    if task is None or export.tokenizer is None or isinstance(task.encoding, StockClassifier):
        return
    for name in _PIPELINE_FILES:
        shutil.copyfile(Path(__file__).parents[1] / name, export.folder / Path(name).name)
    if task.prompt:
        vectors = prompt.vectors(source, task.prompt, export.shape["hidden_size"])
        (export.folder / "prompt.safetensors").write_bytes(save({"vectors": vectors}))
    auto_class = "AutoModelForSequenceClassification" if export.labels else "AutoModelForCausalLM"
    pipeline = {"impl": "remote_pipeline.RowClassificationPipeline", "pt": [auto_class]}
    names = [ROW_CLASSIFICATION if family.is_encoder else TEXT_CLASSIFICATION]
    names += [] if export.labels else ["sentiment-analysis"]  # the stock alias would add an untrained head
    added = {"custom_pipelines": dict.fromkeys(names, pipeline), "mastercopy_task": _description(task, export)}
    write_json(export.folder / "config.json", read_json(export.folder / "config.json") | added)


def _description(task: RowTask, export: Export) -> dict[str, Any]:
    """Return the settings that the exported pipeline needs to reproduce the task's scores."""
    dataset, encoding, tokenizer = task.dataset, task.encoding, task.tokenizer
    prefix, slots = encoding.prompt_places
    stages = tokenizer.own_vocabulary.stages if tokenizer.own_vocabulary else {"opening": {}, "continuing": {}}
    return {
        "name": dataset.name,
        "columns": list(dataset.text_fields.items()) or None,
        "folds_quotes": dataset.folds_quotes,
        "labels": list(map(str, dataset.labels)),
        "scoring": encoding.scoring,
        "pattern": pattern_to_json(encoding.pattern),
        "label_words": list(dataset.label_words()),
        "label_tokens": encoding.label_ids,
        "ends_answers": dataset.ends_answers,
        "verdict": "written" if dataset.is_generative else "ranked" if dataset.ranks_candidates else None,
        "length_penalty": task.length_penalty,
        "room": task.spec.seq_length - encoding.added_tokens() - len(prefix),
        "truncation": task.args.truncation,
        "prompt_prefix": prefix.tolist(),
        "prompt_slots": {index: each.tolist() for index, each in slots.items()},
        "frames": export.template and {"single": export.template.single, "pair": export.template.pair},
        "tokens": tokenizer.commands,
        "start_tokens": tokenizer.start_ids,
        "stages": stages,
    }
