import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from arguments import PRETRAIN, parse
from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import BERT, BPE, BYTE, find_vocabulary
from mastercopy import MastercopyError
from mastercopy.runtime.hub import model_file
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


def test_a_bpe_that_is_not_byte_level_is_refused_as_gpt2s(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(MastercopyError, match="--tokenizer-type HuggingFaceTokenizer"):
        find_vocabulary(BPE, str(tmp_path))


def test_a_new_left_to_right_model_gets_a_tokenizer_that_keeps_its_text():
    text = "Hello,  M\u00fcller's Caf\u00e9 \u4eca\u5929."
    for flags, keeps in (("", True), ("--model-family llama", True), ("--block-lm", False)):
        tokenizer = resolve_model_spec(parse(PRETRAIN, f"--train-data x --train-iters 1 {flags}".split())).tokenizer
        assert (tokenizer.decode(tokenizer.encode(text)) == text) == keeps


@pytest.mark.parametrize(("flag", "clashes"), [("", False), ("--fix-command-token=false", True)])
def test_a_new_chinese_glm_gets_an_id_for_each_token(flag, clashes):
    sentencepiece.SentencePieceTrainer.train(input="corpus.txt", model_prefix="sp", vocab_size=30, minloglevel=2)
    flags = f"--train-data x --train-iters 1 --block-lm --task-mask --tokenizer-type ChineseSPTokenizer {flag}"
    ids = resolve_model_spec(parse(PRETRAIN, [*flags.split(), "--tokenizer-path", "sp.model"])).tokenizer.commands
    assert (len(set(ids.values())) < len(ids)) == clashes
