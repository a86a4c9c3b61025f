"""What a step and a decoded token cost a GPU, counted on it or on the stand-in. Unlike timings, counts do not vary."""

from collections import Counter
from functools import partial

import pytest
import torch

import generate_samples
from engines.engine import Engine
from mastercopy.runtime.device import current_device
from ops import dispatch
from ops.chunked_loss import LossOptions
from tasks.generation import decoder
from tests.gpu import counting
from tests.gpu.support import FP16, RANKS, TP, needs
from tests.gpu.test_tasks import CB, COPA, SEQ2SEQ, save_encoder, write_tasks
from tests.support.launch import HAS_REAL_GPU, launch, on_gpus
from tests.support.programs import pretrain, run_program
from training import loop
from training.loop import Trainer
from training.pretraining import Pretraining

pytestmark = pytest.mark.gpu

SHAPE = "--tokenizer-type ByteTokenizer --num-layers 4 --hidden-size 32 --num-attention-heads 2"
SHAPE += " --max-position-embeddings 128 --make-vocab-size-divisible-by 1"
PRETRAINING = f"{SHAPE} --train-data corpus.txt --seq-length 48 --train-iters 3 --eval-iters 0"
LLAMA = "--model-family llama --num-key-value-heads 1"
FINETUNING = "--seq-length 128 --epochs 3 --no-validation --batch-size 8"


@pytest.fixture(autouse=True)
def _on_gpus():
    with on_gpus():
        yield


def _counters():
    counts = counting.start()
    names = "waits", "host_rounds", "launches", "attention", "unpinned_copies"
    return {name: Counter(getattr(counts, name)) for name in names}


def _between_calls(owner, name):
    """Return a list that gets what was counted from each call of a function to the next."""
    original, marks, spans = getattr(owner, name), [], []

    def marking(*args):
        marks.append(_counters())
        spans.extend({key: dict(now - each[key]) for key, now in marks[-1].items()} for each in marks[-2:-1])
        return original(*args)

    setattr(owner, name, marking)
    return spans


def _watch_steps():
    """A step runs from one `Trainer.step` to the next, so the loop's own work counts too."""
    loop.LONG_STEP_SECONDS = 60  # the stand-in's steps are short, even on a busy machine
    update, updates = Engine.update, []

    def counted(*args):
        before = _counters()["launches"]
        result = update(*args)
        updates.append(dict(_counters()["launches"] - before))
        return result

    Engine.update = counted
    return {"steps": _between_calls(Trainer, "step"), "updates": updates}


def counted_steps(program, flags):
    """The steps and updates of all ranks, without the first, in which Adam and DDP set themselves up."""
    write_tasks()
    by_rank = launch(run_program, RANKS, program, f"{flags} --no-apex --no-save", _watch_steps).succeeded().values
    steps, updates = ([each for seen in by_rank for each in seen[key][1:]] for key in ("steps", "updates"))
    assert steps
    return steps, updates


def backends(step):
    return {name.split()[0] for name in step["attention"]}


