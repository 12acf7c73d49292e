"""The commands that a job's owner uses every day."""

from apportion_cli.commands.jobs import changes, interactive, logs, run, submit, wait

COMMANDS = (*run.COMMANDS, *submit.COMMANDS, *wait.COMMANDS, *interactive.COMMANDS, *logs.COMMANDS, *changes.COMMANDS)
