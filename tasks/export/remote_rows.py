"""Converting a task's input row to the fields of its pattern. Exported by mastercopy, under Apache-2.0.

SuperGLUE rows use the format of Hugging Face's `super_glue` dataset, with one question per row.
"""

import string
from collections.abc import Mapping
from typing import Any, NamedTuple

_PLAIN_QUOTES = str.maketrans("\u201c\u201d\u2018\u2019\u2013", "\"\"''-")


class Question(NamedTuple):
    fields: dict[str, str]
    choices: tuple[str, ...] = ()  # per-question choices; empty if the task has fixed labels
    answers: tuple[str, ...] = ()  # the text that fills the blank, for each choice


def plain(text: str) -> str:
    return text.translate(_PLAIN_QUOTES)


def question_of(row: Any, task: Mapping[str, Any]) -> Question:
    """Parse an input row. A task with one or two columns also accepts Transformers' `text`/`text_pair` input."""
    if task["columns"] is None:
        return _READERS[task["name"]](row, task)
    fold = plain if task["folds_quotes"] else str
    columns = [column for _, column in task["columns"]]
    given = {"text": row} if isinstance(row, str) else {str(key).strip().lower(): each for key, each in row.items()}
    if not isinstance(row, str):  # if keys differ only in case, prefer the task's exact column name
        given |= {column: row[column] for column in columns if column in row}
    spellings = [column if column in given else column.strip().lower() for column in columns]
    if len(columns) == 1 and given.get("text_pair") and columns != ["text_pair"]:
        raise ValueError(f"This model reads only {columns}, and no text_pair.")
    for names in (spellings, ["text", "text_pair"][: len(columns)]):
        if len(names) == len(columns) and all(isinstance(given.get(name), str) for name in names):
            return Question({field: fold(given[name]) for (field, _), name in zip(task["columns"], names, strict=True)})
    raise ValueError(f"This model reads {columns}. Give a dictionary with a text for each.")


def _copa(row: Mapping[str, Any], task: Mapping[str, Any]) -> Question:
    choices = tuple(text[:1].lower() + text[1:] for text in (row["choice1"], row["choice2"]))
    link = {"cause": " because", "effect": ", so"}[row["question"].strip().lower()]
    answers = tuple(f" {choice.rstrip(string.punctuation)}" for choice in choices)
    if ["text", "{link}"] not in task["pattern"]:  # in this pattern, the blank is the connective
        answers = (link.removeprefix(","),) * 2
    return Question({"p": row["premise"], "link": link, "c1": choices[0], "c2": choices[1]}, choices, answers)


def _multirc(row: Mapping[str, Any], task: Mapping[str, Any]) -> Question:
    passage, question, answer = (plain(row[name]) for name in ("paragraph", "question", "answer"))
    return Question({"p": passage.rstrip(), "q": question.rstrip(), "a": answer})


def _record(row: Mapping[str, Any], task: Mapping[str, Any]) -> Question:
    before, after = plain(row["query"]).split("@placeholder", 1)
    fields = {"p": plain(row["passage"]).replace("@highlight\n", "- "), "before": before.rstrip(), "after": after}
    return _with_choices(fields, tuple(sorted(set(map(plain, row["entities"])))))


def _wsc(row: Mapping[str, Any], task: Mapping[str, Any]) -> Question:
    referent, pronoun = plain(row["span1_text"]), plain(row["span2_text"])
    words = plain(row["text"]).split()
    near = [index for index in (row["span2_index"] + step for step in (0, -1, 1)) if 0 <= index < len(words)]
    found = [index for index in near if words[index] == pronoun]
    found += [index for index in near if words[index].lower().startswith(pronoun.lower())]
    if not found:
        raise ValueError(f"The pronoun {pronoun!r} is not at or next to word {row['span2_index']} of the text.")
    word = words[found[0]]
    words[found[0]] = f"*{word[: len(pronoun)]}* {word[len(pronoun) :]}".rstrip()
    fields = {"p": " ".join(words), "pronoun": pronoun, "referent": referent}
    if task["verdict"] is None:
        return Question(fields)
    others = [plain(each["text"]) for each in row["candidates"]] if task["verdict"] == "ranked" else []
    return _with_choices(fields, tuple(dict.fromkeys([referent, *others])))


def _multichoice(row: Mapping[str, Any], task: Mapping[str, Any]) -> Question:
    before, blank, after = row["inputs_pretokenized"].rpartition("[MASK]")
    fields = {"before": before.rstrip(), "after": after} if blank else {"before": after, "after": ""}
    return Question(fields, tuple(row["choices_pretokenized"]), tuple(row["choices_pretokenized"]))


def _with_choices(fields: dict[str, str], choices: tuple[str, ...]) -> Question:
    return Question(fields, choices, tuple(f" {choice}" for choice in choices))


_READERS = {"COPA": _copa, "MultiRC": _multirc, "ReCoRD": _record, "WSC": _wsc, "multichoice": _multichoice}
