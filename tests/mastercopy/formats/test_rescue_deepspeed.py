"""Folders that stock DeepSpeed wrote: each is read exactly, or refused by name.

The witness is plain PyTorch on one process. The loss is linear, so every layout sees the same gradients.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from mastercopy.errors import CheckpointError, DamagedCheckpoint, Unsupported
from mastercopy.formats.imports.opening import open_any
from mastercopy.live import zero
from tests.support.launch import on_ranks
from tests.support.programs import manifest, moments, tool, weights

RATES = (0.01, 0.03)
EXACT = {
    "stage-1": {"stage": 1},
    "stage-2": {"stage": 2},
    "stage-3": {"stage": 3},
    "round-robin": {"stage": 2, "round_robin_gradients": True},
    "aligned": {"stage": 2, "parameter_alignment": True},
    "hpz": {"stage": 3, "zero_hpz_partition_size": 2},
    "sub-groups": {"stage": 3, "sub_group_size": 10},
    "offload-2": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
    "offload-3": {"stage": 3, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}},
    "bf16-optimizer": {"stage": 1},
}
CONVERTED = ("stage-1", "stage-2", "stage-3", "sub-groups", "aligned", "bf16-optimizer")


class Linear(nn.Module):
    """A model whose gradients are small whole numbers, which half precision holds exactly."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        shapes = {"a": (3, 5), "b": (7,), "c": (4, 4), "d": (3,), "e": (2, 9), "frozen": (5,)}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape).bfloat16().float(), name != "frozen"))
        self.register_buffer("count", torch.tensor(3))

    def groups(self):
        return [{"params": [self.a, self.c, self.e], "lr": RATES[0]}, {"params": [self.b, self.d], "lr": RATES[1]}]

    def forward(self, _):
        trained = (self.a, self.b, self.c, self.d, self.e)
        return sum((p.float().flatten() * (torch.arange(p.numel()) + 1 + n)).sum() for n, p in enumerate(trained))


def _train(case, model, optimizer, partitioning, /, **more):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "gradient_clipping": 0,
        "zero_optimization": {"reduce_bucket_size": 1000, **partitioning},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    parameters = None if optimizer else list(model.parameters())
    engine, *_ = zero.import_deepspeed().initialize(
        model=model, optimizer=optimizer, model_parameters=parameters, config=config | more
    )
    for _ in range(2):
        engine.backward(engine(0))
        engine.step()
    foreign = {"args": argparse.Namespace(output=Path("out")), "iteration": np.int64(2)}
    engine.save_checkpoint(case, tag="tag", client_state=foreign)
    return engine


def _convert(case):
    from deepspeed.checkpoint import ds_to_universal

    flags = f"--input_folder {case}/tag --output_folder universal-{case}/tag --inject_missing_state"
    with mock.patch.object(sys, "argv", ["", *flags.split(), "--num_extract_workers=1", "--num_merge_workers=1"]):
        ds_to_universal.main(ds_to_universal.parse_arguments())


def _save_all(folder):
    import schedulefree

    os.chdir(folder)
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    torch.compiler.set_stance("force_eager")  # Muon would take long to compile
    for case, partitioning in EXACT.items():
        model = Linear()
        more = {"data_types": {"grad_accum_dtype": "fp32"}} if case == "bf16-optimizer" else {}
        engine = _train(case, model, torch.optim.AdamW(model.groups()), partitioning, **more)
        assert (type(engine.optimizer).__name__ == "BF16_Optimizer") == bool(more)
    model = Linear()
    _train("stage-0", model, torch.optim.AdamW([model.e, model.a, model.d, model.b, model.c]), {"stage": 0})
    for stage in (2, 3):
        model = Linear()
        _train(f"sgd-{stage}", model, torch.optim.SGD(model.groups(), momentum=0.9), {"stage": stage})
        model = Linear()
        _train(f"amsgrad-{stage}", model, torch.optim.AdamW(model.groups(), amsgrad=True), {"stage": stage})
        muon = {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}}
        _train(f"muon-{stage}", Linear(), None, {"stage": stage, "reduce_scatter": False}, optimizer=muon)
    model = Linear()
    optimizer = schedulefree.AdamWScheduleFree([group | {"train_mode": True} for group in model.groups()])
    engine = _train("schedule-free", model, optimizer, {"stage": 2})
    optimizer.eval()  # moves the masters, and not the weights
    engine.save_checkpoint("averaged", tag="tag")
    if dist.get_rank() == 0:
        for case in (*CONVERTED, "round-robin", "amsgrad-2"):
            _convert(case)
    dist.barrier()


