"""Ctrl-C and `kill` end a command promptly, even in the middle of a compiled loop."""

import os
import signal
import socket
import sys
import threading
import time

INTERRUPTED = 130
GRACE_SECONDS = 2
_SHOW_CURSOR = b"\x1b[?25h\n"


def stop_on_signals() -> None:
    """Raise `KeyboardInterrupt`, so that the command tidies up. If it cannot in time, exit.

    Python runs a handler only between its own instructions, and XLA may not return for minutes.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    heard, told = socket.socketpair()
    told.setblocking(False)
    signal.set_wakeup_fd(told.detach())
    threading.Thread(target=_exit_soon_after, args=[heard], daemon=True).start()


def _exit_soon_after(heard: socket.socket) -> None:
    while heard.recv(1)[0] not in (signal.SIGINT, signal.SIGTERM):
        pass
    time.sleep(GRACE_SECONDS)
    if sys.stderr.isatty():
        os.write(sys.stderr.fileno(), _SHOW_CURSOR)  # which a progress bar has hidden
    os._exit(INTERRUPTED)
