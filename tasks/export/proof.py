"""Proving an export before it is put in place: Transformers must read it as we do, in the way that its card says."""

import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from data_utils.batching import PackedBatch, Sample, ids, pack
from data_utils.chat.conversations import ASSISTANT, USER, Conversation
from data_utils.huggingface_tokenizer import PROBE_TEXTS, probe_texts
from data_utils.readers.row import Row
from data_utils.tokenizer import Tokenizer, fold_quotes
from mastercopy import CheckpointError, MastercopyError
from mastercopy.checkpoint.source import Completed, Source, View
from mastercopy.formats.exports.tensors import Rounded
from mastercopy.formats.glm_names import PROMPT_PREFIX
from mastercopy.formats.imports.huggingface import ADAPTER_CONFIG, read_json
from mastercopy.live.loading import load_weights
from mastercopy.live.state import LiveState
from mastercopy.runtime import ranks
from mastercopy.runtime.messages import quiet
from mastercopy.runtime.pretrained import blaming, from_cache
from model.backbone import RunOptions, transformers_json
from model.export.folder import Export, head_size
from model.framing import Prompt
from model.registry import config_from_record, family_of
from model.tuning import lora
from tasks.chat.task import Chat
from tasks.choices.encoding import StockClassifier, Text
from tasks.choices.pattern import fill
from tasks.choices.row_task import REGRESSION, RowTask, activated
from tasks.export.model_card import classifies, example_row, prompt_code
from tasks.seq2seq.task import Seq2Seq
from tasks.task import Task

_TOLERANCE = 1e-3  # of a probability, or of the norm of logits or predicted numbers
_MEMORY_FACTOR = 2.5  # the memory that comparing outputs may take, as a multiple of the model's size in fp32
_LONGEST_RUN = 512  # tokens of the longest probe that the models are run on
_PACKAGE = "mastercopy_export"  # the name under which the folder's copies of our code are imported
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")

Output = Callable[[nn.Module], Tensor]  # computes the probes' outputs with a model


def prove_export(source: Source, task: Task | None, export: Export, hub_base: str | None) -> None:
    """Raise unless the folder gives our ids, stopping tokens and outputs. Say what could not be checked."""
    folder = export.folder
    with blaming("Transformers cannot load the export, so nothing was written") as transformers, torch.no_grad():
        tokenizer = None
        if export.tokenizer:
            tokenizer = from_cache(transformers.AutoTokenizer, str(folder), trust_remote_code=False)
            _check_ids(export.tokenizer, tokenizer, export)
        with _own_code(folder) as imported:
            if isinstance(task, RowTask) and tokenizer and classifies(task, hub_base):
                kind = _stock_rows if isinstance(task.encoding, StockClassifier) else _pipeline_rows
                ours, theirs = kind(task, export, tokenizer, imported)
            else:
                ours, theirs = _texts(task, export, tokenizer, transformers)
            if reason := _reason_not_to_run(export):
                ranks.log(f"Notice: the export's ids and settings are checked, but not its outputs: {reason}.")
                return
            wanted = ours(_our_model(source, task, export))
            found = theirs(_their_model(export, hub_base, transformers, imported))
    if not classifies(task, hub_base):  # a banned token's logit may be any very low number
        scale, found, wanted = wanted[wanted > -1e4].norm(), found.clamp(min=-1e4), wanted.clamp(min=-1e4)
    else:
        scale = wanted.norm() if export.problem_type == REGRESSION else torch.tensor(1)
    error = float((found - wanted).norm() / scale) if found.shape == wanted.shape else 1
    if wanted.isnan().any() or not wanted.numel():
        ranks.log("Notice: the export's outputs are not checked: the checkpoint itself gives no numbers for a probe.")
    elif not error <= _TOLERANCE:
        raise _failure(f"computes other outputs than the checkpoint does, off by {error:.2g}")
    else:
        ranks.log("Transformers loads the export, and gives the checkpoint's ids and outputs.")


