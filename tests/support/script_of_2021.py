"""A training script in the manner of 2021: it changes `args` in place and has a loop of its own."""

import torch

import mpu
from arguments import get_args
from fp16 import FP16_Module, FP16_Optimizer
from pretrain_gpt2 import initialize_distributed
from train_utils import load_pretrained, setup_model_and_optimizer, train_step
from utils import Timers, get_checkpoint_iteration, load_checkpoint, print_rank_0, save_checkpoint


def forward_step(data_iterator, model, args, timers, mems):
    timers("batch").start()
    tokens = mpu.broadcast_data(["text"], next(data_iterator), torch.int64)["text"]
    timers("batch").stop()
    positions = torch.arange(8, device=tokens.device).expand(len(tokens), 2, 8)
    logits, *mems = model(tokens[:, :-1], positions, torch.tensor(2), *mems)
    return mpu.vocab_parallel_cross_entropy(logits.contiguous().float(), tokens[:, 1:]).mean(), mems, "gpt"


def train(model, optimizer, scheduler, args, steps):
    timers, losses = Timers(), []
    for _ in range(steps):
        batches = iter([{"text": torch.arange(9).expand(4, 9) + args.iteration % 3}] * 2)
        loss, skipped, _ = train_step(batches, model, optimizer, scheduler, args, timers, forward_step)
        assert not skipped
        args.iteration += 1
        losses.append(loss.item())
    timers.log(["batch"])
    return losses


def main(argv):
    args = get_args(argv)
    args.block_lm, args.num_layers, args.hidden_size, args.num_attention_heads = True, 1, 16, 2
    args.vocab_size, args.train_iters, args.lr, args.gradient_accumulation_steps = 21, 30, 0.02, 2
    args.save, args.experiment_name, args.loss_scale = "ck", "mine", 128
    initialize_distributed(args)

    model, optimizer, scheduler = setup_model_and_optimizer(args)
    is_sharded = args.deepspeed or args.fsdp
    assert is_sharded or (
        isinstance(optimizer, FP16_Optimizer) and any(isinstance(m, FP16_Module) for m in model.modules())
    )
    losses = train(model, optimizer, scheduler, args, 20)
    save_checkpoint(args.iteration, model, optimizer, scheduler, args)
    unbroken = train(model, optimizer, scheduler, args, 3)

    args.load = "ck/mine"
    model, optimizer, scheduler = setup_model_and_optimizer(args)
    args.iteration = load_checkpoint(model, optimizer, scheduler, args)
    resumed = train(model, optimizer, scheduler, args, 3)

    model, optimizer, scheduler = setup_model_and_optimizer(args)
    load_pretrained(model, args.load, args)
    if not is_sharded:
        optimizer._model_params_to_master_params()
    save_checkpoint(0, model, optimizer, scheduler, args, tag="release")
    print_rank_0(get_checkpoint_iteration(args.load))
    return losses, unbroken, resumed
