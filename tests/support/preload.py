"""Imported once by the fork server, so that each launch costs a fork and not seconds of imports."""

import gc
import importlib
from contextlib import suppress
from importlib.util import find_spec

import pytest  # noqa: F401
import torch._dynamo  # noqa: F401

import commands  # noqa: F401
import finetune_gpt2  # noqa: F401
import generate_samples  # noqa: F401
import pretrain_gpt2  # noqa: F401
from mastercopy.live.zero import import_deepspeed
from mastercopy.runtime.device import gpu_count
from tests import standin

_IMPORTED_BY_EVERY_ENGINE = (
    "module_inject.auto_ep_config",
    "module_inject.auto_ep_layer",
    "runtime.quantization.config",
    "runtime.superoffload.superoffload_stage3",
    "runtime.zero.muon.muon_optimizer",
)

if standin.is_installed() or not gpu_count():  # CUDA does not survive a fork
    if find_spec("deepspeed"):
        import_deepspeed()
        for module in _IMPORTED_BY_EVERY_ENGINE:
            with suppress(ImportError):  # another version of DeepSpeed
                importlib.import_module(f"deepspeed.{module}")
    if find_spec("peft"):
        import peft  # noqa: F401
        from transformers import BertForSequenceClassification, LlamaForCausalLM, T5EncoderModel  # noqa: F401
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        import mastercopy.hf  # noqa: F401

        get_checkpoint_conversion_mapping("bert")  # builds a table that `from_pretrained` needs
for module in filter(find_spec, ("hypothesis", "tensorboardX", "s3fs")):
    importlib.import_module(module)
gc.freeze()
