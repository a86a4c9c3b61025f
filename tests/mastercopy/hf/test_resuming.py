"""The Trainer restores all that a checkpoint holds, keeps the originals, and is never worse than the stock one."""

import copy
import importlib
import os
import pickle
import shutil
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState
from torch import nn
from torch.distributed.checkpoint import FileSystemReader

import mastercopy.hf
from mastercopy import CheckpointError
from mastercopy.hf import attendance, folders
from mastercopy.hf.restricted_loading import restricted_loading
from mastercopy.live.fp32_layers import keep_out_of_autocast
from mastercopy.live.state import LiveState
from mastercopy.storage import manifest as manifests
from tests.gpu.support import needs
from tests.support import architectures, hf, witness
from tests.support.cases import LEFT_TO_STOCK, Case, trainer_of
from tests.support.launch import launch, on_gpus
from tests.support.programs import assert_same_tensors, manifest, weights

QUERY = "bert.encoder.layer.0.attention.self.query.weight"


def rewrite_manifest(folder, change):
    content = manifests.read(Path(folder))
    change(content)
    Path(folder, "manifest.json").write_bytes(manifests.encode(content))


def as_first_released(content):
    """Its manifests named no groups, and its records listed their rates."""
    content["record"]["rates"] = [group["lr"] for group in content.pop("optimizer")["groups"]]
    del content["rounded_at_start"], content["record"]["left_out"]


class Distilling(nn.Module):
    """A teacher that follows its student, and a frozen layer that each process draws afresh."""

    def __init__(self, seed):
        super().__init__()
        self.student = nn.Embedding(50, 8)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.projection = nn.Linear(8, 8, bias=False).requires_grad_(False)
        self.projection.weight.data.normal_(generator=torch.Generator().manual_seed(seed))

    def forward(self, input_ids, labels):
        self.teacher.weight.data.lerp_(self.student.weight.data, 0.5)
        return {"loss": self.projection(self.student(input_ids) - self.teacher(input_ids.flip(1))).square().mean()}


def _distil(output, stage, resume=None):
    trainer = hf.trainer_for(lambda: Distilling(seed=len(output)), output, stage, "bf16", learning_rate=0.1)
    trainer.train(resume_from_checkpoint=resume)
    return witness.whole_weights(trainer)


@pytest.mark.parametrize("stage", [None, 2])
def test_weights_without_gradients_are_restored(stage):
    unbroken = launch(_distil, 2, "unbroken", stage).succeeded().values[0]
    assert weights("unbroken/checkpoint-2/mastercopy").keys() == {"student.weight", "teacher.weight"}
    assert_same_tensors(launch(_distil, 2, "resumed", stage, "unbroken/checkpoint-2").succeeded().values[0], unbroken)
    assert_same_tensors(weights("resumed/checkpoint-4"), weights("unbroken/checkpoint-4"))


class WithLoraPlus(mastercopy.hf.Trainer):
    """Four groups with three rates, of which two groups are empty."""

    def create_optimizer(self, model=None):
        from peft.optimizers import create_loraplus_optimizer

        self.optimizer = create_loraplus_optimizer(self.model, torch.optim.AdamW, lr=0.01, loraplus_lr_ratio=16)
        return self.optimizer

    def training_step(self, *args, **keywords):
        self.rates.append([group["lr"] for group in self.optimizer.param_groups if group["params"]])
        return super().training_step(*args, **keywords)


def _rates(engine, output, resume=None):
    trainer = trainer_of(Case("lora", engine, "fp32", ranks=1), output, WithLoraPlus)
    trainer.rates = []
    trainer.train(resume_from_checkpoint=resume)
    return trainer.rates[-2:]


def test_each_group_keeps_its_rate_where_an_engine_drops_the_empty_ones():
    architectures.save_base("lora")
    wanted = launch(_rates, 1, "ddp", "plain").succeeded().values[0]
    assert wanted[0][1] == pytest.approx(16 * wanted[0][0])
    assert launch(_rates, 1, "zero2", "zero").succeeded().values[0] == wanted
    for is_old in (False, True):
        for engine, source in (("zero2", "plain"), ("ddp", "zero")):
            if is_old:
                rewrite_manifest(f"{source}/checkpoint-2/mastercopy", as_first_released)
            assert launch(_rates, 1, engine, "resumed", f"{source}/checkpoint-2").succeeded().values[0] == wanted


