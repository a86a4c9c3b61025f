"""Every supported flag, in the groups that `--help` shows. Unsupported 2021 flags are in `arguments.legacy`."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, dataclass_transform

from arguments.facts import Fact
from data_utils.vocabularies import BERT, BPE, BYTE, CHINESE, HUGGING_FACE
from mastercopy.runtime import ranks
from mastercopy.storage.disk import default_cache


class Range(NamedTuple):
    description: str
    holds: Callable[[float], bool]


POSITIVE = Range("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Range("0 or more", lambda value: 0 <= value < math.inf)
SHARE = Range("from 0 to 1", lambda value: 0 <= value <= 1)
BELOW_ONE = Range("at least 0 and below 1", lambda value: 0 <= value < 1)
AT_LEAST_ONE = Range("1 or more", lambda value: 1 <= value < math.inf)


class Rule(NamedTuple):
    """A condition on a run's settings that must hold for a flag to have an effect."""

    holds: Callable[["Resolved"], object]
    otherwise: str  # completes "... has no effect", and may name a value as {run.lr}


@dataclass(frozen=True)
class Flag:
    help: str
    range: Range | None = None
    choices: Sequence[Any] | None = None
    only: Sequence[str] = ()  # the programs that read this flag; if empty, its group's programs
    when: Sequence[Rule | Fact] = ()  # the flag has an effect only if all of these hold
    names: Sequence[str] = ()  # the flag's spellings; if empty, the field's name with hyphens
    common: bool = False  # shown by --help, and not only by --help-all


def _declare(
    implied: Sequence[Any], default: Any, help: str, range: Range | None = None, when: Sequence[Any] = (), **more: Any
) -> Any:
    """Declare a field of the settings. `more` takes the other fields of `Flag`."""
    return field(default=default, metadata={"flag": Flag(help, range, when=(*implied, *when), **more)})


PRETRAIN, FINETUNE, GENERATE, PREDICT = "pretrain", "finetune", "generate", "predict"
TRAINING = (PRETRAIN, FINETUNE)
RUNS_TASK = (FINETUNE, PREDICT)
_ALL = (*TRAINING, GENERATE, PREDICT)
_LOADING = (*TRAINING, GENERATE)  # `predict` takes its checkpoint as an argument
_READING_DATA = (*TRAINING, PREDICT)
_TIMEOUT = Range("from 0.01 to 100000", lambda minutes: 0.01 <= minutes <= 100_000)
_ABOVE_ONE = Range("above 1", lambda value: 1 < value < math.inf)
_EXPONENT = Range("from -10 to 10", lambda value: abs(value) <= 10)
_TEMPERATURE = Range("0.001 or more", lambda value: 1e-3 <= value < math.inf)
_TOKENIZERS = (BERT, BPE, CHINESE, BYTE, HUGGING_FACE)
_DECAY_STYLES = ("constant", "linear", "cosine", "exponential", "wsd")
_LOSSES = ("cross_entropy", "hinge", "generative", "mix")
CHAT = "chat"  # the task's name
MUON = "muon"
SAMPLING_FLAGS = ("temperature", "top_k", "top_p")
DECODING_FLAGS = (
    "num_beams",
    "length_penalty",
    "min_tgt_length",
    "no_repeat_ngram_size",
    "select_topk",
    *SAMPLING_FLAGS,
)
INTERVAL_FLAGS = ("eval_interval", "save_interval")
DEFAULT_SAVE = "checkpoints"
_CONFIG_NAMES = ("--deepspeed_config", "--deepspeed-config", "--deepscale_config")

_FAMILY = Fact.FAMILY_READS_IT
_EPOCHS = Rule(lambda run: not run.only_scores, "where nothing is trained")
_STEPS = Rule(lambda run: run.epochs or run.train_iters, "where nothing is trained")
_IN_EPOCHS = Rule(lambda run: not run.counts_iterations, "beside --train-iters")
_HAS_RUN = Rule(lambda run: not run.only_scores or run.load or run.resume, "where nothing is trained")
_ONLY_SCORES = Rule(lambda run: run.program != FINETUNE or run.only_scores, "on a run that trains the head")
_BATCH_IS_USED = Rule(
    lambda run: not (run.only_scores and run.eval_batch_size), "beside --eval-batch-size, where nothing is trained"
)
_VALIDATES = Rule(lambda run: not run.no_validation, "with --no-validation")
_TESTS = Rule(lambda run: not run.eval_valid, "with --eval-valid")
_EVAL_ITERS = Rule(lambda run: run.eval_iters, "with --eval-iters 0")
_SPLITS = Rule(lambda run: not (run.valid_data and run.test_data), "beside --valid-data and --test-data")

