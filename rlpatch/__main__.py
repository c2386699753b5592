import sys

from rlpatch.cli import main

sys.exit(main())
