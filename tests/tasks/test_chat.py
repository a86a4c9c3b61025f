"""`--task chat` from a file to an export, on a tiny model. Transformers is the witness."""

import io
import json
import shlex
import sys
from pathlib import Path

import pytest
import torch
import transformers

import commands
import mastercopy
from tests.support import llamas, zoo
from tests.support.chats import TEMPLATE, assistant, conversations, save_chat_model, user
from tests.support.launch import launch, on_gpus
from tests.support.programs import (
    QUICK,
    SHAPE,
    assert_same_files,
    json_lines,
    logged,
    manifest,
    pretrain,
    weights,
    write_lines,
)

CHAT = f"finetune --task chat --train-data chats.jsonl --load-pretrained chat-model {QUICK}"


@pytest.fixture(autouse=True)
def _chats():
    write_lines("chats.jsonl", [{"messages": messages} for messages in conversations()])


def _write_terse_chats():
    rows = [
        [each | {"content": "so"} if each["role"] == "assistant" else each for each in own[:4]]
        for own in conversations()
    ]
    write_lines("chats.jsonl", [{"messages": messages} for messages in rows])


def _commands(lines, typed):
    sys.stdin = io.TextIOWrapper(io.BytesIO(typed.encode()))
    for line in lines:
        commands.main(shlex.split(line))


def run(*lines, ranks=1, typed=""):
    return launch(_commands, ranks, lines, typed)


def their_loss(model, tokenizer, rows):
    """The mean loss over the replies' tokens, one conversation at a time, by a mask from markers in the template."""
    marked = TEMPLATE.replace(
        "{{ m.content }}<|eot|>",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|eot|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|eot|>{% endif %}{{ '' }}",
    )
    total = count = 0
    for messages in rows:
        found = tokenizer.apply_chat_template(messages, chat_template=marked, return_assistant_tokens_mask=True)
        ids, mask = torch.tensor([found["input_ids"]]), torch.tensor([found["assistant_masks"]])
        total += model(ids, labels=ids.masked_fill(mask == 0, -100)).loss * mask.sum()
        count += mask.sum()
    return total / count


def test_ten_steps_follow_a_plain_transformers_loop_and_packing_changes_no_loss():
    folder, rows = save_chat_model(), conversations(6)
    write_lines("chats.jsonl", [{"messages": messages} for messages in rows])
    plain = f"{CHAT} --valid-data chats.jsonl --epochs 10 --lr 1e-3 --lr-decay-style constant --weight-decay 0"
    outcome = run(f"{plain} --experiment-name packed", f"{plain} --experiment-name single --batch-size 1").succeeded()
    assert "6 conversation(s) of chats.jsonl are in the training data too" in outcome.output
    model, tokenizer = llamas.theirs(folder), transformers.AutoTokenizer.from_pretrained(folder)
    optimizer, wanted = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0), []
    for _ in range(11):
        loss = their_loss(model, tokenizer, rows)
        wanted.append(loss.item())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert wanted[-1] < wanted[0] - 1
    for name in ("packed", "single"):
        assert logged(name, "loss") == pytest.approx(wanted[:10], abs=1e-4)
        validated = [line["loss"] for line in json_lines(f"runs/{name}/validation.jsonl")]
        assert validated == pytest.approx(wanted[1:], abs=1e-4)


def test_the_shortest_command_has_defaults_and_shows_a_sample():
    save_chat_model()
    short = "finetune --task chat --train-data chats.jsonl --load-pretrained chat-model"
    output = run(f"{short} --lora-rank 2", f"{short} --experiment-name full --batch-size 2").succeeded().output
    assert "no effect" not in output
    assert "Held out 2 of the samples for validation" in output
    assert "  | a:\n  | [[so " in output
    for name, rate in (("glm", 2e-4), ("full", 2e-5)):
        flags = manifest(f"checkpoints/{name}/6")["record"]["flags"]
        assert (flags["lr"], flags["epochs"], flags["global_batch_size"]) == (rate, 2, 16)
    assert not [name for name in weights("checkpoints/glm/best") if "lora_rows" in name]
    scored = run("finetune --load-pretrained checkpoints/glm --epochs 0 --experiment-name scored").succeeded()
    best, again = (
        json.loads(Path(each).read_text()) for each in ("runs/glm/results.json", "runs/scored/test_results.json")
    )
    assert again["loss"] == pytest.approx(best["loss"]), scored.output


