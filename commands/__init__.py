"""The `mastercopy` subcommands, one module each, imported only when run."""

import errno
import importlib
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack

import mastercopy
from mastercopy.errors import MastercopyError, did_you_mean, printable
from mastercopy.runtime.messages import print_warnings
from training import signals

_COMMANDS = {
    "demo": ("commands.demo", "pretrain and finetune a small GLM, with no download"),
    "selftest": ("commands.selftest", "check that this machine or cluster trains, saves and resumes correctly"),
    "pretrain": ("pretrain_gpt2", "pretrain a GPT-2 or GLM"),
    "finetune": ("finetune_gpt2", "finetune on a task, or evaluate"),
    "predict": ("commands.predict", "label a file's rows with a finetuned model"),
    "generate": ("generate_samples", "continue a text, fill its masks, or chat"),
    "grid": ("commands.grid", "finetune over a grid of settings, and summarise it"),
    "scripts": ("commands.scripts", "list the shell scripts, or run one"),
    "inspect": ("commands.inspect", "show what a checkpoint really holds"),
    "verify": ("commands.verify", "exit with 0 only if a checkpoint is whole"),
    "diff": ("commands.diff", "compare two checkpoints"),
    "replay": ("commands.replay", "train a --deterministic run again from a checkpoint, and compare every step"),
    "average": ("commands.average", "average the weights of several checkpoints"),
    "import": ("commands.import_", "convert a checkpoint of 2021 GLM, DeepSpeed, PyTorch or a Trainer"),
    "export": ("commands.export", "write a checkpoint in another format"),
}
_PREFIX = __name__.removesuffix("commands")  # "mastercopy.trainer." in a wheel
_OF_THE_OUTPUT = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE)  # write errors that carry no file name
_WITH_CHILD_PROCESSES = ("selftest", "grid", "scripts")  # these commands forward signals to their children


def main(argv: Sequence[str]) -> None:
    name = argv[0] if argv else "--help"
    if name.startswith(("--local-rank=", "--local_rank=")) and len(argv) > 1:  # launchers put this flag first
        main([argv[1], name, *argv[2:]])
    elif name in ("-h", "--help"):
        print("usage: mastercopy COMMAND [--help]\n")
        print("\n".join(f"  {command:10}{purpose}" for command, (_, purpose) in _COMMANDS.items()))
    elif name == "--version":
        print(mastercopy.__version__)
    elif name not in _COMMANDS:
        sys.exit(f"error: {printable(name)} is not one of {', '.join(_COMMANDS)}.{did_you_mean(name, _COMMANDS)}")
    else:
        print_warnings()
        try:
            _run(name, argv[1:])
        except (MastercopyError, OSError) as error:
            if isinstance(error, OSError) and not (error.filename or error.errno in _OF_THE_OUTPUT):
                raise
            sys.exit(f"error: {printable(error)}")
        except KeyboardInterrupt:
            print(f"Ctrl-C ended `mastercopy {name}`.", file=sys.stderr)
            sys.exit(128 + signal.SIGINT)


def _run(name: str, argv: Sequence[str]) -> None:
    """Run a command, so that a signal ends it with a message and leaves no partial files."""
    with ExitStack() as stack:
        if name in ("pretrain", "finetune"):
            stack.callback(signals.restore, signals.install_startup_handlers())
        elif name not in _WITH_CHILD_PROCESSES:
            stack.enter_context(signals.listening(phase=f"`mastercopy {name}`."))
        importlib.import_module(_PREFIX + _COMMANDS[name][0]).main(argv)
