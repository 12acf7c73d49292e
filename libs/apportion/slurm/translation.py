"""The job that a batch script stands for.

Every option is honoured, or named. One that could give the job less than it asks for, or start it where or when it must
not run, is refused. Any other gets a warning.
"""

import posixpath
import re
from collections.abc import Callable
from functools import cache, partial

from pydantic import TypeAdapter, ValidationError

from apportion.cluster import Job
from apportion.errors import BadInputError
from apportion.jobs.indices import as_in_slurm
from apportion.jobs.output_paths import literal
from apportion.messages import Script, ScriptJob
from apportion.model import build, describe
from apportion.slurm import values
from apportion.slurm.directives import Directives, tidy
from apportion.slurm.sizes import sizes
from apportion.slurm.targets import Site, targets

_MAX_NAME = 200
_HONOURED = """
    job-name queue partition account qos nodes ntasks ntasks-per-node ntasks-per-gpu cpus-per-task cpus-per-gpu mincpus
    mem mem-per-cpu mem-per-gpu tmp gres gpus gpus-per-node gpus-per-task gpus-per-socket gpu-bind exclusive time array
    dependency constraint prefer chdir output error export hold priority grace-period retries
"""
# The command reads these, or they ask for what happens anyway.
_WITHOUT_EFFECT = """
    parsable wait quiet verbose dry-run test-only replace ignore ignore-pbs requeue comment wait-all-nodes
"""
_REFUSED = {
    "nodelist nodefile": "nodes cannot be chosen by name; give them a label, and use --constraint",
    "begin deadline": "a job cannot wait for a time of day; use --hold, and `apportion resume`",
    "licenses": "licences are not counted",
    "container container-id": "a script cannot have an image; use `apportion run --image`",
    "input": "a job has no standard input; redirect it in the script",
    "export-file": "use --export",
    "tres-per-task": "use --cpus-per-task and --gpus-per-task",
    "uid gid": "a job runs as its submitter",
    "bb bbf": "there are no burst buffers",
    "batch": "all its nodes are alike; use --constraint",
    "wrap help": "it belongs on the command line",
}
_IGNORED = {
    "mail-type mail-user": "no mail is sent; use `apportion wait`, or a webhook",
    "signal": "at its time limit the job gets SIGTERM, and then its --grace-period",
    "no-requeue": "a job that is evicted, or whose node is lost, runs again",
    "exclude": "the job may run on those nodes; use --constraint",
    "reservation": "a job uses the reservations of its queue without asking",
    "nice": "use --priority, where higher goes first",
    "time-min": "the job waits for all of its --time",
    "hint threads-per-core ntasks-per-core": "a CPU is a hardware thread",
    "kill-on-invalid-dep": "a job that can never start is always cancelled",
    "open-mode": "output is always appended",
}
_AS_IT_IS = {("open-mode", "append"), ("kill-on-invalid-dep", "yes"), ("mail-type", "none"), ("input", "/dev/null")}
_CAUSES = {name: cause for names, cause in (_REFUSED | _IGNORED).items() for name in names.split()}
_DEPENDENCIES = {"afterok": "after", "afterany": "after_any", "afternotok": "after_failure"}
_OUR_PATTERNS = {"j": "i", "J": "i", "A": "A", "a": "a", "N": "N", "u": "u"}


def translate(script: Script, site: Site) -> ScriptJob:
    """Raises BadInputError, with a line for each problem."""
    text = tidy(script.text)
    if not text.strip():
        raise BadInputError(f"{script.file} is empty")
    options = Directives(script.file, text, script.options, script.env)
    if not text.startswith("#!"):
        options.warnings.append(f"{script.file} does not start with #!, so bash runs it")
    _name_the_rest(options)
    size = sizes(options, site.largest)
    queue, require, prefer = targets(options, size.replicas, size.gpu_models, site)
    title = options.get("job-name", str) or posixpath.basename(script.file)
    workdir = options.get("chdir", _checked("workdir", partial(_folder, script.workdir))) or script.workdir
    array = options.get("array", _checked("array", _array))
    fields = {
        "name": "-".join(re.findall(r"[A-Za-z0-9._-]+", title))[:_MAX_NAME].lstrip("-.") or "script",
        "replicas": size.replicas,
        "resources": size.resources,
        "time_limit": options.get("time", _checked("time_limit", _time_limit)),
        "priority": options.get("priority", _checked("priority", str)),
        "grace_period": options.get("grace-period", _checked("grace_period", str)),
        "retries": options.get("retries", _checked("retries", str)),
        "env": _environment(options, script, title, str(array or "")) | size.env,
        **(options.get("dependency", _dependencies) or {}),
        **_outputs(options, title, has_workdir=bool(workdir), is_array=bool(array)),
    }
    options.require_no_problems()
    job = build(
        Job,
        **fields,
        queue=queue,
        require=require,
        prefer=prefer,
        command=[script.file, *script.arguments],
        script=text,
        workdir=workdir,
        array=array,
        paused="hold" in options,
        restart_all=size.replicas > 1,
    )
    return ScriptJob(job=job, warnings=options.warnings)


