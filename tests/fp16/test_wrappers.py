import copy
import json
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import mastercopy
from fp16 import DynamicLossScaler, FP16_Module, FP16_Optimizer
from mastercopy.live.fp32_layers import matching_layers
from model import GLMModel, ModelConfig
from tests.support.launch import on_ranks
from tests.support.programs import assert_same_tensors


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.Linear(8, 3))


def wrapped(module, **keywords):
    model = FP16_Module(module)
    return model, FP16_Optimizer(torch.optim.Adam(model.parameters(), lr=1e-2), **keywords)


def test_the_masters_are_the_values_before_rounding():
    plain = network()
    model, optimizer = wrapped(copy.deepcopy(plain))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert model(torch.randn(2, 6)).dtype == torch.float32
    optimizer._model_params_to_master_params()
    assert_same_tensors(mastercopy.fp32_state_dict(model, optimizer), plain.state_dict())


def test_weights_changed_directly_can_be_taken_over():
    model, optimizer = wrapped(network())
    model.module[0].bias.data.fill_(0.5)
    optimizer._model_params_to_master_params()
    assert (mastercopy.fp32_state_dict(model, optimizer)["0.bias"] == 0.5).all()


def test_accumulated_and_clipped_steps_follow_fp32(device):
    plain = network().to(device)
    model = FP16_Module(copy.deepcopy(plain), fp32_modules=["1"])
    optimizer = FP16_Optimizer(torch.optim.SGD(model.parameters(), lr=0.1), static_loss_scale=128)
    reference = torch.optim.SGD(plain.parameters(), lr=0.1)
    for inputs in torch.randn(3, 2, 5, 6, device=device):
        optimizer.zero_grad()
        reference.zero_grad()
        for batch in inputs:
            optimizer.backward(model(batch).square().mean())
            plain(batch).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        assert optimizer.clip_master_grads(0.5) == pytest.approx(float(norm), rel=5e-3)
        optimizer.step()
        reference.step()
    torch.testing.assert_close(mastercopy.fp32_state_dict(model), plain.cpu().state_dict(), atol=2e-4, rtol=0)


def test_state_dict_restores_masters_and_scale():
    model, optimizer = wrapped(
        network(), dynamic_loss_scale=True, dynamic_loss_args={"init_scale": 4, "scale_window": 1}
    )
    optimizer.step(lambda: optimizer.backward(model(torch.randn(2, 6)).sum()))
    other, other_optimizer = wrapped(network(), dynamic_loss_scale=True)
    other_optimizer.load_state_dict(optimizer.state_dict())
    assert other_optimizer.loss_scale == 8
    assert_same_tensors(mastercopy.fp32_state_dict(other), mastercopy.fp32_state_dict(model))


def _step_with_overflow_on_rank_one(dynamic):
    model, optimizer = wrapped(network(), dynamic_loss_scale=dynamic)
    before = mastercopy.fp32_state_dict(model)
    optimizer.backward(model(torch.randn(2, 6)).mean() * (math.inf if dist.get_rank() else 1e-3))
    assert optimizer.clip_master_grads(1.0) == -1
    optimizer.step()
    assert_same_tensors(mastercopy.fp32_state_dict(model), before)
    return optimizer.loss_scale


@pytest.mark.parametrize(("dynamic", "scale"), [(True, 2**15), (False, 1)])
def test_an_overflow_on_one_rank_skips_the_step_on_all(dynamic, scale):
    assert on_ranks(_step_with_overflow_on_rank_one, 2, dynamic) == [scale, scale]


def test_an_fp32_layer_may_exceed_the_half_range():
    module, inputs = network(), torch.randn(4, 6)
    module[0].weight.data *= 1e6
    wanted = module(inputs)
    assert not FP16_Module(copy.deepcopy(module))(inputs).isfinite().all()
    torch.testing.assert_close(FP16_Module(module, fp32_modules=["0"])(inputs), wanted, atol=1e-2, rtol=0)
    assert [layer.weight.dtype for layer in module] == [torch.float32, torch.float16, torch.float16]


def test_patterns_match_whole_parts_of_a_name_first():
    model = GLMModel(ModelConfig(11, 4, 1, 8, 8, True))
    counts = {"layers.1": 6, "layers.1.attention": 2, "*.mlp": 22, "layernorm": 23, "*_embeddings": 3}
    assert {pattern: len(matching_layers(model, [pattern])) for pattern in counts} == counts
    with pytest.raises(mastercopy.MastercopyError, match=r"'atention' matches no layer. Did you mean attention"):
        matching_layers(model, ["mlp", "atention"])


def test_the_loss_scaler_follows_the_recorded_one(shared):
    for case in json.loads((shared / "glm2021/schedules.json").read_text())["loss_scaler"]:
        scaler = DynamicLossScaler(case["initial_scale"], 2.0, case["window"], case["min_scale"], case["hysteresis"])
        for overflow, scale in zip(case["overflow"], case["scale_after_step"], strict=True):
            scaler.update_scale(bool(overflow))
            assert scaler.loss_scale == scale