RECIPES = {
    "GPT-2": ("pretrain", f"{PRETRAINING} --bf16 --seq-length 128", "flash"),
    "GPT-2, a document a sample": ("pretrain", f"{PRETRAINING} {FP16} --sample-one-document", "varlen"),
    "GLM": ("pretrain", f"{PRETRAINING} --block-lm --bf16 --num-layers 12", "varlen"),
    "GLM, every option": (
        "pretrain",
        f"{PRETRAINING} --block-lm --bert-prob 0 {FP16} {TP} --gradient-accumulation-steps 2 --checkpoint-activations "
        "--fp32-layernorm --attention-scale 2 --num-layers 12",
        "varlen",
    ),
    "GLM, accumulated": ("pretrain", f"{PRETRAINING} --block-lm --bf16 --gradient-accumulation-steps 2", "varlen"),
    "GLM under FSDP": ("pretrain", f"{PRETRAINING} --block-lm {FP16} --fsdp --global-batch-size 16", "varlen"),
    "GLM in fp32": ("pretrain", f"{PRETRAINING} --block-lm --tf32", "efficient"),
    "COPA": ("finetune", f"{SHAPE} {FINETUNING} --block-lm {COPA} --bf16 --loss-func mix", "varlen"),
    "CB with a head": ("finetune", f"{SHAPE} {FINETUNING} --block-lm {CB} {FP16} --epochs 2", "varlen"),
    "CB by cloze, GPT-2": (
        "finetune",
        f"{SHAPE} {FINETUNING} {CB} --cloze-eval --pattern-id 4 --bf16 --epochs 2",
        "varlen",
    ),
    "Llama": ("pretrain", f"{PRETRAINING} {LLAMA} --bf16 --seq-length 128 --no-tie-embeddings", "cudnn"),
    "Llama in fp32": ("pretrain", f"{PRETRAINING} {LLAMA}", "efficient"),
    "Llama with LoRA and a prompt": (
        "finetune",
        f"{SHAPE} {FINETUNING} {LLAMA} {CB} --cloze-eval --bf16 --lora-rank 2 --continuous-prompt --prefix-prompt 3 "
        "--epochs 2",
        "varlen",
    ),
    "seq2seq": ("finetune", f"{SHAPE} {FINETUNING} --block-lm {SEQ2SEQ} --bf16", "varlen"),
    "BERT": ("finetune", f"{FINETUNING} {CB} --pretrained-bert --tokenizer-model-type encoder --bf16", "varlen"),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_waits_once_meets_no_other_host_and_pads_nothing_in_half_precision(recipe):
    program, flags, backend = RECIPES[recipe]
    needs(*{"seq2seq": ["rouge_score"], "BERT": ["transformers"]}.get(recipe, []), ranks=1 + (TP in flags))
    if recipe == "BERT":
        save_encoder()
    steps, updates = counted_steps(program, flags)
    for step in steps:
        assert sum(step["waits"].values()) == 1, step["waits"]
        # The watchdog's heartbeat has a thread of its own, and no step waits for it.
        assert [line for line in step["host_rounds"] if "watchdog" not in line] == []
        assert step["unpinned_copies"] == {}
        # GPT-2 has its usual attention dropout, and a Llama none. PyTorch prefers cuDNN only on some GPUs.
        assert backends(step) == {backend} or (HAS_REAL_GPU and (backend, backends(step)) == ("cudnn", {"flash"}))
    is_one_pass = backend != "efficient" and "--fsdp" not in flags
    has_fp32_norms = "--fp32-layernorm" in flags  # these take PyTorch's kernel beside ours
    for update in updates:
        assert update.get("_fused_adamw_", 0) == (int(has_fp32_norms) if is_one_pass else 2)
        # A launch for each group, and one for a head's unaligned bias. Only the stand-in counts Triton's.
        assert HAS_REAL_GPU or update.get("adam_kernel", 0) in ((2, 3) if is_one_pass else (0,))
        assert sum(update.values()) <= (22 if has_fp32_norms else 20), update


@pytest.mark.parametrize("engine", ["", "--fsdp"])
def test_a_deterministic_step_waits_three_times_however_many_microbatches_it_has(engine):
    flags = f"{PRETRAINING} --bf16 --deterministic --global-batch-size 11 --batch-size 2 {engine}"
    for step in counted_steps("pretrain", flags)[0]:
        assert sum(step["waits"].values()) == 3, step["waits"]
        assert step["unpinned_copies"] == {}


def test_the_launches_of_the_update_do_not_depend_on_the_depth():
    shallow, deep = (counted_steps("pretrain", f"{PRETRAINING} --bf16 --num-layers {n}")[1] for n in (1, 24))
    assert shallow == deep


@pytest.mark.skipif(HAS_REAL_GPU, reason="the stand-in counts an operator as one launch, whatever its kernels")
@pytest.mark.parametrize(("lora", "products"), [("", 12), ("--lora-rank 2", 32)])
def test_a_llamas_layer_runs_its_projections_together_and_fuses_its_passes(lora, products):
    needs("triton")
    flags = f"{PRETRAINING} {LLAMA} --bf16 --sample-one-document {lora}"
    shallow, deep = (Counter(counted_steps("pretrain", f"{flags} --num-layers {n}")[0][0]["launches"]) for n in (2, 3))
    layer = deep - shallow
    assert layer["rotation_kernel"] == 2
    assert layer["swiglu_kernel"] == layer["swiglu_gradient_kernel"] == 1
    assert layer["mm"] + layer["addmm"] + layer["addmm_"] == products


def _key_heads():
    from tests.standin import attention as standin_attention

    seen, forward = set(), standin_attention._Fused.forward
    standin_attention._Fused.forward = staticmethod(lambda *args: seen.add(args[-1].shape[1]) or forward(*args))
    return seen


def _train_and_write():
    seen = _key_heads()
    for flags in ("", "--sample-one-document"):
        run_program("pretrain", f"{PRETRAINING} {LLAMA} --bf16 {flags}")
    generate_samples.main(
        ["--load-pretrained", "checkpoints/glm", "--bf16", "--prompt", "river", "--tgt-seq-length", "3"]
    )
    return list(seen)


@pytest.mark.skipif(HAS_REAL_GPU, reason="it watches the stand-in's attention")
def test_attention_gets_a_shared_key_head_only_once():
    assert launch(_train_and_write, 1).succeeded().values == [[1]]


def _order_of_work():
    counts = counting.start()
    events, next_batch, step = [], Pretraining.next_batch, Trainer.step

    def building(job, progress):
        events.append(["build", counts.launches["embedding_dense_backward"], counts.launches["_fused_adamw_"]])
        return next_batch(job, progress)

    def stepping(trainer):
        (microbatch,) = trainer.batches.at(trainer.progress).microbatches
        assert counting.is_pinned(microbatch.batch.tokens)
        return step(trainer)

    Pretraining.next_batch, Trainer.step = building, stepping
    return events


def test_a_batch_is_built_and_pinned_between_the_backward_pass_and_the_update_of_the_step_before():
    (events,) = (
        launch(run_program, 1, "pretrain", f"{PRETRAINING} --num-layers 1 --no-apex", _order_of_work).succeeded().values
    )
    # A backward pass ends with the position embeddings, and an update calls Adam twice.
    assert events == [["build", 0, 0], ["build", 1, 0], ["build", 2, 2]]


TOKENS, WORDS, PADDED_WORDS = 130, 1001, 1024


def _traffic_of_the_loss(dtype):
    counts = counting.start()
    hidden, table = (torch.randn(rows, 8).to(current_device(), dtype).requires_grad_() for rows in (TOKENS, WORDS))
    targets = torch.randint(WORDS, [TOKENS]).to(current_device())
    assert dispatch.triton_row_kernels()
    counts.traffic = []
    dispatch.output_loss(hidden, table, targets, LossOptions(WORDS, 0.1, summed=True)).backward()
    return [each for each in counts.traffic if len(each[1]) == 2 and 8 not in each[1] and max(each[1]) >= WORDS]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_loss_moves_six_bytes_a_logit_and_its_products_six_more(dtype):
    needs("triton")
    (traffic,) = launch(_traffic_of_the_loss, 1, dtype).succeeded().values
    moved = Counter()
    for operator, shape, size in traffic:
        assert sorted(shape) == [TOKENS // 2, PADDED_WORDS], "the logits are aligned, and never whole"
        moved[operator] += size / (TOKENS * PADDED_WORDS)
    in_triton = {} if HAS_REAL_GPU else {"statistics_kernel": 2, "gradient_kernel": 4}  # only its interpreter tells
    assert moved == {"mm": 2, "addmm": 4} | in_triton


def _largest_logits():
    counts = counting.start()
    counts.traffic = []
    return counts.traffic


def test_no_operator_of_a_training_step_sees_the_logits_of_all_tokens():
    flags = f"{PRETRAINING} --num-layers 1 --bf16 --batch-size 3"
    (traffic,) = launch(run_program, 1, "pretrain", flags, _largest_logits).succeeded().values
    by_word = {min(shape) for _, shape, _ in traffic if len(shape) == 2 and 256 < max(shape) <= 320}
    assert by_word == {32, 3 * 48 // 2}  # the table, and half of the tokens


def _decode(flags):
    spans = _between_calls(decoder, "extend")
    generate_samples.main(flags.split())
    return spans


@pytest.mark.parametrize(
    "search",
    [
        "--select-topk",
        "--top-k 40 --top-p 0.9 --temperature 0.8 --deterministic",
        "--select-topk --num-beams 5 --no-repeat-ngram-size 2",
    ],
)
def test_a_token_for_16_prompts_waits_once(search, tmp_path):
    pretrain("--train-iters 0 --eval-iters 0", shape=SHAPE).succeeded()
    (tmp_path / "prompts.txt").write_text("".join(f"{'the river ' * (1 + n % 3)}{n}\n" for n in range(16)))
    flags = "--load-pretrained ck/glm --input-file prompts.txt --batch-size 16 --tgt-seq-length 6 --min-tgt-length 6"
    (tokens,) = launch(partial(_decode, f"{flags} --bf16 {search}"), 1).succeeded().values
    assert [sum(token["waits"].values()) for token in tokens] == [1] * 5
    assert [token["unpinned_copies"] for token in tokens] == [{}] * 5