def test_rows_that_were_trained_on_are_not_called_held_out():
    save_chat_model()
    Path("own.json").write_text(json.dumps({"chat_template": f"{{{{ eos_token }}}}{TEMPLATE}"}))
    scoring = "finetune --load-pretrained ck/glm --epochs 0 --experiment-name scored"
    output = run(f"{CHAT} --train-iters 1 --no-validation --chat-template own.json", scoring).succeeded().output
    assert "chat_template" not in output
    assert "Final evaluation on the training split" in output


QUESTIONS = [[user("river boat.")], [user("night."), assistant("so night"), user("village by the church.")]]


def check_export(name, stop, *export_flags):
    """`predict` and the exported pipeline write the same replies, which end at the token `stop`."""
    write_lines("new.jsonl", [{"messages": QUESTIONS[0]}, {"messages": [*QUESTIONS[1], assistant("is left out")]}])
    export = f"export ck/{name} out --format hf {' '.join(export_flags)}"
    output = run(f"predict ck/{name} new.jsonl --output replies.jsonl", export).succeeded().output
    assert "Transformers loads the export, and gives the checkpoint's ids and outputs" in output
    rows = json_lines("replies.jsonl")
    assert [row["prediction_truncated"] for row in rows] == [False, False]
    chat = transformers.pipeline("text-generation", "out", device="cpu")
    for messages, row in zip(QUESTIONS, rows, strict=True):
        assert row["prediction"].startswith("so")
        assert chat(messages)[0]["generated_text"][-1]["content"].strip() == row["prediction"]
        (written,) = chat(messages, return_tensors=True)
        assert chat.tokenizer.decode(written["generated_token_ids"][-1]) == stop
    return [row["prediction"] for row in rows]


def test_predict_generate_and_the_export_give_the_same_replies():
    save_chat_model()
    run(f"{CHAT} --train-iters 30").succeeded()
    replies = check_export("glm", "<|eot|>")
    assert [row["prediction"] for row in mastercopy.predict("ck/glm", [{"prompt": "river boat."}])] == replies[:1]
    code = Path("out/README.md").read_text().partition("```python")[2].partition("```")[0]
    exec(code, {})

    talk = run("generate --load-pretrained ck/glm", typed="night.\n\nvillage by the church.\n", ranks=2).succeeded()
    first, second = talk.outputs[0].splitlines()[-2:]
    history = [{"messages": [user("night."), assistant(first), user("village by the church.")]}]
    assert [row["prediction"] for row in mastercopy.predict("ck/glm", history)] == [second]
    Path("prompts.txt").write_text("river boat.\n")
    lines = "generate --load-pretrained out --chat --input-file prompts.txt"
    assert json.loads(run(lines).succeeded().output.splitlines()[-1])["text"] == replies[0]


class _Writes(io.StringIO):
    def __init__(self):
        super().__init__()
        self.pieces = []

    def flush(self):
        self.pieces.append(self.getvalue())


def _streamed(flags, typed):
    sys.stdout = written = _Writes()
    _commands([f"generate --load-pretrained chat-model --chat {flags}"], typed)
    return written.pieces


def test_a_reply_is_streamed_and_a_long_conversation_forgets_its_start():
    save_chat_model()
    outcome = launch(_streamed, 1, "--tgt-seq-length 20 --min-tgt-length 20 --system-prompt a", "the river\n" * 6)
    pieces = outcome.succeeded().values[0]
    assert len(set(pieces)) > 60
    assert "\x1b" not in pieces[-1]
    assert "did not read its oldest turns" in outcome.output


@pytest.mark.parametrize("template", ["--chat-template chatml", "--chat-template own.jinja", ""])
def test_a_base_models_chat_tokens_are_trained_under_lora(template):
    """Without the flag, the model has a template of its own, but does not stop at its end token."""
    save_chat_model("llama3", None if template else TEMPLATE, stops=[2])
    _write_terse_chats()
    Path("own.jinja").write_text(TEMPLATE.replace("<|eot|>", "<end_of_turn>"))
    stop = {"chatml": "<|im_end|>", "own.jinja": "<end_of_turn>", "": "<|eot|>"}[template.rpartition(" ")[2]]
    run(f"{CHAT} --train-iters 50 --lora-rank 8 --lr 3e-2 {template} --exit-interval 25").succeeded()
    Path("own.jinja").unlink()
    run("finetune --save ck --resume").succeeded()
    check_export("glm", stop)
    before, after = weights("chat-model"), weights("out")
    token = transformers.AutoTokenizer.from_pretrained("out").convert_tokens_to_ids(stop)
    for table in ("model.embed_tokens.weight", "lm_head.weight"):
        changed = (before[table] != after[table]).any(1).nonzero().flatten().tolist()
        assert token in changed
        assert len(changed) <= 3
    run("finetune --save ck --resume --chat-template other --train-iters 60").refused("--chat-template other")


