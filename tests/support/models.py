"""Models in the test's own process."""

import torch

from arguments import Settings
from data_utils.batching import Sample
from mastercopy.live.loading import load_weights
from mastercopy.live.state import LiveState
from model import GLMModel, ModelConfig
from model.glm.model import GLM
from model.spec import ModelSpec
from train_utils import get_model, load_pretrained
from utils import open_source


def random_model(options=None, block_lm=True):
    model, generator = GLMModel(ModelConfig(2, 16, 2, 40, 31, block_lm), options), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3, generator=generator)
    return model


def pretrained(path, **flags):
    args = Settings(load_pretrained=str(path), explicit=frozenset(flags), **flags)
    model = get_model(args)
    load_pretrained(model, str(path), args)
    return model.cpu().eval()


def recorded_model(folder, num_classes=None):
    model = GLMModel(ModelConfig(2, 32, 4, 64, 256, True, num_classes))
    load_weights(LiveState(model), open_source(str(folder)))
    return model.eval()


def packed(model):
    """A script's model with the call of our programs, on packed batches. It shares the weights."""
    twin = GLM.__new__(GLM)
    twin.__dict__ = model.__dict__
    return twin


def spec_of(args, tokenizer):
    """The flags' model, with a tokenizer that the test made."""
    config = ModelConfig(1, 8, 1, args.max_position_embeddings, tokenizer.min_vocab_size, tokenizer.spec.block_lm)
    return ModelSpec(config, tokenizer, args.seq_length, args.attend_padding, args.src_seq_length)


def sample_of(tokens, positions, sep, scored, targets):
    arrays = [torch.as_tensor(each).numpy() for each in (tokens, positions[0], positions[1], scored, targets)]
    return Sample(*arrays[:3], int(sep), *arrays[3:])
