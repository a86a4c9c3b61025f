"""Pretrain a GPT-2, a Llama or, with --block-lm, a GLM."""

from training import signals

if __name__ == "__main__":
    signals.install_startup_handlers()  # the imports below take seconds

from argparse import Namespace
from collections.abc import Sequence
from functools import partial

from arguments import PRETRAIN, Settings, as_settings, parse
from mastercopy.functions import Result
from mastercopy.runtime import ranks
from model.spec import resolve_model_spec
from training.build import build_trainer
from training.pretraining import Pretraining
from training.process import configure_process, init_distributed, join_ranks, run_as_program, tune_process
from training.rerunning import continue_if_same
from training.resume import RunStart, run_from_start
from training.run_log import format_metrics


def initialize_distributed(args: Settings | Namespace) -> None:
    """Set up the device, the process groups and the random streams, for a user's own script."""
    init_distributed(as_settings(args))


def main(argv: Sequence[str] | None = None) -> None:
    with run_as_program(trains=True):
        tune_process()
        run(parse(PRETRAIN, argv))


def run(args: Settings) -> Result:
    join_ranks(args)
    return continue_if_same(partial(run_from_start, _pretrain), args)


def _pretrain(start: RunStart) -> Result:
    configure_process(start.args)
    spec = resolve_model_spec(start.args, start.sources, start.checkpoint)
    job = Pretraining(start.args, spec, start.record)
    with build_trainer(spec, job, start) as trainer:
        # Save a checkpoint even if there is no step left to train.
        if job.is_finished(trainer.progress) and not trainer.progress.owes_validation:
            trainer.save()
        test = job.evaluate(trainer.engine.model, job.test) if trainer.train() and job.test else {}
        if test:
            ranks.log(f"Test: {format_metrics(test)}")
        return trainer.result(trainer.log.latest_metrics() | {f"test_{name}": test[name] for name in test})


if __name__ == "__main__":
    main()
