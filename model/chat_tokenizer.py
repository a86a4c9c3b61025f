"""Readying a tokenizer for conversations: its template, the template's tokens, and the ids that end a reply."""

import re
import tempfile
from pathlib import Path

from arguments import Settings
from data_utils.chat.chatml import CHATML
from data_utils.chat.template import ChatTemplate
from data_utils.readers.files import read_text, suffix_of
from data_utils.readers.json_files import read_object
from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import HUGGING_FACE, HuggingFaceVocabulary, find_vocabulary
from mastercopy import MastercopyError
from mastercopy.checkpoint.source import Source
from model.backbone import ModelConfig
from model.export.tokenizer import write_tokenizer
from model.tokenizer_choice import contradiction

_ANY_MARKER = re.compile(r"<<?[^<>\s]+>>?|\[/?[A-Z_]{3,}\]")  # such as <end_of_turn> or [INST]
_BARRED_MARKER = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]>")  # such as <|call|>, which only some turns have


def chat_tokenizer(
    args: Settings, tokenizer: Tokenizer, config: ModelConfig, continued: Source | None
) -> tuple[Tokenizer, list[int]]:
    """Return the tokenizer for chat, and the ids of the template's tokens if the model has yet to learn them."""
    if config.block_lm:
        raise MastercopyError("a chat needs a model that reads left to right, and this is a GLM. Use another model.")
    own = tokenizer.own_vocabulary
    # A continued run's template is in its checkpoint.
    given = _named_template(args.chat_template) if args.chat_template and "chat_template" in args.explicit else None
    if not (given or (own and own.chat_template)):
        remedy = "Give it one with --chat-template chatml" if args.task else "Finetune it with --task chat"
        raise MastercopyError(f"the model has no chat template. {remedy}, or use a chat model.")
    vocabulary = own or _as_huggingface(tokenizer, config)
    has_new_template = given not in (None, vocabulary.chat_template)
    if has_new_template and continued:
        raise contradiction(args, "chat_template", continued, "another template")
    if has_new_template:
        vocabulary = _with_markers(vocabulary.with_chat_template(given))
    template = ChatTemplate(vocabulary)
    # Some base models come with a template that they were never trained on. They do not stop at its end token.
    untrained = []
    if has_new_template or template.end_ids[0] not in vocabulary.end_ids:
        tokens = template.tokens_in("".join([template.markup(), *template.sources.values()]))
        untrained = sorted({*map(vocabulary.id_of, tokens), *template.end_ids})
    vocabulary = vocabulary.with_end_ids(template.end_ids)
    if vocabulary is own:
        return tokenizer, untrained
    return Tokenizer(tokenizer.spec if own else TokenizerSpec(HUGGING_FACE), vocabulary), untrained


def _named_template(name: str) -> object:
    """Return the template of `--chat-template`: chatml, a Jinja file's text, or another model's template."""
    if name.lower() == "chatml":
        return CHATML
    remedy = "Give chatml, a Jinja file, or a chat model's folder or name"
    if "{" in name:
        raise MastercopyError(f"--chat-template takes a name, and not a template's own text. {remedy}.")
    if Path(name).is_file() and suffix_of(Path(name)) != ".json":
        return read_text(Path(name))
    if Path(name).is_file():  # such as tokenizer_config.json
        if template := read_object(Path(name)).get("chat_template"):
            return template
        raise MastercopyError(f"--chat-template {name} has no key chat_template. {remedy}.")
    try:
        donor = find_vocabulary(HUGGING_FACE, name)
    except MastercopyError as error:
        raise MastercopyError(f"--chat-template {name:.80} gives no template: {error} {remedy}.") from error
    if not (isinstance(donor, HuggingFaceVocabulary) and donor.chat_template):
        raise MastercopyError(f"--chat-template {name} has no chat template itself. {remedy}.")
    return donor.chat_template


def _as_huggingface(tokenizer: Tokenizer, config: ModelConfig) -> HuggingFaceVocabulary:
    """Convert one of our own tokenizers as an export does, which keeps its ids."""
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(tokenizer, Path(folder), config.max_position_embeddings, None, folds_quotes=False)
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    return HuggingFaceVocabulary(files.get)


def _with_markers(vocabulary: HuggingFaceVocabulary) -> HuggingFaceVocabulary:
    """Make one token of each marker that the vocabulary's template writes."""
    template = ChatTemplate(vocabulary)
    barred = _BARRED_MARKER.findall("".join(template.sources.values()))
    markers = list(dict.fromkeys([*_ANY_MARKER.findall(template.markup()), *barred]))
    return vocabulary.with_tokens(markers, special=[each for each in markers if "think>" not in each])
