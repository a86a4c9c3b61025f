"""A Hugging Face folder's tokenizer gives the ids that Transformers gives."""

import json
import random
from pathlib import Path

import pytest
import transformers
from tokenizers import processors

from data_utils.batching import Sample
from data_utils.vocabularies import HUGGING_FACE, find_vocabulary, stored_vocabulary
from mastercopy import MastercopyError
from tests.conftest import WORDS
from tests.support import llamas, zoo
from tests.support.programs import finetune, write_lines


def change_settings(folder, **changes):
    path = Path(folder, "tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _added_in_the_config():
    tokenizer = llamas.tokenizer_of("bytes")
    tokenizer.save_pretrained("own")
    added = {str(len(tokenizer)): {"content": "<|im_end|>", "special": True, "normalized": False}}
    change_settings("own", added_tokens_decoder=added, eos_token="<|im_end|>")


def _marked_in_the_vocabulary():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[unused0]", "[", "]", "unused", "##0", *WORDS]
    tokenizer = transformers.BertTokenizer(vocab={word: id for id, word in enumerate(dict.fromkeys(words))})
    tokenizer.add_special_tokens({"additional_special_tokens": ["[unused0]"]})
    tokenizer.save_pretrained("own")


def _rebuilt_by_its_class():
    llamas.tokenizer_of("bytes").save_pretrained("own")
    change_settings("own", tokenizer_class="Qwen2Tokenizer")


def _with_two_separators():
    zoo.encoders_tokenizer("xlm-roberta").save_pretrained("own")


@pytest.mark.parametrize(
    "save", [_added_in_the_config, _marked_in_the_vocabulary, _rebuilt_by_its_class, _with_two_separators]
)
def test_random_texts_and_pairs_get_transformers_ids_from_the_files_that_a_checkpoint_keeps(save):
    save()
    theirs = transformers.AutoTokenizer.from_pretrained("own")
    ours = stored_vocabulary(HUGGING_FACE, find_vocabulary(HUGGING_FACE, "own").files.get)
    rng = random.Random(0)
    pieces = [*WORDS, " ", " ", "  ", "\n", "12", ".", "\u00e9", "e\u0301", "<|im_end|>", "[unused0]", "<s>", "<mask>"]
    for _ in range(50):
        texts = ["".join(rng.choices(pieces, k=8)) for _ in range(2)]
        for count in (1, 2):
            wanted = theirs(*texts[:count])
            sample = Sample.in_frame(ours.frames[count - 1], *ours.encode(texts[:count]))
            assert sample.tokens.tolist() == wanted.input_ids
            assert sample.block_positions.tolist() == wanted.get("token_type_ids", [0] * len(wanted.input_ids))
    assert ours.end_ids[0] == (theirs.eos_token_id or theirs.sep_token_id)


def test_a_start_token_beyond_the_vocabulary_is_refused():
    tokenizer = llamas.tokenizer_of("bytes")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 9000)])
    tokenizer.save_pretrained("own")
    with pytest.raises(MastercopyError, match="adds the token id 9000"):
        find_vocabulary(HUGGING_FACE, "own")


def test_a_tokenizer_that_needs_its_own_code_is_refused():
    llamas.tokenizer_of("bytes").save_pretrained("own")
    Path("own/tok.py").write_text("open('ran', 'w')")
    change_settings("own", tokenizer_class="Tok", auto_map={"AutoTokenizer": [None, "tok.Tok"]})
    with pytest.raises(MastercopyError, match="auto_map names, which is never run"):
        find_vocabulary(HUGGING_FACE, "own")
    assert not Path("ran").exists()


def test_a_token_beyond_the_word_table_is_left_out_with_a_notice(capsys):
    tokenizer = llamas.tokenizer_of("bytes")
    llamas.save("smollm2", vocab_size=len(tokenizer))
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained("smollm2")
    _, spec = llamas.ours("--load-pretrained smollm2")
    assert max(spec.tokenizer.encode("<pad>")) < spec.config.vocab_size == len(tokenizer) - 1
    assert "no row for its tokenizer's <pad>" in capsys.readouterr().out


@pytest.mark.parametrize("task", ["lambada", "language_model"])
def test_a_text_that_is_written_with_the_start_token_gets_no_second_one(task):
    llamas.save("llama3")
    scores = []
    for start in ("", "<s>"):
        write_lines("texts.jsonl", [{"text": f"{start}the river rose by the church"}])
        flags = f"--load-pretrained llama3 --task {task} --valid-data texts.jsonl --epochs 0 --overwrite"
        finetune(flags, shape="").succeeded()
        scores.append(json.loads(Path("runs/glm/test_results.json").read_text())["ppl"])
    assert scores[0] == scores[1]