def test_a_classifier_leaves_out_the_trained_rows_of_an_untied_output_table():
    """They get no gradient, and DDP would then leave their whole bucket unreduced."""
    save_chat_model("llama3", None)
    write_lines(
        "rows.jsonl", [{"text": f"the river rose {number} times", "label": "ab"[number % 2]} for number in range(20)]
    )
    chat = f"{CHAT} --train-iters 1 --lora-rank 2 --chat-template chatml"
    classify = f"finetune --task classify --train-data rows.jsonl --load-pretrained ck/glm {QUICK} --train-iters 3"
    run(chat, f"{classify} --batch-size 2 --experiment-name head", ranks=2).succeeded()
    before, after = weights("ck/glm/best"), weights("ck/head/best")
    rows = [name for name in before if "lora_rows" in name]
    assert len(rows) == 2
    assert [name for name in rows if not before[name].equal(after[name])] == ["model.embed_tokens.lora_rows.weight"]


def test_a_model_that_we_pretrained_learns_to_chat():
    pretrain("--train-iters 1 --max-position-embeddings 128 --experiment-name base", shape=SHAPE).succeeded()
    _write_terse_chats()
    flags = "--load-pretrained ck/base --train-iters 60 --lr 2e-2"
    run(f"{CHAT} {flags}").refused("no chat template", "--chat-template chatml")
    run(f"{CHAT} {flags} --chat-template chatml").succeeded()
    check_export("glm", "<|im_end|>")


def test_a_model_on_transformers_modules_takes_another_models_template():
    donor = save_chat_model()
    folder = zoo.save("gemma3_text")
    run(f"{CHAT} --load-pretrained {folder} --chat-template {donor} --train-iters 30").succeeded()
    check_export("glm", "<|eot|>")


@pytest.mark.parametrize(
    ("layout", "rank"), [("--fp16", 2), ("--bf16 --zero-stage 3", 0), ("--bf16 --model-parallel-size 2", 2)]
)
def test_it_resumes_exactly_under_each_engine(layout, rank):
    save_chat_model()
    plain = f"{CHAT} --lora-rank {rank} --train-iters 4 --eval-interval 2 --chat-template chatml --lr 1e-3"
    flags = f"{plain} {layout}"
    lines = [f"{flags} --experiment-name whole", f"{flags} --exit-interval 3", f"{flags} --resume"]
    run(*lines, ranks=2).succeeded()
    assert_same_files("ck/whole/4", "ck/glm/4")
    run(f"{plain} --experiment-name plain").succeeded()
    assert logged("whole", "loss") == pytest.approx(logged("plain", "loss"), rel=0.03)


@pytest.mark.gpu
def test_it_trains_and_replies_on_a_gpu():
    save_chat_model()
    flags = f"{CHAT} --train-iters 3 --lora-rank 2 --chat-template chatml"
    run(f"{flags} --experiment-name cpu").succeeded()
    with on_gpus():
        asking = "generate --load-pretrained ck/glm --bf16 --prompt river --tgt-seq-length 4"
        run(f"{flags} --bf16", asking, "predict ck/glm chats.jsonl --tgt-seq-length 2 -o out.jsonl").succeeded()
    assert logged("glm", "loss") == pytest.approx(logged("cpu", "loss"), rel=0.03)
    assert len(json_lines("out.jsonl")) == 40


def test_a_dated_template_resumes_on_another_day():
    save_chat_model(template="{{ strftime_now('%d') }}" + TEMPLATE)
    run(f"{CHAT} --train-iters 2 --exit-interval 1 --chat-date 2020-02-02").succeeded()
    assert "  | 02<s>" in run("finetune --save ck --resume").succeeded().output
    run(f"{CHAT} --train-iters 1 --experiment-name today").succeeded()
    assert manifest("ck/today/1")["record"]["flags"]["chat_date"] > "2025"


def test_bad_input_stops_every_rank():
    save_chat_model()
    with open("chats.jsonl", "a") as file:
        file.write('{"messages": [{"role": "robot", "content": "a"}]}\n')
    run(CHAT, ranks=2).refused("chats.jsonl, line 41, message 1", "robot")
    write_lines("chats.jsonl", [{"prompt": "a", "completion": "b"}] * 3)
    run(CHAT).refused("only one distinct conversation", "--no-validation")
    run(CHAT.replace("--train-data chats.jsonl", "")).refused("--train-data is missing")
    run(CHAT.replace("--load-pretrained chat-model", f"{SHAPE} --block-lm")).refused("GLM")
