"""Measures the program in this folder. `autotune compile` starts it and sends its job on standard input."""

import os
import queue
import signal
import sys
import threading


def listen(inbox: "queue.SimpleQueue[bytes]") -> None:
    while data := os.read(0, 1 << 20):
        inbox.put(data)
    # The proxy holds the pipe open for as long as it lives, so it is gone, and nobody else will stop us.
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    if len(sys.argv) < 2 or os.getpgrp() != os.getpid():
        sys.exit("This script is started by `autotune compile`; run that instead.")
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=listen, args=[inbox], daemon=True).start()
    request, *paths = sys.argv[1:]
    sys.path += paths

    from autotune.runner.child import serve

    serve(bytes.fromhex(request), inbox.get)


if __name__ == "__main__":
    main()
