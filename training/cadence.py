"""How long a finetuning run is, and after which steps it validates and saves."""

import math
from dataclasses import dataclass

from arguments import Settings
from mastercopy.runs.record import Progress


def _interval(args: Settings, name: str) -> int:
    """Return `--eval-interval` or `--save-interval`, or 0. A run in epochs has one only if it was given."""
    return getattr(args, name) if args.counts_iterations or args.is_set(name) else 0


@dataclass(frozen=True)
class Cadence:
    """A run in epochs goes by their ends, and by any given intervals too. A run in iterations has only intervals."""

    args: Settings
    epoch_size: int  # in examples
    step_size: int  # the global batch. An epoch's last step takes the examples that are left

    @staticmethod
    def ever_validates(args: Settings) -> bool:
        is_reached = args.counts_iterations or _interval(args, "eval_interval") or (args.epochs or 0) >= args.eval_epoch
        return bool(is_reached) and not args.only_scores

    def steps_left(self, progress: Progress) -> int:
        if self.args.counts_iterations:
            return max(0, self.args.train_iters - progress.iteration)
        epochs = self.args.epochs or 0
        if progress.samples >= epochs * self.epoch_size:
            return 0
        epoch, start = divmod(progress.samples, self.epoch_size)
        in_later_epochs = (epochs - epoch - 1) * math.ceil(self.epoch_size / self.step_size)
        return math.ceil((self.epoch_size - start) / self.step_size) + in_later_epochs

    def fraction_done(self, progress: Progress) -> float | None:
        return progress.samples / (self.args.epochs * self.epoch_size) if self.args.epochs else None

    def validates_at(self, progress: Progress) -> bool:
        return self._is_due(progress, self.args.eval_epoch, _interval(self.args, "eval_interval"))

    def saves_at(self, progress: Progress) -> bool:
        return self._is_due(progress, self.args.save_epoch, _interval(self.args, "save_interval"))

    def _is_due(self, progress: Progress, epochs: int, iterations: int) -> bool:
        if iterations and progress.iteration % iterations == 0:
            return True
        if (iterations or self.args.counts_iterations) and not self.steps_left(progress):
            return True
        return not self.args.counts_iterations and progress.samples % (epochs * self.epoch_size) == 0

    @property
    def _validates_within_epochs(self) -> bool:
        return self.args.counts_iterations or _interval(self.args, "eval_interval") > 0

    def name(self, iteration: int, epoch: int) -> str:
        """Name the moment of a validation for the log: "epoch 2", or "iteration 50"."""
        return f"iteration {iteration}" if self._validates_within_epochs else f"epoch {epoch}"

    def describe(self, progress: Progress) -> str:
        """As `name`, with the run's length: "epoch 2 of 3"."""
        total = progress.iteration + self.steps_left(progress) if self._validates_within_epochs else self.args.epochs
        return f"{self.name(progress.iteration, progress.samples // self.epoch_size)} of {total}"
