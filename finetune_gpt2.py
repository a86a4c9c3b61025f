"""Finetune a model on a task and evaluate it. With --epochs 0, only evaluate."""

from training import signals

if __name__ == "__main__":
    signals.install_startup_handlers()  # the imports below take seconds

from collections.abc import Sequence
from functools import partial

from arguments import FINETUNE, Settings, parse
from mastercopy.functions import Result
from model.spec import resolve_model_spec
from tasks.recorded import task_maker
from tasks.registry import find_task
from training.build import build_trainer
from training.finetuning import Finetuning
from training.process import configure_process, join_ranks, run_as_program, tune_process
from training.rerunning import continue_if_same
from training.resume import RunStart, run_from_start


def main(argv: Sequence[str] | None = None) -> None:
    with run_as_program(trains=True):
        tune_process()
        run(parse(FINETUNE, argv))


def run(args: Settings) -> Result:
    if args.task or not (args.may_continue or args.load_pretrained):
        find_task(args.task)  # reject an unknown task before any download
    join_ranks(args)
    return continue_if_same(partial(run_from_start, _finetune), args)


def _finetune(start: RunStart) -> Result:
    configure_process(start.args)
    make_task = task_maker(start.args, start.sources)
    spec = resolve_model_spec(start.args, start.sources, start.checkpoint)
    job = Finetuning(start.args, spec, make_task, start.sources)
    with build_trainer(job.task.model_spec, job, start) as trainer:
        if not trainer.train():
            return trainer.result(trainer.log.latest_metrics())
        trainer.checkpointer.load_best()
        return trainer.result(job.report(trainer.engine.model, trainer.progress, trainer.log))


if __name__ == "__main__":
    main()
