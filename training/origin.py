"""What a run starts from, and what becomes of the checkpoints already in its folder."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from arguments import Settings
from mastercopy import ranks
from mastercopy.errors import MastercopyError
from mastercopy.runfolder import RunFolder
from mastercopy.sources.base import Source
from mastercopy.sources.huggingface import HuggingFaceFiles
from mastercopy.sources.opening import OURS, identify, open_identified
from mastercopy.urls import refuse_url
from model.huggingface import under_our_names
from training.log_files import FINAL_RESULTS
from training.run_history import latest_checkpoint


@dataclass(frozen=True)
class Origin:
    pretrained: Source | None = None
    loaded: Source | None = None  # applied over `pretrained`
    continues: bool = False  # with the optimizer, schedule and position of `loaded`
    resumed: bool = False  # `loaded` is this run's own

    @property
    def continued(self) -> Path | None:
        return Path(self.loaded.location) if self.loaded and self.continues else None


def run_folder(args: Settings) -> RunFolder:
    if not args.save:
        raise MastercopyError("--save is missing. Give the folder for the checkpoints.")
    refuse_url(args.save, "--save")
    return RunFolder(Path(args.save, args.experiment_name))


def summary_folder(args: Settings) -> Path:
    return Path(args.summary_dir, "runs", args.experiment_name)


def open_source(path: str, prefer_best: bool = False) -> Source:
    """A checkpoint of any kind, or a Hugging Face model, under our names. All ranks call."""
    kind, where = ranks.run_on_rank_0(lambda: identify(path, prefer_best))
    if kind == OURS:  # its ranks share the checking, and agree on the outcome
        return open_identified(kind, where)
    with ranks.all_or_fail():
        source = open_identified(kind, where)
        return under_our_names(source) if isinstance(source, HuggingFaceFiles) else source


def given_origin(args: Settings) -> Origin:
    name = args.load_pretrained
    if args.pretrained_bert and not name and not args.load:
        name = args.tokenizer_model_type or "bert-base-uncased"
    pretrained = open_source(name, prefer_best=True) if name else None
    if not args.load:
        return Origin(pretrained)
    loaded = open_loaded(args)
    return Origin(pretrained, loaded, continues=continues(args, loaded))


def open_loaded(args: Settings) -> Source:
    """The source of `--load`. Scripts often give it the folder of `--save`, and mean this run's in it."""
    if not args.load:
        raise MastercopyError("--load is missing. Give the folder of a checkpoint.")
    is_parent = args.save and Path(args.load).resolve() == Path(args.save).resolve()
    own_tags = ranks.run_on_rank_0(run_folder(args).tags) if is_parent else []
    return open_source(str(run_folder(args).path) if own_tags else args.load)


def continues(args: Settings, source: Source) -> bool:
    weights_only = source.record.get("weights_only") or Path(source.location).name == "release"
    return not (args.finetune or weights_only or args.epochs == 0)


@contextmanager
def starting(args: Settings, writes_checkpoints: bool = True) -> Iterator[Origin]:
    """Hold the run's folder for the length of the block, and give what the run starts from."""
    folder = run_folder(args) if args.save and (writes_checkpoints or args.resume) else None
    with folder.claimed() if folder else nullcontext():
        if folder and args.resume and (latest := latest_checkpoint(folder, open_source)):
            yield Origin(loaded=latest, continues=True, resumed=True)
            return
        if not (args.resume or args.overwrite or args.load):
            tags = ranks.run_on_rank_0(folder.tags) if folder else []
            finished = ranks.run_on_rank_0((summary_folder(args) / FINAL_RESULTS).exists)
            if used := folder.path if folder and tags else summary_folder(args) if finished else None:
                raise MastercopyError(
                    f"{used} holds an earlier run. Add --resume to continue it or --overwrite to start afresh "
                    "(nothing is deleted), or change --experiment-name."
                )
        yield given_origin(args)
