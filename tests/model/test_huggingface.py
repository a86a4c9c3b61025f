"""Models that run on Transformers' own modules, against Transformers."""

import json
import os
import shutil
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from arguments import GENERATE, parse
from data_utils.batching import Sample, pack
from mastercopy import MastercopyError
from model.framing import Prompt
from tasks.generation.decoder import Decoder, Request, strategy_of
from tests.gpu.support import RANKS, placed
from tests.support import exact, llamas, spies, zoo
from tests.support.launch import HAS_REAL_GPU, launch, on_gpus
from tests.support.llamas import assert_close, our_logits, ours, their_logits, theirs
from tests.support.programs import (
    NO_DROPOUT,
    assert_same_files,
    assert_same_tensors,
    finetune,
    logged,
    manifest,
    moments,
    pretrain,
    pretrain_flags,
    relative_error,
    run_each,
    tool,
    weights,
)

CAUSAL = ("gemma3_text", "phi3", "mistral", "qwen3_moe")
ENCODERS = ("distilbert", "xlm-roberta", "modernbert")
TEXTS = [torch.randint(5, 100, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in (41, 3, 20)]


def _padded(rows, value):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, value)


def _their_loss(model, samples, is_encoder):
    """The mean loss, from each sample alone. A router's loss is that of the padded batch."""
    if getattr(model.config, "output_router_logits", False):
        tokens, targets = (_padded([getattr(s, name) for s in samples], -100) for name in ("tokens", "targets"))
        return model(
            tokens.clamp(min=0), attention_mask=(tokens >= 0).long(), labels=targets, shift_labels=targets
        ).loss
    more = {} if is_encoder else {"use_cache": False}
    logits = [model(torch.tensor(each.tokens)[None], **more).logits[0, each.scored] for each in samples]
    z_loss = (getattr(model.config, "z_loss_coefficient", 0) or 0) * torch.cat(logits).logsumexp(1).square().mean()
    return z_loss + F.cross_entropy(torch.cat(logits), torch.cat([torch.tensor(each.targets) for each in samples]))


def _samples(is_encoder):
    if not is_encoder:
        return [Sample.left_to_right(text) for text in TEXTS]
    whole = [Sample.bidirectional(text) for text in TEXTS]
    return [replace(each, scored=each.positions[::2], targets=each.tokens[::2] + 1) for each in whole]


def compare_loss_and_gradients(folder, is_encoder):
    kind = transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM
    witness = kind.from_pretrained(folder).train()
    model, _ = ours(f"--load-pretrained {folder} {NO_DROPOUT}")
    device = next(model.parameters()).device
    for samples in (_samples(is_encoder)[:1], _samples(is_encoder)):
        model.train().zero_grad()
        witness.zero_grad()
        output = model(pack(samples).to(device))
        loss = -output.log_probs.mean() + (0 if output.auxiliary_loss is None else output.auxiliary_loss)
        wanted = _their_loss(witness, samples, is_encoder)
        assert loss.item() == pytest.approx(wanted.item(), abs=1e-4)
        loss.backward()
        wanted.backward()
        if not hasattr(model, "network"):  # one of our own models, whose tensors may have other names
            norms = [
                torch.cat([p.grad.flatten() for p in each.parameters()]).norm().item() for each in (model, witness)
            ]
            assert norms[0] == pytest.approx(norms[1], rel=1e-4)
            continue
        found = {name: each.grad.cpu() for name, each in model.network.named_parameters() if each.grad is not None}
        assert relative_error(found, {name: witness.get_parameter(name).grad for name in found}) < 1e-4
        trained = {name for name, each in witness.named_parameters() if each.grad is not None}
        assert all("embed_positions" in name for name in trained ^ found.keys())  # their classes freeze sinusoids


def compare_decoding(folder):
    """The witness reads the whole text again for each token."""
    model, spec = ours(f"--load-pretrained {folder}")
    witness = theirs(folder)
    args = parse(GENERATE, ["--load-pretrained", folder, "--min-tgt-length", "4"])
    requests = [Request(0, Prompt(text, [len(text)]), 4) for text in TEXTS]
    with torch.no_grad():
        written = Decoder(model, spec.framing, args, strategy_of(args)).generate(requests)
        for text, (tokens,) in zip(TEXTS, written, strict=True):
            logits = witness(torch.tensor([text + tokens]), use_cache=False).logits[0, len(text) - 1 : -1]
            logits[:, spec.tokenizer.end_ids] = -torch.inf
            best = logits[:, : spec.tokenizer.min_vocab_size].max(1).values
            torch.testing.assert_close(logits[range(4), tokens], best, atol=1e-4, rtol=0)


