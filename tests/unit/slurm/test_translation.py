"""From a batch script to a job."""

import re

import pytest

from apportion.cluster import Job
from apportion.errors import BadInputError
from apportion.messages import Script
from apportion.mistakes import in_job
from apportion.slurm.options import SBATCH
from apportion.slurm.targets import Site
from apportion.slurm.translation import translate
from tests.support.paths import ROOT

LABELS = {
    "class": {"H100", "small"},
    "gpu-model": {"NVIDIA A100-SXM4-80GB", "NVIDIA A10", "NVIDIA RTX A1000"},
    "ib": {"true", "false"},
    "rack": {"r1", "r2"},
}
SITE = Site({"lab"}, LABELS)


def read(*lines, site=SITE, **fields):
    text = "".join(["#!/bin/bash\n", *(f"#SBATCH {line}\n" for line in lines), "true\n"])
    return translate(Script(**{"text": text, "file": "x.sh", "workdir": "/project"} | fields), site)


def job(*lines, **fields):
    return read(*lines, **fields).job.model_dump(mode="json")


def refusal(*lines, **fields):
    with pytest.raises(BadInputError) as raised:
        read(*lines, **fields)
    return str(raised.value)


@pytest.mark.parametrize(
    "line",
    [
        *("--time=90", "--time 90", "-t90", "-t 90", "-Ht 90", '--time="90"', "--time '90'", "\t--time=90\t"),
        *("--time=90 # it's long", "--time=90#comment", "--time=5 --time=90", "--time=90:00", "--time=1:30:00"),
        *("--time=01:30:00", "--time=0-1:30", "--time=0-01:30:00", "--time=0:90:0", "--time\xa090"),
    ],
)
def test_forms_of_an_option(line):
    assert job(line)["timeLimit"] == "1h30m"


@pytest.mark.parametrize(
    ("written", "limit"),
    [("10:30", "10m30s"), ("2-12", "2d12h"), ("96:00:00", "4d"), ("0", None), ("UNLIMITED", None), ("-1", None)],
)
def test_times(written, limit):
    assert job(f"--time={written}")["timeLimit"] == limit


@pytest.mark.parametrize(
    ("line", "replicas", "resources", "tasks"),
    [
        ("-J defaults", 1, {}, None),
        ("--mem=4000", 1, {"memory": "4000Mi"}, None),
        ("--mem=4g", 1, {"memory": "4Gi"}, None),
        ("--mem=4GB", 1, {"memory": "4Gi"}, None),
        ("--mem=2049K", 1, {"memory": "3Mi"}, None),
        ("--mem=1T --tmp=20G", 1, {"memory": "1Ti", "disk": "20Gi"}, None),
        ("--mem=0", 1, {"memory": "100%"}, None),
        ("--mem-per-cpu=2G -n2 --cpus-per-t=3", 1, {"cpu": 6, "memory": "12Gi"}, "2"),
        ("--mem-per-gpu=3G --cpus-per-gpu=4 -G2", 1, {"gpu": 2, "cpu": 8, "memory": "6Gi"}, None),
        ("-N2 -n5 -c2", 2, {"cpu": 6, "memory": "6Gi"}, "5"),
        ("-N2 -n1", 1, {}, "1"),
        ("-N 2-4 --tasks-per-node=3", 2, {"cpu": 3, "memory": "3Gi"}, "6"),
        ("-n8 --ntasks-per-node=4", 2, {"cpu": 4, "memory": "4Gi"}, "8"),
        ("--gres=gpu", 1, {"gpu": 1}, None),
        ("--gres=gpu:0", 1, {}, None),
        ("--gres=gpu:2,fpga:3 -N2", 2, {"gpu": 2, "fpga": 3}, None),
        ("--gpus=3 -N2", 2, {"gpu": 2}, None),
        ("--gpus=8 --gpus-per-node=4", 2, {"gpu": 4}, None),
        ("--gpus-per-task=2 --ntasks-per-node=2 -N2", 2, {"gpu": 4, "cpu": 2, "memory": "2Gi"}, "4"),
        ("--gpus=2 --gpus-per-task=1", 1, {"gpu": 2, "cpu": 2, "memory": "2Gi"}, "2"),
        ("--gpus=2 --ntasks-per-gpu=2", 1, {"gpu": 2, "cpu": 4, "memory": "4Gi"}, "4"),
        ("--gpus-per-socket=2 --sockets-per-node=2", 1, {"gpu": 4}, None),
        ("--exclusive", 1, {"cpu": "100%", "memory": "100%"}, None),
    ],
)
def test_sizes(line, replicas, resources, tasks):
    found = job(line)
    assert (found["replicas"], found["resources"]) == (replicas, {"cpu": 1, "memory": "1Gi"} | resources)
    assert (found["env"].get("SLURM_NTASKS"), found["restartAll"]) == (tasks, replicas > 1)


