"""Having Transformers resolve a model's tokenizer into the files that a checkpoint keeps."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mastercopy import MastercopyError
from mastercopy.formats.imports.huggingface import read_json
from mastercopy.runtime.hub import optional_files, pinned
from mastercopy.runtime.pretrained import as_json, blaming, from_cache, without_pointers

TOKENIZER = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
GENERATION = "generation_config.json"
CHAT_TEMPLATE, PROCESSORS_TEMPLATE = "chat_template.jinja", "chat_template.json"
# A tokenizer needs one of these. Those beside tokenizer.json are kept for other programs, such as llama.cpp.
_VOCABULARIES = (
    *(TOKENIZER, "vocab.json", "vocab.txt", "tekken.json"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model"),
)
_OF_A_PROCESSOR = ("preprocessor_config.json", "processor_config.json", PROCESSORS_TEMPLATE)  # of a multimodal model
FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "added_tokens.json",
    SETTINGS,
    SPECIAL_TOKENS,
    GENERATION,
    CHAT_TEMPLATE,
    *_OF_A_PROCESSOR,
)
PROBE_TEXTS = (
    "The river rose in the night.",
    " It's  12,345 km;\tNOT  7.\n\nSo?",
    "Caf\u00e9 \u201cna\u00efve\u201d \u597d\uff0c \U0001f642",
)
_MOST_PROBED_TOKENS = 500


def has_tokenizer(model: str) -> bool:
    return not optional_files(model, FILES).keys().isdisjoint(_VOCABULARIES)


def probe_texts(added_tokens: list[str]) -> list[str]:
    """Return texts on which two tokenizers are compared. The last few hold the added tokens."""
    return [*PROBE_TEXTS, *(f"a {token} b{token}c" for token in added_tokens[:_MOST_PROBED_TOKENS])]


def resolve(model: str) -> tuple[dict[str, bytes], dict[str, list[int]]]:
    """Return the files of the tokenizer that `AutoTokenizer` builds, and its ids for some texts.

    Transformers merges several files, and may rebuild the tokenizer by its class. The result needs none of that.
    """
    model = pinned(model)
    found = optional_files(model, ("config.json", *FILES))
    if found.keys().isdisjoint(_VOCABULARIES):
        raise MastercopyError(f"{model} has no tokenizer: none of {', '.join(_VOCABULARIES[:5])}.")
    for name in found.keys() & {SETTINGS, SPECIAL_TOKENS, GENERATION}:
        read_json(found[name])  # Transformers' error would not name the file
    with blaming(f"Transformers cannot read the tokenizer of {model}") as transformers:
        try:
            tokenizer = from_cache(transformers.AutoTokenizer, model, trust_remote_code=False)
        except ValueError as error:
            if "trust_remote_code" not in str(error):
                raise
            problem = f"the tokenizer of {model} needs the code that its auto_map names, which is never run"
            raise MastercopyError(f"{problem}. If its {TOKENIZER} is enough, remove that key.") from error
        if not hasattr(tokenizer, "backend_tokenizer"):
            problem = f"the {type(tokenizer).__name__} of {model} has no form as a {TOKENIZER}"
            raise MastercopyError(f"{problem}, so a checkpoint could not keep it. Use another model.")
        texts = probe_texts(list(tokenizer.get_added_vocab()))
        probes = dict(zip(texts, tokenizer(texts, add_special_tokens=False)["input_ids"], strict=True))
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder, save_jinja_files=not isinstance(tokenizer.chat_template, dict))
            saved = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        settings = without_pointers(json.loads(saved[SETTINGS])) | {"model_input_names": tokenizer.model_input_names}
        generation = _generation_config(transformers, model, found)
    files = {name: path.read_bytes() for name, path in found.items()} | saved
    for name in found.keys() & _OF_A_PROCESSOR:
        files[name] = json.dumps(without_pointers(read_json(found[name])), indent=2).encode()
    files[TOKENIZER] = tokenizer.backend_tokenizer.to_str().encode()
    files[SETTINGS] = json.dumps(settings, indent=2).encode()
    files[GENERATION] = json.dumps(generation, indent=2).encode()
    return {name: files[name] for name in FILES if name in files}, probes


def _generation_config(transformers: Any, model: str, found: Mapping[str, Path]) -> dict[str, Any]:
    """Return the settings that `generate` would use. Without a file of their own, they come from config.json."""
    kind = transformers.GenerationConfig
    if GENERATION in found:
        return as_json(from_cache(kind, model), only_changed=True)
    config = read_json(found["config.json"]) if "config.json" in found else {}
    return as_json(kind.from_model_config(config), only_changed=True)
