"""Every kind of model and job under FSDP, against the same command on one rank without it."""

import shlex
import sys
from collections import Counter
from contextlib import chdir, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

import commands
import mastercopy
from arguments import GENERATE, get_args, parse
from data_utils.batching import Sample, pack
from mastercopy import MastercopyError
from mastercopy.live.state import LiveState
from mastercopy.live.wrappers import unwrap
from mastercopy.runtime import device, ranks
from model.framing import Prompt
from pretrain_gpt2 import initialize_distributed
from tasks.generation.decoder import Decoder, Request, strategy_of
from tests.conftest import write_data
from tests.gpu.support import RANKS, needs
from tests.support import chats, llamas, script_of_2021, spies, zoo
from tests.support.launch import launch, on_gpus
from tests.support.programs import (
    NO_DROPOUT,
    QUICK,
    SHAPE,
    assert_same_files,
    assert_same_tensors,
    finetune,
    json_lines,
    logged,
    manifest,
    moments,
    pretrain,
    relative_error,
    weights,
    write_lines,
)
from tests.support.reviews import write_csv
from tests.support.tables import LABEL_KEYS, tickets
from train_utils import get_model, setup_model_and_optimizer, train_step

LONG, GPU = pytest.mark.long, pytest.mark.gpu
FP16 = "--fp16 --initial-loss-scale 64"
HSDP = "--fsdp --fsdp-shard-size 2"

_STEPS = f"{QUICK} --lr 1e-4 --train-iters 2 --eval-interval 1 --global-batch-size 8 --batch-size 2"
_PRETRAIN = f"pretrain {_STEPS} --train-data corpus.txt --seq-length 32 --split 9,1,0 --eval-iters 1"
_CB = f"finetune {_STEPS} --task CB --data-dir cb --seq-length 64"
_CLOZE = f"{_CB} --cloze-eval --pattern-id 1"
_TABLE = f"finetune {_STEPS} --task multilabel --train-data {{base}}/tickets.csv --text-key message"
_CHAT = f"finetune {_STEPS} --task chat --train-data {{base}}/chats.jsonl --load-pretrained {{base}}/chat-model"
_FROM, _RECOMPUTE = "--load-pretrained {base}", "--checkpoint-activations"
# Each validates between its steps. A finetuning run then loads its `best`, and scores that.
RECIPES = {
    "gpt2": f"{_PRETRAIN} {SHAPE} {NO_DROPOUT} {_RECOMPUTE} --checkpoint-num-layers 2",
    "llama": f"{_PRETRAIN} {SHAPE} --model-family llama --no-tie-embeddings",
    "masked": f"{_PRETRAIN} {_FROM}/xlm-roberta {_RECOMPUTE}",
    "experts": f"{_PRETRAIN} {_FROM}/qwen3_moe {_RECOMPUTE}",
    "rows": f"{_PRETRAIN} {_FROM}/gemma3_text --lora-rank 2 --add-tokens river",
    "prompt": f"{_CLOZE} {_FROM}/ck/glm {NO_DROPOUT} --continuous-prompt --num-prompt-tokens 3 --freeze-transformer",
    "head": f"{_CB} {_FROM}/ck/glm {NO_DROPOUT} --output-dropout 0 --freeze-transformer",
    "table": f"{_TABLE} --label-key {LABEL_KEYS['multilabel']} {_FROM}/xlm-roberta",
    "chat": f"{_CHAT} --lora-rank 2 --chat-template chatml {_RECOMPUTE}",
}
# These models have a table for each layer, and hand keys and values from block to block.
_SHARING = {"vocab_size_per_layer_input": zoo.VOCABULARY, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2}
_SHARING |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_SMALLER = {"gemma4_text": _SHARING, "gemma3n_text": _SHARING | {"activation_sparsity_pattern": [0.0] * 4}}


def _commands(lines):
    for name in [name for name in sys.modules if name.partition(".")[0] == "deepspeed"]:
        del sys.modules[name]
    sys.modules["deepspeed"] = None  # importing it now fails
    for line in lines:
        commands.main(shlex.split(line))


def run(lines, ranks=1):
    outcome = launch(_commands, ranks, list(lines)).succeeded()
    assert not any(sign in outcome.output for sign in ("UserWarning", "/torch/")), outcome.output
    return outcome


def recipes(base, layout, names=RECIPES):
    return [f"{RECIPES[name].format(base=base)} {layout} --experiment-name {name}" for name in names]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The models, the data, and each recipe's plain run."""
    folder = tmp_path_factory.mktemp("base")
    write_data(folder)
    with chdir(folder):
        zoo.save("xlm-roberta", is_encoder=True)
        zoo.save("qwen3_moe")
        zoo.save("gemma3_text")
        chats.save_chat_model()
        write_lines("chats.jsonl", [{"messages": messages} for messages in chats.conversations()])
        write_csv("tickets.csv", tickets(40))
        pretrain("--train-iters 4").succeeded()
        run(recipes(folder, ""))
    return folder


