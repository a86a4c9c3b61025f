"""Patches for a rank's process that watch a run, or trouble it."""

import math

import torch
import torch.distributed as dist

from mastercopy.live.wrappers import unwrap
from training.loop import Trainer


def after(name, action):
    original = getattr(Trainer, name)

    def patched(trainer, *args, **keywords):
        result = original(trainer, *args, **keywords)
        action(trainer)
        return result

    setattr(Trainer, name, patched)


def live_masters():
    """This rank's masters at the last save, by DeepSpeed's public getter or by their order in Adam's groups."""
    seen = {}

    def look(trainer):
        module = unwrap(trainer.engine.model)
        names = {p: name for name, p in reversed(module.state_dict(keep_vars=True).items())}
        trained = {names[p]: p for p in module.parameters() if p.requires_grad}
        if trainer.args.zero_stage:
            from deepspeed.utils import safe_get_full_fp32_param

            masters = {name: safe_get_full_fp32_param(parameter) for name, parameter in trained.items()}
        else:
            order = sorted(trained, key=lambda name: name.endswith("bias") or "norm" in name.lower())
            adam = getattr(trainer.engine.optimizer, "optimizer", trainer.engine.optimizer)
            masters = dict(zip(order, [p for group in adam.param_groups for p in group["params"]], strict=True))
        if trainer.args.fsdp:
            masters = {name: master.full_tensor() for name, master in masters.items()}
        seen.update({name: master.detach().cpu().clone() for name, master in masters.items()})

    after("save", look)
    after("_stop_early", look)
    return seen


def join_shards(shards, vocabulary):
    """Tensor-parallel shards joined by the rules of the format, without the product's code."""
    whole = {}
    for name in shards[0]:
        parts = [shard[name] for shard in shards]
        if "query_key_value" in name:
            whole[name] = torch.cat([part.chunk(3)[third] for third in range(3) for part in parts])
        elif "word_embeddings" in name or "dense_h_to_4h" in name:
            whole[name] = torch.cat(parts)[: vocabulary if "word" in name else None]
        elif name.endswith(("attention.dense.weight", "dense_4h_to_h.weight")):
            whole[name] = torch.cat(parts, 1)
        else:
            assert all(torch.equal(part, parts[0]) for part in parts), f"the copies of {name} have drifted apart"
            whole[name] = parts[0]
    return whole


def poison(name, iterations, rank=0):
    """Make one parameter's gradient infinite on one rank, in the given iterations."""

    def install(trainer):
        def spoil(grad):
            due = trainer.progress.iteration + 1 in iterations and dist.get_rank() == rank
            return torch.full_like(grad, math.inf) if due else grad

        module = unwrap(trainer.engine.model)
        if not trainer.args.fsdp:
            module.get_parameter(name).register_hook(spoil)
            return

        def spoil_the_gathered(*_):
            """FSDP gathers into one and the same parameter every time."""
            module.get_parameter(name).register_hook(spoil)
            first_call.remove()

        first_call = module.get_submodule(name.rpartition(".")[0]).register_forward_pre_hook(spoil_the_gathered)

    after("__init__", install)


def samples_seen():
    """The tokens of each sample that this rank trains on, by iteration."""
    seen, step = {}, Trainer.step

    def patched(trainer):
        seen[trainer.progress.iteration + 1] = [
            tokens.tolist()
            for each in trainer.batches.at(trainer.progress).microbatches
            for tokens in each.batch.tokens.split([e.length for e in each.batch.sequences])
        ]
        return step(trainer)

    Trainer.step = patched
    return seen