_GLM = Rule(lambda run: run.block_lm, "without --block-lm")
_LEFT_TO_RIGHT = Rule(lambda run: not run.block_lm, "on a GLM, which always reads the corpus's own documents")
_ONE_DOCUMENT = Rule(lambda run: run.sample_one_document, "without --sample-one-document")
_CLOZE = Rule(lambda run: run.cloze_eval, "without --cloze-eval")
_PROMPT = Rule(lambda run: run.continuous_prompt, "without --continuous-prompt")
_LORA = Rule(lambda run: run.lora_rank, "without --lora-rank")
_NO_LORA = Rule(lambda run: not run.lora_rank, "with LoRA, which freezes the model already")
_FROZEN = Rule(lambda run: run.freeze_transformer, "without --freeze-transformer")
_CHINESE = Rule(lambda run: run.tokenizer_type == CHINESE, "with {run.tokenizer_type}")
_MOVABLE_IDS = Rule(lambda run: _CHINESE.holds(run) or run.task_mask, "with {run.tokenizer_type} and no --task-mask")
_NAMED_VOCABULARY = Rule(
    lambda run: run.pretrained_bert or run.tokenizer_type not in (CHINESE, BYTE),
    "with {run.tokenizer_type}",
)

_MIXED = Rule(lambda run: run.single_span_prob < 1, "with --single-span-prob 1")
_SENTENCES = Rule(lambda run: run.gap_sentence_prob, "without --gap-sentence-prob")
_SHORT_SPANS = Rule(lambda run: run.bert_prob or run.single_span_prob, "where no step masks short spans")
_SEVERAL_SPANS = Rule(lambda run: run.bert_prob or run.gap_sentence_prob, "where no step masks several spans")
_LONG_SPANS = Rule(
    lambda run: run.bert_prob + run.gap_sentence_prob < 1,
    "where --bert-prob and --gap-sentence-prob leave no step to a long span",
)

_WSD = Rule(lambda run: run.lr_decay_style == "wsd", "without --lr-decay-style wsd")
_DECAYS = Rule(lambda run: run.lr_decay_style != "constant", "with --lr-decay-style constant")
_RATE_VARIES = Rule(lambda run: _DECAYS.holds(run) or run.warmup, "with --lr-decay-style constant and --warmup 0")
_OWN_SCHEDULE = Rule(lambda run: run.lr_decay_iters, "without --lr-decay-iters")

_SAVE = Rule(lambda run: not run.no_save, "with --no-save")
_LOAD = Rule(lambda run: run.load, "without --load")
_NEW_RUN = Rule(lambda run: not (run.resume or run.load), "with --resume or --load")
_CONTINUING = Rule(lambda run: run.load or run.resume or run.resume_if_same, "without --load or --resume")
_WHOLE_STATE = Rule(lambda run: run.resume or not run.finetune, "with --finetune, which takes only the weights")

_HALF = Rule(lambda run: run.fp16 or run.bf16, "without --fp16 or --bf16")
_FP16 = Rule(lambda run: run.fp16, "without --fp16")
_DYNAMIC = Rule(lambda run: not run.loss_scale, "at a fixed --loss-scale")
_MAY_RETRY = Rule(_DYNAMIC.holds, "at a fixed --loss-scale, where a step that overflows is skipped")
_SKIPS = Rule(lambda run: run.on_overflow == "skip", "without --on-overflow skip")
_RECOMPUTE = Rule(lambda run: run.checkpoint_activations, "without --checkpoint-activations")
_DEEPSPEED = Rule(lambda run: run.deepspeed, "without --deepspeed")
_FSDP = Rule(lambda run: run.fsdp, "without --fsdp")
_NO_FSDP = Rule(lambda run: not run.fsdp, "with --fsdp, which always sums gradients in fp32")
_REDUCES = Rule(
    lambda run: run.deepspeed or ranks.launched_size() > run.model_parallel_size, "with one data-parallel rank"
)

_FLOAT_SUMS = Rule(lambda run: not run.is_rank_invariant, "with --deterministic, which sums gradients as integers")
_RANDOM_STATE = Rule(lambda run: not run.is_rank_invariant, "with --deterministic, where each step seeds its dropout")
_SETS_MICROBATCHES = Rule(
    lambda run: not (run.is_rank_invariant and run.global_batch_size),
    "with --deterministic, where the global batch and --batch-size set the microbatches",
)

_CHAT = Rule(lambda run: run.chat, "without --chat")
_NO_CHAT = Rule(lambda run: not run.chat, "on a chat. --tgt-seq-length limits a reply")
_MAY_SAMPLE = Rule(lambda run: not run.select_topk, "with --select-topk")
_MANY_PROMPTS = Rule(lambda run: run.program != GENERATE or run.input_file, "without --input-file")
# A multiple-choice task has no beams, but still applies --length-penalty to its label words.
_BEAMS = Rule(lambda run: run.num_beams > 1 or "num_beams" not in run.task_flags, "without --num-beams")

