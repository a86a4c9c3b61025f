"""The Llama family against Transformers."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from arguments import get_args
from mastercopy import MastercopyError
from mastercopy.live.notes import split_of
from mastercopy.live.wrappers import unwrap
from model.llama import rotary
from model.llama.config import LlamaConfig
from model.reader import NotOurs
from ops.fused import side_by_side
from tests.support import llamas
from tests.support.launch import launch
from tests.support.llamas import MODELS, TEXTS, assert_close, our_logits, ours, their_logits, theirs
from tests.support.programs import (
    SHAPE,
    assert_same_tensors,
    logged,
    manifest,
    pretrain,
    pretrain_flags,
    run_program,
    tool,
    weights,
)
from train_utils import get_model, load_pretrained


def _logits_and_gradients(size):
    found = {}
    for name in MODELS:
        model, _ = ours(f"--load-pretrained {name} --model-parallel-size {size}", distributed=True)
        (-model(llamas.batch_of()).log_probs.mean()).backward()
        named = [(key, each) for key, each in model.state_dict(keep_vars=True).items() if each.requires_grad]
        named = {each: key for key, each in reversed(named)}  # a tied tensor goes by its first name
        named = [(key, each) for each, key in named.items()]
        gradients = {key: split_of(each).gather(each.grad) if split_of(each) else each.grad for key, each in named}
        found[name] = our_logits(model), gradients
    return found


def test_each_architecture_gives_transformers_logits_and_gradients_at_tensor_parallel_1_and_2():
    for name in MODELS:
        llamas.save(name)
    results = [each for size in (1, 2) for each in launch(_logits_and_gradients, size, size).succeeded().values]
    for name in MODELS:
        model = theirs(name)
        wanted = their_logits(model)
        F.cross_entropy(wanted, torch.tensor([token for text in TEXTS for token in text[1:]])).backward()
        for logits, gradients in (result[name] for result in results):
            assert_close(logits, wanted)
            assert gradients.keys() == dict(model.named_parameters()).keys()
            for key, parameter in model.named_parameters():
                torch.testing.assert_close(gradients[key], parameter.grad, atol=1e-5, rtol=1e-3)


def _save_each_untrained():
    for name in MODELS:
        run_program(
            "pretrain", pretrain_flags(f"--load-pretrained {name} --experiment-name {name} --train-iters 0", "")
        )


def test_loaded_and_exported_each_is_bit_equal():
    dtypes = {name: ("bf16", torch.bfloat16) if name.startswith("qwen") else ("fp32", torch.float32) for name in MODELS}
    for name in MODELS:
        llamas.save(name, dtype=dtypes[name][1])
    launch(_save_each_untrained, 1).succeeded()
    for name in MODELS:
        tool("export", f"ck/{name}", f"out/{name}", "--format", "hf", "--dtype", dtypes[name][0])
        assert_same_tensors(weights(f"out/{name}"), weights(name))
        assert torch.equal(their_logits(theirs(f"out/{name}")), their_logits(theirs(name)))
        exported, own = (transformers.AutoTokenizer.from_pretrained(each) for each in (f"out/{name}", name))
        assert exported("the  river, <|eot|>12").input_ids == own("the  river, <|eot|>12").input_ids


@pytest.mark.parametrize(
    ("name", "scaling", "factor"),
    [("llama2", "linear", 3), ("qwen3", "yarn", 3), ("linear", "linear", 7.5), ("yarn", "yarn", 12)],
)
def test_extended_positions_are_reported_recorded_resumed_and_exported(name, scaling, factor):
    llamas.save(name)
    flags = f"--load-pretrained {name} --max-position-embeddings 384 --rope-scaling {scaling} --seq-length 300"
    flags += " --train-iters 2 --resume --exit-interval 1"
    assert f"from 128 to 384, with {scaling} scaling by {factor}." in pretrain(flags, shape="").succeeded().output
    assert "Extended" not in pretrain(flags, shape="").succeeded().output
    tool("export", "ck/glm", "out", "--format", "hf")
    exported = theirs("out")
    rope = exported.config.rope_parameters
    assert (exported.config.max_position_embeddings, rope["rope_type"], rope["factor"]) == (384, scaling, factor)
    older = json.loads(Path("out/config.json").read_text())  # all that Transformers 4 reads
    assert (older["rope_theta"], older["rope_scaling"]["factor"]) == (1e4, factor)
    assert rope.get("original_max_position_embeddings") == {"qwen3": 128, "yarn": 32}.get(name)
    long = [TEXTS[0] * 3]
    assert_close(our_logits(ours("--load-pretrained ck/glm")[0], long), their_logits(exported, long))


@given(
    st.sampled_from(["linear", "yarn", "llama3"]),
    st.sampled_from([8, 64, 128]),
    st.floats(100, 1e7),
    st.floats(1, 64),
    st.integers(16, 100000),
    st.sampled_from([("rope_scaling", "type"), ("rope_scaling", "rope_type"), ("rope_parameters", "rope_type")]),
)
def test_frequencies_are_those_of_transformers(kind, head_dim, theta, factor, original, spelling):
    rope = {spelling[1]: kind, "factor": factor}
    rope |= {} if kind == "linear" else {"original_max_position_embeddings": original}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
    config = {"hidden_size": head_dim, "num_attention_heads": 1, "num_hidden_layers": 1, "intermediate_size": 1}
    config |= {"vocab_size": 9, "max_position_embeddings": math.ceil(original * factor) + 1, "rope_theta": theta}
    read = LlamaConfig.of({"model_type": "llama", **config, spelling[0]: rope}).rope
    wanted, magnitude = ROPE_INIT_FUNCTIONS[kind](transformers.LlamaConfig(**config, **{spelling[0]: dict(rope)}))
    torch.testing.assert_close(rotary.frequencies(read, head_dim), wanted, rtol=2e-5, atol=0)
    assert rotary.magnitude(read) == pytest.approx(magnitude)


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 70) | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "factor", "beta_fast"]), inner | st.just("yarn"), max_size=3)
    ),
    max_leaves=4,
)
_KEYS = (
    *("hidden_size", "head_dim", "num_key_value_heads", "rope_scaling", "rope_theta", "sliding_window", "layer_types"),
    *("auto_map", "max_window_layers", "max_position_embeddings", "attention_dropout", "hidden_act"),
)


@given(st.sampled_from(["llama", "mistral", "qwen3"]), st.sampled_from(_KEYS), _JSON)
def test_a_config_with_any_value_is_read_or_refused_clearly(kind, key, value):
    config = {"model_type": kind, "hidden_size": 64, "num_attention_heads": 32, "num_hidden_layers": 1}
    config |= {"intermediate_size": 1, "vocab_size": 9, "use_sliding_window": True, key: value}
    try:
        read = LlamaConfig.of(config)
    except NotOurs:
        return
    assert rotary.frequencies(read.rope, read.head_dim).isfinite().all()


@pytest.mark.parametrize(
    ("changes", "is_ours"),
    [
        ({"hidden_act": "gelu"}, False),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, False),
        ({"rope_scaling": {"type": "yarn", "factor": 2.0, "attn_factor": 0.8, **llamas.ORIGINAL}}, True),
        ({"rope_interleaved": True, "final_logit_softcapping": 3}, True),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}, "_attn_implementation": "someone/kernel"}, True),
        ({"tie_word_embeddings": True}, True),
    ],
)
def test_a_setting_means_what_it_means_to_transformers(changes, is_ours):
    llamas.change_config(llamas.save("llama2"), **changes)
    model, spec = ours("--load-pretrained llama2")
    assert (spec.family.name == "Llama") == is_ours
    assert "someone" not in json.dumps(spec.config.record())
    witness = transformers.AutoModelForCausalLM.from_pretrained("llama2", attn_implementation="eager")
    assert_close(our_logits(model), their_logits(witness))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "model_type = 'own'.*never run"),
        ({"model_type": "t5"}, "neither a causal language model nor an encoder"),
        ({"intermediate_size": None}, "intermediate_size"),
        ({"mlp_bias": False}, "unexpected: model.layers.0.mlp"),
        ({"mlp_bias": False, "hidden_act": "gelu"}, "model.layers.0.mlp.* has no place"),
        ({"num_hidden_layers": 10**6, "hidden_act": "gelu"}, "far larger"),
    ],
)
def test_a_folder_that_cannot_be_run_is_refused_by_name(changes, words):
    llamas.change_config(llamas.save("llama2"), **changes)
    with pytest.raises(MastercopyError, match=words):
        ours("--load-pretrained llama2")


def test_a_scaling_that_the_config_states_beside_its_old_length_is_not_applied_twice():
    long = [TEXTS[0] * 3]
    model, _ = ours(f"--load-pretrained {llamas.save('linear')} --max-position-embeddings 320")
    assert_close(our_logits(model, long), their_logits(theirs("linear"), long))


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("llama2", "--max-position-embeddings 200", "Add --rope-scaling linear or yarn"),
        ("llama2", "--rope-scaling yarn", "needs a --max-position-embeddings above"),
        ("llama3", "--max-position-embeddings 200 --rope-scaling yarn", "already scaled with rope_type llama3"),
        ("yarn", "--max-position-embeddings 200 --rope-scaling linear", "Give --rope-scaling yarn"),
        ("mistral", "--max-position-embeddings 110 --model-parallel-size 2", "sliding_window"),
        ("mistral", "--seq-length 101 --model-parallel-size 2", "sliding_window"),
        ("qwen2", "--num-key-value-heads 4", "contradicts qwen2, which has 2"),
        ("qwen2", "--model-family gpt2", "which has a Llama"),
        ("qwen2", "--block-lm", "no blank infilling"),
    ],
)
def test_flags_that_do_not_suit_the_model_are_refused(name, flags, words):
    pretrain(
        f"--load-pretrained {llamas.save(name)} --train-iters 1 {flags}", 1 + ("parallel" in flags), shape=""
    ).refused(words)


def test_the_forms_in_which_tensors_are_published_all_load():
    """Without the prefix, with stored frequencies, and with a tied table under the output's name or under both."""
    wanted = their_logits(theirs(llamas.save("smollm2")))
    tensors = load_file("smollm2/model.safetensors")
    table = tensors.pop("model.embed_tokens.weight")
    bare = {name.removeprefix("model."): value for name, value in tensors.items()}
    for form in (
        bare | {"embed_tokens.weight": table, "layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)},
        tensors | {"lm_head.weight": table},
        tensors | {"lm_head.weight": table, "model.embed_tokens.weight": table.clone()},
    ):
        save_file(form, "smollm2/model.safetensors")
        assert_close(our_logits(ours("--load-pretrained smollm2")[0]), wanted)


def test_a_new_llama_learns_and_is_exported():
    shape = f"--model-family llama {SHAPE} --num-key-value-heads 1 --intermediate-size 24 --rope-theta 300"
    shape += " --no-tie-embeddings --attention-bias --mlp-bias --layernorm-epsilon 1e-3"
    pretrain("--train-iters 12 --lr-decay-style wsd --lr-decay-fraction 0.25", shape=shape).succeeded()
    assert logged("glm", "loss")[0] == pytest.approx(math.log(257), abs=0.1)
    assert logged("glm", "loss")[-1] < 4
    assert logged("glm", "lr")[8:] == pytest.approx([0.01, 0.01, 0.007, 0.004])
    assert manifest("ck/glm/12")["record"]["flags"]["hidden_dropout"] == 0
    tool("export", "ck/glm", "out", "--format", "hf")
    texts = [transformers.AutoTokenizer.from_pretrained("out")("the river rose").input_ids]
    assert texts == [list(b"the river rose")]
    exported = theirs("out")
    assert (exported.config.rope_parameters["rope_theta"], exported.config.rms_norm_eps) == (300, 1e-3)
    assert_close(our_logits(ours("--load-pretrained ck/glm")[0], texts), their_logits(exported, texts))


def _angles_in_use(flags):
    seen, rotate = [], rotary.rotate
    rotary.rotate = lambda query, key, cos, sin: seen.append(cos) or rotate(query, key, cos, sin)
    our_logits(ours(flags, distributed=True, trains=True)[0])
    return seen[0]


@pytest.mark.parametrize("flags", ["--bf16", "--fp16 --zero-stage 3"])
def test_rotary_frequencies_stay_fp32(flags):
    (cos,) = launch(_angles_in_use, 1, f"--load-pretrained {llamas.save('llama2')} {flags}").succeeded().values
    wanted = (torch.arange(96.0, dtype=torch.float64)[:, None] * 1e4 ** -(torch.arange(4.0).double() / 4)).cos()
    torch.testing.assert_close(cos[:96, 0], wanted.float(), atol=1e-5, rtol=0)


def test_layers_that_read_one_input_share_a_block_of_memory_even_after_a_load():
    attention = unwrap(ours(f"--load-pretrained {llamas.save('qwen2')} --bf16")[0]).model.layers[0].self_attn
    for name in ("weight", "bias"):
        parts = [getattr(layer, name) for layer in (attention.q_proj, attention.k_proj, attention.v_proj)]
        assert side_by_side(parts).data_ptr() == parts[0].data_ptr()
        assert torch.equal(side_by_side(parts), torch.cat(parts))
        assert torch.equal(side_by_side(parts[::-1]), torch.cat(parts[::-1]))


def test_a_script_calls_a_llama_on_padded_tensors():
    args = get_args(["--load-pretrained", llamas.save("qwen3")])
    model = get_model(args)
    load_pretrained(model, "qwen3", args)
    tokens = torch.tensor([TEXTS[0][:30], TEXTS[2]])
    assert_close(model.cpu().eval()(tokens)[0].detach(), theirs("qwen3")(tokens).logits)


def test_smollm2_gives_transformers_logits():
    name = "HuggingFaceTB/SmolLM2-135M"
    model, spec = ours(f"--load-pretrained {name}")
    text = "In 1815 the river rose, and <|endoftext|>nobody in the village slept. " * 4
    texts = [spec.tokenizer.encode(text)]
    assert texts == [transformers.AutoTokenizer.from_pretrained(name)(text).input_ids]
    with torch.no_grad():
        assert_close(our_logits(model, texts), their_logits(theirs(name), texts))
    assert json.loads(spec.tokenizer.files()["generation_config.json"])["eos_token_id"] == spec.tokenizer["eos"]
