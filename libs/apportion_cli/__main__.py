"""`python -m apportion_cli`."""

from apportion_cli.main import main

main(prog_name="apportion")
