"""Entry point for `python -m mefa`."""

from mefa.cli import main

main()
