"""What someone does who was handed an export. It runs as a script, in a process that cannot import our code.

To try another version of Transformers, set COLLEAGUES_PYTHON to an interpreter that has it.
"""

import json
import re
import subprocess
import sys
from contextlib import redirect_stdout, suppress
from io import StringIO
from pathlib import Path

BLOCKED = ("mastercopy", "model", "tasks", "data_utils", "arguments", "mpu", "sentencepiece", "deepspeed")


def ask(jobs, environment):
    """Return the result of each job: the name of a function below, and its arguments."""
    Path("jobs.json").write_text(json.dumps(jobs))
    environment = environment | {"HF_MODULES_CACHE": str(Path("modules").absolute())}
    command = [environment.get("COLLEAGUES_PYTHON", sys.executable), "-I", __file__]
    streams = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    done = subprocess.run(command, env=environment, timeout=600, **streams)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    assert not re.search("MISSING|UNEXPECTED|newly initialized", done.stderr), done.stderr
    return json.loads(Path("answers.json").read_text())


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


if __name__ == "__main__":
    sys.modules |= dict.fromkeys(BLOCKED)
    import torch
    import transformers

    torch.set_num_threads(1)
    with torch.no_grad():
        answers = {
            key: globals()[name](*more) for key, (name, *more) in json.loads(Path("jobs.json").read_text()).items()
        }
    Path("answers.json").write_text(json.dumps(answers))
