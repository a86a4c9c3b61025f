"""Every flag that is implemented. The others are in `arguments.unused`."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from arguments.flag import AT_LEAST_ONE, BELOW_ONE, NOT_NEGATIVE, POSITIVE, SHARE, Flag, Range, flag

PRETRAIN, FINETUNE, GENERATE = "pretrain", "finetune", "generate"
TRAINING = (PRETRAIN, FINETUNE)
_HALF, _FP16, _GLM, _SAVE = ("fp16", "bf16"), ("fp16",), ("block_lm",), ("save",)
_TIMEOUT = Range("from 0.01 to 100000", lambda minutes: 0.01 <= minutes <= 100_000)
_TOKENIZERS = ("BertWordPieceTokenizer", "GPT2BPETokenizer", "ChineseSPTokenizer", "ByteTokenizer")


@dataclass(frozen=True)
class _Group:
    programs: ClassVar[tuple[str, ...]] = (*TRAINING, GENERATE)


@dataclass(frozen=True)
class Model(_Group):
    """model (taken from the checkpoint, where it records them)"""

    block_lm: bool = flag(False, "a GLM (blank infilling) and not a left-to-right GPT-2", common=True)
    num_layers: int = flag(24, "transformer layers", POSITIVE, common=True)
    hidden_size: int = flag(1024, "width", POSITIVE, common=True)
    num_attention_heads: int = flag(16, "attention heads", POSITIVE, common=True)
    max_position_embeddings: int = flag(512, "positions; more than the checkpoint's grows it", POSITIVE, common=True)
    position_init: str = flag("random", "how added positions start", choices=("random", "copy"), only=TRAINING)
    pretrained_bert: bool = flag(False, "finetune the BERT or RoBERTa of --tokenizer-model-type", only=(FINETUNE,))
    tokenizer_type: str = flag(_TOKENIZERS[0], "kind of tokenizer", choices=_TOKENIZERS, common=True)
    tokenizer_model_type: str | None = flag(None, "its vocabulary: a folder or a model's name, such as roberta")
    tokenizer_path: str = flag("tokenizer.model", "the SentencePiece file of ChineseSPTokenizer")
    task_mask: bool = flag(False, "separate [gMASK] and [sMASK] tokens", needs=_GLM)
    fix_command_token: bool = flag(False, "the corrected token ids of later Chinese models", needs=_GLM)
    vocab_size: int = flag(30522, "rows of the word table, for a script with its own tokenizer", POSITIVE, only=("",))
    make_vocab_size_divisible_by: int = flag(128, "round a new model's word table up to a multiple", POSITIVE)
    hidden_dropout: float = flag(0.1, "on embeddings and sublayer outputs", BELOW_ONE, only=TRAINING)
    attention_dropout: float = flag(0.1, "on attention probabilities", BELOW_ONE, only=TRAINING)
    output_dropout: float = flag(0.1, "in the classifier head", BELOW_ONE, only=(FINETUNE,))


@dataclass(frozen=True)
class Precision(_Group):
    """precision"""

    fp16: bool = flag(False, "fp16 weights and arithmetic over fp32 masters, with loss scaling", common=True)
    bf16: bool = flag(False, "the same in bf16, which needs no loss scaling", common=True)
    fp32_modules: tuple[str, ...] = flag((), "patterns of layer names to keep in fp32", needs=_HALF, common=True)
    fp32_layernorm: bool = flag(False, "short for --fp32-modules '*layernorm'", needs=_HALF)
    fp32_embedding: bool = flag(False, "short for --fp32-modules '*_embeddings'", needs=_HALF)
    fp32_allreduce: bool = flag(False, "sum gradients over ranks in fp32", needs=_HALF, only=TRAINING)
    attention_scale: float = flag(1.0, "form attention scores this many times smaller", AT_LEAST_ONE)
    loss_scale: float | None = flag(
        None, "a fixed loss scale; 0 or none is dynamic", NOT_NEGATIVE, only=TRAINING, needs=_FP16
    )
    initial_loss_scale: float = flag(2.0**16, "where the dynamic scale starts", POSITIVE, only=TRAINING, needs=_FP16)
    loss_scale_window: float = flag(1000, "clean steps before it doubles", AT_LEAST_ONE, only=TRAINING, needs=_FP16)
    on_overflow: str = flag(
        "retry",
        "run the batch again at a lower scale, or skip it",
        choices=("retry", "skip"),
        only=TRAINING,
        needs=_FP16,
    )
    hysteresis: int = flag(
        2, "with --on-overflow skip: overflows before it first halves", POSITIVE, only=TRAINING, needs=_FP16
    )
    min_scale: float = flag(1, "its floor", POSITIVE, only=TRAINING, needs=_FP16)


@dataclass(frozen=True)
class Training(_Group):
    """training"""

    programs: ClassVar[tuple[str, ...]] = TRAINING
    train_iters: int = flag(0, "iterations to train", NOT_NEGATIVE, only=(PRETRAIN,), common=True)
    epochs: int | None = flag(None, "epochs to train; 0 only evaluates", NOT_NEGATIVE, only=(FINETUNE,), common=True)
    global_batch_size: int | None = flag(
        None, "samples in an update, on any number of ranks; sets the accumulation", POSITIVE, common=True
    )
    batch_size: int = flag(
        4, "most samples in a pass of one data-parallel rank", POSITIVE, only=_Group.programs, common=True
    )
    gradient_accumulation_steps: int = flag(1, "passes in an update", POSITIVE, common=True)
    lr: float = flag(1e-4, "peak learning rate", NOT_NEGATIVE, common=True)
    warmup: float = flag(0.01, "share of the schedule spent rising to it", SHARE, common=True)
    lr_decay_style: str = flag("linear", "how it falls", choices=("constant", "linear", "cosine", "exponential"))
    lr_decay_ratio: float = flag(0.1, "the final rate, as a share of the peak", SHARE)
    lr_decay_iters: int | None = flag(None, "length of the schedule, if not that of the run", POSITIVE)
    weight_decay: float = flag(0.01, "decoupled, on matrices and embeddings", NOT_NEGATIVE)
    clip_grad: float = flag(1.0, "largest gradient norm; 0 turns clipping off", NOT_NEGATIVE)
    optimizer: str = flag("adam", "the optimizer", choices=("adam",))
    adam_beta1: float = flag(0.9, "Adam's first decay rate", BELOW_ONE)
    adam_beta2: float = flag(0.999, "Adam's second decay rate", BELOW_ONE)
    adam_eps: float = flag(1e-8, "Adam's epsilon", POSITIVE)
    freeze_transformer: bool = flag(False, "train only the head and --tune-prefix-layers")
    tune_prefix_layers: int | None = flag(
        None, "first layers left trainable", NOT_NEGATIVE, needs=("freeze_transformer",)
    )
    checkpoint_activations: bool = flag(False, "recompute activations to save memory")
    checkpoint_num_layers: int = flag(1, "layers recomputed as one", POSITIVE, needs=("checkpoint_activations",))
    compile: bool = flag(False, "fuse each layer's operations with torch.compile")
    log_interval: int = flag(100, "iterations in a line of the log", POSITIVE)
    summary_dir: str = flag("", "logs and results go to <this>/runs/<experiment name>")
    eval_batch_size: int | None = flag(None, "batch size of evaluation, if not --batch-size", POSITIVE)
    valid_data: tuple[str, ...] = flag((), "validation files; for SuperGLUE, the name of a split")
    test_data: tuple[str, ...] = flag((), "test files; for SuperGLUE, the name of a split")


@dataclass(frozen=True)
class Checkpoints(_Group):
    """checkpoints"""

    programs: ClassVar[tuple[str, ...]] = TRAINING
    load_pretrained: str | None = flag(
        None,
        "start from these weights: ours, a 2021 GLM's or a Hugging Face GPT-2's",
        only=_Group.programs,
        common=True,
    )
    save: str | None = flag(None, "checkpoints go to <this>/<experiment name>", common=True)
    experiment_name: str = flag("glm", "name of the run", common=True)
    resume: bool = flag(False, "continue from this run's newest good checkpoint, if it has one", common=True)
    load: str | None = flag(None, "continue this checkpoint exactly", only=_Group.programs, common=True)
    finetune: bool = flag(False, "make --load take only the weights")
    overwrite: bool = flag(False, "start afresh in a used folder, moving its checkpoints aside", common=True)
    save_interval: int = flag(5000, "iterations between saves", POSITIVE, only=(PRETRAIN,), needs=_SAVE, common=True)
    save_epoch: int = flag(1, "epochs between saves", POSITIVE, only=(FINETUNE,), needs=_SAVE)
    exit_interval: int | None = flag(None, "save and exit at each multiple of this many iterations", POSITIVE)
    keep_last: int | None = flag(None, "keep only this many numbered checkpoints", POSITIVE, needs=_SAVE, common=True)
    async_save: bool = flag(False, "write checkpoints in the background", needs=_SAVE)
    no_save_optim: bool = flag(False, "leave the optimizer's state out", needs=_SAVE)
    no_save_rng: bool = flag(False, "leave the random state out", needs=_SAVE)
    no_load_optim: bool = flag(False, "continue with a new optimizer", needs=("load", "resume"))
    no_load_rng: bool = flag(False, "continue with a new random state", needs=("load", "resume"))
    no_load_lr_scheduler: bool = flag(False, "continue with the schedule at its start", needs=("load", "resume"))


@dataclass(frozen=True)
class Layout(_Group):
    """scaling out"""

    model_parallel_size: int = flag(1, "ranks that share one copy of the model", POSITIVE, common=True)
    zero_stage: int | None = flag(None, "use DeepSpeed at this ZeRO stage", choices=(0, 1, 2, 3), common=True)
    deepspeed: bool = flag(False, "use DeepSpeed", names=("--deepspeed", "--deepscale"))
    deepspeed_config: str | None = flag(
        None,
        "its JSON file",
        names=("--deepspeed_config", "--deepspeed-config", "--deepscale_config"),
        needs=("deepspeed",),
    )
    cpu_optimizer: bool = flag(False, "keep masters and moments in host memory (ZeRO stages 1 to 3)", only=TRAINING)
    distributed_backend: str = flag("nccl", "gloo is used where there is no GPU", choices=("nccl", "gloo"))
    local_rank: int | None = flag(None, "set by the launcher", names=("--local_rank", "--local-rank"))
    timeout_minutes: float = flag(30, "how long a rank waits for the others before it fails", _TIMEOUT)
    deterministic: bool = flag(False, "repeat to the last bit on a GPU too, at some cost in speed")
    no_apex: bool = flag(False, "use PyTorch's Adam and LayerNorm even where NVIDIA Apex is installed")
    seed: int = flag(1234, "seed of weights, data order, dropout and sampling", NOT_NEGATIVE, common=True)
    seq_length: int = flag(512, "most tokens in a sample", POSITIVE, only=TRAINING, common=True)


@dataclass(frozen=True)
class Corpus(_Group):
    """corpus"""

    programs: ClassVar[tuple[str, ...]] = (PRETRAIN,)
    train_data: tuple[str, ...] = flag((), "files, folders or patterns: text, JSON, CSV or Parquet", common=True)
    text_key: str | None = flag(None, "the field that holds the text, if not 'text'")
    split: str = flag("1000,1,1", "shares of documents for training, validation and test", common=True)
    shuffle: bool = flag(False, "split the documents at random, not in order")
    cache_dir: str | None = flag(None, "where tokenised corpora are kept, if not ~/.cache/mastercopy")
    sample_one_document: bool = flag(False, "never let a sample span documents")
    eval_interval: int = flag(1000, "iterations between validations; 0 for none", NOT_NEGATIVE, common=True)
    eval_iters: int = flag(100, "batches in a validation", NOT_NEGATIVE)


@dataclass(frozen=True)
class Infilling(_Group):
    """blank infilling"""

    programs: ClassVar[tuple[str, ...]] = (PRETRAIN,)
    bert_prob: float = flag(0.5, "share of steps with short spans", SHARE, needs=_GLM, common=True)
    gap_sentence_prob: float = flag(0.0, "share with whole sentences; the rest hide one long span", SHARE, needs=_GLM)
    gap_sentence_ratio: float = flag(0.15, "share of the text that those sentences cover", SHARE, needs=_GLM)
    gpt_infill_prob: float = flag(0.5, "chance that a long span is the text's suffix", SHARE, needs=_GLM)
    gpt_min_ratio: float = flag(0.5, "its least share of the text", SHARE, needs=_GLM)
    avg_block_length: int = flag(3, "Poisson mean of a short span's length", POSITIVE, needs=_GLM)
    block_mask_prob: float = flag(0.0, "chance that a short span's input token is hidden", SHARE, needs=_GLM)
    short_seq_prob: float = flag(0.0, "share of steps on shorter crops", SHARE, needs=_GLM)
    single_span_prob: float = flag(0.0, "share of steps with one short span a sample", SHARE, needs=_GLM)
    non_sentence_start: float = flag(0.0, "chance that a window starts inside a sentence", SHARE, needs=_GLM)
    no_shuffle_block: bool = flag(False, "generate spans left to right", needs=_GLM)
    no_block_position: bool = flag(False, "give every token of a span block position 1", needs=_GLM)


@dataclass(frozen=True)
class Task(_Group):
    """task"""

    programs: ClassVar[tuple[str, ...]] = (FINETUNE,)
    task: str | None = flag(None, "a task's name, such as CB, or the path of a task file", common=True)
    data_dir: str | None = flag(None, "folder of its training, validation and test files", common=True)
    cloze_eval: bool = flag(False, "score label words in a pattern, with no classifier head", common=True)
    pattern_id: int = flag(0, "which of the task's patterns", NOT_NEGATIVE, needs=("cloze_eval",), common=True)
    multi_token: bool = flag(False, "score label words by likelihood, even single tokens", needs=("cloze_eval",))
    loss_func: str = flag(
        "cross_entropy", "loss on the scores", choices=("cross_entropy", "hinge", "generative", "mix")
    )
    pool_token: str = flag("cls", "where a GLM's classifier head reads", choices=("start", "pad", "cls"), needs=_GLM)
    truncation: str = flag("longest", "shorten the longest piece first, or as in 2021", choices=("longest", "glm"))
    wsc_negative: bool = flag(False, "WSC: rank the referent against each row's `candidates`", needs=("cloze_eval",))
    few_superglue: bool = flag(False, "validate on dev32.jsonl and test on val.jsonl")
    eval_epoch: int = flag(1, "epochs between validations", POSITIVE)
    no_validation: bool = flag(False, "never validate; the last weights are evaluated")
    validation_metric: str | None = flag(None, "the metric that picks the best, if not the task's first")
    eval_valid: bool = flag(False, "end on the validation split, not the test split")
    src_seq_length: int | None = flag(None, "seq2seq: most tokens of the source", POSITIVE)
    label_smoothing: float = flag(0.0, "seq2seq: weight of the uniform target", BELOW_ONE)
    attend_padding: bool = flag(False, "seq2seq: pad the source and attend to it, as in 2021", needs=_GLM)
    blank_maskratio: float = flag(0.1, "--task blank: share of words hidden", SHARE)
    overlapping_eval: int = flag(32, "perplexity: tokens that the window moves by", POSITIVE)
    unidirectional: bool = flag(False, "language-model evaluation: one token in Part A", needs=_GLM)


@dataclass(frozen=True)
class Decoding(_Group):
    """decoding"""

    programs: ClassVar[tuple[str, ...]] = (FINETUNE, GENERATE)
    prompt: str | None = flag(None, "a text to continue, or with masks to fill", only=(GENERATE,), common=True)
    input_file: str | None = flag(
        None, "prompts, one a line or a row; the output is JSONL", only=(GENERATE,), common=True
    )
    tgt_seq_length: int | None = flag(None, "most tokens to write", POSITIVE, common=True)
    num_beams: int = flag(1, "beams of the search", POSITIVE, common=True)
    length_penalty: float = flag(
        0.0, "a score is divided by its length to this power", Range("from -10 to 10", lambda value: abs(value) <= 10)
    )
    min_tgt_length: int = flag(0, "fewest tokens to write", NOT_NEGATIVE)
    no_repeat_ngram_size: int = flag(0, "never repeat a run of this many tokens", NOT_NEGATIVE)
    select_topk: bool = flag(False, "take the likeliest candidates, and do not sample")
    temperature: float = flag(
        1.0,
        "divides the logits before sampling",
        Range("0.001 or more", lambda value: 1e-3 <= value < float("inf")),
        common=True,
    )
    top_k: int = flag(0, "sample among this many tokens", NOT_NEGATIVE, names=("--top-k", "--top_k"), common=True)
    top_p: float = flag(
        0.0, "sample among tokens of this total probability", SHARE, names=("--top-p", "--top_p"), common=True
    )
    out_seq_length: int = flag(256, "most tokens of prompt and output together", POSITIVE, only=(GENERATE,))


GROUPS: tuple[type[_Group], ...] = (Task, Corpus, Model, Infilling, Precision, Training, Checkpoints, Layout, Decoding)
FLAGS: dict[str, Flag] = {each.name: each.metadata["flag"] for group in GROUPS for each in fields(group)}


@dataclass(frozen=True)
class Settings(Task, Corpus, Model, Infilling, Precision, Training, Checkpoints, Layout, Decoding):
    program: str = ""
    explicit: frozenset[str] = frozenset()  # the fields that the user gave
    deepspeed_extra: dict[str, Any] = field(default_factory=dict)  # the part of its JSON that DeepSpeed itself reads

    def flag_values(self) -> dict[str, Any]:
        return {name: list(value) if isinstance(value := getattr(self, name), tuple) else value for name in FLAGS}


def flag_name(name: str) -> str:
    return (FLAGS[name].names or [f"--{name.replace('_', '-')}"])[0]
