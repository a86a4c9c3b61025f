"""Choosing the engine that the flags ask for."""

from arguments import Settings
from engines.ddp import DDPEngine
from engines.deepspeed import DeepSpeedEngine
from engines.engine import Engine


def choose_engine(args: Settings, trains: bool = True) -> Engine:
    """Return the run's engine, still without a model. Of ZeRO's stages, only the third serves inference."""
    if args.deepspeed and (trains or args.zero_stage == 3):
        return DeepSpeedEngine(args)
    return DDPEngine(args)
