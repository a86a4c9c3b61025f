"""Tokenising a text corpus without a run."""

from pathlib import Path

from data_utils.readers.finding import corpus_files
from data_utils.text_corpus import TextReader


def tokenised(name, tokenizer, cache="cache", **reading):
    """The cache's entries for a file, folder or glob."""
    return TextReader(tokenizer, Path(cache), **reading).read({name: corpus_files(name)})[name]
