"""Sparing the children of a rank, such as a grid's cells, the seconds that a new interpreter takes for its imports."""

import multiprocessing
import os
import signal
import subprocess
import sys

import commands

_POPEN = subprocess.Popen


def fork_our_commands():
    """From now on, a `python -m mastercopy` that this process starts is a fork of it."""
    subprocess.Popen = lambda command, **more: (_Fork if "mastercopy" in command else _POPEN)(command, **more)


def _run(arguments, environment, streams, prepare):
    os.environ.clear()
    os.environ.update(environment)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    for number, stream in enumerate(streams, start=1):
        os.dup2(stream.fileno(), number)
    prepare()
    commands.main(arguments)


class _Fork:
    """As much of `subprocess.Popen` as our launcher uses."""

    def __init__(self, command, env, stdin, stdout, stderr, preexec_fn):
        arguments = command[command.index("mastercopy") + 1 :], env, (stdout, stderr), preexec_fn
        self._process = multiprocessing.get_context("fork").Process(target=_run, args=arguments)
        self._process.start()

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("mastercopy", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self._process.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)