def _save_parallel(folder):
    import transformers
    from deepspeed.moe.layer import MoE
    from deepspeed.pipe import PipelineModule

    os.chdir(folder)
    deepspeed = zero.import_deepspeed()
    config = {"train_micro_batch_size_per_gpu": 1}

    def save(case, model, **more):
        optimizer = torch.optim.AdamW(model.parameters())
        deepspeed.initialize(model=model, optimizer=optimizer, config=config | more)[0].save_checkpoint(case)

    deepspeed.init_distributed("gloo")
    save("moe", nn.Sequential(MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2)))
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))
    save("autotp", llama, tensor_parallel={"autotp_size": 2})
    save("pipeline", PipelineModule([nn.Linear(4, 4), nn.Linear(4, 4)], num_stages=2, loss_fn=nn.MSELoss()))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    on_ranks(_save_all, 2, folder)
    on_ranks(_save_parallel, 2, folder)
    return folder


def trained_alone(build):
    model = Linear()
    optimizer = build(model.groups())
    for _ in range(2):
        optimizer.zero_grad()
        model(0).backward()
        optimizer.step()
    state = {f"{name}.{key}": v for name, p in model.named_parameters() for key, v in optimizer.state[p].items()}
    return model.state_dict(), {name: value for name, value in state.items() if not name.endswith("step")}


def assert_close(found, wanted):
    """Compare up to the last bits, in which the vector and the scalar forms of a kernel differ."""
    torch.testing.assert_close(found, dict(wanted), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("case", [*EXACT, *(f"universal-{case}" for case in CONVERTED)])
def test_masters_moments_and_groups_are_those_of_plain_pytorch(saved, case):
    result = tool("import", saved / case, "rescued")
    assert (result["widened"], result["unread_state"]) == (["frozen"], [])
    assert ("universal" in result["kind"]) == ("universal" in case)
    wanted_weights, wanted_moments = trained_alone(torch.optim.AdamW)
    assert_close(weights("rescued"), wanted_weights)
    assert_close(moments("rescued"), wanted_moments)
    found = manifest("rescued")
    assert (found["frozen"], found["record"]["iteration"]) == (["frozen"], 2)
    assert found["optimizer_scalars"] == {name: {"step": 2} for name in "abcde"}
    groups = [(sorted(group["params"]), group["lr"]) for group in found["optimizer"]["groups"]]
    assert groups == [(["a", "c", "e"], RATES[0]), (["b", "d"], RATES[1])]


def test_stage_0_masters_are_found_in_any_order(saved):
    assert tool("import", saved / "stage-0", "rescued")["widened"] == ["frozen"]
    optimizer = torch.load(saved / "stage-0/tag/mp_rank_00_model_states.pt", weights_only=False)["optimizer"]
    for name, master in zip("eadbc", optimizer["fp32_groups"][0], strict=True):
        assert torch.equal(weights("rescued")[name], master)


@pytest.mark.parametrize(
    ("case", "unread"),
    [
        ("stage-0", "exp_avg"),
        *((f"{name}-{stage}", "momentum_buffer") for name in ("sgd", "muon") for stage in (2, 3)),
        *((case, "max_exp_avg_sq") for case in ("amsgrad-2", "amsgrad-3", "universal-amsgrad-2")),
        ("schedule-free", "z"),
    ],
)
def test_state_that_is_not_read_is_named(saved, case, unread):
    assert unread in tool("import", saved / case, "rescued")["unread_state"]
    assert unread in tool("inspect", "rescued")["unread_state"]
    if case == "schedule-free":
        assert all(group["weight_sum"] > 0 for group in manifest("rescued")["optimizer"]["groups"])
    if case.startswith("sgd"):
        assert_close(weights("rescued"), trained_alone(lambda groups: torch.optim.SGD(groups, momentum=0.9))[0])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("moe", "expert parallelism"),
        ("autotp", "tensor or pipeline parallelism"),
        ("pipeline", "pipeline parallelism"),
        ("averaged", "does not round to the saved weight for a"),
        ("universal-round-robin", "does not round .* round_robin_gradients"),
    ],
)
def test_other_layouts_are_refused_by_name(saved, case, message):
    with pytest.raises(Unsupported, match=message):
        open_any(str(saved / case))


