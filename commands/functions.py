"""The commands behind `mastercopy.pretrain`, `finetune` and `predict`, which run in their caller's process."""

import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice, tee
from typing import Any

import numpy as np

import finetune_gpt2
import pretrain_gpt2
from arguments import FINETUNE, PREDICT, PRETRAIN, Settings
from arguments.parser import keyword_flags, settings_of, with_values
from commands.predict import BATCHES_AT_ONCE, load_model, open_predictor, predict_settings
from data_utils.readers.row import Row, plain
from mastercopy import MastercopyError
from mastercopy.functions import Result
from mastercopy.runtime import ranks
from training.guest import as_guest, in_process_group
from training.process import configure_process, select_device
from training.rerunning import UPKEEP_FLAGS, asked_of


def pretrain(flags: Mapping[str, Any]) -> Result:
    return _train(PRETRAIN, pretrain_gpt2.run, flags)


def finetune(flags: Mapping[str, Any]) -> Result:
    return _train(FINETUNE, finetune_gpt2.run, flags)


def _train(program: str, run: Callable[[Settings], Result], flags: Mapping[str, Any]) -> Result:
    args = settings_of(program, keyword_flags(program, flags))
    if "experiment_name" not in args.decided:
        # Name the run by a hash of its flags: different calls get different folders, and a repeat can resume.
        deciding = {name: value for name, value in asked_of(args).items() if name not in UPKEEP_FLAGS}
        args = with_values(args, {"experiment_name": f"{program}-{ranks.digest(deciding)[:8]}"})
    with as_guest(), in_process_group():
        return run(args)


def predict(checkpoint: Any, rows: Iterable[Any], flags: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Load the model now, and return an iterator that labels the rows lazily."""
    if not isinstance(checkpoint, str | os.PathLike) or not os.fspath(checkpoint):
        raise MastercopyError(f"the checkpoint must be a path or a URL, and is {reprlib.repr(checkpoint)}.")
    with ranks.as_only_process():
        args = predict_settings(keyword_flags(PREDICT, flags))
    if args.model_parallel_size > 1 or args.deepspeed or args.fsdp:
        raise MastercopyError("this function runs a model in one process. To split one, launch `mastercopy predict`.")

    @contextmanager
    def at_work() -> Iterator[None]:
        with as_guest(), ranks.as_only_process():
            select_device(args)
            configure_process(args)
            yield

    with at_work():
        source, task, predictor = open_predictor(os.fspath(checkpoint), args)
        model = load_model(source, task)
    predictor.marks_every_row = True

    def labelled() -> Iterator[dict[str, Any]]:
        originals, copies = tee(rows)
        read = predictor.read(_as_row(row, number) for number, row in enumerate(copies, 1))
        while items := list(islice(read, BATCHES_AT_ONCE * args.batch_size)):
            with at_work():  # the caller's own code runs between these blocks
                added = predictor.predict(model, items)
            for (row, _), values in zip(items, added, strict=True):
                for name in (name for name, _ in row.cells if plain(name) in map(plain, values)):
                    raise row.error(f"there is a field {name!r} already, and one is to be added. Rename it")
                yield {**next(originals), **values}

    return labelled()


def _as_row(row: object, number: int) -> Row:
    if not (isinstance(row, Mapping) and all(isinstance(name, str) for name in row)):
        problem = f"row {number} is {reprlib.repr(row)}, and not a dict of named fields"
        raise MastercopyError(f'{problem}. Give a list of dicts, such as a DataFrame\'s to_dict("records").')
    return Row([(name, _plain_value(value)) for name, value in row.items()], f"row {number}")


def _plain_value(value: Any) -> Any:
    """Convert NumPy arrays and scalars to Python values, and pandas' NA to None."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return None if type(value).__name__ == "NAType" else value
