"""`python repl.py STORE` is equivalent to `epiduck repl STORE`. The REPL is implemented in `console/`."""

import sys

from epiduck.cli import main

if __name__ == "__main__":
    main(["repl", *sys.argv[1:]])
