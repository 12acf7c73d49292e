"""Wording that the command line, the audit and the services share."""


def counted(count: float, noun: str) -> str:
    whole = round(count)
    return f"{whole:,} {noun}{'' if whole == 1 else 's'}"