def test_one_rank_of_a_tensor_parallel_job_is_not_taken_for_the_model(saved):
    shutil.copytree(saved / "autotp", "part", ignore=shutil.ignore_patterns("*mp_rank_01*"))
    with pytest.raises(Unsupported, match="tensor parallelism"):
        open_any("part")


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("stage-2", "mp_rank_00_model_states.pt"),
        ("stage-2", "*pp_rank_0*"),
        ("stage-2", "*pp_rank_1*"),
        ("stage-2", "tag"),
        ("stage-3", "*pp_rank_1*model_states.pt"),
        ("stage-3", "*optim_states.pt"),
        *(("universal-stage-2", name) for name in ("fp32.pt", "exp_avg.pt", "optimizer_state.pt", "c")),
        ("universal-stage-3", "exp_avg*"),
    ],
)
def test_a_missing_file_is_damage(saved, case, pattern):
    shutil.copytree(saved / case, "copy", ignore=shutil.ignore_patterns(pattern))
    with pytest.raises(DamagedCheckpoint):
        open_any("copy")


def test_an_unreadable_file_is_not_called_missing(saved):
    shutil.copytree(saved / "stage-2", "copy")
    os.truncate("copy/tag/mp_rank_00_model_states.pt", 100)
    with pytest.raises(CheckpointError, match="damaged or is not a PyTorch file") as raised:
        open_any("copy")
    assert type(raised.value) is CheckpointError


def test_ranks_from_different_steps_are_refused(saved):
    shutil.copytree(saved / "stage-3", "copy")
    path = next(Path("copy/tag").glob("*pp_rank_1*optim_states.pt"))
    content = torch.load(path, weights_only=False)
    content["optimizer_state_dict"]["optimizer_state_dict"]["state"][0]["step"] += 1
    torch.save(content, path)
    with pytest.raises(CheckpointError, match="different steps"):
        open_any("copy")


def test_a_weight_that_the_converter_only_widened_is_marked(saved):
    shutil.copytree(saved / "universal-stage-2", "copy")
    shutil.rmtree("copy/tag/zero/c")
    Path("copy/tag/zero/c").mkdir()
    half = torch.load("copy/tag/mp_rank_00_model_states.pt", weights_only=False)["module"]["c"]
    torch.save({"param": half.float()}, "copy/tag/zero/c/fp32.pt")
    result = tool("import", "copy", "rescued")
    assert (result["widened"], result["unread_state"]) == (["c", "frozen"], ["the master and moments of c"])


def test_another_model_with_glms_layer_names_is_not_taken_for_glm():
    Path("neox").mkdir()
    module = {"gpt_neox.layers.0.attention.query_key_value.weight": torch.ones(6, 2)}
    torch.save({"module": module, "global_steps": 1, "iteration": 1}, "neox/mp_rank_00_model_states.pt")
    assert tool("import", "neox", "rescued")["kind"] == "DeepSpeed ZeRO-0 checkpoint"
