import sys

from rlpatch.tools.cli import main

sys.exit(main())
