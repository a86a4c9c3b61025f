"""Exporting a model with its task: the pipeline and the model card.

1. commands/export.py opens the checkpoint and a hidden folder.
   `recorded_task` (tasks/recorded.py) rebuilds the task, as it does for `predict`.
2. `export_model` (huggingface.py) merges any LoRA, and then rounds the weights.
3. `Family.write_huggingface` writes the weights, config and tokenizer, with the help of model/export/.
4. The code that the folder carries is copied from model/export/remote_code/ and this package, with
   tasks/choices/pattern.py. It is a second implementation, so tests check each against the other.
5. `write_card` adds the README.
6. `prove_export` (proof.py) has Transformers load the folder, and compares its ids and outputs with ours.
7. The folder is renamed into place.

A pipeline applies the task's pattern, and not the tokenizer. The folder can then still generate text,
and without the folder's code `pipeline` refuses instead of adding a random head.
"""
