"""What `torchsan run COMMAND` does with Ctrl-C."""

import os

from torchsan.cli import command


def test_with_no_terminal_to_ask_as_on_windows_ctrl_c_is_not_sent_again(monkeypatch):
    monkeypatch.delattr(os, "ctermid")
    assert command._is_in_foreground()
