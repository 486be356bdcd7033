"""`python -m tensorpost`."""

import sys

from tensorpost.cli.main import main

sys.exit(main())
