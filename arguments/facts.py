"""Conditions on the machine, the model or the data that a flag needs in order to have an effect."""

from enum import Enum


class Fact(Enum):
    """A condition on the machine, the model or the data. The code that finds it false calls `report_lack`.

    Each value completes "... has no effect".
    """

    TASK_READS_IT = "on this task"
    FAMILY_READS_IT = "on a {}"
    GPU = "without a GPU"
    AMPERE = "without an Ampere GPU or a later one"
    TRAINING_ENGINE = "where nothing is trained"
    ENOUGH_POSITIONS = "below the {} that the model has"
    ADDED_POSITIONS = "where no positions are added"
    NEW_WORD_TABLE = "on a word table that is loaded"
    NEW_PROMPT = "on the checkpoint's trained prompt"
    SLOTS = "on {}, whose pattern has no slots"
    OPEN_LENGTHS = "beside --src-seq-length and --tgt-seq-length"
    VALIDATION = "on a run that does not validate"
    VALIDATION_SPLIT = "on a run that does not validate, and ends with its test split"
    METRIC = "on a task that has no metric to validate by"
    EVALUATION = "on a run that neither validates nor tests"
    HELD_OUT_TEXT = "where nothing is held out"
    TEXT = "on indexed corpora"
    INDEXED_CORPUS = "without an indexed corpus"
    ROWS = "on plain text"
    HEADERS = "on files that name their own fields"
