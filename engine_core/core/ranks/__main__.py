"""A rank above 0. It makes the calls that arrive on its standard input, and exits when that closes.

The socket joins it to its parent alone, so both sides trust what they unpickle.
"""

import os
import select
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from engine_core.proto.errors import EngineError
from engine_core.proto.launch import lasting_objects


def main() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with lasting_objects():  # slow, since it imports torch
        from engine_core.core.ranks.follower import Follower

    follower = Follower(rank=int(sys.argv[1]), page_pipe=Connection(int(sys.argv[2])))
    pipe: Connection[Any, Any] = Connection(sys.stdin.fileno())
    try:
        while True:
            method, arguments, answered = pipe.recv()
            try:
                answer = getattr(follower, method)(*arguments)
            except EngineError as error:
                if not answered:
                    sys.exit(f"Rank {follower.rank} failed: {error}")
                answer = error
            if answered:
                pipe.send(answer)
    except (EOFError, ConnectionError):
        os._exit(0)


def _exit_with_parent() -> None:
    hangups = select.poll()
    hangups.register(sys.stdin, select.POLLHUP)
    hangups.poll()
    os._exit(0)


if __name__ == "__main__":
    main()