def assert_follows_the_plain_run(base, name, tolerance):
    plain_log, found, plain = base / "runs" / name, Path("ck", name, "2"), base / "ck" / name / "2"
    for field in ("loss", "grad_norm"):
        assert logged(name, field) == pytest.approx(logged(plain_log, field), rel=tolerance), name
    assert relative_error(moments(found), moments(plain)) < tolerance, name
    frozen = manifest(plain)["frozen"]
    assert (manifest(found)["frozen"], manifest(found)["widened"]) == (frozen, manifest(plain)["widened"]), name
    assert_same_tensors(*({key: weights(folder)[key] for key in frozen} for folder in (found, plain)))


@pytest.mark.parametrize(("layout", "ranks"), [("--fsdp", 2), pytest.param(HSDP, 4, marks=LONG)])
def test_each_recipe_trains_and_validates_as_its_plain_run_without_deepspeed(base, layout, ranks):
    run(recipes(base, layout), ranks)
    for name in RECIPES:
        assert_follows_the_plain_run(base, name, 1e-3)
        found, wanted = (json_lines(folder / "runs" / name / "validation.jsonl") for folder in (Path(), base))
        assert len(wanted) == 2
        assert found == [pytest.approx(line, rel=1e-3) for line in wanted], name


@pytest.mark.parametrize(
    ("precision", "on_gpu", "names"),
    [
        pytest.param("--bf16", True, ["rows", "chat"], marks=GPU),
        (f"{FP16} --fp32-layernorm", False, ["experts"]),
        *(
            pytest.param(each, False, RECIPES, marks=LONG)
            for each in (FP16, "--bf16", "--bf16 --fp32-embedding --fp32-layernorm")
        ),
        *(pytest.param(each, True, RECIPES, marks=[LONG, GPU]) for each in (FP16, "")),
    ],
)
def test_each_recipe_follows_its_plain_run_in_half_precision_and_on_a_gpu(base, precision, on_gpu, names):
    with on_gpus() if on_gpu else nullcontext():
        run(recipes(base, f"--fsdp {precision}", names), RANKS if on_gpu else 2)
    for name in names:
        assert_follows_the_plain_run(base, name, 0.2 if "bf16" in precision else 0.05 if precision else 1e-3)


@LONG
@pytest.mark.parametrize("kernels", ["--compile", "--reference-kernels"])
def test_other_kernels_give_the_same_run(base, kernels):
    run(recipes(base, f"--fsdp {kernels}", ["gpt2", "chat"]), 2)
    for name in ("gpt2", "chat"):
        assert_follows_the_plain_run(base, name, 1e-3)


def test_ranks_with_uneven_work_generate_predict_and_score_as_one_does(base):
    Path("prompts.txt").write_text("a [MASK] b [MASK] c [MASK]\nthe [MASK]\nriver [MASK]\nboat [MASK] by [MASK]\n")
    lines = [
        f"generate --load-pretrained {base}/ck/glm --input-file prompts.txt --batch-size 1 --tgt-seq-length 3",
        f"generate --load-pretrained {base}/ck/rows --prompt river --num-beams 2 --tgt-seq-length 3",
        f"predict {base}/ck/table {base}/tickets.csv -o {{name}}.jsonl",
        f"finetune --load-pretrained {base}/ck/prompt --task CB --data-dir cb --epochs 0 --experiment-name {{name}}",
    ]
    plain = run(line.format(name="plain") for line in lines).output
    sharded = run((f"{line.format(name='sharded')} --fsdp" for line in lines), 3).output
    found, wanted = (
        [line for line in each.splitlines() if line.startswith(("{", "river"))] for each in (sharded, plain)
    )
    assert len(wanted) == 5
    assert found == wanted
    assert json_lines("sharded.jsonl") == json_lines("plain.jsonl")
    assert json_lines("runs/sharded/cb-dev.jsonl") == json_lines("runs/plain/cb-dev.jsonl")


def _weights_after_a_second_load(first, second):
    model, _ = llamas.ours(f"--load-pretrained {first} --fsdp", distributed=True, trains=True)
    live = LiveState(model)
    with torch.no_grad():
        before = llamas.our_logits(model, [_text(9)])
        with live.writing():
            for name, value in weights(second).items():
                live.write(name, value)
        return before, llamas.our_logits(model, [_text(9)])


