"""A Trainer job under any engine, and the proof that its checkpoints are exact and resume exactly."""

import json
import os
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import mastercopy.hf
from mastercopy.runtime.device import has_gpu
from tests.support import architectures, quantizer, witness
from tests.support.launch import launch, on_gpus
from tests.support.programs import assert_same_files, assert_same_tensors, manifest, weights

LEFT_TO_STOCK = "is left to Transformers' own code"
_OPTIMIZERS = {
    "amsgrad": (torch.optim.Adam, {"amsgrad": True}),
    "nesterov": (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    "nadam": (torch.optim.NAdam, {}),
}
_FSDP = {
    "fsdp2": {"version": 2, "reshard_after_forward": True},
    "fsdp2-gathered": {"version": 2, "reshard_after_forward": False},
    "fsdp1": {"version": 1, "reshard_after_forward": "full_shard", "use_orig_params": True},
    "fsdp1-flat": {"version": 1, "reshard_after_forward": "shard_grad_op", "use_orig_params": False},
    "fsdp1-unsharded": {"version": 1, "reshard_after_forward": "no_shard", "use_orig_params": True},
}


@dataclass
class Case:
    model: str
    engine: str  # ddp, zero0 to zero3, a key of _FSDP, or sharded-at-load
    precision: str = "bf16"
    optimizer: str = "adamw_torch"
    ranks: int = 2
    zero: dict = field(default_factory=dict)  # more keys of zero_optimization
    config: dict = field(default_factory=dict)  # more of DeepSpeed's configuration
    arguments: dict = field(default_factory=dict)  # more TrainingArguments
    on_gpu: bool = False
    left_to_stock: str = ""  # a word of the reason that is then given

    def __str__(self):
        words = [self.model, self.engine, self.precision, self.optimizer, f"{self.ranks}ranks", *["gpu"] * self.on_gpu]
        return "-".join([*words, *self.zero, *self.config, *self.arguments])


def _deepspeed_config(case):
    zero = {"stage": int(case.engine[-1]), "reduce_bucket_size": 10000, "stage3_param_persistence_threshold": 20}
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "zero_optimization": zero | case.zero,
        "fp16": {"enabled": "auto", "initial_scale_power": 6, "loss_scale_window": 3},
        "bf16": {"enabled": "auto"},
        "zero_force_ds_cpu_optimizer": False,
    }
    if case.optimizer == "muon":
        config["optimizer"] = {"type": "Muon", "params": {"lr": "auto", "torch_adam": True}}
        config["zero_optimization"]["reduce_scatter"] = False
        config["zero_allow_untested_optimizer"] = True
    return json.loads(json.dumps(config | case.config))


def trainer_of(case, output, kind=mastercopy.hf.Trainer):
    os.environ |= {"LOCAL_WORLD_SIZE": str(case.ranks), "USE_HUB_KERNELS": "NO"}
    arguments = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "weight_decay": 0.01, "warmup_steps": 1}
    arguments |= {"per_device_train_batch_size": 2, "disable_tqdm": True, "dataloader_pin_memory": False}
    arguments |= {"fp16": case.precision == "fp16", "bf16": case.precision == "bf16", "use_cpu": not has_gpu()}
    if case.optimizer == "muon":  # compiled, its last bits depend on the shapes that the process has seen
        torch.compiler.set_stance("force_eager")
    if "zero_quantized_weights" in case.zero:
        quantizer.imitate()
    loading, more = {}, {}
    if case.engine.startswith("zero"):
        arguments["deepspeed"] = _deepspeed_config(case)
    elif case.engine in _FSDP:
        arguments |= {"fsdp": True, "fsdp_config": dict(_FSDP[case.engine])}
    elif case.engine == "sharded-at-load":
        loading["distributed_config"] = transformers.distributed.DistributedConfig(fsdp_size=case.ranks)
    if case.optimizer not in (*_OPTIMIZERS, "muon"):
        arguments["optim"] = case.optimizer
    torch.manual_seed(0)
    # Transformers loads no model straight into ZeRO-3 under tensor parallelism.
    model = architectures.build(case.model) if "tensor_parallel" in case.config else None
    args = transformers.TrainingArguments(output, **arguments | case.arguments)
    if case.optimizer in _OPTIMIZERS:
        optimizer, settings = _OPTIMIZERS[case.optimizer]
        more["optimizer_cls_and_kwargs"] = optimizer, {"lr": args.learning_rate, **settings}
    rows = architectures.rows(case.model)
    model = model or architectures.build(case.model, **loading)
    return kind(model, args, train_dataset=rows, eval_dataset=rows[:4], **more)


def run(case, output, resume=None):
    """The weights that the model ends with and, for an unbroken run, the witness's masters and first moments."""
    trainer = trainer_of(case, output)
    trainer.train(resume_from_checkpoint=resume)
    ending = witness.whole_weights(trainer)
    if resume or case.left_to_stock:
        return ending, {}
    trainer.save_model()
    mastercopy.save("everything", trainer.model_wrapped)
    return ending, witness.optimizer_tensors(trainer, trainer.train_dataset[0], [None, "exp_avg"])


def prove(case):
    architectures.save_base(case.model)
    with on_gpus() if case.on_gpu else nullcontext():
        unbroken = launch(run, case.ranks, case, "unbroken").succeeded()
        resumed = launch(run, case.ranks, case, "resumed", "unbroken/checkpoint-2").succeeded()
    ending, witnessed = unbroken.values[0]
    assert_same_tensors(resumed.values[0][0], ending)
    notices = [line for line in unbroken.output.splitlines() if LEFT_TO_STOCK in line]
    if case.left_to_stock:
        (notice,) = notices
        assert case.left_to_stock in notice
        return
    assert not notices
    last = "unbroken/checkpoint-4/mastercopy"
    assert_same_files("resumed/checkpoint-4/mastercopy", last)
    assert manifest("everything")["widened"] == manifest(last)["widened"] == []
    _assert_witnessed(case, Path(last), witnessed)


def _assert_witnessed(case, last, witnessed):
    start = architectures.build(case.model)
    trained = [name for name, parameter in start.named_parameters() if parameter.requires_grad]
    frozen = {name: value for name, value in start.named_parameters() if not value.requires_grad}
    masters = {name: witnessed[None][name] for name in trained}
    assert_same_tensors({name: weights(last)[name] for name in trained}, masters)
    assert_same_tensors({name: weights("everything")[name] for name in (*trained, *frozen)}, masters | frozen)

    moments = load_file(last / "optimizer.safetensors")
    first = {name: moments[f"{name}.exp_avg"] for name in trained if f"{name}.exp_avg" in moments}
    assert first or "adam" not in case.optimizer or "schedule_free" in case.optimizer
    assert_same_tensors(first, {name: witnessed["exp_avg"][name] for name in first})

    for folder in ("unbroken", "unbroken/checkpoint-4"):
        loaded = dict(architectures.load_trained(case.model, folder).named_parameters())
        assert_same_tensors({name: loaded[name] for name in trained}, masters)
    if not architectures.is_adapter(case.model):
        moved = any(not torch.equal(start.get_parameter(name), masters[name]) for name in trained)
        assert moved == (case.arguments.get("learning_rate") != 0)