# Shorthands for declaring flags. Each presets conditions or options that many flags share.
flag = partial(_declare, ())
common = partial(flag, common=True)  # shown by --help
per_task = partial(_declare, [Fact.TASK_READS_IT])  # read only by tasks that list the flag in `own_flags`
per_finetuning = partial(per_task, only=(FINETUNE,))
for_training = partial(flag, only=TRAINING)
for_pretraining = partial(flag, only=(PRETRAIN,))
for_llama = partial(_declare, [_FAMILY])
for_glm = partial(_declare, [_GLM])
for_masking = partial(_declare, [_GLM, _MIXED])
for_steps = partial(_declare, [_STEPS])
for_prompt = partial(_declare, [Fact.TASK_READS_IT, _PROMPT])
for_saving = partial(_declare, [_SAVE, _EPOCHS])
for_continuing = partial(_declare, [_CONTINUING, _EPOCHS, _WHOLE_STATE])
for_fp16 = partial(_declare, [_FP16], only=TRAINING)
for_dynamic_scale = partial(_declare, [_FP16, _STEPS, _DYNAMIC], only=TRAINING)
for_sampling = partial(per_task, common=True, when=[_MAY_SAMPLE])


@dataclass_transform(frozen_default=True)
class _Group:
    """A group of flags. Each subclass becomes a frozen dataclass, titled by its docstring."""

    programs: ClassVar[tuple[str, ...]]  # the programs that read the group's flags

    def __init_subclass__(cls, programs: tuple[str, ...] = _ALL) -> None:
        cls.programs = programs
        dataclass(frozen=True)(cls)


class Task(_Group, programs=RUNS_TASK):
    """task"""

    task: str | None = common(None, "classify, regress, multilabel, chat, a benchmark such as CB, or a task file")
    label_key: tuple[str, ...] = per_task((), "the column to predict, or several of 0 and 1", common=True)
    columns: tuple[str, ...] = per_task((), "the columns' names, for a table without a header", when=[Fact.HEADERS])
    class_weights: str = per_finetuning(
        "none", "balanced: weight the loss so that rare labels count", choices=("none", "balanced"), when=[_EPOCHS]
    )
    data_dir: str | None = per_finetuning(None, "folder of the training, validation and test files", common=True)
    chat_template: str | None = per_finetuning(None, "chat: chatml, a Jinja file, or a chat model's template")
    chat_date: str | None = per_finetuning(None, "chat: the day that a template shows, if not the run's first")
    cloze_eval: bool = per_task(False, "score label words in a pattern, with no head", common=True)
    pattern_id: int = per_task(0, "which of the task's patterns to use", NOT_NEGATIVE, common=True, when=[_CLOZE])
    multi_token: bool = per_task(False, "score label words by likelihood, even single tokens", when=[_CLOZE, _GLM])
    loss_func: str = per_finetuning(
        "cross_entropy",
        "loss on the choices' scores; mix is cross_entropy plus generative",
        choices=_LOSSES,
        when=[_EPOCHS],
    )
    pool_token: str = per_task("cls", "token that a GLM's head reads", choices=("start", "pad", "cls"), when=[_GLM])
    trust_head: bool = per_task(
        False, "score with a classifier head that is not known to be this task's", when=[_ONLY_SCORES]
    )
    truncation: str = per_task("longest", "shorten the longest text first, or as in 2021", choices=("longest", "glm"))
    wsc_negative: bool = per_task(False, "WSC: rank the referent against each row's `candidates`", when=[_CLOZE])
    few_superglue: bool = per_finetuning(False, "validate on dev32.jsonl and test on val.jsonl")
    src_seq_length: int | None = per_task(None, "seq2seq: cut a source to this many tokens", POSITIVE)
    label_smoothing: float = per_finetuning(0.0, "seq2seq: weight of the uniform target", BELOW_ONE, when=[_EPOCHS])
    attend_padding: bool = per_task(False, "seq2seq: pad the source and attend to the padding, as in 2021", when=[_GLM])
    blank_maskratio: float = per_finetuning(0.1, "--task blank: fraction of words to mask", SHARE)
    overlapping_eval: int = per_finetuning(32, "perplexity: the window's stride; 1/16 of a long window", POSITIVE)
    unidirectional: bool = per_finetuning(False, "perplexity and LAMBADA: have a GLM read left to right", when=[_GLM])


