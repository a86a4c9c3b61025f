"""Run a program on the stand-in device, with every Python process that it starts."""

import os
import shutil
import sys

from tests.standin import STARTUP

USAGE = """usage: python -m tests.standin (PROGRAM.py | -m MODULE | -c CODE | SCRIPT.sh | COMMAND) [its arguments]

Under torchrun: torchrun --nproc_per_node 2 -m tests.standin PROGRAM.py [its arguments]

  STANDIN_COUNTS=FILE   rank 0 writes its launches, waits and host rounds there, as JSON
  STANDIN_ATOMICS=1     sums that a GPU forms by atomic additions differ from run to run
  STANDIN_SM=N          the compute capability, as 75 for a T4; it is 90 otherwise
  STANDIN_PATIENCE=N    seconds that a read may wait behind a collective before it counts as a deadlock"""


def environment():
    """Python imports `startup/sitecustomize.py` before anything else, in every descendant of the program."""
    paths = [STARTUP, STARTUP.parents[2], *filter(None, [os.environ.get("PYTHONPATH")])]
    # PyTorch's C++ would warn that it has no timers for this device.
    variables = {"PYTHON": sys.executable, "TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ}
    if variables.get("STANDIN_COUNTS"):
        variables["STANDIN_COUNTS"] = counts = os.path.abspath(variables["STANDIN_COUNTS"])
        if not os.path.isdir(os.path.dirname(counts)):
            sys.exit(f"error: the folder of STANDIN_COUNTS={counts} does not exist.")
    return variables | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def main(arguments):
    if arguments[:1] and arguments[0].startswith(("--local-rank=", "--local_rank=")):  # older launchers put it first
        arguments = [*arguments[1:], arguments[0]]
    if not arguments or arguments[0] in ("-h", "--help"):
        print(USAGE)
        sys.exit(0 if arguments else 2)
    program = arguments[0]
    if program.endswith(".sh"):
        command = ["bash", *arguments]
    elif program.startswith("-") or program.endswith(".py"):
        command = [sys.executable, *arguments]
    elif found := shutil.which(program, path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])):
        command = [found, *arguments[1:]]
    else:
        sys.exit(f"error: {program!r} is neither a .py or .sh file nor a command.\n\n{USAGE}")
    os.execvpe(command[0], command, environment())


if __name__ == "__main__":
    main(sys.argv[1:])
