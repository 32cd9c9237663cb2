"""The entry point, with the settings that suit the command's own process and that a library must not impose."""

import atexit
import gc
import os

lazy from epiduck import cli


def main() -> None:
    # Idle BLAS threads otherwise spin for longer than a small query takes, from the moment NumPy loads.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
    # Python's last collections would walk every object that the libraries made, only to free memory.
    atexit.register(gc.freeze)
    cli.main()


if __name__ == "__main__":
    main()