def _failure(problem: str) -> CheckpointError:
    remedy = "Nothing was written. --format safetensors needs no such check"
    return CheckpointError(f"with this export, Transformers {problem}. {remedy}.")


def _require_same(theirs: Sequence[Any], ours: Sequence[Any], text: object) -> None:
    if list(theirs) != list(ours):
        raise _failure(f"reads {text!r:.80} as {list(theirs)!s:.200}, and training read it as {list(ours)!s:.200}")


def _check_ids(ours: Tokenizer, theirs: Any, export: Export) -> None:
    added = [
        *(ours.own_vocabulary.added_tokens.values() if ours.own_vocabulary else ()),
        *ours.command_strings.values(),
    ]
    added += [text for text, id in theirs.get_added_vocab().items() if id < export.shape["vocab_size"]]
    # A Chinese GLM skips some ids, which its export has to fill with placeholders.
    texts = probe_texts([text for text in dict.fromkeys(added) if not text.startswith("[UNUSED")])
    wanted = ours.encode_batch([fold_quotes(text) if export.folds_quotes else text for text in texts])
    for text, found, own in zip(texts, theirs(texts, add_special_tokens=False).input_ids, wanted, strict=True):
        _require_same(found, own, text)


def _texts(task: Task | None, export: Export, tokenizer: Any, transformers: Any) -> tuple[Output, Output]:
    """Check a language model's prompts and stopping tokens. Return both ways to compute its logits on a text."""
    family = family_of(export.shape)
    sample = Sample.left_to_right([0, 1, 0])
    if export.tokenizer and family.is_encoder:
        text = ids(export.tokenizer.encode(PROBE_TEXTS[0])[:4])
        sample = family.framing(export.tokenizer).classifier_sample(text, ids([]), "cls")
    elif export.tokenizer:
        framing = family.framing(export.tokenizer)
        stops = transformers.GenerationConfig.from_pretrained(export.folder).eos_token_id
        if set(stops if isinstance(stops, list) else [stops]) != set(framing.end_tokens()):
            raise _failure(f"stops at the id(s) {stops}, and not at {framing.end_tokens()}")
        if isinstance(task, Chat):
            prompt = _check_conversations(task, tokenizer)
        else:
            prompt = _check_prompts(task, export, tokenizer, transformers)
        if len(prompt.tokens) <= min(export.shape["max_position_embeddings"], _LONGEST_RUN):
            sample = framing.sample(prompt, [framing.end_tokens()[:1]])
    batch: PackedBatch = replace(pack([sample]), targets=None)
    inputs: dict[str, Any] = {"input_ids": batch.tokens[None]}
    inputs |= {} if family.is_encoder or family.card_text(export).has_own_code else {"use_cache": False}
    # Some of Transformers' classes zero the padding token's row as they load it.
    padding = transformers_json(export.shape).get("pad_token_id")

    def compared(logits: Tensor) -> Tensor:
        return logits[:, [id for id in range(logits.shape[1]) if id != padding]]

    return lambda model: compared(model(batch).logits), lambda model: compared(model(**inputs).logits[0, batch.scored])


def _check_prompts(task: Task | None, export: Export, tokenizer: Any, transformers: Any) -> Prompt:
    """Run the card's own lines on some texts, and compare their ids with ours. Return the last prompt."""
    assert export.tokenizer is not None
    family = family_of(export.shape)
    if isinstance(task, Seq2Seq):
        texts = [*PROBE_TEXTS, "the river rose. " * task.room, "It rose."]
        prompts = [request.prompt for request in task.requests(texts, 0)]
    else:
        texts = [family.card_text(export).prompt]
        prompts = [family.framing(export.tokenizer).user_prompt(texts[0], "the card's prompt")]
    for text, prompt in zip(texts, prompts, strict=True):
        scope = {"text": text, "tokenizer": tokenizer, "BatchEncoding": transformers.BatchEncoding}
        exec("\n".join(prompt_code(task, export)), scope)
        _require_same(scope["inputs"]["input_ids"][0].tolist(), ids(prompt.tokens).tolist(), text)
    return prompts[-1]