def resume_and_export(folder, is_encoder):
    flags = pretrain_flags(f"--load-pretrained {folder} --train-iters 2 --batch-size 2 --resume --eval-iters 0", "")
    run_each("pretrain", [f"{flags} --experiment-name whole", *[f"{flags} --exit-interval 1"] * 2])
    assert_same_files("ck/glm/2", "ck/whole/2")
    tool("export", "ck/glm", "out", "--format", "hf")
    assert weights("out").keys() == weights(folder).keys()
    compare = ours("--load-pretrained ck/glm")[0]
    kind = transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM
    exported = kind.from_pretrained("out")
    (sample, *_) = _samples(is_encoder)
    found = compare(replace(pack([sample]), targets=None).to(next(compare.parameters()).device)).logits.cpu()
    wanted = exported(torch.tensor(sample.tokens)[None], use_cache=False).logits[0, sample.scored]
    assert_close(found.detach()[:, 1:], wanted[:, 1:])  # Youtu's class zeroes the padding row as it loads


def _prove(model_type, is_encoder):
    compare_loss_and_gradients(model_type, is_encoder)
    if not is_encoder:
        compare_decoding(model_type)
    resume_and_export(model_type, is_encoder)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model_type", [*CAUSAL, *ENCODERS])
def test_a_model_gives_transformers_loss_and_gradients_resumes_and_exports(model_type, on_gpu):
    zoo.save(model_type, model_type in ENCODERS)
    with on_gpus() if on_gpu else nullcontext():
        launch(_prove, 1, model_type, model_type in ENCODERS).succeeded()
    traits = manifest("ck/glm/2")["record"]["model"]["encoder"]["mastercopy"]
    assert (traits["packs"], traits["caches"]) == (model_type in ENCODERS[:2], model_type in CAUSAL)


def _sweep_one(model_type, is_encoder):
    warnings.simplefilter("ignore")
    os.mkdir(f"of-{model_type}")
    os.chdir(Path(shutil.copy("corpus.txt", f"of-{model_type}")).parent)
    is_either = model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_encoder
    try:
        zoo.save(model_type, is_encoder, **{"is_decoder": True} if is_either else {})
        kind = transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM
        _their_loss(kind.from_pretrained(model_type).train(), _samples(is_encoder), is_encoder).backward()
    except Exception:
        return "not built"
    try:
        ours(f"--load-pretrained {model_type}")
    except MastercopyError as error:
        assert model_type in str(error)  # noqa: PT017
        print(error)
        return "refused"
    _prove(model_type, is_encoder)
    return "passed"


