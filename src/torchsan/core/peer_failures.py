"""Tells an error that only follows from another process's finding."""

import re
import traceback

EXIT_ON_FINDING = 66

_PEER_STOPPED = re.compile(
    rf"exit ?(code|status)\s*:? {EXIT_ON_FINDING}\b|^error\[[a-z-]+\]: "
    r"|Connection (closed|reset) by peer|gloo/transport"
    r"|remote process exited|NCCL communicator was aborted",
    re.MULTILINE,
)


def may_follow_from_peer(error: BaseException) -> bool:
    """Whether a launcher, or a rank, fails like this when another process stops at a finding."""
    return _PEER_STOPPED.search("".join(traceback.format_exception_only(error))) is not None
