"""The options of `sbatch` and `srun`, and reading them as GNU's getopt_long does.

Python's `getopt` has optional values, as in `--exclusive[=user]`, only from 3.14.
"""

from __future__ import annotations

from collections.abc import Sequence

# LETTER/NAME, and then `=` if it needs a value, or `?` if it may have one.
_OF_BOTH = """
    A/account= acctg-freq= bb= bbf= b/begin= D/chdir= cluster-constraint= M/clusters= comment= C/constraint= container=
    container-id= contiguous S/core-spec= cores-per-socket= cpu-freq= cpus-per-gpu= c/cpus-per-task= deadline=
    delay-boot= d/dependency= m/distribution= e/error= x/exclude= exclusive? export= extra= B/extra-node-info= gid=
    gpu-bind= gpu-freq= G/gpus= gpus-per-node= gpus-per-socket= gpus-per-task= gres= gres-flags= h/help hint= H/hold
    i/input= J/job-name= L/licenses= mail-type= mail-user= mcs-label= mem= mem-bind= mem-per-cpu= mem-per-gpu= mincpus=
    network= nice? k/no-kill? F/nodefile= w/nodelist= N/nodes= n/ntasks= ntasks-per-core= ntasks-per-gpu=
    ntasks-per-node= ntasks-per-socket= oom-kill-step? open-mode= o/output= O/overcommit s/oversubscribe p/partition=
    power= prefer= priority= profile= propagate? q/qos= Q/quiet reboot reservation= segment= signal= sockets-per-node=
    spread-job switches= test-only thread-spec= threads-per-core= t/time= time-min= tmp= tres-bind= tres-per-task= uid=
    use-min-nodes v/verbose wckey=
"""
_OF_SBATCH = """
    a/array= batch= export-file= get-user-env? ignore-pbs kill-on-invalid-dep= no-requeue parsable requeue W/wait
    wait-all-nodes= wrap=
"""
_OF_APPORTION = "queue= grace-period= retries= ignore= dry-run replace"
_OF_SRUN = """
    accel-bind= bcast? cpu-bind= X/disable-status epilog= exact het-group= I/immediate? jobid= K/kill-on-bad-exit?
    l/label mpi= multi-prog overlap E/preserve-env prolog= pty? quit-on-interrupt r/relative= resv-ports? slurmd-debug=
    task-epilog= task-prolog= u/unbuffered W/wait= whole x11?
"""
_OTHER_NAMES = {
    "name": "job-name",
    "tasks": "ntasks",
    "tasks-per-node": "ntasks-per-node",
    "workdir": "chdir",
    "cluster": "clusters",
    "share": "oversubscribe",
    "cpu_bind": "cpu-bind",
    "mem_bind": "mem-bind",
}


class Options:
    """The options of one program. The `exact` ones are ours, and must not make Slurm's abbreviations ambiguous."""

    def __init__(self, table: str, exact: str = "") -> None:
        self.kinds: dict[str, str] = {}
        self._by_letter: dict[str, str] = {}
        for entry in (*table.split(), *exact.split()):
            letter, _, name = entry.rstrip("=?").rpartition("/")
            self.kinds[name] = entry[-1] if entry[-1] in "=?" else ""
            self._by_letter[letter] = name
        self._exact = {entry.rstrip("=?") for entry in exact.split()}
        self._spellings = {it: it for it in self.kinds} | {k: it for k, it in _OTHER_NAMES.items() if it in self.kinds}

    def read(self, words: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
        """Each option's full name and value, and the words from the first that is no option. Raises ValueError."""
        found, left = [], list(reversed(words))
        while left and left[-1].startswith("-") and left[-1] != "-":
            word = left.pop()
            if word == "--":
                break
            if word.startswith("--"):
                written, equals, value = word[2:].partition("=")
                name, has_value = self._long(written), bool(equals)
                if has_value and not self.kinds[name]:
                    raise ValueError(f"--{name} takes no value")
            else:
                name, value = self._short(word[1]), word[2:]
                while value and not self.kinds[name]:
                    found.append((name, ""))
                    name, value = self._short(value[0]), value[1:]
                has_value = bool(value)
            if self.kinds[name] == "=" and not has_value:
                if not left:
                    raise ValueError(f"--{name} needs a value")
                value = left.pop()
            found.append((name, value))
        return found, left[::-1]

    def _short(self, letter: str) -> str:
        if letter not in self._by_letter:
            raise ValueError(f"unknown option {'-' + letter!r}")
        return self._by_letter[letter]

    def _long(self, written: str) -> str:
        if written in self._spellings:
            return self._spellings[written]
        fitting = {name for it, name in self._spellings.items() if written and it.startswith(written)}
        names = sorted(fitting - self._exact)
        if len(names) > 1:
            raise ValueError(f"--{written} is ambiguous; it could be --{', --'.join(names)}")
        if not names:
            import difflib  # Here, so that no `srun` waits for it to load.

            close = difflib.get_close_matches(written[:60].lower(), self.kinds, n=1, cutoff=0.7)
            raise ValueError(
                f"unknown option {'--' + written[:60]!r}" + "".join(f"; did you mean --{it}?" for it in close)
            )
        return names[0]


SBATCH = Options(_OF_BOTH + _OF_SBATCH, _OF_APPORTION)
SRUN = Options(_OF_BOTH + _OF_SRUN)
