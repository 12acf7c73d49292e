"""Batch scripts for Slurm, on two real agents."""

import json
import socket
import sys
import textwrap
from pathlib import Path

import nats
import pytest

from apportion.client import Client
from apportion.messages import Script
from apportion_agent.steps import link
from tests.support.up import Up
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, needs_servers):
    """A replica with 2 GPUs has a node to itself."""
    with Up(tmp_path_factory.mktemp("cluster")) as up:
        up.start("--no-agent", "--scoring", "cpu")
        up.apply({"queues": [{"name": "lab"}]})
        for name in ("one", "two"):
            up.agent(name, "--gpu", "2", "--cpu", "8", "--memory", "16Gi", "--address", "127.0.0.1")
        yield up


@pytest.fixture
def submit(cluster, tmp_path, monkeypatch, call):
    """Submits the text from the test's folder, and returns the command's output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("APPORTION_NATS_URL", cluster.nats_url)

    def submit(text, *options, arguments=(), shell="/bin/bash", status=0):
        Path("job.sh").write_text(f"#!{shell}\n{textwrap.dedent(text).lstrip()}")
        return call("submit", *options, "job.sh", *arguments, status=status)

    return submit


@pytest.fixture
def on_two_nodes(submit):
    """Runs the text to its end, and returns the lines of its output."""

    def run(text, *options, status=0):
        submit(text, "-N2", "--gres=gpu:2", "--ntasks-per-node=2", "-o", "out", "--wait", *options, status=status)
        return Path("out").read_text().splitlines()

    return run


def test_a_script_is_stored_as_it_was_and_gets_what_it_asks_for(submit, call, tmp_path, monkeypatch):
    monkeypatch.setenv("FROM_HERE", "yes")
    text = """
        #SBATCH --job-name=stored  # its name
        #SBATCH --gres gpu:2 -c 3
        #SBATCH --mem=500 --time=90
        #SBATCH --mail-type=END
        echo "$SLURM_JOB_NAME $SLURM_JOB_ID $SLURM_CPUS_PER_TASK $SLURM_GPUS_ON_NODE $CUDA_VISIBLE_DEVICES ${RANK-none}"
        echo "$PWD $SLURM_SUBMIT_DIR $FROM_HERE $# $2" >&2
        exit 7
    """
    said = submit(text, "--hold", "-t", "10", arguments=["--mem", "a b"])
    assert said.out == "Submitted batch job stored\n"
    assert "job.sh, line 5: --mail-type=END: ignored" in said.err
    Path("job.sh").unlink()
    job = json.loads(call("get", "job", "stored", "-o", "json").out)
    job = job[0] if isinstance(job, list) else job
    assert (job["resources"], job["timeLimitSeconds"]) == ({"gpu": 2, "cpu": 3, "memory": "500Mi"}, 600)
    assert (job["state"], job["command"]) == ("pending", ["job.sh", "--mem", "a b"])
    call("resume", "stored")
    call("wait", "stored", status=7)
    (output,) = tmp_path.glob("slurm-*.out")
    number = int(output.stem.removeprefix("slurm-"))
    assert sorted(output.read_text().splitlines()) == [
        f"{tmp_path} {tmp_path} yes 2 a b",
        f"stored {number} 3 2 0,1 none",
    ]


def test_arrays_and_dependencies(submit):
    first = submit("sleep 0.3; echo ready > prepared", "--parsable").out.strip()
    text = """
        #SBATCH --array=1-5:2%2
        #SBATCH -o %x-%2a.out
        #SBATCH -J sweep
        echo $(cat prepared) $SLURM_ARRAY_TASK_{ID,COUNT,MIN,MAX,STEP} $((SLURM_ARRAY_JOB_ID > 0))
    """
    submit(text, f"--dependency=afterok:{first}", "--wait")
    for index in (1, 3, 5):
        assert Path(f"sweep-0{index}.out").read_text() == f"ready {index} 3 1 5 2 1\n"


def test_a_script_that_cannot_be_honoured_submits_nothing(submit, call):
    said = submit("#SBATCH -J refused\n#SBATCH --mem=lots\n#SBATCH --begin=22:00\ntrue", status=2)
    assert "line 3: --mem=lots" in said.err
    assert "line 4: --begin=22:00" in said.err
    shown = submit("#SBATCH -J refused\n#SBATCH --begin=22:00\ntrue", "--ignore", "begin", "--dry-run")
    assert "name: refused" in shown.out
    call("get", "job", "refused", status=2)


def test_srun_starts_tasks_on_the_nodes_of_the_job(on_two_nodes, tmp_path):
    lines = on_two_nodes("""
        echo once $SLURM_NNODES $SLURM_NTASKS $SLURM_TASKS_PER_NODE $SLURM_JOB_NODELIST
        mkdir sub; cd sub; export LATER=set
        show() { echo $SLURM_{PROCID,LOCALID,NODEID,NTASKS} $SLURMD_NODENAME $APPORTION_NODE $LATER $PWD; }
        export -f show
        srun -l bash -c show | sort
        srun --gpus-per-task=1 printenv CUDA_VISIBLE_DEVICES | sort | xargs
        for node in $(scontrol show hostnames $SLURM_JOB_NODELIST); do
            srun --nodes=1 --ntasks=1 -w $node sh -c 'test -d $TMPDIR && echo $SLURMD_NODENAME $APPORTION_REPLICA'
        done
        seq 100000 | srun -n2 wc -l
        srun -n2 -o task-%t.out printenv SLURM_STEP_ID; cat task-[01].out
    """)
    first, second = lines[0].split()[-1].split(",")
    assert {first, second} == {"one", "two"}
    nodes = [first, first, second, second]
    assert lines == [
        f"once 2 4 2(x2) {first},{second}",
        *(f"{n}: {n} {n % 2} {n // 2} 4 {node} {node} set {tmp_path}/sub" for n, node in enumerate(nodes)),
        "0 0 1 1",
        *(f"{first} 0", f"{second} 1", "100000", "100000", "5", "5"),
    ]


def test_statuses_signals_and_refusals_of_srun(on_two_nodes):
    text = """
        exec 2>errors
        srun sh -c 'exit $SLURM_PROCID'; echo $?
        srun -K sh -c '[ $SLURM_PROCID = 3 ] && exit 9; exec sleep 600'; echo $?
        srun -n1 no-such-program; echo $?
        srun --frobnicate true; echo $?
        srun -N3 -n3 true; echo $?
        srun -n2 sh -c 'trap "exit 5" USR1; touch up$SLURM_PROCID; sleep 600 & wait' &
        until [ -e up0 -a -e up1 ]; do sleep 0.02; done; kill -USR1 $!; wait $!; echo $?
        srun yes | head -1
        exit 3
    """
    assert on_two_nodes(text, status=3) == ["3", "9", "127", "1", "1", "5", "y"]
    errors = Path("errors").read_text()
    for part in ("task 3: exited with status 3", "since task 3 failed", "'no-such-program'", "--frobnicate", "3 nodes"):
        assert part in errors


def test_concurrent_steps_get_their_own_gpus_and_wait_for_room(on_two_nodes):
    lines = on_two_nodes("""
        for step in 1 2 3 4; do
            srun -N1 -n1 --gpus=1 --exclusive sh -c '
                touch $SLURMD_NODENAME-$CUDA_VISIBLE_DEVICES.gpu; until [ -e go ]; do sleep 0.02; done' &
        done
        until [ $(ls | grep -c gpu) = 4 ]; do sleep 0.02; done
        srun -n1 --overlap echo overlaps
        srun -n1 ls go 2>note &
        until [ -s note ]; do sleep 0.02; done
        touch go; wait; echo *.gpu
    """)
    assert lines == ["overlaps", "go", "one-0.gpu one-1.gpu two-0.gpu two-1.gpu"]
    assert "waits for CPUs or GPUs" in Path("note").read_text()


@pytest.mark.parametrize("gpus", [1, 2])
def test_tasks_meet_at_the_first_host_also_if_they_share_a_node(submit, gpus):
    """As `torchrun` scripts do, here in a login shell, whose profile may replace PATH."""
    Path("meet.py").write_text(
        textwrap.dedent("""
        import os, sys, time
        from multiprocessing.connection import Client, Listener
        if os.environ["SLURM_PROCID"] == "0":
            with Listener((sys.argv[1], 0)) as listener:
                open("port.new", "w").write(str(listener.address[1]))
                os.rename("port.new", "port")
                print("met", listener.accept().recv())
        else:
            while not os.path.exists("port"):
                time.sleep(0.02)
            Client((sys.argv[1], int(open("port").read()))).send(os.environ["APPORTION_REPLICA"])
        """)
    )
    text = f"""
        #SBATCH --nodes=2 --gpus-per-node={gpus} --output=out
        srun {sys.executable} meet.py $(scontrol show hostname | head -n 1)
    """
    submit(text, "--wait", shell="/bin/bash -l")
    assert Path("out").read_text().endswith("met 1\n")


def test_a_stop_gives_each_task_one_signal_and_its_grace(submit, call):
    Path("save.py").write_text(
        textwrap.dedent("""
        import os, signal, time
        got = []
        signal.signal(signal.SIGTERM, lambda *_: got.append(1))
        open("up" + os.environ["SLURM_PROCID"], "w")
        while not got:
            time.sleep(0.02)
        time.sleep(1.5)
        print("saved after", len(got))
        """)
    )
    submit(f"srun {sys.executable} save.py", "-N2", "--gpus=4", "-J", "saving", "-o", "out")
    wait_until(lambda: Path("up0").exists() and Path("up1").exists())
    call("cancel", "saving")
    call("wait", "saving", status=1)
    assert Path("out").read_text().splitlines() == ["saved after 1"] * 2


def test_a_retry_runs_the_script_again_with_all_its_nodes(on_two_nodes):
    lines = on_two_nodes("srun -n2 printenv APPORTION_REPLICA | sort; [ -e tried ] || ! touch tried", "--retries=1")
    assert [line for line in lines if line.isdecimal()] == ["0", "1", "0", "1"]


def test_only_the_job_can_start_steps_in_it(submit, call):
    submit(
        "cp $TMPDIR/.slurm/job new; mv new job; until [ -e go ]; do sleep 0.02; done; srun true", "-N2", "-J", "closed"
    )
    wait_until(Path("job").exists)
    secret, _, nodes, _ = json.loads(Path("job").read_text())
    order = {
        "command": ["touch", "entered"],
        "env": {},
        "inherit": [],
        "folder": str(Path.cwd()),
        "umask": 0,
        "scratch": "?",
    }
    for endpoint in (node[2] for node in nodes):
        with pytest.raises(ConnectionError, match="no part of this job"):
            link.connect(endpoint, "0" * 32)
        with socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2]))) as plain:
            plain.sendall(json.dumps(order).encode())
    for command in (["history"], ["get", "jobs"], ["events"]):
        assert secret not in call(*command, "-o", "json").out
    Path("go").touch()
    call("wait", "closed")
    assert not Path("entered").exists()


async def test_from_python_and_from_nats(cluster, tmp_path):
    script = Script(text="#!/bin/sh\n#SBATCH -J twice -o out\necho $1", arguments=["hi"], workdir=str(tmp_path))
    async with Client.connect(cluster.nats_url) as client:
        names = [(await client.submit_script(script)).job.name for _ in range(2)]
        assert names[0] == "twice" != names[1]
        connection = await nats.connect(cluster.nats_url)
        asked = {"text": script.text, "arguments": ["hi"], "workdir": str(tmp_path), "options": ["-J", "plain"]}
        read = json.loads((await connection.request("apportion.v1.get.script-job", json.dumps(asked).encode())).data)
        await connection.request("apportion.v1.submit", json.dumps({"jobs": [read["job"]]}).encode(), timeout=10)
        await connection.close()
        for name in (*names, "plain"):
            assert (await client.wait(name)).state == "succeeded"
    assert (tmp_path / "out").read_text().splitlines().count("hi") == 3


def test_a_snapshot_hides_a_script_from_those_who_may_not_see_commands(cluster, submit, call, monkeypatch):
    submit("echo swordfish", "-J", "secret", "--constraint=absent")
    assert "swordfish" in call("snapshot").out
    viewer = cluster.json("credential", "issue", "watcher", "--role", "viewer")["url"]
    with monkeypatch.context() as patch:
        patch.setenv("APPORTION_NATS_URL", viewer)
        hidden = call("snapshot").out
    assert "name: secret" in hidden
    assert "swordfish" not in hidden
    Path("hidden.yaml").write_text(hidden)
    assert {it["effect"] for it in json.loads(call("apply", "-f", "hidden.yaml", "-o", "json").out)["results"]} == {
        "unchanged"
    }


def test_run_points_to_submit(submit, call):
    Path("x.sh").write_text("#!/bin/sh\n#SBATCH --gpus=2\ntrue\n")
    for command, is_warned in ((["bash", "-e", "x.sh"], True), (["./x.sh"], True), (["cat", "x.sh"], False)):
        assert ("`apportion submit" in call("run", "--here", "-d", "--", *command).err) == is_warned


def test_an_edited_script_replaces_the_job_of_its_name(submit, call):
    options = "-J", "edited", "-o", "out", "--wait"
    submit("echo old; exit 1", *options, status=1)
    assert "submit --replace" in call("rerun", "edited").err
    call("wait", "edited", status=1)
    assert submit("echo new", *options, "--replace", "--parsable").out == "edited\n"
    assert [it for it in Path("out").read_text().split() if it in ("old", "new")] == ["old", "old", "new"]
    assert "the name edited is taken, so this job is edited-" in submit("true", *options).err


@pytest.mark.parametrize("asks", ["--gres=gpu:3", "--mem=500G", "-N3 --gres=gpu:2"])
def test_a_request_that_no_node_can_meet_is_warned_of(submit, call, asks):
    done = submit("true", "--parsable", *asks.split())
    call("cancel", done.out.strip())
    assert "cannot start on the nodes that there are" in done.err


def test_the_commands_of_slurm_point_to_ours(call):
    assert "`apportion get jobs --active`" in call("squeue", status=2).err
