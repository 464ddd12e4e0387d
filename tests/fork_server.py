"""Runs `python ARGUMENTS` in a fork of a process that has imported torch, which saves seconds.

A fork has its own folder, environment, arguments and streams, and ends as any Python does. It
cannot show what happens as Python starts, or before torch is imported.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

LONGEST_MESSAGE = 200_000


def python(*arguments, cwd, preload=("torch",), stdin="", env=None, timeout=300):
    """Like `subprocess.run`, for a script or `-m MODULE`, with the modules of `preload` imported."""
    arguments = list(map(str, arguments))
    server = _server(tuple(preload))
    request = json.dumps([arguments, str(cwd), {**os.environ, **(env or {})}])
    (its_in, to_in), (from_out, its_out), (from_err, its_err) = os.pipe(), os.pipe(), os.pipe()
    socket.send_fds(server, [request.encode()], [its_in, its_out, its_err])
    for descriptor in (its_in, its_out, its_err):
        os.close(descriptor)
    pid = int(server.recv(20))
    with ThreadPoolExecutor(4) as pool:
        pool.submit(_write, to_in, stdin)
        status = pool.submit(server.recv, 20)
        outputs = [pool.submit(_read, descriptor) for descriptor in (from_out, from_err)]
        try:
            stdout, stderr = (output.result(timeout) for output in outputs)
            return subprocess.CompletedProcess(
                arguments, int(status.result(timeout)), stdout, stderr
            )
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            raise


def _write(descriptor, text):
    with contextlib.suppress(BrokenPipeError), open(descriptor, "w") as stream:
        stream.write(text)


def _read(descriptor):
    with open(descriptor) as stream:
        return stream.read()


@functools.cache
def _server(preload):
    ours, its = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with its:
        command = [sys.executable, __file__, str(its.fileno()), *preload]
        # Pipes, as each fork inherits Python's view of its streams.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, pass_fds=[its.fileno()], text=True, **pipes)
    atexit.register(lambda: (ours.close(), process.communicate()))
    assert ours.recv(20) == b"ready", process.stdout.read()
    return ours


def _warm_up(preload):
    gc.disable()
    for name in ("torchsan.cli", *preload):
        importlib.import_module(name)
    if "torch" in preload:
        with sys.modules["torchsan"].guard():  # Loads the checks.
            pass
    # Taking the libraries apart, in Python and then in C++, would be half of a fork's time.
    libraries = [dict(vars(module)) for module in list(sys.modules.values())]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(libraries))
    if hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)
    gc.freeze()  # A collection in a fork would copy every page that holds an object.
    gc.enable()


def _serve(channel):
    """Returns in each fork, with its arguments."""
    channel.send(b"ready")
    while True:
        request, streams, *_ = socket.recv_fds(channel, LONGEST_MESSAGE, 3)
        if not request:
            os._exit(0)
        if (pid := os.fork()) == 0:
            break
        for descriptor in streams:
            os.close(descriptor)
        channel.send(b"%d" % pid)
        channel.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    channel.close()
    os.setsid()
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    arguments, folder, environment = json.loads(request)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    return arguments


def _run(arguments):
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], os.getcwd()
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.realpath(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    _warm_up(sys.argv[2:])
    _run(_serve(socket.socket(fileno=int(sys.argv[1]))))