@pytest.mark.parametrize(
    ("line", "require"),
    [
        ("--gres=gpu:h100:2", {"class": ["H100"]}),
        ("--gpus=a100:1", {"gpu-model": ["NVIDIA A100-SXM4-80GB"]}),
        ("--gres=gpu:v100", {"class": ["v100"]}),
        ('-C "[h100|small|absent]"', {"class": ["H100", "small"]}),
        ("-C 'ib&(r1|r2)'", {"ib": ["true"], "rack": ["r1", "r2"]}),
        ("-C zone=b", {"zone": ["b"]}),
        ("--partition=h100", {"class": ["H100"]}),
    ],
)
def test_types_and_constraints_become_labels(line, require):
    assert job(line)["require"] == require


@pytest.mark.parametrize(
    ("line", "nodes"),
    [
        ("-n32", 1),
        ("-n33", 2),
        ("-n12 -c10", 4),
        ("-G16", 2),
        ("-n6 --gpus-per-task=3", 3),
        ("-n1 -G16", 1),
        ("-c64", 1),
    ],
)
def test_without_a_number_of_nodes_it_gets_as_few_as_will_do(line, nodes):
    found = read(line, site=SITE._replace(largest={"cpu": 32, "gpu": 8}))
    assert (found.job.replicas, len(found.warnings)) == (nodes, nodes > 1)


def test_the_example_of_the_manual():
    text = re.search(r"(?s)```sh\n(.*?)```", (ROOT / "docs" / "slurm.md").read_text())[1]
    found = read(text=text, site=Site({"vision", "other"}, {}))
    assert (found.job.name, found.job.queue, found.job.replicas, found.warnings) == ("train", "vision", 2, [])


def test_the_queue():
    site = Site({"gpu", "vision"}, {})
    assert job("-A vision", "-p gpu", site=site)["queue"] == "gpu"
    assert job("-p gpu", options=["-A", "vision"], site=site)["queue"] == "vision"
    other = read("-p long,normal", "-A vision", site=site)
    assert other.job.queue == "vision"
    assert other.warnings == ["x.sh, line 2: --partition=long,normal: ignored; the job goes to the queue vision"]
    assert "names no queue; give --partition" in refusal(site=site)
    assert "line 2: --partition=lap: it names no queue of yours; you may use lab" in refusal("-p lap")
    assert job("-p gpu", site=Site({"lab"}, {}, is_confined=True))["queue"] == "lab"


def test_the_command_line_overrides_variables_and_those_the_script():
    lines, env = ("--time=1", "--mem-per-cpu=1G", "-J a"), {"SBATCH_TIMELIMIT": "2", "SBATCH_JOB_NAME": "b c"}
    found = job(*lines, env=env, options=["-t3", "--mem", "5G"])
    assert (found["timeLimit"], found["resources"]["memory"], found["name"]) == ("3m", "5Gi", "b-c")
    assert found["env"]["SLURM_JOB_NAME"] == "b c"


def test_arrays_dependencies_and_files():
    found = job("-a [1-9:4]%2", "-d afterok:a:b,afternotok:c,d", "-D runs", "-J 5%", "-e %x/%j_%4a.%t%%%q", "--hold")
    assert (found["array"]["indices"], found["array"]["parallel"], found["paused"]) == ("1,5,9", 2, True)
    assert (found["after"], found["afterFailure"], found["afterAny"]) == (["a", "b"], ["c"], ["d"])
    assert (found["workdir"], found["env"]["SLURM_SUBMIT_DIR"]) == ("/project/runs", "/project")
    assert (found["output"], found["errorOutput"]) == ("slurm-%A_%a.out", "5%%/%i_%4a.0%%%%q")
    assert job()["output"] == "slurm-%i.out"
    assert job(workdir=None)["output"] is None


@pytest.mark.parametrize(
    ("export", "passed"),
    [("NONE", {}), ("A", {"A": "1"}), ("C=3", {"C": "3"}), ("ALL,A='x,y'", {"A": "x,y", "B": "2"})],
)
def test_export(export, passed):
    env = job(env={"A": "1", "B": "2"}, options=[f"--export={export}"])["env"]
    assert {name: value for name, value in env.items() if not name.startswith("SLURM_")} == passed