def test_weights_that_are_written_after_a_validation_are_used_by_the_next(base):
    first, second = base / "ck/llama/2", Path("ck/glm/0")
    pretrain("--train-iters 0 --seed 5", shape=f"{SHAPE} --model-family llama --no-tie-embeddings").succeeded()
    (found, _) = launch(_weights_after_a_second_load, 2, first, second).succeeded().values
    for logits, folder in zip(found, (first, second), strict=True):
        llamas.assert_close(logits, llamas.our_logits(llamas.ours(f"--load-pretrained {folder}")[0], [_text(9)]))


def _peak_memory(line):
    commands.main(shlex.split(line))
    return device.peak_memory()


@GPU
@LONG
def test_no_rank_holds_the_whole_model():
    needs(ranks=2)
    shape = f"{SHAPE} --num-layers 24 --hidden-size 96 --fsdp --bf16"
    parameters = 24 * 12 * 96 * 96
    training = f"pretrain {shape} {QUICK} --train-data corpus.txt --seq-length 8 --batch-size 1 --eval-iters 0"
    with on_gpus():
        for _ in ("build, train and save", "load, train and save"):
            peaks = launch(_peak_memory, 2, f"{training} --train-iters 2 --exit-interval 1 --resume").succeeded().values
            assert max(peaks) < (16 / 2 + 1) * parameters, "half of a master, a gradient and two moments"
        line = "generate --load-pretrained ck/glm --prompt a --tgt-seq-length 2 --fsdp --bf16"
        assert max(launch(_peak_memory, 2, line).succeeded().values) < (2 / 2 + 0.5) * parameters


def test_a_run_that_diverges_names_the_parameter():
    name = "transformer.layers.1.mlp.dense_h_to_4h.weight"
    overflow = partial(spies.poison, name, range(1, 10), 1)
    line = pretrain("--train-iters 9 --fsdp --bf16", 2, overflow).refused("5 steps in a row")
    assert f"The first parameter affected is {name}." in line


