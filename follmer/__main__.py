"""`python -m follmer`."""

from follmer.cli import main

raise SystemExit(main())
