"""Transformers' Trainer on a table, with mastercopy's default recipe and held-out rows."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mastercopy.runtime.device import has_gpu
from tasks.table.holding_out import held_out, key_of, quantile_strata


class Table(NamedTuple):
    """A public table, and how to train on it."""

    task: str
    train: str
    test: str
    columns: tuple[str, ...]  # the texts, and last the label
    has_header: bool


def train(table: Table, folder: Path, model: str) -> Any:
    """Do what `mastercopy finetune` does with a table. Return a function that scores the table's test file."""
    import datasets
    import pandas
    import transformers
    from scipy import stats
    from sklearn import metrics

    *texts, label = table.columns
    regresses = table.task == "regress"
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def read(name: str) -> Any:
        return pandas.read_csv(folder / name, names=None if table.has_header else table.columns)

    rows = read(table.train)
    labels = sorted(set(rows[label]))
    strata = quantile_strata(rows[label].to_numpy()) if regresses else np.searchsorted(labels, rows[label])
    is_held_out = held_out(np.array(list(map(key_of, rows[texts].to_numpy())), np.uint64), strata)
    mean, scale = (rows[label][~is_held_out].mean(), rows[label][~is_held_out].std(ddof=0)) if regresses else (0, 1)

    def dataset(frame: Any) -> Any:
        targets = (frame[label] - mean) / scale if regresses else np.searchsorted(labels, frame[label])
        encoded = tokenizer(*(frame[text].tolist() for text in texts), truncation=True)
        lengths = list(map(len, encoded["input_ids"]))
        return datasets.Dataset.from_dict({**encoded, "labels": targets.tolist(), "length": lengths})

    def score(output: Any) -> dict[str, float]:
        true, logits = output.label_ids, output.predictions
        if regresses:
            error = scale * metrics.root_mean_squared_error(true, logits[:, 0])
            correlations = {
                "pearson": stats.pearsonr(true, logits[:, 0]),
                "spearman": stats.spearmanr(true, logits[:, 0]),
            }
            return {"rmse": error} | {name: each.statistic for name, each in correlations.items()}
        best = logits.argmax(1)
        return {"f1-macro": metrics.f1_score(true, best, average="macro"), "accuracy": 100 * (true == best).mean()}

    settings: dict[str, Any] = {
        "num_train_epochs": 3,
        "per_device_train_batch_size": 16,
        "per_device_eval_batch_size": 64,
        "learning_rate": 5e-5,
        "warmup_steps": 0.1,
        "weight_decay": 0.01,
        "train_sampling_strategy": "group_by_length",  # its fastest setting: next to nothing is padding
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "save_total_limit": 1,
        "load_best_model_at_end": True,
        "metric_for_best_model": "rmse" if regresses else "f1-macro",
        "greater_is_better": not regresses,
        "use_cpu": not has_gpu(),
        "disable_tqdm": True,
        "report_to": [],
    }
    transformers.set_seed(1234)
    outputs = 1 if regresses else len(labels)
    trainer = transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=outputs),
        transformers.TrainingArguments("trainer", seed=1234, **settings),
        train_dataset=dataset(rows[~is_held_out]),
        eval_dataset=dataset(rows[is_held_out]),
        processing_class=tokenizer,
        compute_metrics=score,
    )
    trainer.train()
    trainer.evaluate()
    return lambda: score(trainer.predict(dataset(read(table.test))))