def test_only_damage_is_renamed():
    def trainer(**more):
        args = transformers.TrainingArguments("out", use_cpu=True, max_steps=2, save_steps=1, **more)
        return mastercopy.hf.Trainer(Distilling(0), args, train_dataset=hf.ROWS)

    trainer().train()
    with pytest.raises(CheckpointError, match="does not fit this SGD"):
        trainer(optim="sgd").train(resume_from_checkpoint=True)
    rewrite_manifest("out/checkpoint-2/mastercopy", lambda content: content.update(format_version=2))
    with pytest.raises(CheckpointError, match="Upgrade mastercopy"):
        trainer().train(resume_from_checkpoint=True)
    assert sorted(os.listdir("out")) == ["checkpoint-1", "checkpoint-2"]


class Pruning(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        model.lm_head.weight.data[0] = 0


def _pruned(kind, output, resume=None):
    trainer = trainer_of(Case("llama", "zero2", "fp32"), output, kind)
    trainer.add_callback(Pruning)
    trainer.train(resume_from_checkpoint=resume)


def _with_adafactor(engine, output, resume=None):
    trainer = trainer_of(Case("llama", engine, optimizer="adafactor"), output)
    trainer.train(resume_from_checkpoint=resume)
    return witness.whole_weights(trainer)


def test_what_the_stock_code_saves_exactly_is_left_to_it_and_said_once():
    architectures.save_base("llama")
    (notice,) = launch(_pruned, 2, mastercopy.hf.Trainer, "out").succeeded().output.split(LEFT_TO_STOCK)[1:]
    assert "lm_head.weight" in notice
    assert not Path("out/checkpoint-4/mastercopy").exists()
    assert not weights("out/checkpoint-4")["lm_head.weight"][0].any()
    launch(_pruned, 2, transformers.Trainer, "stock", "out/checkpoint-2").succeeded()
    launch(_pruned, 2, mastercopy.hf.Trainer, "ours", "out/checkpoint-2").succeeded()
    assert_same_tensors(weights("ours/checkpoint-4"), weights("stock/checkpoint-4"))

    assert launch(_with_adafactor, 2, "ddp", "factored").succeeded().output.count(LEFT_TO_STOCK) == 1
    assert "does not load under DeepSpeed" in launch(_with_adafactor, 2, "zero2", "no", "factored/checkpoint-2").output


def _refused_for(case, *callbacks):
    AcceleratorState._reset_state(True)
    trainer = trainer_of(case, "refused")
    for callback in callbacks:
        trainer.add_callback(callback)
    with pytest.raises(CheckpointError, match="cannot save this model either") as error:
        trainer.train()
    return trainer.state.global_step, str(error.value).rpartition("its weights ")[2]


def _with_inexact_stock_saves():
    on_each_node = {"save_on_each_node": True}
    evaluating = {"eval_strategy": "steps", "eval_steps": 2}
    return [
        _refused_for(Case("llama", "zero2", arguments=on_each_node)),
        _refused_for(Case("llama", "zero1", config={"compile": {"deepcompile": True}})),
        _refused_for(Case("llama", "zero2", optimizer="schedule_free_adamw", arguments=evaluating)),
        _refused_for(Case("llama", "zero2"), Pruning),
        _refused_for(
            Case("llama", "zero1", "fp32", config={"tensor_parallel": {"autotp_size": 2}}, arguments=on_each_node)
        ),
        _refused_for(Case("llama", "zero3", "fp32", arguments=on_each_node)),
    ]


def test_what_the_stock_code_would_round_or_leave_in_shards_is_refused_as_training_starts():
    architectures.save_base("llama")
    rounded, partial = "would be rounded to half precision.", "would be only rank 0's part of the model."
    wanted = [*[(0, rounded)] * 3, (1, rounded), (0, partial), (0, "would stay in shards.")]
    assert launch(_with_inexact_stock_saves, 2).succeeded().values == [wanted] * 2
    assert not list(Path().glob("refused/*"))


class Marker:
    """Unpickling this makes a file."""

    def __reduce__(self):
        return Path.touch, (Path("marker").resolve(),)


def _resuming_stock_pickles(engine, pattern):
    """SGD's state under ZeRO, and any under FSDP, is read only by the stock code."""
    case = Case("llama", engine, "fp16" if engine == "zero2" else "fp32", "nesterov")
    if engine == "fsdp2":
        case.arguments = {"fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}

    def train(kind, output, resume=None):
        trainer = trainer_of(case, output, kind)
        trainer.train(resume_from_checkpoint=resume)
        return witness.whole_weights(trainer)

    unbroken = train(transformers.Trainer, "stock")
    assert_same_tensors(train(mastercopy.hf.Trainer, "ours", "stock/checkpoint-2"), unbroken)
    (file,) = Path("stock/checkpoint-2").glob(pattern)
    if dist.get_rank() == 0 and file.suffix == ".pt":
        torch.save({"note": Marker()}, file)
    elif dist.get_rank() == 0:
        file.write_bytes(pickle.dumps(Marker()))
    dist.barrier()
    refusal = pytest.raises(CheckpointError, match=f"{file.name} is not loaded, as its pickle could run code")
    with refusal, mock.patch.object(folders, "open_portable_state", return_value=None):
        train(mastercopy.hf.Trainer, "ours", "stock/checkpoint-2")
    with restricted_loading(Path("elsewhere"), engine == "zero2"), pytest.raises(pickle.UnpicklingError):
        torch.load(file, weights_only=False) if file.suffix == ".pt" else FileSystemReader(file.parent).read_metadata()


@pytest.mark.parametrize(
    ("engine", "pattern"),
    [
        ("zero2", "global_step2/*rank_1*optim_states.pt"),
        pytest.param("fsdp2", "optimizer_0/.metadata", marks=pytest.mark.gpu),
    ],
)
def test_the_stock_code_resumes_its_own_files_and_runs_nothing_that_they_name(engine, pattern):
    architectures.save_base("llama")
    needs("transformers", "accelerate", ranks=2 if engine == "fsdp2" else 1)
    with on_gpus() if engine == "fsdp2" else nullcontext():
        launch(_resuming_stock_pickles, 2, engine, pattern).succeeded()
    assert not Path("marker").exists()


def _merging(stage, assigns):
    import peft

    output = f"merged-{stage}-{assigns}"
    trainer = hf.trainer_for(hf.lora, "out", stage, "bf16", learning_rate=0.05, save_strategy="no")
    trainer.train()
    head = mastercopy.fp32_state_dict(trainer.model_wrapped)[
        "base_model.model.classifier.modules_to_save.default.weight"
    ]
    merged = trainer.model.merge_and_unload()
    assert not isinstance(merged, peft.PeftModel)
    if assigns:
        trainer.model = merged
    trainer.save_model(output)
    saved = hf.bert(output).state_dict()
    assert_same_tensors(
        {name: saved[name].to(value.dtype) for name, value in merged.state_dict().items()}, merged.state_dict()
    )
    assert torch.equal(saved["classifier.weight"], head)
    assert not torch.allclose(saved[QUERY], hf.bert().state_dict()[QUERY], atol=0.01)


def _merging_in_every_way():
    for stage, assigns in [(None, True), (None, False), (2, True)]:
        AcceleratorState._reset_state(True)
        _merging(stage, assigns)


def test_a_model_that_lora_was_merged_into_is_saved_whole():
    hf.save_bert()
    launch(_merging_in_every_way, 2).succeeded()


def _trained_llama(model, engine, precision, **settings):
    AcceleratorState._reset_state(True)
    trainer = trainer_of(Case(model, engine, precision, **settings), "out")
    trainer.train()
    return trainer


def _changing_the_model_after_training():
    persistent = {"zero": {"stage3_param_persistence_threshold": 10**6}}
    for engine, settings in [("zero3", persistent), ("zero2", {"arguments": {"save_on_each_node": True}})]:
        trainer = _trained_llama("lora", engine, "fp32", **settings)
        trainer.model = trainer.model.merge_and_unload()
        merged = {name: value.detach().clone() for name, value in trainer.model.named_parameters()}
        trainer.save_model(engine)
        dist.barrier()
        assert_same_tensors(weights(engine), merged)
    trainer = _trained_llama("llama", "zero2", "bf16")
    trainer.model.float()
    trainer.save_model("widened")
    assert_same_tensors(weights("widened"), weights("out/checkpoint-4"))


def test_save_model_saves_what_the_attribute_holds_at_its_best_precision():
    architectures.save_base("llama")
    launch(_changing_the_model_after_training, 2).succeeded()


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(6, 1)
        self.register_buffer("memory", torch.zeros(()))

    def forward(self, input_ids, labels):
        self.memory += dist.get_rank() + 1
        return {"loss": super().forward(input_ids.float()).square().mean()}


def _on_each_node():
    def train(output, resume=None, **more):
        trainer = hf.trainer_for(Remembering, output, None, "fp32", ddp_broadcast_buffers=False, **more)
        trainer.train(resume_from_checkpoint=resume)
        return trainer.model.memory.item()

    train("ours")
    with pytest.raises(CheckpointError, match="was saved without save_on_each_node"):
        train("ours", True, save_on_each_node=True)
    return train("nodes", save_on_each_node=True), train("again", "nodes/checkpoint-2", save_on_each_node=True)


def test_a_resume_on_each_node_drops_neither_the_optimizer_nor_a_ranks_buffers():
    assert launch(_on_each_node, 2).succeeded().values == [(4, 4), (8, 8)]


def _stock_with_sgd(kind, engine, resume=None):
    trainer_of(Case("llama", engine, optimizer="nesterov"), engine, kind).train(resume_from_checkpoint=resume)


def test_stock_state_that_only_deepspeed_reads_is_not_dropped():
    architectures.save_base("llama")
    launch(_stock_with_sgd, 1, transformers.Trainer, "zero2").succeeded()
    output = launch(_stock_with_sgd, 1, mastercopy.hf.Trainer, "ddp", "zero2/checkpoint-2").output
    assert "under DeepSpeed, and does not load under plain PyTorch" in output


def _saving_on_rank_0():
    trainer = hf.trainer_for(lambda: Distilling(seed=dist.get_rank()), "out", None, "bf16")
    trainer.save_model("untrained")
    assert_same_tensors({"p": weights("untrained")["projection.weight"]}, {"p": Distilling(0).projection.weight})
    trainer.train()
    with mock.patch.object(attendance, "PATIENCE_SECONDS", 0.2):
        if trainer.is_world_process_zero():
            trainer.save_model("alone")
        dist.barrier()
        assert_same_tensors(weights("alone"), trainer.model.state_dict())
        trainer.state.global_step += 1
        time.sleep(dist.get_rank())
        trainer.save_model("late")
        assert_same_tensors(weights("late"), trainer.model.state_dict())


def test_under_ddp_rank_0_may_save_alone_or_before_training():
    launch(_saving_on_rank_0, 2).succeeded()


def _with_lost_originals(output, resume=None):
    trainer = trainer_of(Case("lora+head", "zero3"), output)
    dist.barrier()
    if dist.get_rank() == 0 and not resume:
        os.rename("base", "moved")
    dist.barrier()
    trainer.train(resume_from_checkpoint=resume)


def test_a_trained_tensor_whose_original_is_lost_stays_marked():
    architectures.save_base("llama")
    output = launch(_with_lost_originals, 2, "out").succeeded().output
    assert output.count("only half-precision values exist") == 1
    shutil.copytree("moved", "base")
    launch(_with_lost_originals, 2, "resumed", "out/checkpoint-2").succeeded()
    for run in ("out", "resumed"):
        marked = manifest(f"{run}/checkpoint-4/mastercopy")["widened"]
        assert marked == ["base_model.model.lm_head.modules_to_save.default.weight"]


def _with_added_tokens():
    import peft

    def build():
        model = transformers.AutoModelForSequenceClassification.from_pretrained("base", pad_token_id=0)
        model.resize_token_embeddings(55, mean_resizing=False)
        return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))

    trainer = hf.trainer_for(build, "out", 3, "bf16")
    read = []
    trainer.add_callback(
        type("Reset", (transformers.TrainerCallback,), {"on_train_begin": lambda *_, **__: read.clear()})
    )
    real = LiveState.read
    with mock.patch.object(LiveState, "read", lambda self, name: read.append(name) or real(self, name)):
        trainer.train()
        trainer.save_model()
    return sorted(set(read))