def _check_conversations(task: Chat, tokenizer: Any) -> Prompt:
    """Compare the ids that the exported template gives some conversations with ours. Return the last prompt."""
    template = task.template
    for texts in (PROBE_TEXTS, ["It rose."]):
        messages = [{"role": role, "content": text} for role, text in zip(cycle((USER, ASSISTANT)), texts)]
        ours, _ = template.prompt_ids(Conversation(messages, "a probe"), sys.maxsize)
        theirs = tokenizer.apply_chat_template(template.in_its_style(messages), add_generation_prompt=True)
        _require_same(theirs["input_ids"], ours, messages)
    return Prompt(ours, [len(ours)])


def _probe_rows(task: RowTask) -> Iterator[tuple[dict[str, Any], Any, Sequence[Text]]]:
    """Yield rows with their example and its encoded choices: a usual row, and odd, blank and overlong ones."""
    rows = [example_row(task)]
    if task.dataset.text_fields:
        long = "the river rose " * (task.spec.seq_length // 2)
        for texts in (PROBE_TEXTS[1:], ("It rose.", ""), ("It rose.", " "), (f"{long}and rose", long), (long, "So.")):
            rows.append({column: texts[min(index, 1)] for index, column in enumerate(rows[0])})
    for row in rows:
        with suppress(MastercopyError), quiet():  # such a row does not fit the task's length
            (example,) = task.dataset.examples([Row(list(row.items()), "a probe")], training=False)
            encoded = task.encoding.encode([example])[0]
            yield row, example, encoded


def _is_short(task: RowTask, choices: Sequence[Text]) -> bool:
    return len(task.encoding.sample(choices[0]).tokens) <= _LONGEST_RUN


def _our_probabilities(task: RowTask, rows: Sequence[Sequence[Text]]) -> Output:
    def compute(model: nn.Module) -> Tensor:
        found: list[float] = []
        for choices in rows:
            batch, scores_of = task.batch([choices])
            (scores,) = scores_of(model(batch)).double()
            shares = activated(scores, task.problem_type)
            shares = torch.cat([1 - scores.exp(), scores.exp()]) if task.dataset.is_generative else shares
            found += task.dataset.label_probabilities(shares.tolist())
        return torch.tensor(found)

    return compute


def _stock_rows(task: RowTask, export: Export, tokenizer: Any, _: Any) -> tuple[Output, Output]:
    """Check the ids that Transformers' own pipeline gives the model. Return both ways to compute probabilities."""
    encoded, inputs = [], []
    for row, example, choices in list(_probe_rows(task)):
        fields = {field: row[column] for field, column in task.dataset.text_fields.items()}
        first, second = fill(task.encoding.pattern, {**example.fields, **fields}).texts
        found = tokenizer(first, second or None, truncation=True, return_tensors="pt")
        sample = task.encoding.sample(choices[0])
        _require_same(found["input_ids"][0].tolist(), sample.tokens.tolist(), row)
        types = found.get("token_type_ids", 0 * found["input_ids"])
        _require_same(types[0].tolist(), sample.block_positions.tolist(), row)
        if _is_short(task, choices):
            encoded.append(choices)
            inputs.append(found)

    def theirs(model: Any) -> Tensor:
        outputs = (activated(model(**each).logits[0], model.config.problem_type) for each in inputs)
        return torch.tensor([share for each in outputs for share in each.tolist()])

    return _our_probabilities(task, encoded), theirs


def _pipeline_rows(task: RowTask, export: Export, tokenizer: Any, imported: Any) -> tuple[Output, Output]:
    """Check the ids that the export's pipeline gives the model. Return both ways to compute probabilities."""
    code = imported("remote_pipeline")
    spec = read_json(export.folder / "config.json")["mastercopy_task"]
    encoder = code.RowEncoder(spec, tokenizer)
    short = []
    for row, example, choices in list(_probe_rows(task)):
        found = [sample.tokens for sample in encoder.samples(code.question_of(row, spec))]
        _require_same(found, [task.encoding.sample(text).tokens.tolist() for text in choices], row)
        if _is_short(task, choices):
            short.append((row, example, choices))

    def theirs(model: nn.Module) -> Tensor:
        classify = code.RowClassificationPipeline(model=model, tokenizer=tokenizer, device="cpu")
        found = []
        for row, example, _ in short:
            shares = {each["label"]: each["score"] for each in classify(row, top_k=None)}
            found += [shares[str(task.dataset.prediction(example, index))] for index in range(len(shares))]
        return torch.tensor(found)

    return _our_probabilities(task, [choices for *_, choices in short]), theirs


@contextmanager
def _own_code(folder: Path) -> Iterator[Callable[[str], Any]]:
    """Yield a function that imports a file that we wrote into the folder. Nothing is left there, or in any cache."""
    package = sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
    package.__path__ = [str(folder)]
    writes_bytecode, sys.dont_write_bytecode = not sys.dont_write_bytecode, True
    try:
        yield lambda module: importlib.import_module(f"{_PACKAGE}.{module}")
    finally:
        sys.dont_write_bytecode = not writes_bytecode
        for name in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
            del sys.modules[name]


def _reason_not_to_run(export: Export) -> str | None:
    if (export.folder / ADAPTER_CONFIG).exists() and not find_spec("peft"):
        return "that needs the 'hf' extra"
    needed = _MEMORY_FACTOR * sum(4 * info.nbytes // info.dtype.itemsize for info in export.source.tensors.values())
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container or a job may have less than its machine
        free = min(free, int(_CGROUP_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return f"that needs {needed / 1e9:.3g} GB of memory, and {free / 1e9:.3g} GB are free" if needed > free else None


def _our_model(source: Source, task: Task | None, export: Export) -> nn.Module:
    """Build our model in fp32 on the CPU, from the weights as they were rounded for the export."""
    weights: Source = export.source
    if (export.folder / ADAPTER_CONFIG).exists():
        factors = Completed(weights, Rounded(source, export.dtype), lora.factors_in(source))
        factors.record = source.record
        weights = lora.merged(_Widened(factors))
    prompt = task.prompt if task else None
    weights = Completed(weights, source, [name for name in source.tensors if prompt and name.startswith(PROMPT_PREFIX)])
    config = replace(config_from_record(export.shape), num_classes=head_size(weights) or None, prompt=prompt)
    model = family_of(config).build(config, RunOptions()).eval()
    model.restore_buffers()
    load_weights(LiveState(model), _Widened(weights))
    return model


class _Widened(View):
    def read(self, name: str) -> Tensor:
        value = self.inner.read(name)
        return value.float() if value.is_floating_point() else value


def _their_model(export: Export, hub_base: str | None, transformers: Any, imported: Any) -> nn.Module:
    folder = str(export.folder)
    if hub_base:
        from peft import PeftModel

        base = from_cache(transformers.AutoModelForCausalLM, hub_base, dtype=torch.float32, trust_remote_code=False)
        return PeftModel.from_pretrained(base, folder, torch_device="cpu").eval()
    is_encoder = family_of(export.shape).is_encoder
    name = "AutoModelFor" + ("SequenceClassification" if export.labels else "MaskedLM" if is_encoder else "CausalLM")
    kind = getattr(transformers, name)
    if own := read_json(export.folder / "config.json").get("auto_map", {}).get(name):
        module, _, name = own.partition(".")
        kind = getattr(imported(module), name)
    return from_cache(kind, folder, dtype=torch.float32, trust_remote_code=False).eval()