class Corpus(_Group, programs=(PRETRAIN,)):
    """data"""

    train_data: tuple[str, ...] = per_task(
        (),
        "a table, conversations, or a corpus of text, rows or Megatron's prefixes; 0.7 A 0.3 B blends corpora",
        only=TRAINING,
        common=True,
    )
    data_path: tuple[str, ...] = flag((), "Megatron's name for --train-data; without weights it blends by size")
    ignore_vocabulary: bool = flag(
        False, "take a Megatron corpus whose ids seem to be of another tokenizer", when=[Fact.INDEXED_CORPUS]
    )
    text_key: tuple[str, ...] = per_task(
        (),
        "the text's column; a table may have two",
        only=_READING_DATA,
        common=True,
        when=[Fact.TEXT, Fact.ROWS],
    )
    data_encoding: str = flag(
        "utf-8",
        "encoding of data files without a byte-order mark, such as cp1252",
        only=_ALL,
        when=[_MANY_PROMPTS, Fact.TEXT],
    )
    fold_quotes: bool = per_task(
        False, "make curly quotes and en dashes plain; on for the 2021 models", only=_READING_DATA, when=[Fact.TEXT]
    )
    split: str = common("1000,1,1", "proportions for training, validation and test", when=[_SPLITS])
    split_by: str = flag(
        "tokens", "what --split counts", choices=("tokens", "documents"), when=[_SPLITS, Fact.HELD_OUT_TEXT]
    )
    shuffle: bool = flag(False, "split the documents at random, not in order")
    cache_dir: str | None = per_task(
        None, "where tokenised data is kept, if not ~/.cache/mastercopy", only=TRAINING, when=[Fact.TEXT]
    )
    sample_one_document: bool = flag(False, "never let a sample span documents")
    document_end: str = flag(
        "corpus",
        "a document ends where the corpus says, or at every end token in its text too",
        choices=("corpus", "token"),
        when=[_ONE_DOCUMENT, _LEFT_TO_RIGHT],
    )


class Model(_Group):
    """model and tokenizer (taken from the checkpoint, where it records them)"""

    model_family: str = common("gpt2", "architecture of a new model", choices=("gpt2", "llama"))
    block_lm: bool = common(False, "a GLM (blank infilling) and not a left-to-right GPT-2")
    num_layers: int = common(24, "number of transformer layers", POSITIVE)
    hidden_size: int = common(1024, "size of the hidden states", POSITIVE)
    num_attention_heads: int = common(16, "number of attention heads", POSITIVE)
    max_position_embeddings: int = common(
        512, "number of positions; may exceed a checkpoint's", POSITIVE, when=[Fact.ENOUGH_POSITIONS]
    )
    position_init: str = for_training(
        "random", "how to initialise added positions", choices=("random", "copy"), when=[_FAMILY, Fact.ADDED_POSITIONS]
    )
    rope_scaling: str | None = for_llama(None, "Llama: how to reach the added positions", choices=("linear", "yarn"))
    num_key_value_heads: int | None = for_llama(
        None, "Llama: key and value heads, if fewer than the queries'", POSITIVE
    )
    intermediate_size: int | None = for_llama(None, "Llama: size of the MLP, if not about 8/3 of the hidden size")
    layernorm_epsilon: float = for_llama(1e-5, "Llama: epsilon of RMSNorm")
    rope_theta: float = for_llama(10000.0, "Llama: base of the rotary frequencies", _ABOVE_ONE)
    no_tie_embeddings: bool = for_llama(False, "Llama: give the output layer a weight of its own")
    attention_bias: bool = for_llama(False, "Llama: add biases to attention's projections")
    mlp_bias: bool = for_llama(False, "Llama: add biases to the MLP's projections")
    pretrained_bert: bool = flag(False, "finetune the encoder of --tokenizer-model-type", only=(FINETUNE,))
    tokenizer_type: str = common(BERT, "GPT-2's for a new left-to-right model", choices=_TOKENIZERS)
    tokenizer_model_type: str | None = flag(
        None, "the vocabulary: a folder, or a model's name such as roberta", when=[_NAMED_VOCABULARY]
    )
    tokenizer_path: str = flag("tokenizer.model", "the SentencePiece file of ChineseSPTokenizer", when=[_CHINESE])
    add_tokens: tuple[str, ...] = for_training((), "texts that each become one token, whose rows LoRA trains too")
    task_mask: bool = for_glm(False, "add separate [gMASK] and [sMASK] tokens")
    fix_command_token: bool = for_glm(
        False, "use the later Chinese models' token ids, as a new one does", when=[_MOVABLE_IDS]
    )
    vocab_size: int = flag(30522, "rows of the word table, for a script with its own tokenizer", POSITIVE, only=("",))
    make_vocab_size_divisible_by: int = flag(
        128, "round a new model's word table up to a multiple of this", POSITIVE, when=[Fact.NEW_WORD_TABLE]
    )


class Infilling(_Group, programs=(PRETRAIN,)):
    """blank infilling"""

    bert_prob: float = for_masking(0.5, "fraction of steps that mask short spans", SHARE, common=True)
    gap_sentence_prob: float = for_masking(0.0, "fraction of steps that mask whole sentences", SHARE)
    gap_sentence_ratio: float = for_masking(
        0.15, "fraction of the text that masked sentences cover", SHARE, when=[_SENTENCES]
    )
    gpt_infill_prob: float = for_masking(
        0.5, "the other steps mask one long span: probability that it ends the text", SHARE, when=[_LONG_SPANS]
    )
    gpt_min_ratio: float = for_masking(
        0.5, "smallest fraction of the text that a long span covers", SHARE, when=[_LONG_SPANS]
    )
    avg_block_length: int = for_glm(3, "Poisson mean of a short span's length", POSITIVE, when=[_SHORT_SPANS])
    block_mask_prob: float = for_glm(0.0, "probability that an input token of a short span is masked too", SHARE)
    short_seq_prob: float = for_masking(0.0, "fraction of steps on shorter sequences", SHARE)
    single_span_prob: float = for_glm(0.0, "fraction of steps that mask one short span in each sample", SHARE)
    non_sentence_start: float = for_glm(0.0, "probability that a sample starts inside a sentence", SHARE)
    no_shuffle_block: bool = for_masking(
        False, "generate spans left to right, not in random order", when=[_SEVERAL_SPANS]
    )
    no_block_position: bool = for_glm(False, "give every token of a span block position 1")


