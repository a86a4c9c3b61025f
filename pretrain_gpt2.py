"""Pretrain a GPT-2, or with --block-lm a GLM."""

from training import signals

if __name__ == "__main__":
    signals.report_until_listening()  # the imports below take seconds

from argparse import Namespace
from collections.abc import Sequence

from arguments import PRETRAIN, Settings, as_settings, parse
from tasks.pretraining import Pretraining
from training.blueprint import settle
from training.loop import Trainer
from training.origin import starting
from training.process import as_a_program, join_ranks
from training.run_log import describe
from utils import print_rank_0


def initialize_distributed(args: Settings | Namespace) -> None:
    join_ranks(as_settings(args))


def main(argv: Sequence[str] | None = None) -> None:
    with as_a_program(trains=True):
        args = parse(PRETRAIN, argv)
        initialize_distributed(args)
        with starting(args) as origin:
            blueprint = settle(args, origin).with_fitting_length()
            job = Pretraining(blueprint.args, blueprint.needed_tokenizer)
            with Trainer(blueprint, origin, job) as trainer:
                if job.is_finished(trainer.progress):
                    trainer.save()
                if trainer.train() and job.test:
                    print_rank_0(f"Test: {describe(job.evaluate(trainer.model, job.test))}")


if __name__ == "__main__":
    main()