def _name_the_rest(options: Directives) -> None:
    for name, given in options.given.items():
        is_used = name in (_HONOURED + _WITHOUT_EFFECT).split() or (name, given.value.lower()) in _AS_IT_IS
        if any(name in names.split() for names in _REFUSED) and not is_used:
            options.refuse(name, f"{_CAUSES[name]}; to submit the script without it, give --ignore {name}")
        elif not is_used:
            options.warn(name, f"ignored; {_CAUSES.get(name, 'Apportion has nothing like it')}")
        if name in ("chdir", "output", "error", "job-name") and "$" in given.value:
            options.warn(name, "as in Slurm, variables are not expanded here")


def _checked(field: str, read: Callable[[str], object]) -> Callable[[str], object]:
    """Checks the value as the job will, so that a refusal can name its line."""

    def read_and_check(text: str) -> object:
        try:
            _adapter(field).validate_python(value := read(text))
        except ValidationError as error:
            raise ValueError(describe(error).partition("\n")[0]) from None
        return value

    return read_and_check


@cache
def _adapter(field: str) -> TypeAdapter[object]:
    return TypeAdapter(Job.model_fields[field].rebuild_annotation())


def _array(text: str) -> str:
    """Slurm also takes `[0-9]%2`, and `%0` for no limit."""
    return as_in_slurm(re.sub(r"^\[(.*)\]", r"\1", text.strip()).removesuffix("%0"))


def _time_limit(text: str) -> str | None:
    return f"{seconds}s" if (seconds := values.seconds(text)) else None


def _folder(submitted_in: str | None, folder: str) -> str:
    if folder.startswith("~"):
        raise ValueError("'~' is not expanded; write the full path")
    return posixpath.join(submitted_in or "", folder)


def _dependencies(text: str) -> dict[str, object]:
    if "?" in text:
        raise ValueError("a job waits for all of its dependencies; '?', for any of them, is not supported")
    found: dict[str, list[str]] = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        kind, *names = entry.split(":")
        if not names and kind.lower() not in (*_DEPENDENCIES, "singleton"):  # Slurm's oldest form.
            kind, names = "afterany", [kind]
        if kind.lower() not in _DEPENDENCIES:
            raise ValueError(f"{kind!r:.60} is not supported; afterok, afterany and afternotok are")
        if not names or not all(map(str.strip, names)):
            raise ValueError("a job's name is missing")
        found.setdefault(_DEPENDENCIES[kind.lower()], []).extend(names)
    return {field: _checked(field, str)(",".join(names)) for field, names in found.items()}


def _outputs(options: Directives, title: str, *, has_workdir: bool, is_array: bool) -> dict[str, object]:
    def path(pattern: str) -> str:
        if not has_workdir and not pattern.startswith("/"):
            raise ValueError("a relative path needs a workdir")
        return _our_pattern(pattern, title)

    default = ("slurm-%A_%a.out" if is_array else "slurm-%i.out") if has_workdir else None
    output, error = (options.get(name, _checked("output", path)) for name in ("output", "error"))
    return {"output": output or default, "error_output": error}


def _our_pattern(pattern: str, title: str) -> str:
    """As in Slurm, a backslash turns all patterns off, and a percent sign that starts none stays as it is."""

    def translated(found: re.Match[str]) -> str:
        width, letter = min(int(found[1] or 0), 10), found[2]
        if letter in _OUR_PATTERNS:
            return f"%{width or ''}{_OUR_PATTERNS[letter]}"
        first = "0".zfill(width)
        return literal({"%": "%", "x": title, "s": "batch", "t": first, "n": first}.get(letter, found[0]))

    if "\\" in pattern:
        return literal(pattern.replace("\\", ""))
    return "/dev/null" if pattern == "none" else re.sub(r"%([0-9]{0,9})(.?)", translated, pattern)


def _environment(options: Directives, script: Script, title: str, array: str) -> dict[str, str]:
    exported = options.get("export", lambda text: _checked_variables(values.exported(text, script.env)))
    env = dict(script.env if exported is None else exported)
    if env.pop("CUDA_VISIBLE_DEVICES", None) is not None and exported is not None:
        options.warn("export", "CUDA_VISIBLE_DEVICES is ignored, since it names the job's own GPUs")
    step = re.search(r":\s*([0-9]+)", array)
    own = {
        "SLURM_JOB_NAME": title,
        "SLURM_SUBMIT_DIR": script.workdir,
        "SLURM_SUBMIT_HOST": script.env.get("SLURM_SUBMIT_HOST"),
        "SLURM_JOB_ACCOUNT": options.get("account", str),
        "SLURM_JOB_QOS": options.get("qos", str),
        "SLURM_JOB_DEPENDENCY": options.get("dependency", str),
        "SLURM_ARRAY_TASK_STEP": array and (step[1] if step and "," not in array else "1"),
    }
    return env | {name: value for name, value in own.items() if value}


def _checked_variables(env: dict[str, str]) -> dict[str, str]:
    _checked("env", lambda _: env)("")
    return env