@pytest.mark.long
@pytest.mark.parametrize(("is_encoder", "least"), [(False, 60), (True, 20)])
def test_every_type_that_transformers_builds_small_passes_or_is_refused_by_name(is_encoder, least):
    def sweep(model_type):
        outcome = launch(_sweep_one, 1, model_type, is_encoder)
        end = outcome.values[0] or "failed"
        print(f"\n{model_type}: {end}", outcome.output[-900:] * (end in ("failed", "refused")), flush=True)
        return end

    masked = MODEL_FOR_MASKED_LM_MAPPING_NAMES
    types = list(masked if is_encoder else MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    with ThreadPoolExecutor(2) as pool:
        ends = dict(zip(types, pool.map(sweep, types), strict=True))
    print(Counter(ends.values()))
    assert [name for name, end in ends.items() if end == "failed"] == []
    assert Counter(ends.values())["passed"] >= least


def test_an_encoder_that_padding_would_change_runs_each_sample_alone():
    compare_loss_and_gradients(zoo.save("convbert", is_encoder=True), is_encoder=True)
    finetune("--load-pretrained convbert --epochs 1", 2, shape="").succeeded()
    finetune("--load-pretrained convbert --epochs 1 --zero-stage 3 --overwrite", shape="").refused("each sample alone")


def test_an_encoder_is_pretrained_on_masked_tokens_and_then_finetuned():
    pretrain(f"--load-pretrained {zoo.save('xlm-roberta', True)} --train-iters 20", shape="").succeeded()
    assert logged("glm", "loss")[-1] < logged("glm", "loss")[0] - 1
    finetune("--load-pretrained ck/glm --epochs 1 --lr 0 --experiment-name tuned", shape="").succeeded()
    before, after = weights("ck/glm/20"), weights("ck/tuned/best")
    body = [name for name in before if not name.startswith("masked_head.")]
    assert_same_tensors(*({name: each[name] for name in body} for each in (before, after)))
    assert {name.partition(".")[0] for name in after.keys() - body} == {"pool_layer", "multichoice_head"}


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_ranks_that_skip_other_layers_sum_their_gradients_under_ddp(on_gpu):
    line = f"pretrain {pretrain_flags('--train-iters 6 --eval-iters 0 --save-interval 3', '')}"
    line += f" --load-pretrained {zoo.save('opt', layerdrop=0.5)}"
    layouts = ["", "--fp16", "--bf16 --gradient-accumulation-steps 2 --checkpoint-activations"]
    lines = [f"{line} {flags} --experiment-name drop{number}" for number, flags in enumerate(layouts)]
    with on_gpus() if on_gpu else nullcontext():
        exact.run(*lines, f"{line} --load ck/drop0/3", ranks=RANKS).succeeded()
    for number in range(len(layouts)):  # a save would have refused ranks that differ
        assert all(value.any() for name, value in moments(f"ck/drop{number}/6").items() if "fc1" in name)
    if not (on_gpu and HAS_REAL_GPU):
        assert_same_files("ck/glm/6", "ck/drop0/6")


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_refuses_a_model_that_skips_layers(stage):
    flags = f"--load-pretrained {zoo.save('opt', layerdrop=0.5)} --train-iters 1 --zero-stage {stage}"
    pretrain(flags, 2, shape="").refused("Set layerdrop to 0")


def test_a_model_without_a_cache_decodes_and_trains_without_its_unused_tensors():
    zoo.save("mamba")
    compare_decoding("mamba")
    pretrain("--load-pretrained mamba --train-iters 2 --lora-rank 2", 2, shape="").succeeded()
    assert all(value.abs().max() > 0 for name, value in moments("ck/glm/2").items() if "lora_B" in name)


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5"])
def test_a_multimodal_model_is_trained_on_text(model_type):
    transformers.AutoModelForImageTextToText.from_config(zoo.config_of(model_type)).save_pretrained(model_type)
    llamas.tokenizer_of("bytes").save_pretrained(model_type)
    Path(model_type, "preprocessor_config.json").write_text('{"size": 32, "auto_map": {}}')
    assert_close(our_logits(ours(f"--load-pretrained {model_type}")[0], TEXTS), their_logits(theirs(model_type), TEXTS))
    pretrain(f"--load-pretrained {model_type} --train-iters 2 --eval-iters 0", 2, shape="").succeeded()
    assert not any("vis" in name for name in moments("ck/glm/2"))
    tool("export", "ck/glm", "out", "--format", "hf")
    assert json.loads(Path("out/preprocessor_config.json").read_text()) == {"size": 32}


def test_the_masks_that_older_folders_hold_are_passed_over():
    tensors = weights(zoo.save("gpt_neo"))
    save_file(tensors | {"transformer.h.0.attn.attention.masked_bias": torch.ones(())}, "gpt_neo/model.safetensors")
    assert_close(our_logits(ours("--load-pretrained gpt_neo")[0], TEXTS), their_logits(theirs("gpt_neo"), TEXTS))


@pytest.mark.parametrize(("flags", "wanted"), [("", [0.3, 0.2]), ("--hidden-dropout 0.5 --output-dropout 0", [0.5, 0])])
def test_an_encoder_has_its_own_dropout_unless_a_flag_sets_it(flags, wanted):
    _, spec = ours(f"--load-pretrained {zoo.save('distilbert', True, dropout=0.3, seq_classif_dropout=0.2)}")
    network = spec.family.build(spec.with_head(2).config, spec.run_options(parse("", flags.split()))).network
    assert [network.distilbert.embeddings.dropout.p, network.dropout.p] == wanted


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(MastercopyError, match="does not read left to right"):
        ours(f"--load-pretrained {zoo.save('gemma3_text', use_bidirectional_attention=True)}")


def test_a_gpt2_with_its_own_output_layer_keeps_it():
    model = zoo.build("gpt2", tie_word_embeddings=False)
    model.save_pretrained(zoo.save("gpt2"))
    config = json.loads(Path("gpt2/config.json").read_text())
    Path("gpt2/config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    assert_close(our_logits(ours("--load-pretrained gpt2")[0], TEXTS), their_logits(model.eval(), TEXTS))


LAYOUTS = {
    "qwen3_moe": ("--bf16 --checkpoint-activations", "--zero-stage 3 --checkpoint-activations"),
    "gemma3_text": ("--zero-stage 2 --fp16 --initial-loss-scale 64", "--zero-stage 3 --bf16"),
    "xlm-roberta": ("--zero-stage 1 --bf16 --checkpoint-activations", "--zero-stage 3"),
}


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=[pytest.mark.gpu, pytest.mark.long])])
@pytest.mark.parametrize("model_type", LAYOUTS)
def test_each_engine_follows_the_plain_run_and_saves_its_masters(model_type, on_gpu):
    """Each microbatch has a router's loss of its own, so all runs have the same ones."""
    flags = f"--load-pretrained {zoo.save(model_type, model_type in ENCODERS)} --train-iters 2 --lr 1e-4 --eval-iters 0"
    pretrain(f"{flags} --global-batch-size 4 --batch-size 2 --experiment-name plain", shape="").succeeded()
    for layout in LAYOUTS[model_type]:
        ranks = placed(layout)[0] if on_gpu else 2
        with on_gpus() if on_gpu else nullcontext():
            run = f"{flags} {layout} --global-batch-size 4 --batch-size 2 --overwrite"
            outcome = pretrain(run, ranks, spies.live_masters, shape="").succeeded()
        tolerance = 0.2 if "16" in layout else 1e-3
        assert logged("glm", "loss") == pytest.approx(logged("plain", "loss"), rel=tolerance / 10)
        assert relative_error(moments("ck/glm/2"), moments("ck/plain/2")) < tolerance
        assert_same_tensors(weights("ck/glm/2"), outcome.values[0])