def test_an_adapters_checkpoint_gathers_of_the_base_only_what_peft_saves():
    architectures.save_base("llama")
    outcome = launch(_with_added_tokens, 2).succeeded()
    of_the_base = [name for name in outcome.values[0] if "lora_" not in name and "modules_to_save" not in name]
    assert of_the_base == ["base_model.model.model.embed_tokens.weight"]
    saved = weights("out/checkpoint-4/mastercopy")[of_the_base[0]]
    assert torch.equal(saved[:52], weights("base")["model.embed_tokens.weight"])
    assert "ZeRO-3 rounded" not in outcome.output  # a new head had no original to lose


def test_a_layer_stays_in_fp32_in_a_replica_of_dataparallel():
    layer = nn.Linear(4, 4)
    keep_out_of_autocast(layer)
    replica = layer._replicate_for_data_parallel()  # its weights are plain attributes
    replica.weight, replica.bias = layer.weight.clone(), layer.bias.clone()
    with torch.autocast("cpu", torch.bfloat16):
        assert replica(torch.ones(4, dtype=torch.bfloat16)).dtype == torch.float32
        assert torch.is_autocast_enabled("cpu")


def _importing_anew_without(method):
    delattr(transformers.Trainer, method)
    for name in [name for name in sys.modules if name.startswith("mastercopy.hf")]:
        del sys.modules[name]
    importlib.import_module("mastercopy.hf")


def test_a_missing_private_method_fails_the_import():
    printed = launch(_importing_anew_without, 1, "_prepare_for_training").output
    assert "ImportError: mastercopy.hf needs Trainer._prepare_for_training" in printed
