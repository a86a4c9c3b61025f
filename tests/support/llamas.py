"""Tiny random models of the Llama family, saved by Transformers, with tokenizers of each real kind."""

import copy
import json
import shlex
from dataclasses import replace
from pathlib import Path

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from arguments import parse
from data_utils.batching import Sample, pack
from model.spec import resolve_model_spec
from tests.conftest import WORDS
from train_utils import build_engine
from training.process import init_distributed
from training.resume import start_from_flags
from utils import RunState

ORIGINAL = {"original_max_position_embeddings": 32}
_LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
_TUNED_YARN = {"rope_type": "yarn", "factor": 3.0, "beta_fast": 4, "beta_slow": 0.5, "truncate": False, **ORIGINAL}
# Each name's model type, tokenizer and settings.
MODELS = {
    "llama2": ("llama", "legacy", {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", "bytes with bos", {"rope_parameters": {**_LLAMA_3, "rope_theta": 500.0}}),
    "smollm2": ("llama", "bytes", {"tie_word_embeddings": True, "rms_norm_eps": 1e-2}),
    "mistral": ("mistral", "metaspace", {"sliding_window": 100, "head_dim": 16}),
    "qwen2": ("qwen2", "bytes", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", "bytes", {"head_dim": 16, "attention_bias": True}),
    "linear": ("llama", "bytes", {"rope_parameters": {"rope_type": "linear", "factor": 2.5}}),
    "yarn": ("qwen2", "bytes", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}}),
    "tuned-yarn": ("llama", "bytes", {"rope_parameters": {**_TUNED_YARN, "mscale": 2.0, "mscale_all_dim": 0.5}}),
}
VOCABULARY = 421  # two ranks do not divide it
TEXTS = [torch.randint(300, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in (97, 2, 30)]


def tokenizer_of(kind):
    """`legacy` and `metaspace` are the two forms in which SentencePiece vocabularies are published."""
    text = [" ".join(WORDS), "so not maybe Yes No Maybe true false neither question: answer:, . ?"] * 5
    special = ["<unk>", "<s>", "</s>", "<|eot|>"]
    if kind.startswith("bytes"):
        tokenizer = tokenizers.Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
        alphabet = ["\n", *map(chr, range(33, 127))]
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(text, trainer)
    if kind == "legacy":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.pre_tokenizer = None
    if kind != "bytes":
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def save(name, folder=None, dtype=torch.float32, **more):
    """Every bias and norm is random too."""
    kind, tokenizer, settings = MODELS[name]
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"num_key_value_heads": 2, "vocab_size": VOCABULARY, "max_position_embeddings": 128, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(shape | settings | more)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for key, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in key), 0.2, generator=generator)
    model.to(dtype).save_pretrained(folder or name)
    tokenizer_of(tokenizer).save_pretrained(folder or name)
    return folder or name


def change_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def theirs(folder):
    """A copy, as mapped weights lie where the file's header puts them, and MKL's last bits depend on that alignment."""
    return copy.deepcopy(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval())


def their_logits(model, texts=TEXTS):
    return torch.cat([model(torch.tensor([text[:-1]])).logits[0] for text in texts])


def ours(flags, distributed=False, trains=False):
    """The model as our programs build and load it, with its spec."""
    args = parse("", shlex.split(flags))
    if distributed:
        init_distributed(args)
    start = start_from_flags(args)
    spec = resolve_model_spec(args, start.sources)
    engine = build_engine(args, spec, trains)
    start.load(RunState(engine.model, engine.optimizer, None, None))
    engine.model.eval()
    return engine.model, spec


def batch_of(texts=TEXTS):
    return pack([Sample.left_to_right(text) for text in texts])


def our_logits(model, texts=TEXTS):
    device = next(model.parameters()).device
    return model(replace(batch_of(texts), targets=None).to(device)).logits.detach().cpu()


def assert_close(found, wanted, tolerance=1e-4):
    assert float((found - wanted.detach()).abs().max() / wanted.detach().abs().max()) < tolerance