class Training(_Group, programs=TRAINING):
    """training"""

    train_iters: int = common(0, "number of iterations to train; it replaces --epochs", NOT_NEGATIVE)
    epochs: int | None = common(None, "number of epochs to train; 0 only evaluates", NOT_NEGATIVE, only=(FINETUNE,))
    seq_length: int = common(
        512,
        "maximum tokens in a sample; a task takes all the model's positions",
        POSITIVE,
        only=_READING_DATA,
        when=[Fact.OPEN_LENGTHS],
    )
    global_batch_size: int | None = common(
        None, "samples in a step, over all ranks; sets the accumulation", POSITIVE, when=[_EPOCHS]
    )
    batch_size: int = common(
        4, "most samples in a rank's microbatch", POSITIVE, only=_ALL, when=[_BATCH_IS_USED, _MANY_PROMPTS]
    )
    gradient_accumulation_steps: int = flag(1, "microbatches in a step", POSITIVE, when=[_EPOCHS, _SETS_MICROBATCHES])
    lr: float = common(1e-4, "peak learning rate; some tasks and Muon have their own", NOT_NEGATIVE, when=[_STEPS])
    head_lr_scale: float = per_finetuning(1.0, "multiply a classifier head's rate by this", POSITIVE, when=[_STEPS])
    warmup: float = common(0.01, "fraction of the schedule over which the learning rate rises", SHARE, when=[_STEPS])
    lr_decay_style: str = for_steps("linear", "how the learning rate falls", choices=_DECAY_STYLES)
    lr_decay_ratio: float = for_steps(0.1, "the final learning rate, as a fraction of the peak", SHARE, when=[_DECAYS])
    lr_decay_fraction: float = for_steps(
        0.1, "wsd: fraction of the schedule, at its end, over which the rate falls", SHARE, when=[_WSD]
    )
    lr_decay_iters: int | None = for_steps(
        None, "length of the schedule, if not that of the run", POSITIVE, when=[_RATE_VARIES]
    )
    planned_iters: int | None = for_pretraining(
        None,
        "the run length that --lr-decay-iters was chosen for; it shrinks with a shorter one",
        POSITIVE,
        when=[_OWN_SCHEDULE],
    )
    weight_decay: float = for_steps(0.01, "decoupled weight decay, on matrices and embeddings", NOT_NEGATIVE)
    clip_grad: float = for_steps(1.0, "maximum gradient norm; 0 turns clipping off", NOT_NEGATIVE)
    optimizer: str = for_steps(
        "adam", "AdamW, or Muon for the layers' matrices and AdamW for the rest", choices=("adam", MUON)
    )
    adam_beta1: float = for_steps(0.9, "decay rate of Adam's first moment", BELOW_ONE)
    adam_beta2: float = for_steps(0.999, "decay rate of Adam's second moment", BELOW_ONE)
    adam_eps: float = for_steps(1e-8, "Adam's epsilon", POSITIVE)
    hidden_dropout: float = for_steps(0.1, "dropout on embeddings and sublayer outputs", BELOW_ONE, when=[_FAMILY])
    attention_dropout: float = for_steps(0.1, "dropout on attention probabilities", BELOW_ONE, when=[_FAMILY])
    output_dropout: float = per_task(0.1, "dropout in the classifier head", BELOW_ONE, only=(FINETUNE,), when=[_EPOCHS])
    freeze_transformer: bool = flag(
        False, "train only --tune-prefix-layers, a classifier head and a prompt", when=[_EPOCHS, _NO_LORA]
    )
    tune_prefix_layers: int | None = flag(None, "train the first N layers", NOT_NEGATIVE, when=[_FROZEN, _EPOCHS])


class Lora(_Group, programs=TRAINING):
    """LoRA (taken from the checkpoint, where it records it)"""

    lora_rank: int = common(0, "freeze the model and train adapters of this rank; 0 trains it in full", NOT_NEGATIVE)
    lora_alpha: float | None = flag(None, "scale by alpha / rank; twice the rank if not given", POSITIVE, when=[_LORA])
    lora_dropout: float = flag(0.0, "dropout on the adapters' inputs", BELOW_ONE, when=[_LORA, _STEPS])
    lora_modules: tuple[str, ...] = flag((), "layers to adapt, such as q_proj v_proj; by default all", when=[_LORA])


