"""THUDM's GLMs as a source. No released folder is at hand, so these are built from the description of one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import generate_samples
from mastercopy.runtime.hub import model_file
from model.export.folder import recorded_tokenizer
from tests.support.launch import launch
from tests.support.programs import assert_same_tensors, finetune, manifest, pretrain, weights
from utils import open_source

SIZE = 8
ADDED = {
    "GLMGPT2Tokenizer": [
        "<|startofpiece|>",
        "<|endofpiece|>",
        "[CLS]",
        "[MASK]",
        "[SEP]",
        "[UNK]",
        "[gMASK]",
        "[sMASK]",
    ],
    "GLMRobertaTokenizer": ["<|startofpiece|>", "<|endofpiece|>"],
    "GLMChineseTokenizer": [
        *("<|endoftext|>", "[SEP]", "[CLS]", "[MASK]", "[UNUSED1]", "[UNUSED2]"),
        *("<|startofpiece|>", "<|endofpiece|>", "[sMASK]", "[gMASK]"),
    ],
}
FIRST_ADDED = {"GLMGPT2Tokenizer": 50257, "GLMRobertaTokenizer": 50265, "GLMChineseTokenizer": 50000}


def tensors_of(rows):
    layer = "transformer.layers.0."
    shapes = {"word_embeddings.weight": (rows, SIZE)}
    shapes |= {f"transformer.{name}_embeddings.weight": (65, SIZE) for name in ("position", "block_position")}
    for name in (f"{layer}input_layernorm", f"{layer}post_attention_layernorm", "transformer.final_layernorm"):
        shapes |= {f"{name}.weight": (SIZE,), f"{name}.bias": (SIZE,)}
    linear = {"attention.query_key_value": (3, 1), "attention.dense": (1, 1)}
    for name, (outputs, inputs) in (linear | {"mlp.dense_h_to_4h": (4, 1), "mlp.dense_4h_to_h": (1, 4)}).items():
        shapes |= {f"{layer}{name}.weight": (outputs * SIZE, inputs * SIZE), f"{layer}{name}.bias": (outputs * SIZE,)}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def save(kind="GLMGPT2Tokenizer", prefix="glm.", shared=None, change=None):
    folder = Path("thudm")
    folder.mkdir()
    is_chinese = kind == "GLMChineseTokenizer"
    tensors = tensors_of(50048 if is_chinese else 50304)
    if change:
        change(tensors)
    stored = {prefix + name: tensor for name, tensor in tensors.items()}
    if prefix:
        head = {
            "dense.weight": (SIZE, SIZE),
            "dense.bias": (SIZE,),
            "out_proj.weight": (2, SIZE),
            "out_proj.bias": (2,),
        }
        save_file(stored | {name: torch.randn(shape) for name, shape in head.items()}, folder / "model.safetensors")
    else:
        torch.save(stored, folder / "pytorch_model.bin")
    config = {"model_type": "glm", "block_position_encoding": True, "num_layers": 1, "hidden_size": SIZE}
    config |= {
        "num_attention_heads": 2,
        "max_sequence_length": 64,
        "vocab_size": len(tensors["word_embeddings.weight"]),
    }
    files = {"config.json": config | {"auto_map": {"AutoConfig": "configuration_glm.GLMConfig"}}}
    files["tokenizer_config.json"] = {"tokenizer_class": kind}
    files["added_tokens.json"] = {string: id for id, string in enumerate(ADDED[kind], FIRST_ADDED[kind])}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "configuration_glm.py").write_text("raise SystemExit('their code ran')")
    if is_chinese:
        shutil.copy(shared / "data/chinese/cog-pretrain.model", folder)
    for name in () if is_chinese else ("vocab.json", "merges.txt"):
        shutil.copy(model_file("gpt2" if kind == "GLMGPT2Tokenizer" else "roberta", name), folder / name)
    return tensors


@pytest.mark.parametrize(("kind", "prefix"), [*zip(ADDED, ("glm.", "", ""), strict=True)])
def test_each_kind_loads_bit_equal_with_its_ids(request, kind, prefix):
    tensors = save(kind, prefix, request.getfixturevalue("shared") if "Chinese" in kind else None)
    added = json.loads(Path("thudm/added_tokens.json").read_text())
    assert "tanh GELU" in pretrain("--load-pretrained thudm --train-iters 0", shape="").succeeded().output
    shutil.rmtree("thudm")
    assert_same_tensors(weights("ck/glm/0"), tensors)
    assert manifest("ck/glm/0")["record"]["model"]["num_attention_heads"] == 2
    tokenizer = recorded_tokenizer(open_source("ck/glm"))
    used = {string: id for string, id in added.items() if "UNUSED" not in string}
    assert {string: tokenizer.encode(string) for string in used} == {string: [id] for string, id in used.items()}
    assert ("gMASK" in tokenizer.commands) == ("Roberta" not in kind)


def test_it_finetunes_and_says_what_becomes_of_its_head():
    save()
    output = finetune("--load-pretrained thudm --epochs 1", shape="").succeeded().output
    assert "left out the old head: multichoice_head" in output
    assert "Final evaluation" in output


def _generate(flags):
    generate_samples.main(flags.split())


def test_the_chinese_row_that_ties_with_the_end_of_a_span_is_never_generated(shared):
    def favour_both(tensors):
        tensors["transformer.final_layernorm.weight"].zero_()
        words = tensors["word_embeddings.weight"]
        words[50007] = words[50009] = 100 * tensors["transformer.final_layernorm.bias"]

    save("GLMChineseTokenizer", shared=shared, change=favour_both)
    flags = "--load-pretrained thudm --prompt a[MASK]b --min-tgt-length 2 --tgt-seq-length 4"
    assert "gMASK" not in launch(_generate, 1, flags).succeeded().output


def _edit(name, **changes):
    path = Path("thudm", name)
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        (
            "config.json",
            {"block_position_encoding": None},
            "Transformers cannot run the glm of thudm",
        ),  # a GLM-4
        ("config.json", {"block_position_encoding": False}, "block_position_encoding that is not true"),
        ("config.json", {"max_sequence_length": 128}, "has [65, 8] for transformer.position_embeddings.weight"),
        ("config.json", {"num_layers": "1"}, "num_layers = '1'"),
        ("config.json", {"num_layers": 2}, "transformer.layers.1."),
        ("config.json", {"model_type": "mastercopy_glm"}, "config.json of thudm lacks"),
        ("tokenizer_config.json", {"tokenizer_class": "GLMBertTokenizer"}, "'GLMBertTokenizer', which is not one of"),
        ("tokenizer_config.json", {"tokenizer_class": "GLMRobertaTokenizer"}, "not that of a GLMRobertaTokenizer"),
        ("added_tokens.json", {"[CLS]": 50260, "[MASK]": 50259}, "gives [CLS] the id 50260"),
        ("added_tokens.json", {"[NEW]": 50265}, "gives [NEW] the id 50265"),
        ("added_tokens.json", {"<|startofpiece|>": None}, "<|startofpiece|>"),
    ],
)
def test_what_is_unlike_the_description_is_refused(file, changes, words):
    save()
    _edit(file, **changes)
    launch(_generate, 1, "--load-pretrained thudm --prompt a").refused(words)
