"""Choosing the engine that the flags ask for."""

from arguments import Settings
from engines.ddp import DDPEngine
from engines.deepspeed import DeepSpeedEngine
from engines.engine import Engine
from engines.exact.ddp import ExactDDPEngine
from engines.exact.fsdp import ExactFSDPEngine
from engines.fsdp import FSDPEngine


def choose_engine(args: Settings, trains: bool = True) -> Engine:
    """Create the engine that the flags select, with no model yet. Inference uses DeepSpeed only for ZeRO-3."""
    if trains and args.is_rank_invariant:
        return ExactFSDPEngine(args) if args.fsdp else ExactDDPEngine(args)
    if args.fsdp:
        return FSDPEngine(args)
    if args.deepspeed and (trains or args.zero_stage == 3):
        return DeepSpeedEngine(args)
    return DDPEngine(args)