class PTuning(_Group, programs=RUNS_TASK):
    """P-tuning (taken from the checkpoint, where it records it)"""

    continuous_prompt: bool = per_task(False, "add trained vectors to the cloze pattern")
    num_prompt_tokens: int = for_prompt(0, "vectors in the pattern's three slots", NOT_NEGATIVE, when=[Fact.SLOTS])
    prefix_prompt: int = for_prompt(0, "further vectors, at the start", NOT_NEGATIVE)
    prompt_func: str = for_prompt("lstm", "the vectors' encoder", choices=("lstm", "mlp", "none"))
    prompt_init: bool = per_finetuning(
        False, "start a new prompt from word embeddings", when=[_PROMPT, Fact.NEW_PROMPT]
    )


class Evaluation(_Group, programs=(FINETUNE,)):
    """evaluation"""

    valid_data: tuple[str, ...] = per_task(
        (), "validation files, or the name of a task's split", only=TRAINING, when=[Fact.VALIDATION_SPLIT]
    )
    test_data: tuple[str, ...] = per_task((), "test files, or the name of a task's split", only=TRAINING, when=[_TESTS])
    eval_batch_size: int | None = for_training(
        None, "batch size of evaluation, if not --batch-size", POSITIVE, when=[_EVAL_ITERS, Fact.EVALUATION]
    )
    eval_interval: int = for_training(
        1000,
        "iterations between validations; 0 for none on the way. Beside --epochs, only if given",
        NOT_NEGATIVE,
        common=True,
        when=[_STEPS, Fact.VALIDATION],
    )
    eval_iters: int = for_pretraining(100, "batches in a validation", NOT_NEGATIVE, when=[Fact.EVALUATION])
    eval_epoch: int = flag(
        1, "epochs between validations", POSITIVE, when=[_EPOCHS, _IN_EPOCHS, _VALIDATES, Fact.METRIC]
    )
    no_validation: bool = flag(False, "never validate, and evaluate the last weights", when=[_EPOCHS])
    validation_metric: str | None = flag(
        None, "the metric that picks the best weights, if not the task's first; or loss", when=[Fact.VALIDATION]
    )
    early_stopping: int | None = common(
        None, "stop after this many validations with no new best", POSITIVE, when=[Fact.VALIDATION]
    )
    eval_valid: bool = flag(False, "run the final evaluation on the validation split, not the test split")


class Run(_Group, programs=TRAINING):
    """name, logs, reproducibility and debugging"""

    seed: int = common(1234, "seed of weights, data order, dropout and sampling", NOT_NEGATIVE, only=_ALL)
    deterministic: bool = flag(
        False, "give the same bits in every run, on any number of GPUs; a little slower", only=_ALL
    )
    reference_kernels: bool = flag(False, "run the slow, plain version of every kernel, to rule out a bug", only=_ALL)
    experiment_name: str = common("glm", "name of the run, and of its folders")
    summary_dir: str = flag("", "logs and results go to <this>/runs/<experiment name>")
    log_interval: int = for_steps(100, "iterations between lines of the log", POSITIVE)
    report_to: str | None = flag(None, "also send the metrics to Weights & Biases", choices=("wandb",))


class Checkpoints(_Group, programs=TRAINING):
    """checkpoints"""

    load_pretrained: str | None = common(
        None, "start from a checkpoint's or Hugging Face model's weights", only=_LOADING
    )
    save: str | None = common(
        None, f"a folder or URL, if not ./{DEFAULT_SAVE}, for <experiment name>/<tag>", when=[_SAVE, _HAS_RUN]
    )
    no_save: bool = common(False, "keep no weights", when=[_HAS_RUN])
    resume: bool = common(False, "continue from this run's newest good checkpoint, if any, with its settings")
    resume_if_same: bool = flag(False, "--resume if the run has these settings, and otherwise --overwrite")
    load: str | None = common(
        None, "continue from this checkpoint, with its optimizer and data position", only=_LOADING
    )
    finetune: bool = flag(False, "make --load take only the weights", when=[_LOAD, _EPOCHS])
    overwrite: bool = common(False, "start afresh in a used folder, moving its checkpoints aside", when=[_NEW_RUN])
    save_interval: int = common(
        5000, "iterations between saves. Beside --epochs, only if given", POSITIVE, when=[_SAVE, _STEPS]
    )
    save_epoch: int = for_saving(1, "epochs between saves", POSITIVE, only=(FINETUNE,), when=[_IN_EPOCHS])
    save_minutes: float = flag(
        30.0, "minutes between rolling checkpoints; 0 for none", NOT_NEGATIVE, when=[_SAVE, _STEPS]
    )
    exit_interval: int | None = for_steps(None, "save and exit at each multiple of this many iterations", POSITIVE)
    keep_last: int | None = for_saving(
        None, "keep only this many numbered checkpoints; 0 keeps all", NOT_NEGATIVE, common=True
    )
    async_save: bool = for_saving(False, "write checkpoints in the background")
    no_save_optim: bool = for_saving(False, "do not save the optimizer's state")
    no_save_rng: bool = for_saving(False, "do not save the random state", when=[_RANDOM_STATE])
    no_load_optim: bool = for_continuing(False, "continue with a new optimizer")
    no_load_rng: bool = for_continuing(False, "continue with a new random state", when=[_RANDOM_STATE])
    no_load_lr_scheduler: bool = for_continuing(False, "continue with the schedule at its start")


