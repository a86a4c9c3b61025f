"""The manual's recipe for very large corpora, with the real datatrove."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from data_utils.corpus import Corpus
from data_utils.megatron_corpus import open_indexed
from data_utils.megatron_index import indexed_prefixes
from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import BPE, find_vocabulary
from tests.support.corpora import tokenised
from tests.support.launch import ROOT
from tests.support.programs import SHAPE, logged, pretrain, write_lines


@pytest.mark.long
def test_the_recipe_gives_our_own_ids_and_they_train():
    page = (ROOT / "docs/pretraining.md").read_text()
    (packages,) = re.findall(r"`pip install (datatrove.*?)`", page)
    (recipe,) = re.findall(r"```python\n(.*?)```", page, re.S)
    texts = [*Path("corpus.txt").read_text().splitlines(), "\u201cCurly\u201d \u2013 caf\u00e9\n\n  \u4e2d\u6587 "]
    for number, start in enumerate(range(0, len(texts), 27)):
        write_lines(f"texts/{number}.jsonl", [{"text": text} for text in texts[start : start + 27]])
    Path("recipe.py").write_text(recipe)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", "packages", *shlex.split(packages)]
    subprocess.run(install, check=True, timeout=900)
    environment = os.environ | {"PYTHONPATH": os.path.abspath("packages")}
    subprocess.run([sys.executable, "recipe.py"], env=environment, check=True, timeout=900)

    tokenizer = Tokenizer(TokenizerSpec(BPE), find_vocabulary(BPE, None))
    shards = [open_indexed(prefix, tokenizer) for prefix in indexed_prefixes("shards")]
    assert [(shard.tokens.itemsize, shard.has_end_tokens) for shard in shards] == [(2, True)] * 3
    theirs, ours = Corpus(shards), Corpus(tokenised("texts", tokenizer))
    assert theirs.ends.tolist() == ours.ends.tolist()
    assert len(theirs) == len(texts)
    their_ids, our_ids = (each.stream(0, each.size, tokenizer["eos"])[0].tolist() for each in (theirs, ours))
    assert their_ids == our_ids

    shape = SHAPE.replace("ByteTokenizer", BPE)
    for name in ("shards", "texts"):
        pretrain(f"--train-data {name} --train-iters 3 --experiment-name {name}", 2, shape=shape).succeeded()
    assert len(logged("shards", "loss")) == 3
    assert logged("shards", "loss") == logged("texts", "loss")
