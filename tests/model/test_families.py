"""A family answers for its own model, whatever its layers are called."""

import pytest
import torch
from torch import nn

import mpu
from arguments import Settings, parse
from mastercopy.formats import glm_names
from mastercopy.live.state import LiveState
from model import ModelConfig, RunOptions, registry
from model.backbone import Backbone
from model.glm.family import GLMFamily
from model.huggingface.family import EncoderFamily
from model.spec import resolve_model_spec
from tests.support.launch import ROOT
from train_utils import build_engine, draw_weights, get_model, get_optimizer_param_groups

SMALL = Settings(num_layers=2, hidden_size=64, num_attention_heads=2, vocab_size=50, weight_decay=0.1)


class Misleading(Backbone):
    """By GLM's names, the norm would decay and start at random, and the matrix would start as ones."""

    def __init__(self, config, options):
        super().__init__(config, options)
        self.norm = nn.RMSNorm(64)
        self.after_layernorm = nn.Linear(64, 64)


class MisleadingFamily(GLMFamily):
    matrix_layers = (nn.Linear,)
    norm_layers = (nn.RMSNorm,)

    def build(self, config, options, padded=False):
        return Misleading(config, options)


def test_initial_values_and_decay_follow_the_type_of_a_layer(monkeypatch):
    monkeypatch.setitem(registry.FAMILIES, "gpt2", MisleadingFamily())
    engine = build_engine(SMALL, resolve_model_spec(SMALL, needs_tokenizer=False))
    draw_weights(LiveState(engine.model, engine.optimizer), seed=1)
    norm, layer = engine.model.norm, engine.model.after_layernorm
    assert (norm.weight == 1).all()
    assert (layer.bias == 0).all()
    assert float(layer.weight.detach().std()) == pytest.approx(0.02, rel=0.1)
    decay = {
        parameter: group["weight_decay"] for group in engine.optimizer.param_groups for parameter in group["params"]
    }
    model = get_model(SMALL)
    assert get_optimizer_param_groups(model)[0]["params"] == [model.after_layernorm.weight]
    assert [decay[each] for each in (norm.weight, layer.weight, layer.bias)] == [0, 0.1, 0]


def test_an_option_that_the_family_does_not_follow_gets_a_notice(monkeypatch, capsys):
    monkeypatch.setattr(GLMFamily, "own_flags", ("hidden_dropout",))
    args = parse("", ["--hidden-dropout", "0.2", "--attention-dropout", "0.2", "--checkpoint-activations"])
    resolve_model_spec(args, needs_tokenizer=False)
    assert "--attention-dropout, --checkpoint-activations have no effect on a GPT-2" in capsys.readouterr().out


def test_a_layer_that_its_family_does_not_list_is_refused(monkeypatch):
    monkeypatch.setitem(registry.FAMILIES, "gpt2", MisleadingFamily())
    monkeypatch.setattr(MisleadingFamily, "norm_layers", ())
    with pytest.raises(TypeError, match=r"no rule for norm\.weight, of a RMSNorm"):
        get_model(SMALL)


@pytest.mark.parametrize("family", [GLMFamily(), EncoderFamily()])
def test_decay_is_what_released_checkpoints_were_trained_with(family):
    encoder = {"model_type": "bert", "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = family.build(ModelConfig(1, 8, 2, 16, 31, True, 3, family.typed_config(encoder)), RunOptions())
    names = {parameter: name for name, parameter in model.state_dict(keep_vars=True).items()}
    groups = [[names[each] for each in group["params"]] for group in get_optimizer_param_groups(model)]
    assert groups == glm_names.optimizer_groups(list(names.values()))


def test_a_script_may_add_layers_of_its_own_to_our_model():
    model = get_model(SMALL).cpu()
    model.adapter = nn.Conv1d(2, 2, 1)
    model.ln_out = mpu.LayerNorm(64)
    model.layernorm_gate = nn.Linear(2, 2)
    model.prompt = nn.Parameter(torch.zeros(3, 64))
    decayed, others = (set(group["params"]) for group in get_optimizer_param_groups(model))
    assert {model.adapter.weight, model.prompt, model.layernorm_gate.weight} <= decayed
    assert {model.adapter.bias, model.ln_out.weight, model.transformer.final_layernorm.weight} <= others


def test_no_task_asks_whether_its_model_is_a_glm():
    files = sorted((ROOT / "tasks").rglob("*.py"))
    assert files
    assert [path.name for path in files if "block_lm" in path.read_text()] == []


def test_a_llamas_config_is_typed_and_is_recorded_as_it_came():
    json = {"model_type": "qwen3", "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    json |= {"num_key_value_heads": 1, "intermediate_size": 12, "vocab_size": 31, "unknown": [None]}
    recorded = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "max_position_embeddings": 16}
    recorded |= {"vocab_size": 31, "block_lm": False, "num_classes": None, "encoder": json}
    config = registry.config_from_record(recorded)
    assert (config.family_config.mlp_size, config.family_config.head_dim) == (12, 128)
    assert list(config.record().items()) == list(recorded.items())
    assert ModelConfig(1, 8, 2, 16, 31, False).record() == recorded | {"encoder": None}