class Precision(_Group):
    """precision"""

    fp16: bool = common(False, "fp16 weights and arithmetic over fp32 masters, with loss scaling")
    bf16: bool = common(False, "bf16 weights and arithmetic over fp32 masters")
    fp32_modules: tuple[str, ...] = flag((), "patterns of layer names to keep in fp32", when=[_HALF])
    fp32_layernorm: bool = flag(False, "keep the norms in fp32", when=[_HALF])
    fp32_embedding: bool = flag(False, "keep the embeddings in fp32", when=[_HALF])
    fp32_allreduce: bool = for_training(
        False, "sum gradients over ranks in fp32", when=[_HALF, _STEPS, _NO_FSDP, _FLOAT_SUMS, _REDUCES]
    )
    tf32: bool = flag(
        False, "on an Ampere GPU or a later one, round the operands of fp32 products to TF32", when=[Fact.AMPERE]
    )
    attention_scale: float = flag(
        1.0, "shrink attention scores by this factor, against fp16 overflow", AT_LEAST_ONE, when=[_FAMILY]
    )
    loss_scale: float | None = for_fp16(
        None, "a fixed loss scale; without it, or at 0, it is dynamic", NOT_NEGATIVE, when=[_EPOCHS]
    )
    initial_loss_scale: float = for_dynamic_scale(2.0**16, "first value of the dynamic loss scale", POSITIVE)
    loss_scale_window: float = for_dynamic_scale(
        1000, "steps without overflow before the loss scale doubles", AT_LEAST_ONE
    )
    min_scale: float = for_dynamic_scale(1, "lowest value of the dynamic loss scale", POSITIVE)
    on_overflow: str = for_fp16(
        "retry",
        "retry the batch at a lower loss scale, or skip it",
        choices=("retry", "skip"),
        when=[_STEPS, _MAY_RETRY],
    )
    hysteresis: int = for_dynamic_scale(
        2, "with --on-overflow skip: overflows before the loss scale first halves", POSITIVE, when=[_SKIPS]
    )


class Speed(_Group, programs=TRAINING):
    """speed and memory"""

    checkpoint_activations: bool = for_steps(False, "recompute activations to save memory", when=[_FAMILY])
    checkpoint_num_layers: int = flag(1, "layers in each recomputed segment", POSITIVE, when=[_RECOMPUTE, _STEPS])
    compile: bool = flag(False, "fuse the operations of each layer and of the loss with torch.compile", when=[_FAMILY])
    no_apex: bool = flag(
        False, "use PyTorch's Adam and LayerNorm even where NVIDIA Apex is installed", only=_ALL, when=[Fact.GPU]
    )


class Parallelism(_Group):
    """parallelism"""

    model_parallel_size: int = common(1, "tensor parallelism over this many ranks", POSITIVE)
    fsdp: bool = common(False, "shard the model and optimizer with PyTorch's FSDP")
    fsdp_shard_size: int | None = flag(
        None, "ranks that share one copy of the model, such as a node's; by default all", POSITIVE, when=[_FSDP]
    )
    zero_stage: int | None = common(
        None, "use DeepSpeed at this ZeRO stage", choices=(0, 1, 2, 3), when=[Fact.TRAINING_ENGINE]
    )
    deepspeed: bool = flag(False, "use DeepSpeed", names=("--deepspeed", "--deepscale"))
    deepspeed_config: str | None = flag(None, "DeepSpeed's JSON file", names=_CONFIG_NAMES, when=[_DEEPSPEED])
    cpu_optimizer: bool = for_training(False, "keep masters and moments in host memory (ZeRO stages 1 to 3)")
    distributed_backend: str = flag("nccl", "backend on GPUs; CPUs always use gloo", choices=("nccl", "gloo"))
    local_rank: int | None = flag(None, "set by the launcher", names=("--local_rank", "--local-rank"))
    timeout_minutes: float = flag(30, "how long a rank waits for the others before it fails", _TIMEOUT)


