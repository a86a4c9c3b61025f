"""What someone does who was handed an export. It runs as a script, in a process that cannot import our code.

To try another version of Transformers, set COLLEAGUES_PYTHON to an interpreter that has it.
"""

import gc
import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, redirect_stdout, suppress
from io import StringIO
from pathlib import Path

BLOCKED = ("mastercopy", "model", "tasks", "data_utils", "arguments", "mpu", "sentencepiece", "deepspeed")


@contextmanager
def started(environment):
    """Yield `ask`. The colleague imports the libraries once, and answers each question in a fork of that process."""
    command = [environment.get("COLLEAGUES_PYTHON", sys.executable), "-I", __file__]
    environment = environment | {"HF_MODULES_CACHE": "modules"}  # in the folder of each question
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def ask(jobs):
            """Return the result of each job: the name of a function below, and its arguments."""
            Path("jobs.json").write_text(json.dumps(jobs))
            print(Path.cwd(), file=server.stdin, flush=True)
            status = int(server.stdout.readline())
            said = Path("colleague.log").read_text()
            assert status == 0, said[-8000:]
            assert not re.search("MISSING|UNEXPECTED|newly initialized", said), said
            return json.loads(Path("answers.json").read_text())

        yield ask


def by_pipeline(folder, rows, task="text-classification", trusts=True):
    """Each row's labels from the best on, alone and then in padded batches."""
    classify = transformers.pipeline(task, folder, **({"trust_remote_code": True} if trusts else {}))
    return [classify(rows, top_k=None, truncation=True, batch_size=size) for size in (1, 4)]


def by_model(folder, firsts, seconds, trusts=True):
    """The same from the tokenizer and the model, padded on each side."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, trust_remote_code=trusts)
    results = []
    for side in ("right", "left") if trusts else ("right",):
        tokenizer.padding_side = side
        logits = model(**tokenizer(firsts, seconds, padding=True, truncation=True, return_tensors="pt")).logits
        ranked = logits.softmax(1).sort(descending=True)
        pairs = zip(ranked.indices.tolist(), ranked.values.tolist(), strict=True)
        names = model.config.id2label
        results.append([[{"label": names[i], "score": p} for i, p in zip(*pair, strict=True)] for pair in pairs])
    return results


def class_without_trust(folder, auto_class):
    try:
        return type(getattr(transformers, auto_class).from_pretrained(folder)).__name__
    except ValueError:
        return None


def pipeline_without_trust(folder):
    for task in ("text-classification", "sentiment-analysis"):
        with suppress(ValueError):
            return type(transformers.pipeline(task, folder).model).__name__
    return None


def encode(folder, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    return tokenizer(texts, add_special_tokens=False).input_ids


def generate(folder, texts, settings, side="right"):
    """The spans that a GLM writes for each text of one padded batch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True, padding_side=side)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    written = tokenizer.batch_decode(model.generate(**inputs, **settings)[:, inputs.input_ids.shape[1] :])
    return [re.findall(r"<\|startofpiece\|> ?(.*?) ?(?:<\|endof|\[PAD|$)", text, re.S) for text in written]


def run_card(folder, replacements=()):
    """What the code of the model card prints."""
    (code,) = re.findall(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.S)
    for old, new in replacements:
        code = code.replace(old, new)
    with redirect_stdout(StringIO()) as printed:
        exec(code, {})
    return printed.getvalue()


def _answer(folder):
    signal.alarm(600)
    os.chdir(folder)
    log = os.open("colleague.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    jobs = json.loads(Path("jobs.json").read_text())
    with torch.no_grad():
        answers = {key: globals()[name](*more) for key, (name, *more) in jobs.items()}
    Path("answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    sys.modules |= dict.fromkeys(BLOCKED)
    gc.disable()
    with redirect_stdout(sys.stderr):
        import torch
        import transformers
        import transformers.pipelines
    gc.freeze()
    gc.enable()

    torch.set_num_threads(1)
    for line in sys.stdin:
        fork = multiprocessing.get_context("fork").Process(target=_answer, args=[line.removesuffix("\n")])
        fork.start()
        fork.join()
        print(fork.exitcode, flush=True)
