import json
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from arguments import parse
from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import BERT, BPE, BYTE, find_vocabulary
from mastercopy import MastercopyError
from mastercopy.hub import model_file
from model.spec import resolve_model_spec


def test_ids_match_the_recorded_ones(shared):
    path = ["--tokenizer-path", str(shared / "data/chinese/cog-pretrain.model")]
    for entry in json.loads((shared / "glm2021/tokenizers.json").read_text()):
        spec = resolve_model_spec(parse("", entry["flags"] + path))
        tokenizer = spec.tokenizer
        assert (tokenizer.num_tokens, spec.config.vocab_size) == (entry["num_tokens"], entry["padded_vocab_size"])
        assert {**tokenizer.commands, "pad": tokenizer["eos"]} == {c["name"]: c["id"] for c in entry["command_tokens"]}
        for case in entry["encodings"]:
            assert tokenizer.encode(case["text"]) == case["ids"]
            assert tokenizer.decode(case["ids"]) == case["decoded"]


@given(st.lists(st.text(min_size=1).filter(str.strip) | st.sampled_from(["[MASK]", "<|endofpiece|>"])).map("".join))
def test_bytes_round_trip(text):
    tokenizer = Tokenizer(TokenizerSpec(BYTE, block_lm=True), find_vocabulary(BYTE, None))
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    ("kind", "name", "files"), [(BPE, "gpt2", ["vocab.json", "merges.txt"]), (BERT, "bert-base-uncased", ["vocab.txt"])]
)
def test_the_vocabulary_files_of_2021_give_the_same_ids(kind, name, files):
    Path(".pytorch_pretrained_bert").mkdir()
    for file in files:
        Path(f".pytorch_pretrained_bert/mine-{file}").write_bytes(model_file(name, file).read_bytes())
    texts = ["Caf\u00e9 owners can't unaffably add 1,234.5!\n\tNo."]
    assert find_vocabulary(kind, "mine").encode(texts) == find_vocabulary(kind, name).encode(texts)


def test_a_folder_without_a_vocabulary_is_refused():
    with pytest.raises(MastercopyError, match=r"--tokenizer-model-type cb .*vocab\.txt"):
        find_vocabulary(BERT, "cb")


@pytest.mark.parametrize(("decoder", "warns"), [("Metaspace", True), ("ByteLevel", False)])
def test_a_bpe_that_is_not_byte_level_gets_a_warning(decoder, warns, tmp_path, caplog):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    tokenizer.decoder = getattr(tokenizers.decoders, decoder)()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    find_vocabulary("GPT2BPETokenizer", str(tmp_path))
    assert ("not a byte-level BPE" in caplog.text) == warns
