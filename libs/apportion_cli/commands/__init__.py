"""The subcommands. Whatever loads NumPy, Numba, FastStream or asyncpg is imported by the command that needs it."""
