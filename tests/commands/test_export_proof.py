"""An export proves itself, stands alone, and loads again."""

import json
from pathlib import Path

import pytest
import transformers

import commands
from model.export import folder as export_folder
from tasks.export import model_card, proof
from tests.data_utils.test_huggingface_tokenizer import change_settings
from tests.support import colleague, llamas, zoo
from tests.support.programs import SHAPE, assert_same_tensors, pretrain, tool, weights
from tests.support.reviews import GLM, predictions, train, write_task


def _changing(name, **changes):
    write = export_folder.write_json
    return "write_json", lambda path, content: write(path, content | changes if path.name == name else content)


def _without_the_start_token():
    write = export_folder.write_tokenizer

    def changed(ours, folder, *more):
        write(ours, folder, *more)
        path = folder / "tokenizer.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"post_processor": None}))

    return "write_tokenizer", changed


def test_a_planted_fault_publishes_nothing_and_without_memory_the_outputs_are_named_as_unchecked(monkeypatch, capsys):
    pretrain(f"--load-pretrained {llamas.save('llama3')} --train-iters 0", shape="").succeeded()
    faults = {
        r"stops at the id\(s\) 0": _changing("generation_config.json", eos_token_id=0),
        "reads 'The river rose' as": _without_the_start_token(),
        "computes other outputs": _changing("config.json", rms_norm_eps=0.5),
        "cannot load the export": _changing("config.json", hidden_act="none"),
    }
    for words, fault in faults.items():
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match=words):  # noqa: PT012
            patch.setattr(export_folder, *fault)
            commands.main(["export", "ck/glm", "out", "--format", "hf"])
        assert not list(Path().glob("*out*"))
    monkeypatch.setattr(proof, "_MEMORY_FACTOR", 1e12)
    commands.main(["export", "ck/glm", "out", "--format", "hf"])
    assert "but not its outputs: that needs" in "".join(capsys.readouterr())


def test_a_seq2seq_card_writes_what_the_run_wrote_and_the_folder_stands_alone(monkeypatch):
    """The base stops at another token than its tokenizer's, penalises repeats, and points to code elsewhere."""
    base = Path(llamas.save("smollm2", folder="base", eos_token_id=0)).resolve()
    Path("base/generation_config.json").write_text(json.dumps({"eos_token_id": 0, "repetition_penalty": 9.0}))
    Path("base/tokenizer.model").write_bytes(b"pieces")
    change_settings("base", auto_map={"AutoTokenizer": [None, "elsewhere--tok.Tok"]}, chat_template="{{ messages }}")
    llamas.change_config("base", auto_map={"AutoModel": "elsewhere--own.Model"}, _name_or_path=str(base))
    Path("pairs").mkdir()
    for split in ("train", "val"):
        Path(f"pairs/{split}.source").write_text("the river rose.\na boat\n" * 4)
        Path(f"pairs/{split}.target").write_text("water water\ngone\n" * 4)
    train("glm", f"--load-pretrained {base} --task customization --data-dir pairs --epochs 15 --no-validation")
    tool("export", "ck/glm", "out", "--format", "hf")
    assert predictions("ck/glm pairs/val.source")[0]["prediction"].strip() == "water water"
    assert colleague.run_card("out", [("<source>", "the river rose.")]).strip() == "water water"
    for path in Path("out").iterdir():
        assert not any(word.encode() in path.read_bytes() for word in ("elsewhere", str(base.parent))), path
    assert Path("out/tokenizer.model").read_bytes() == b"pieces"
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == "{{ messages }}"

    monkeypatch.setattr(model_card, "_source_code", lambda task, tokenising: [tokenising])
    with pytest.raises(SystemExit, match="and training read it as"):
        commands.main(["export", "ck/glm", "unframed", "--format", "hf"])


def test_our_exports_load_again_with_their_heads():
    write_task()
    models = {
        "glm": f"{GLM} --tokenizer-type BertWordPieceTokenizer",
        "gpt2": SHAPE,
        "llama": f"--load-pretrained {llamas.save('llama2')}",
        "neox": f"--load-pretrained {zoo.save('gpt_neox')}",
        "distilbert": f"--load-pretrained {zoo.save('distilbert', is_encoder=True)}",
    }
    for name, flags in models.items():
        train(name, f"{flags} --epochs 1")
        tool("export", f"ck/{name}", f"out-{name}", "--format", "hf")
        train(f"again-{name}", f"--load-pretrained out-{name} --epochs 1 --lr 0")
        assert_same_tensors(weights(f"ck/again-{name}/best"), weights(f"ck/{name}/best"))
        again = predictions(f"out-{name} reviews/val.csv --task task.json --seq-length 56 --trust-head")
        assert again == predictions(f"ck/{name} reviews/val.csv")


@pytest.mark.parametrize(
    ("config", "older"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, {"rope_theta": 5e5}),
        (
            {"model_type": "gpt_neox", "rope_parameters": {"rope_theta": 7.0, "partial_rotary_factor": 0.25}},
            {"rotary_emb_base": 7.0, "rotary_pct": 0.25},
        ),
        (
            {
                "model_type": "gemma3_text",
                "rope_parameters": {
                    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
                    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                },
            },
            {
                "rope_theta": 1e6,
                "rope_local_base_freq": 1e4,
                "rope_scaling": {"rope_type": "linear", "type": "linear", "factor": 8.0},
            },
        ),
    ],
)
def test_rotary_settings_are_stated_as_transformers_4_reads_them(config, older):
    config = {"model_type": "llama"} | config
    written = export_folder._portable(config)
    assert written == config | older
    read = [transformers.AutoConfig.for_model(**json.loads(json.dumps(each))) for each in (config, written)]
    ropes = [json.dumps(each.rope_parameters, sort_keys=True).replace(', "type": "linear"', "") for each in read]
    assert ropes[0] == ropes[1]
