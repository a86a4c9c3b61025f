"""P-tuning: trained vectors that replace word embeddings. Tensor names match the 2021 codebase's."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mastercopy.checkpoint.source import Source
from mastercopy.formats.glm_names import PROMPT_PREFIX
from model.backbone import PromptConfig
from mpu.layers import Embedding, Linear
from ops.dispatch import embedding

TABLE = f"{PROMPT_PREFIX}spell_embeddings.weight"
_LSTM_LAYERS = 2
_COMMON_WORDS = 5000  # --prompt-init treats token ids below this as common words


class BidirectionalLSTM(nn.Module):
    """A reimplementation of `nn.LSTM` with the same parameters, for one short sequence in fp32.

    `nn.LSTM` itself keeps a second list of its weights, over which ZeRO-3 and cuDNN would conflict.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        for layer in range(_LSTM_LAYERS):
            for suffix in (f"l{layer}", f"l{layer}_reverse"):
                shapes = {"weight_ih": [2 * size if layer else size], "weight_hh": [size], "bias_ih": [], "bias_hh": []}
                for name, columns in shapes.items():
                    self.register_parameter(f"{name}_{suffix}", nn.Parameter(torch.zeros(4 * size, *columns)))

    def forward(self, rows: Tensor) -> Tensor:
        hidden = rows.float()
        for layer in range(_LSTM_LAYERS):
            forwards = self._scan(hidden, f"l{layer}")
            backwards = self._scan(hidden.flip(0), f"l{layer}_reverse").flip(0)
            hidden = torch.cat([forwards, backwards], 1)
        return hidden.to(rows.dtype)

    def _scan(self, rows: Tensor, suffix: str) -> Tensor:
        names = "weight_ih", "bias_ih", "weight_hh", "bias_hh"
        weight_ih, bias_ih, weight_hh, bias_hh = (getattr(self, f"{name}_{suffix}").float() for name in names)
        state = cell = rows.new_zeros(1, weight_hh.shape[1])
        states = []
        for from_input in F.linear(rows, weight_ih, bias_ih):
            entering, forgetting, candidate, leaving = (from_input + F.linear(state, weight_hh, bias_hh)).chunk(4, 1)
            cell = forgetting.sigmoid() * cell + entering.sigmoid() * candidate.tanh()
            state = leaving.sigmoid() * cell.tanh()
            states.append(state)
        return torch.cat(states)


class PromptEncoder(nn.Module):
    """Computes the P-tuning prompt: embeddings, then an optional LSTM and MLP. Replicated on every rank."""

    def __init__(self, config: PromptConfig, size: int) -> None:
        super().__init__()
        self.length = config.length
        self.spell_embeddings = Embedding(config.length, size)
        self.lstm_head = BidirectionalLSTM(size) if config.encoder == "lstm" else None
        self.mlp_head = None
        if config.encoder != "none":
            inputs = 2 * size if config.encoder == "lstm" else size
            self.mlp_head = nn.Sequential(Linear(inputs, size), nn.ReLU(), Linear(size, size))

    def forward(self, indices: Tensor) -> Tensor:
        vectors = self.spell_embeddings(torch.arange(self.length, device=indices.device))
        if self.lstm_head is not None:
            vectors = self.lstm_head(vectors)
        if self.mlp_head is not None:
            vectors = self.mlp_head(vectors)
        return embedding(indices, vectors)


def initial_value(name: str, shape: tuple[int, ...], config: PromptConfig, size: int, rng: torch.Generator) -> Tensor:
    """Initialise a parameter of the prompt encoder as PyTorch's own layers would."""
    if name == TABLE:
        return torch.empty(shape).normal_(generator=rng)
    fan_in = 2 * size if config.encoder == "lstm" and ".mlp_head.0." in name else size
    return torch.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5, generator=rng)


def table_from_words(words: Tensor, length: int, label_tokens: Sequence[int], rng: torch.Generator) -> Tensor:
    """Return `length` random blends of two embeddings: a common word and a label word (or another common word)."""
    common = range(min(_COMMON_WORDS, len(words)))

    def pick(ids: Sequence[int]) -> Tensor:
        return words[[ids[index] for index in torch.randint(len(ids), (length,), generator=rng).tolist()]]

    share = torch.rand(length, 1, generator=rng)
    return share * pick(common) + (1 - share) * pick(label_tokens or common)


def vectors(source: Source, config: PromptConfig, size: int) -> Tensor:
    """Return the vectors that a checkpoint's prompt puts into a text, in fp32."""
    encoder = PromptEncoder(config, size)
    names = [name for name in source.tensors if name.startswith(PROMPT_PREFIX)]
    encoder.load_state_dict({name.removeprefix(PROMPT_PREFIX): source.read(name) for name in names})
    with torch.no_grad():
        return encoder(torch.arange(config.length))
