"""The `kvrelay` command, for a program that starts it: it drains when its standard input closes.

So it cannot outlive that program, however the program ends.
"""

import os
import signal
import sys
import threading

from kvrelay_cli.main import main


def _stop_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):  # not `sys.stdin`, whose lock would be held at exit
        pass
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    main()
