"""`python -m rlpatch` is the same as the `rlpatch` command."""

import sys

from rlpatch.tools.cli import main

sys.exit(main())
