"""The command `ringfold`. The program replaces this process, so its signals and status are ours."""

import os
import signal
import sys


def main() -> None:
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    program = os.path.join(os.path.dirname(__file__), "bin/ringfold")
    try:
        os.execv(program, [program, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"ringfold: cannot run {program}: {error.strerror}")


if __name__ == "__main__":
    main()
