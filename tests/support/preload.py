"""Imported once by the fork server, so that each launch costs a fork and not seconds of imports."""

import gc

import tensorboardX  # noqa: F401
import torch._dynamo

import finetune_gpt2  # noqa: F401
import generate_samples  # noqa: F401
import pretrain_gpt2  # noqa: F401
from mastercopy.live.zero import import_deepspeed

if not torch.cuda.device_count():  # CUDA does not survive a fork
    import_deepspeed()
    import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401  # every engine would import it
    import peft  # noqa: F401
    from transformers import BertForSequenceClassification, T5EncoderModel  # noqa: F401

    import mastercopy.hf  # noqa: F401
gc.freeze()
