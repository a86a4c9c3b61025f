"""Finetune a model on a task and evaluate it. With --epochs 0, only evaluate."""

from training import signals

if __name__ == "__main__":
    signals.install_startup_handlers()  # the imports below take seconds

from collections.abc import Sequence

from arguments import FINETUNE, parse
from model.spec import resolve_model_spec
from tasks.registry import find_task
from training.build import build_trainer
from training.finetuning import Finetuning
from training.process import init_distributed, run_as_program
from training.resume import decide_start


def main(argv: Sequence[str] | None = None) -> None:
    with run_as_program(trains=True):
        args = parse(FINETUNE, argv)
        make_task = find_task(args.task)
        init_distributed(args)
        with decide_start(args, saves=bool(args.epochs)) as start:
            spec = resolve_model_spec(args, start.sources, start.checkpoint)
            job = Finetuning(args, spec, make_task, start.sources)
            with build_trainer(args, job.task.model_spec, job, start) as trainer:
                if trainer.train():
                    trainer.checkpointer.load_best()
                    job.report(trainer.engine.model, trainer.progress, trainer.log)


if __name__ == "__main__":
    main()
