"""An engine that has been closed and dropped gives its memory back, so that another can be built in its place."""

import gc

import pytest
import torch

from arguments import parse
from mastercopy.live.state import LiveState
from mastercopy.runtime.device import current_device
from model.spec import resolve_model_spec
from tests.gpu.support import RANKS, SHAPE, needs
from tests.support.launch import launch, on_gpus
from train_utils import build_engine, draw_weights
from training.process import init_distributed


def _bytes_held_and_left(layouts):
    found = {}
    for layout in layouts:
        program = "finetune" if "--deterministic" in layout else ""  # a script's loop gets no exact engine
        args = parse(program, f"{SHAPE} {layout} {'--epochs 1' if program else ''}".split())
        init_distributed(args)
        allocated = torch.get_device_module(current_device()).memory_allocated
        before = allocated()
        engine = build_engine(args, resolve_model_spec(args, needs_tokenizer=False))
        draw_weights(LiveState(engine.model, engine.optimizer), args.seed)
        held = allocated() - before
        engine.close()
        del engine
        gc.collect()
        found[layout] = held, allocated() - before
    return found


@pytest.mark.gpu
@pytest.mark.parametrize(
    "engines",
    [["", "--fsdp", "--deterministic", "--fsdp --deterministic"], [f"--zero-stage {stage}" for stage in range(4)]],
)
def test_the_weights_and_masters_are_freed(engines):
    needs(*["deepspeed"] * ("zero" in engines[0]))
    layouts = [f"{engine} {precision}" for engine in engines for precision in ("--bf16", "")]
    with on_gpus():
        by_rank = launch(_bytes_held_and_left, RANKS, layouts).succeeded().values
    for found in by_rank:
        assert all(held > 500_000 and left < 5000 for held, left in found.values()), found
