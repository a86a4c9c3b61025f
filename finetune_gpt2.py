"""Finetune a model on a task and evaluate it. With --epochs 0, only evaluate."""

from training import signals

if __name__ == "__main__":
    signals.report_until_listening()  # the imports below take seconds

from collections.abc import Sequence

from arguments import FINETUNE, parse
from tasks.finetuning import Finetuning
from tasks.registry import find_task
from training.blueprint import settle
from training.loop import Trainer
from training.origin import starting
from training.process import as_a_program, join_ranks


def main(argv: Sequence[str] | None = None) -> None:
    with as_a_program(trains=True):
        args = parse(FINETUNE, argv)
        make_task = find_task(args.task)
        join_ranks(args)
        with starting(args, writes_checkpoints=bool(args.epochs)) as origin:
            blueprint = settle(args, origin).with_fitting_length()
            job = Finetuning(blueprint.args, make_task, blueprint.needed_tokenizer, origin)
            with Trainer(blueprint.with_head(job.task.num_classes), origin, job) as trainer:
                job.begin(trainer)
                if trainer.train():
                    job.evaluate_best(trainer)


if __name__ == "__main__":
    main()