def _two_calls():
    """Each call starts and ends a process group of its own."""
    flags = {"train_data": "corpus.txt", "train_iters": 2, "eval_iters": 0, "seq_length": 16, "save": "ck"}
    flags |= {"tokenizer_type": "ByteTokenizer", "num_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
    for name in ("first", "second"):
        mastercopy.pretrain(**flags, fsdp=True, fsdp_shard_size=1, experiment_name=name)


def test_one_process_trains_twice_and_predicts_only_unsharded():
    launch(_two_calls, 2).succeeded()
    assert_same_files("ck/first/2", "ck/second/2")
    with pytest.raises(MastercopyError, match="runs a model in one process"):
        mastercopy.predict("ck/first", [], fsdp=True)


def _script_of_2021():
    losses = script_of_2021.main(["--fsdp", "--fp16"])
    args = get_args(f"{SHAPE} --fsdp".split())
    initialize_distributed(args)
    with pytest.raises(MastercopyError, match="Call setup_model_and_optimizer"):
        get_model(args)
    model, _, schedule = setup_model_and_optimizer(args)
    with pytest.raises(MastercopyError, match="must come from setup_model_and_optimizer"):
        train_step(None, model, torch.optim.SGD(model.parameters()), schedule, args, None, None)
    return losses


def test_a_script_of_2021_trains_and_resumes_but_cannot_build_its_own_parts():
    losses, unbroken, resumed = launch(_script_of_2021, 2).succeeded().values[0]
    assert losses[-1] < losses[0] / 2
    assert resumed == unbroken


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--zero-stage 0", "two engines"),
        ("--deepspeed", "two engines"),
        ("--model-parallel-size 2", "does not go with --model-parallel-size"),
        ("--fsdp-shard-size 4", "--fsdp-shard-size 4 does not divide the number of processes, 6"),
        ("--fsdp-shard-size 0", "must be above 0"),
        ("--cpu-optimizer", "needs --zero-stage"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(flags, words, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "6")
    with pytest.raises(MastercopyError, match=words):
        parse("pretrain", f"--train-data corpus.txt --train-iters 1 --fsdp {flags}".split())


def test_a_model_whose_ranks_could_run_different_blocks_is_refused():
    finetune(f"--load-pretrained {zoo.save('convbert', True)} --epochs 1 --fsdp", shape="").refused("alone", "--fsdp")
    flags = f"--load-pretrained {zoo.save('opt', layerdrop=0.01)} --cloze-eval --fsdp"
    finetune(f"{flags} --epochs 1", shape="").refused("Set layerdrop to 0")
    finetune(f"{flags} --epochs 0", shape="").succeeded()


def test_a_model_that_is_gathered_whole_says_so():
    flags = f"--load-pretrained {zoo.save('squeezebert', True)} --epochs 1 --fsdp"
    assert "gathers all at once" in finetune(flags, 2, shape="").succeeded().output


def _text(length):
    return torch.randint(5, 100, (length,), generator=torch.Generator().manual_seed(length)).tolist()


def _backward(model, is_encoder, rank):
    """Rank 1 has a single token, which leaves some parameters of a recurrent model unused."""
    texts = [_text(length) for length in ((21, 3), (2,))[rank]]
    samples = [(Sample.bidirectional if is_encoder else Sample.left_to_right)(text) for text in texts]
    if is_encoder:
        samples = [replace(each, scored=each.positions[::2], targets=each.tokens[::2]) for each in samples]
    torch.manual_seed(rank)  # some routers choose at random
    output = model.train()(pack(samples))
    (-output.log_probs.mean() + (0 if output.auxiliary_loss is None else output.auxiliary_loss)).backward()


def _runs_without_fsdp(flags, is_encoder):
    try:
        with ranks.as_only_process():
            _backward(llamas.ours(flags)[0], is_encoder, 0)
    except Exception:
        return False
    return True


def _compare_gradients_and_decoding(flags, is_encoder):
    plain, spec = llamas.ours(flags, distributed=True)
    for rank in range(2):
        _backward(plain, is_encoder, rank)
    wanted = {name: each.grad / 2 for name, each in plain.named_parameters() if each.grad is not None}
    recomputes = getattr(getattr(plain, "network", None), "supports_gradient_checkpointing", True)
    for more in ("", _RECOMPUTE)[: 1 + recomputes]:
        sharded, _ = llamas.ours(f"{flags} --fsdp {more}", trains=True)
        _backward(sharded, is_encoder, ranks.rank())
        found = {name: sharded.get_parameter(name).grad.full_tensor() for name in wanted}
        assert relative_error(found, wanted) < 1e-4, more
    if not is_encoder:
        args = parse(GENERATE, f"{flags} --fsdp".split())
        requests = [Request(0, Prompt(_text(9), [9]), 2 + 2 * ranks.rank())]
        with torch.no_grad():
            decoders = [Decoder(each.eval(), spec.framing, args, strategy_of(args)) for each in (plain, sharded)]
            assert decoders[0].generate(requests) == decoders[1].generate(requests)


def _with_or_without_pytorchs_zeros(flags, has_them):
    from torch.distributed.fsdp import FSDPModule

    if not has_them:
        del FSDPModule.set_reduce_scatter_unused_params
    _compare_gradients_and_decoding(flags, is_encoder=False)


@pytest.mark.parametrize("has_them", [False, pytest.param(True, marks=LONG)])
def test_a_parameter_that_only_one_rank_uses_gets_its_gradient(has_them):
    flags = f"--load-pretrained {zoo.save('rwkv')} {NO_DROPOUT}"
    launch(_with_or_without_pytorchs_zeros, 2, flags, has_them).succeeded()


def _compare_buffers(flags, is_encoder):
    plain, sharded = (llamas.ours(f"{flags} {more}", trains=True)[0] for more in ("", "--fsdp"))
    assert_same_tensors(*(dict(unwrap(each).named_buffers()) for each in (sharded, plain)))
    attributes = [value for layer in sharded.modules() for value in vars(layer).values()]
    assert not any(isinstance(each, torch.Tensor) and each.is_meta for each in attributes)
    _backward(sharded, is_encoder, ranks.rank())


def _sweep_one(model_type, is_encoder):
    settings = _SMALLER.get(model_type, {})
    if model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_encoder:
        settings = settings | {"is_decoder": True}
    own_copy = f"{model_type}-{ranks.rank()}"
    with suppress(Exception):
        zoo.save(model_type, is_encoder, own_copy, **settings)
    if not _runs_without_fsdp(f"--load-pretrained {own_copy}", is_encoder):
        return "not built"
    runs_in_half = _runs_without_fsdp(f"--load-pretrained {own_copy} --bf16", is_encoder)
    torch.distributed.init_process_group("gloo")
    flags = f"--load-pretrained {model_type}-0 {NO_DROPOUT}"
    try:
        _compare_gradients_and_decoding(flags, is_encoder)
    except MastercopyError as error:
        assert "--fsdp" in str(error)  # noqa: PT017
        return "refused"
    _compare_buffers(flags + " --bf16" * runs_in_half, is_encoder)
    return "passed"


@LONG
@pytest.mark.parametrize(("is_encoder", "least"), [(False, 60), (True, 20)])
def test_every_type_that_runs_without_fsdp_runs_alike_with_it_or_is_refused(is_encoder, least):
    ends = {}
    for model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES if is_encoder else MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        outcome = launch(_sweep_one, 2, model_type, is_encoder)
        ends[model_type] = end = outcome.values[0] if all(outcome.values) else "failed"
        print(f"\n{model_type}: {end}", *(each[-900:] for each in outcome.outputs if end == "failed"), flush=True)
    print(Counter(ends.values()))
    assert [name for name, end in ends.items() if end == "failed"] == []
    assert Counter(ends.values())["passed"] >= least
