"""How a program ended, in words for the closing line. None stands for a normal end."""

import signal

from torchsan.core.ledger import sanitizer_errors


def of_exception(ending: BaseException | None) -> str | None:
    if ending is None or sanitizer_errors(ending):
        return None  # The finding says it all.
    if isinstance(ending, SystemExit):
        code = ending.code
        return of_status(code if isinstance(code, int) else int(code is not None))
    if isinstance(ending, KeyboardInterrupt):
        return "the program was interrupted"
    return f"the program crashed with {type(ending).__name__}"


def of_status(status: int) -> str | None:
    """A negative status is the number of a signal, as in `subprocess`."""
    if status >= 0:
        return f"the program exited with status {status:d}" if status else None
    names = {each.value: each.name for each in signal.Signals}
    return f"the program was killed by {names.get(-status, f'signal {-status}')}"
