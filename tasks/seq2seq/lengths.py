"""Length limits for sources and targets, taken from the flags or else derived from the data."""

from typing import NamedTuple

from arguments import Fact, Settings, report_lack
from mastercopy import MastercopyError
from model.spec import ModelSpec
from tasks.generation.decoder import USUAL_LIMIT

_HEADROOM = 2  # generated text may be this many times as long as the longest target


class Longest(NamedTuple):
    """The data's maximum token counts: a source with its template, a target with its end token, and a pair."""

    source: int
    target: int
    pair: int


def lengths_for(args: Settings, spec: ModelSpec, longest: Longest | None = None) -> tuple[int, int]:
    """Return the (source, target) length limits. Without `longest`, use defaults that ignore the data."""
    source, target = spec.src_seq_length, args.tgt_seq_length
    positions = spec.config.max_position_embeddings
    if source and target and "src_seq_length" in args.inherited and "tgt_seq_length" in args.explicit:
        return min(source, spec.room_beside(target)), target
    if args.is_set("seq_length") or spec.attend_padding:
        total = spec.seq_length if args.is_set("seq_length") else min(Settings.seq_length, positions)
        target = target or max(2, total // 4)
        return source or total - target, target
    needed = longest.target if longest else min(positions // 4, USUAL_LIMIT // _HEADROOM)
    written = target or min(positions, max(2, _HEADROOM * needed, args.min_tgt_length))
    if source:
        return source, written
    room = spec.room_beside(target or min(needed, positions // 2))
    every_pair_fits = longest and longest.pair <= positions and not target
    return max(room, longest.source) if longest and every_pair_fits else room, written


def length_of_a_cut_source(source: int, target: int, spec: ModelSpec) -> int:
    """Return the length to truncate an overlong source to, leaving room for the longest target."""
    return min(source, spec.room_beside(target // _HEADROOM))


def check_lengths(args: Settings, spec: ModelSpec) -> None:
    """Refuse flags that ask for more positions than the model has."""
    if {"src_seq_length", "tgt_seq_length", "seq_length"} <= args.explicit:
        report_lack(args, Fact.OPEN_LENGTHS)
    source, target = lengths_for(args, spec)
    is_recorded = not args.inherited.isdisjoint(("src_seq_length", "tgt_seq_length"))
    is_worked_out = is_recorded or not (args.tgt_seq_length or args.is_set("seq_length"))
    if target > spec.config.max_position_embeddings or source > spec.room_beside(1 if is_worked_out else target):
        flags = f"--src-seq-length {source} and --tgt-seq-length {target}"
        problem = f"{flags} do not fit the model's {spec.config.max_position_embeddings} positions"
        raise MastercopyError(f"{problem}. {spec.family.remedy_for_length(spec.config)}")
