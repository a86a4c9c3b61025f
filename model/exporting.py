"""What the families' Hugging Face exports share: the tokenizer, and the parts that they cannot hold."""

from pathlib import Path

import tokenizers

from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import BYTE, CHINESE, HUGGING_FACE, stored_vocabulary
from mastercopy import CheckpointError, ranks
from mastercopy.exports.tensors import write_json
from mastercopy.glm_names import HEAD_PREFIXES, PROMPT_PREFIX
from mastercopy.sources.base import Source


def refuse_head_or_prompt(source: Source) -> None:
    """Refuse a checkpoint with parts that no model of Transformers has."""
    for prefixes, part in ((HEAD_PREFIXES, "classifier head"), ((PROMPT_PREFIX,), "continuous prompt")):
        if any(name.startswith(prefixes) for name in source.tensors):
            raise CheckpointError(f"Transformers lacks our {part} in {source.location}. Use --format safetensors.")


def write_tokenizer(source: Source, folder: Path) -> Tokenizer | None:
    """Write the files of a checkpoint's tokenizer, and return it. Return None if it records none."""
    spec = TokenizerSpec(**source.record["tokenizer"]) if "tokenizer" in source.record else None
    vocabulary = spec and stored_vocabulary(spec.type, source.attachment)
    if not (spec and vocabulary):
        ranks.warn(f"{source.location} records no tokenizer, so none is exported.")
        return None
    ours = Tokenizer(spec, vocabulary)
    if spec.type in (CHINESE, HUGGING_FACE):
        for name, data in ours.files().items():
            (folder / name).write_bytes(data)
        if spec.type == CHINESE:
            ranks.warn("the tokenizer is exported as a SentencePiece file: load it with the sentencepiece package.")
        return ours
    theirs = _byte_tokenizer() if spec.type == BYTE else tokenizers.Tokenizer.from_buffer(vocabulary.data)
    end = theirs.id_to_token(ours["eos"]) or ours.decode([ours["eos"]])
    theirs.add_special_tokens([end])
    theirs.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end, "bos_token": end}
    settings["model_max_length"] = source.record["model"]["max_position_embeddings"]
    write_json(folder / "tokenizer_config.json", settings | {"model_input_names": ["input_ids", "attention_mask"]})
    return ours


def special_token_ids(tokenizer: Tokenizer | None) -> dict[str, int | None]:
    """Return the first and last token's entries in a config.json."""
    if tokenizer is None:
        return {"bos_token_id": None, "eos_token_id": None}
    return {"bos_token_id": [*tokenizer.start_ids, tokenizer["eos"]][0], "eos_token_id": tokenizer["eos"]}


def _byte_tokenizer() -> tokenizers.Tokenizer:
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    return tokenizer
