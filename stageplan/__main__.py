"""`python -m stageplan`, which is also how torchrun starts it."""

from stageplan.cli.main import main

main()