def _frequencies(flags):
    model, _ = ours(flags, distributed=True, trains=True)
    return {name: each.cpu() for name, each in model.named_buffers() if name.endswith("inv_freq")}


@pytest.mark.parametrize("flags", ["--bf16", "--fp16 --zero-stage 3"])
def test_rotary_frequencies_stay_fp32(flags):
    (found,) = launch(_frequencies, 1, f"--load-pretrained {zoo.save('phi3')} {flags}").succeeded().values
    wanted = theirs("phi3").model.rotary_emb.inv_freq
    assert found
    assert all(torch.equal(each, wanted) for each in found.values())


@pytest.mark.parametrize(
    ("flags", "ranks", "words"),
    [
        ("--model-parallel-size 2", 2, "cannot be split"),
        ("--cloze-eval --continuous-prompt --prefix-prompt 2", 1, "--continuous-prompt does not go"),
        ("--hidden-dropout 0.2", 1, "no setting for --hidden-dropout"),
        ("--max-position-embeddings 200", 1, "cannot grow"),
    ],
)
def test_what_such_a_model_cannot_do_is_refused(flags, ranks, words):
    finetune(f"--load-pretrained {zoo.save('gemma3_text')} --epochs 1 {flags}", ranks, shape="").refused(words)


def test_masked_samples_follow_berts_recipe_and_not_the_rank():
    from data_utils.batching import ids
    from model.huggingface.framing import MaskedSampler

    class Windows:
        def samples(self, step, everyone, own):
            return [Sample.left_to_right(ids([*range(10, 60), 3, *range(60, 111)]))]

    sampler = MaskedSampler(Windows(), [(2, 0), (-1, 0), (3, 0)], 4, 3, 10**6, seed=1)
    samples = sampler.samples(0, range(400), range(400))
    plain = ids([2, *range(10, 60), 3, *range(60, 110), 3])
    fates = Counter()
    for sample in samples:
        assert len(sample.scored) == 15
        assert sample.targets.tolist() == plain[sample.scored].tolist()
        assert min(sample.targets) >= 10
        assert set((sample.tokens != plain).nonzero()[0]) <= set(sample.scored)
        shown = zip(sample.tokens[sample.scored], sample.targets, strict=True)
        fates.update("masked" if token == 4 else "kept" if token == own else "replaced" for token, own in shown)
    shares = {fate: count / fates.total() for fate, count in fates.items()}
    assert shares == pytest.approx({"masked": 0.8, "kept": 0.1, "replaced": 0.1}, abs=0.02)
    assert sampler.samples(0, range(400), range(7, 8))[0].tokens.tolist() == samples[7].tokens.tolist()
