"""`python -m wootz`, the same as the `wootz` command."""

import sys

from wootz.cli import main

sys.exit(main())
