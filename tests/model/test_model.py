from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

import mpu
from data_utils.batching import Sample, pack, share_context
from model import RunOptions
from model.registry import family_of
from ops import packed_attention
from ops.packed_attention import PaddedAttention, attention_mask
from tests.support.models import packed, pretrained, random_model, recorded_model, sample_of


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.fixture(params=["looped", "padded"])
def _either_attention(request, monkeypatch):
    if request.param == "padded":  # the way of a GPU, here on any device
        monkeypatch.setattr(packed_attention, "LoopedAttention", PaddedAttention.of)


def test_logits_match_the_2021_codebase(shared):
    folder = shared / "glm2021/checkpoints/a_fp32"
    recorded, model = load_file(folder / "expected.safetensors"), recorded_model(folder)
    (logits,) = model(recorded["input_ids"], recorded["position_ids"], recorded["sep"])
    assert (logits - recorded["logits"]).abs().max() < 1e-4


def test_logits_match_transformers_gpt2():
    from transformers import GPT2LMHeadModel

    model = pretrained("openai-community/gpt2")
    ids = torch.tensor([model.tokenizer.encode("The river rose in the night, and nobody in the village slept.")])
    with torch.no_grad():
        wanted = GPT2LMHeadModel.from_pretrained("openai-community/gpt2")(ids).logits
        assert (model(ids)[0] - wanted).abs().max() < 1e-4 * wanted.abs().max()


@pytest.mark.usefixtures("_either_attention")
@pytest.mark.parametrize("seps", [(5, 2, 9), (0, 0, 0)])
def test_packed_and_padded_batches_agree(seps, device):
    model, lengths = random_model().to(device), torch.tensor([12, 4, 10])
    ids, targets = torch.randint(31, (2, 3, 12))
    positions, places = torch.randint(40, (3, 2, 12)), torch.arange(12)
    counted = (places >= torch.tensor(seps)[:, None]) & (places < lengths[:, None])
    samples = [
        sample_of(ids[i, :n], positions[i, :, :n], seps[i], places[counted[i]], targets[i, counted[i]])
        for i, n in enumerate(lengths)
    ]
    unpadded = -packed(model)(pack(samples).to(device)).log_probs.mean()
    (logits,) = model(ids.to(device), positions.to(device), torch.tensor(seps))
    padded = F.cross_entropy(logits.cpu()[counted], targets[counted]).to(device)
    torch.testing.assert_close((unpadded, gradients(model, unpadded)), (padded, gradients(model, padded)))


def test_the_padded_call_takes_a_scalar_or_a_matrix_as_its_mask():
    model, ids, positions = random_model(), torch.randint(31, (2, 6)), torch.randint(40, (2, 2, 6))
    matrix = torch.ones(2, 1, 6, 6).tril()
    matrix[..., :3] = 1
    wanted = model(ids, positions, torch.tensor([3, 3]))
    torch.testing.assert_close([model(ids, positions, mask) for mask in (3, torch.tensor(3), matrix)], [wanted] * 3)


@pytest.mark.usefixtures("_either_attention")
@pytest.mark.parametrize("sep", [0, 4])
def test_a_shared_context_gives_the_same_scores_and_gradients(sep, device):
    model, context = packed(random_model()).to(device), [3, 1, 4, 1, 5, 9]
    choices = [
        replace(Sample.left_to_right([*context, *ending], 6), sep=sep) for ending in ([2, 6, 5], [3], [5, 8], [2, 7])
    ]
    (joined,) = share_context(choices)
    assert len(joined.tokens) == 6 + 2 + 0 + 1 + 1
    together, apart = (model(pack(each).to(device)).log_probs for each in ([joined], choices))
    torch.testing.assert_close(
        (together, gradients(model, together.sum())), (apart, gradients(model, apart.sum())), atol=1e-4, rtol=1e-4
    )


def test_label_word_logits_are_those_of_the_whole_vocabulary():
    model, samples = packed(random_model()), [Sample.left_to_right([1, 2, 3, 4])]
    torch.testing.assert_close(
        model(pack(samples, [7, 2])).logits, model(replace(pack(samples), targets=None)).logits[:, [7, 2]]
    )


@pytest.mark.parametrize(
    "change", [{"layers_per_checkpoint": 1}, {"layers_per_checkpoint": 5}, {"attention_scale": 8.0}]
)
def test_recomputation_and_attention_scale_change_nothing(change, device):
    results, batch = [], pack([Sample.left_to_right(range(20)), Sample.left_to_right(range(7))]).to(device)
    for options in (RunOptions(0.2, 0.2), RunOptions(0.2, 0.2, **change)):
        model = packed(random_model(options)).to(device)
        mpu.model_parallel_cuda_manual_seed(3)
        results.append([gradients(model, model(batch).log_probs.sum()) for _ in range(2)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("per_checkpoint", [0, 1])
def test_a_last_layer_on_the_scored_tokens_alone_changes_nothing(per_checkpoint, device):
    model = packed(random_model(RunOptions(layers_per_checkpoint=per_checkpoint))).to(device)
    batch = replace(pack([Sample.left_to_right(range(9), 7), Sample.bidirectional(range(5), 2)]), targets=None).to(
        device
    )
    few, every = model(batch).logits, model(replace(batch, scored=torch.arange(13, device=device))).logits[batch.scored]
    weights = torch.randn_like(few)
    found, wanted = ((each, gradients(model, (each * weights).sum())) for each in (few, every))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("words", [None, [1, 2]])
def test_the_flop_count_is_pytorchs_less_what_a_mask_hides(words):
    model = packed(random_model())
    choices = [replace(Sample.left_to_right([3, 1, 4, 1, *ending], 4), sep=2) for ending in ([2, 6, 5], [3, 3])]
    batch = replace(pack([*share_context(choices), Sample.bidirectional(range(5))], words), sums_losses=True)
    with FlopCounterMode(display=False) as counter:
        output = model(batch)
        (output.logits.sum() if words else output.loss).backward()
    dense = sum(count for op, count in counter.get_flop_counts()["Global"].items() if "attention" not in str(op))
    pairs = sum(int(attention_mask([extent], torch.device("cpu")).sum()) for extent in batch.sequences)
    assert family_of(model.config).training_flops(model.config, batch) == dense + 3 * 2 * 2 * pairs * 16 * 2
