"""Completing a PEFT model's checkpoint from the file that PEFT itself saved in the same Trainer folder."""

from pathlib import Path

from mastercopy.sources.adapter_names import adapters_in, saved_name
from mastercopy.sources.base import Source
from mastercopy.sources.completed import Completed
from mastercopy.sources.huggingface import ADAPTER_CONFIG, HuggingFaceFiles, holds_weights, model_folder, read_json

RECORD_KEY = "adapter_tensors"  # the shapes of the tensors in PEFT's file, by name


def with_peft_file(source: Source) -> Source:
    """Return `source` with the frozen tensors added that only PEFT saved, such as a resized embedding.

    A source that is not a PEFT model in a Trainer's folder is returned unchanged.
    """
    places = (Path(source.location), Path(source.location).parent)
    folder = next((model_folder(place) for place in places if (place / "trainer_state.json").is_file()), None)
    adapters = adapters_in(source.tensors)
    if not (adapters and folder and (folder / ADAPTER_CONFIG).is_file() and holds_weights(folder)):
        return source
    files = HuggingFaceFiles(str(folder))
    settings = read_json(folder / ADAPTER_CONFIG)

    def saved_names(name: str) -> set[str]:
        return {saved_name(name, adapter, settings) for adapter in adapters}

    known = {saved for name in (*source.tensors, *source.ties) for saved in saved_names(name)}
    added = [name for name, info in files.tensors.items() if name not in known and info.shape != (0,)]
    trained = [name for name in source.tensors if name not in source.frozen and adapters_in([name])]
    if not all(saved_names(name) & files.tensors.keys() for name in trained):
        added = []  # PEFT may have computed them from the trained tensors, so they are not known to be frozen
    completed = Completed(source, files, added)
    completed.record = source.record | {RECORD_KEY: {name: list(info.shape) for name, info in files.tensors.items()}}
    return completed
