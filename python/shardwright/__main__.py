"""The `shardwright` command."""

import os
import signal
import sys

from . import _native


def main() -> int:
    """Runs the command line, and returns its exit status."""
    # The command handles Ctrl-C itself, and uses this Python where it needs JAX.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ.setdefault("SHARDWRIGHT_PYTHON", sys.executable)
    return _native.main(["shardwright", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
