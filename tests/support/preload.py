"""Imported once by the fork server, so that each launch costs a fork and not seconds of imports."""

import gc
import importlib
from importlib.util import find_spec

import torch._dynamo  # noqa: F401

import finetune_gpt2  # noqa: F401
import generate_samples  # noqa: F401
import pretrain_gpt2  # noqa: F401
from mastercopy.device import gpu_count
from mastercopy.live.zero import import_deepspeed
from tests import standin

if standin.is_installed() or not gpu_count():  # CUDA does not survive a fork
    if find_spec("deepspeed"):
        import_deepspeed()
        import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401  # every engine would import it
    if find_spec("peft"):
        import peft  # noqa: F401
        from transformers import BertForSequenceClassification, LlamaForCausalLM, T5EncoderModel  # noqa: F401

        import mastercopy.hf  # noqa: F401
if find_spec("tensorboardX"):
    importlib.import_module("tensorboardX")
gc.freeze()