@pytest.mark.parametrize(("mark", "end"), [("\ufeff", "\n"), ("", "\r\n"), ("\ufeff", "\r\n"), ("\ufeff", "\r")])
def test_a_script_from_another_system_is_the_same_job(mark, end):
    text = "#!/bin/bash\n\n  \n# a comment\n#SBATCH --mem=2G\n#SBATCH -J x\necho\n"
    assert read(text=mark + text.replace("\n", end)) == read(text=text)


def test_lines_that_slurm_ignores_are_named():
    found = read(text="#!/bin/sh\n##SBATCH -N3\n# SBATCH -N3\n #SBATCH -N4\nset -e\n#SBATCH -N5\n#SBATCH -G1\n")
    assert found.job.replicas == 1
    assert found.warnings == [
        "x.sh, lines 6 and 7: ignored, as in Slurm: it comes after the first command, on line 5",
        "x.sh, line 4: ignored, as in Slurm: the line must start with #SBATCH, in capitals",
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--time=1h", "expected MINUTES"),
        ("--time=99999-0", "too long"),
        ("--mem=4 G", "'G' is not an option"),
        ("--mem=", "needs a value"),
        ("--mem=1G --mem-per-cpu=1G", "cannot be used with --mem"),
        ("--gpu=2", "ambiguous"),
        ("--gress=gpu:2", "did you mean --gres?"),
        ("\u2013gres=gpu:2", "typographic dash"),
        ("--gres=gpu:1.5", "no whole number"),
        ("--gres=gpu:-1", "expected NAME"),
        ("--gres=gpu:$N", "expected NAME"),
        ("--gres=gpu:a100:1,gpu:v100:1", "of one type"),
        ("--gpus=$N", "expected"),
        ("--gres=gpu:h100:1 -C small", "can be both"),
        ("-C 'h100*2'", "only forms"),
        ("-C 'h100|r1'", "of one label"),
        ("-N0", "whole number"),
        ("-N 200000", "100,000"),
        ("-N1 -n8 --ntasks-per-node=2", "do not fit"),
        ("--array=5-1", "backwards"),
        ("--array=0-100000", "maximum"),
        ("-d singleton", "not supported"),
        ("-d afterok:", "name is missing"),
        ("-d afterok:a?afterok:b", "not supported"),
        ("-w node1", "--ignore nodelist"),
        ("-J 'open", "quote"),
        ("-D ~/runs", "not expanded"),
        ("hetjob", "heterogeneous"),
    ],
)
def test_a_refusal_names_its_line(line, cause):
    assert re.match(rf"x\.sh, line 3: .*{re.escape(cause)}", refusal("-J fine", line))


def test_ignore_lets_a_script_through_and_says_so():
    found = read("-w node1", "--container-image=x", options=["--ignore=nodelist,container-image"])
    assert sorted(it.partition(":")[0] for it in found.warnings) == ["x.sh, line 2", "x.sh, line 3"]


@pytest.mark.parametrize("name", sorted(SBATCH.kinds))
def test_no_option_is_dropped_in_silence(name):
    """It changes the job, or is named, or is one that asks for nothing."""
    for_the_command = "parsable wait quiet verbose dry-run test-only replace ignore"
    asks_nothing = f"{for_the_command} ignore-pbs requeue comment wait-all-nodes"
    line = f"--{name}" + ("=2G" if name == "tmp" else "=2" if SBATCH.kinds[name] == "=" else "")
    try:
        found = read(line, env={"A": "1"})
    except BadInputError as error:
        found = error
    plain = read(env={"A": "1"}).job
    is_named = "line 2" in str(getattr(found, "warnings", found))
    assert is_named or found.job.model_copy(update={"script": plain.script}) != plain or name in asks_nothing.split()


def test_what_is_no_slurm_script_is_refused():
    assert "is empty" in refusal(text=" \n")
    assert "line 2: #PBS lines are not read" in refusal(text="#!/bin/sh\n#PBS -l ngpus=2\ntrue")
    assert "more than 1,000 lines" in refusal(*["-N1"] * 1001)


def test_a_message_does_not_repeat_what_may_be_secret():
    assert "swordfish" not in refusal("--export=ALL,1TOKEN=swordfish") + refusal("--export=A=1 B=swordfish")


def test_a_job_that_is_given_a_script_directly_is_warned_of_its_lines():
    direct = Job(name="j", queue="q", command=["x.sh"], script="#!/bin/sh\n#SBATCH -G2\n")
    assert ["`apportion submit`" in it for it in in_job(direct)] == [True]
    assert not list(in_job(read("-G2").job))