class Decoding(_Group, programs=(*RUNS_TASK, GENERATE)):
    """decoding"""

    prompt: str | None = common(None, "a text to continue, or with masks to fill", only=(GENERATE,))
    chat: bool = common(False, "hold a conversation; on for a model that was finetuned on chats", only=(GENERATE,))
    system_prompt: str | None = flag(None, "the conversation's system message", only=(GENERATE,), when=[_CHAT])
    input_file: str | None = common(None, "prompts, one on each line or row; the output is JSONL", only=(GENERATE,))
    tgt_seq_length: int | None = per_task(None, "maximum tokens to generate", POSITIVE, common=True)
    out_seq_length: int = flag(
        256, "if given, the most tokens of prompt and output", POSITIVE, only=(GENERATE,), when=[_NO_CHAT]
    )
    min_tgt_length: int = per_task(0, "minimum tokens to generate", NOT_NEGATIVE)
    num_beams: int = per_task(1, "number of beams in beam search", POSITIVE, common=True)
    length_penalty: float = per_task(0.0, "divide a score by its length to this power", _EXPONENT, when=[_BEAMS])
    no_repeat_ngram_size: int = per_task(0, "never repeat an n-gram of this size", NOT_NEGATIVE)
    select_topk: bool = per_task(False, "never sample, whatever --temperature, --top-k and --top-p say")
    temperature: float = for_sampling(1.0, "sample, from the logits divided by this", _TEMPERATURE)
    top_k: int = for_sampling(0, "sample among the N likeliest", NOT_NEGATIVE, names=("--top-k", "--top_k"))
    top_p: float = for_sampling(0.0, "nucleus sampling: mass to keep", SHARE, names=("--top-p", "--top_p"))


class Settings(
    Task,
    Corpus,
    Model,
    Infilling,
    Training,
    Lora,
    PTuning,
    Evaluation,
    Run,
    Checkpoints,
    Precision,
    Speed,
    Parallelism,
    Decoding,
):
    """Every flag's value, as given or inherited from a checkpoint. Values that the model decides are in `ModelSpec`."""

    program: str = ""
    explicit: frozenset[str] = frozenset()  # the fields that the user gave
    decided: frozenset[str] = frozenset()  # `explicit`, plus switches turned off and DeepSpeed's JSON values
    inherited: frozenset[str] = frozenset()  # the fields whose values came from a checkpoint
    deepspeed_extra: dict[str, Any] = field(default_factory=dict)  # JSON passed on to DeepSpeed

    def is_set(self, name: str) -> bool:
        """Return whether the command or a checkpoint set this field. An unset field may get a derived default."""
        return name in self.explicit or name in self.decided or name in self.inherited

    @property
    def samples(self) -> bool:
        """Whether decoding uses sampling, which a sampling flag or `--select-topk=false` turns on."""
        is_asked = self.top_k or self.top_p or "temperature" in self.explicit or self.is_set("select_topk")
        return bool(is_asked) and not self.select_topk

    @property
    def counts_iterations(self) -> bool:
        """Whether `--train-iters` gives the run's length. A run in epochs records how many iterations those took."""
        return self.epochs is None and self.train_iters > 0

    @property
    def only_scores(self) -> bool:
        """Whether this is a finetuning command that trains nothing."""
        return self.program == FINETUNE and not (self.epochs or self.counts_iterations)

    @property
    def is_rank_invariant(self) -> bool:
        """Whether the run's bits are the same on any number of data-parallel ranks."""
        return self.deterministic and self.program in TRAINING and not self.deepspeed

    @property
    def keeps_layers_in_fp32(self) -> bool:
        return (self.fp16 or self.bf16) and bool(self.fp32_modules or self.fp32_layernorm or self.fp32_embedding)

    @property
    def cache_folder(self) -> Path:
        return Path(self.cache_dir) if self.cache_dir else default_cache()

    @property
    def is_chat(self) -> bool:
        return self.chat or (self.program in RUNS_TASK and str(self.task).lower() == CHAT)

    @property
    def starting_model(self) -> str | None:
        """The checkpoint or model that a new run takes its weights from."""
        return self.load_pretrained or (self.load if self.finetune else None)

    @property
    def may_continue(self) -> bool:
        """Whether this is a training command with `--resume` or `--load`, and so may inherit a checkpoint's flags."""
        return self.program in TRAINING and bool(self.resume or self.load)

    def flag_values(self) -> dict[str, Any]:
        """Return every flag's value, in JSON-compatible types."""
        values = {name: getattr(self, name) for name in FLAGS}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


class Resolved(Settings):
    """The settings after the model and the task have filled in their values. `Rule` conditions read this class."""

    task_flags: Container[str] = ()


GROUPS: tuple[Any, ...] = Settings.__bases__
FLAGS: dict[str, Flag] = {each.name: each.metadata["flag"] for group in GROUPS for each in fields(group)}
SWITCHES = frozenset(each.name for each in fields(Settings) if each.type is bool)


def flag_name(name: str) -> str:
    """Return the flag that sets a field, such as `--num-layers` for `num_layers`."""
    return (FLAGS[name].names or [f"--{name.replace('_', '-')}"])[0]


def as_text_keys(value: str | Sequence[str] | None) -> list[str]:
    """Convert `text_key` from its form in a 2021 script or a record of release 0.1.0, which is one name or None."""
    return [value] if isinstance(value, str) else list(value or ())


def is_read_by(program: str, name: str) -> bool:
    """Return whether a program reads a field. A user's script, whose `program` is "", may read any."""
    group = next(group for group in GROUPS if name in group.__dataclass_fields__)
    return not program or program in (FLAGS[name].only or group.programs)
