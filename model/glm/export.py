"""Writing a left-to-right model as Transformers' GPT2LMHeadModel, with its tokenizer."""

from pathlib import Path

import tokenizers
import torch
from torch import Tensor

from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import BYTE, CHINESE, FILE_NAMES, vocabulary_from
from mastercopy import ranks
from mastercopy.errors import CheckpointError
from mastercopy.exports.tensors import dtype_name, write_json, write_tensors
from mastercopy.glm_names import HEAD_PREFIXES
from mastercopy.sources.base import Source, TensorInfo
from mastercopy.sources.views import View
from model.glm.huggingface import GPT2_SIZES, gpt2_name, is_transposed_in_gpt2


class _Transposed(View):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        for name, (shape, dtype) in source.tensors.items():
            self.tensors[name] = TensorInfo(shape[::-1] if is_transposed_in_gpt2(name) else shape, dtype)

    def read(self, name: str) -> Tensor:
        return self.inner.read(name).T if is_transposed_in_gpt2(name) else self.inner.read(name)


def write_gpt2(source: Source, folder: Path, dtype: torch.dtype) -> None:
    """Write the weights, config and tokenizer of a GPT-2. A GLM or a classifier is refused."""
    shape = source.record["model"]
    if shape.get("block_lm"):
        raise CheckpointError(
            f"{source.location} is a GLM: Transformers' GPT-2 has neither its second position table nor its "
            "bidirectional Part A. Use --format glm or safetensors."
        )
    if any(name.startswith(HEAD_PREFIXES) for name in source.tensors):
        raise CheckpointError(
            f"{source.location} has our classifier head, which Transformers lacks. Use --format safetensors."
        )
    if "num_attention_heads" not in shape:
        raise CheckpointError(f"{source.location} records no head count. Convert it with `mastercopy import` first.")
    write_tensors(_Transposed(source), {gpt2_name(name): name for name in source.tensors}, folder)
    end = _write_tokenizer(source, folder)
    config = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "activation_function": "gelu_new"}
    sizes = {theirs: shape[ours] for ours, theirs in GPT2_SIZES.items()}
    rest = {"bos_token_id": end, "eos_token_id": end, "dtype": dtype_name(dtype)}
    write_json(folder / "config.json", config | sizes | rest)


def _write_tokenizer(source: Source, folder: Path) -> int | None:
    """Write the tokenizer's files, and return the id of its end token."""
    if "tokenizer" not in source.record:
        ranks.warn(f"{source.location} records no tokenizer, so none is exported.")
        return None
    spec = TokenizerSpec(**source.record["tokenizer"])
    data = source.attachment(FILE_NAMES.get(spec.type, "tokenizer.json")) or b""
    ours = Tokenizer(spec, vocabulary_from(spec.type, data))
    if spec.type == CHINESE:
        (folder / FILE_NAMES[CHINESE]).write_bytes(data)
        ranks.warn("the tokenizer is exported as a SentencePiece file: load it with the sentencepiece package.")
        return ours["eos"]
    theirs = _byte_tokenizer() if spec.type == BYTE else tokenizers.Tokenizer.from_buffer(data)
    end = theirs.id_to_token(ours["eos"]) or ours.decode([ours["eos"]])
    theirs.add_special_tokens([end])
    theirs.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end, "bos_token": end}
    settings["model_max_length"] = source.record["model"]["max_position_embeddings"]
    write_json(folder / "tokenizer_config.json", settings | {"model_input_names": ["input_ids", "attention_mask"]})
    return ours["eos"]


def _byte_tokenizer() -> tokenizers.Tokenizer:
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    return tokenizer
