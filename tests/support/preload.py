"""Imported once by the fork server, so that each launch costs a fork and not seconds of imports."""
# ruff: noqa: E402

import gc

gc.disable()  # collections would take a fifth of the time, and leave holes in pages that each rank then has to copy

import importlib
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec

import pytest  # noqa: F401
import rich.progress  # noqa: F401
import torch._dynamo  # noqa: F401

import commands.predict  # noqa: F401
import finetune_gpt2  # noqa: F401
import generate_samples  # noqa: F401
import pretrain_gpt2  # noqa: F401
from arguments import parser
from mastercopy.live.zero import import_deepspeed
from mastercopy.runtime.device import gpu_count
from tests import standin
from tests.support import spies  # noqa: F401

_IMPORTED_BY_EVERY_ENGINE = (
    "comm.mori",
    "runtime.determinism",
    "utils.pin_memory",
    "module_inject.auto_ep_config",
    "module_inject.auto_ep_layer",
    "runtime.quantization.config",
    "runtime.superoffload.superoffload_stage3",
    "runtime.zero.muon.muon_optimizer",
)
_IMPORTED_BY_PYTORCH_ON_USE = (
    "torch.profiler._cupti_monitor",
    "torch._subclasses.schema_check_mode",
    "torch.utils.serialization",
    "torch.distributed.algorithms.ddp_comm_hooks",
)

if standin.is_installed() or not gpu_count():  # CUDA does not survive a fork
    if find_spec("deepspeed"):
        import_deepspeed()
        for module in _IMPORTED_BY_EVERY_ENGINE:
            with suppress(ImportError):  # another version of DeepSpeed
                importlib.import_module(f"deepspeed.{module}")
    if find_spec("peft"):
        import peft  # noqa: F401
        from transformers import AutoTokenizer, BertForSequenceClassification, LlamaForCausalLM, T5EncoderModel  # noqa: F401
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        import mastercopy.hf  # noqa: F401

        get_checkpoint_conversion_mapping("bert")  # builds a table that `from_pretrained` needs
for module in ("hypothesis", "tensorboardX", "s3fs", "rouge_score.rouge_scorer", "sklearn.metrics", "pyarrow.parquet"):
    if find_spec(module.partition(".")[0]):
        importlib.import_module(module)
for module in _IMPORTED_BY_PYTORCH_ON_USE:
    with suppress(ImportError):  # another version of PyTorch
        importlib.import_module(module)
if find_spec("s3fs"):  # each client would parse megabytes of JSON that describe the service
    import botocore.session

    botocore.session.create_loader = cache(botocore.session.create_loader)
    dummy = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    botocore.session.Session().create_client("s3", "us-east-1", endpoint_url="http://127.0.0.1:9", **dummy)
# Each save records these, and would parse the packages' metadata for them.
metadata.version = cache(metadata.version)
for package in filter(find_spec, ("torch", "safetensors", "tokenizers", "deepspeed")):
    metadata.version(package)
# Building a program's parser takes a twentieth of a small run. `predict` adds to its own, and so gets a new one.
_built = {(program, False): parser.flag_parser(program) for program in ("pretrain", "finetune")}
_build = parser.flag_parser
parser.flag_parser = lambda program, show_all=False: _built.pop((program, show_all), None) or _build(program, show_all)
gc.freeze()
gc.set_threshold(700)  # Python's own, which `startup/sitecustomize.py` has raised
gc.enable()
