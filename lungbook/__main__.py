"""The entry point of `python -m lungbook`."""

import os
import sys

from lungbook.cli import main

# `python -m` puts the working directory on the path, where a user's file could shadow a library.
if sys.path[0] == os.getcwd():
    del sys.path[0]
raise SystemExit(main())
