"""`sandfleet record`, and the replay of what it writes on every backend."""

import datetime as dt
import gzip
import json
import random
import stat

from harness import schemas
from harness.client import unique
from harness.replays import Replay, write_lines

PLOT = "import matplotlib.pyplot as plt\nplt.plot([1, rate, 2])\nplt.savefig('plot.png')\nplt.show()"
ASK = "rate = lookup('EUR', day=3)\ntry:\n    lookup('XXX')\nexcept Exception as error:\n    print(error)\nrate"


def lines_of(done):
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def run_an_agent(client):
    big = "import random\nopen('big', 'wb').write(random.Random(1).randbytes(1_200_000))"
    uri = client.run(big)["artifacts"][0]["uri"]
    session = client.session("agent")
    files = [{"path": "in/a.csv", "text": "1,2\n"}, {"path": "b", "data": b"\xff\0"}, {"path": "big", "uri": uri}]
    session.ok(op="write_files", files=files)
    job = session.send(ASK, tools=["lookup"])
    for name, answer in [("EUR", {"value": 1.5}), ("XXX", {"error": "no such currency"})]:
        event = client.replies.until(
            lambda name=name: next((event for event in client.events(job) if event["args"] == [name]), None), "a call"
        )
        client.call({"op": "tool_result", "target": job, "call": event["call"], **answer})
    assert client.result(job)["stdout"] == "no such currency\n"
    assert len(session.ok(PLOT)["artifacts"]) == 2
    session.ok("sha256sum big b; cat in/a.csv", language="bash")
    session.ok("for n in range(5000): print(n, object())")
    assert session.run("object().missing")["status"] == "error"
    session.ok(op="list_files", recursive=True)
    assert session.job(op="read_file", path="absent")["status"] == "rejected"
    session.ok(op="close")


def test_a_run_on_docker_replays_the_same_elsewhere(new_fleet, tmp_path):
    docker = new_fleet("docker")
    docker.start_worker()
    run_an_agent(docker.client("msgpack"))
    recording = tmp_path / "agent.jsonl.gz"
    done = docker.command("record", "--session", "agent", "-o", recording)
    assert (done.returncode, done.stderr) == (0, "sandfleet: recorded 9 jobs\n")
    assert stat.S_IMODE(recording.stat().st_mode) == 0o600
    lines = [json.loads(line) for line in gzip.decompress(recording.read_bytes()).splitlines()]
    for line in lines:
        schemas.validate("recording", line)
    big = lines[0]["job"]["files"][2]
    assert big == {"path": "big", "data": schemas.as_json(random.Random(1).randbytes(1_200_000))}
    assert lines[1]["tool_calls"] == [
        {"name": "lookup", "args": ["EUR"], "kwargs": {"day": 3}, "value": 1.5},
        {"name": "lookup", "args": ["XXX"], "kwargs": {}, "error": "no such currency"},
    ]
    docker.close()  # With its store.

    for backend in "e2b", "bwrap":
        fleet = new_fleet(backend)
        fleet.start_worker()
        replay = Replay(fleet, recording, "--backend", backend)
        assert replay.counts == (0, 9, 0, 0, 0), replay
        assert {record.body["backend"] for record in fleet.client().audit.read_all()} - {None} == {backend}

    lines[1]["tool_calls"][0] |= {"value": 2.5, "kwargs": {"day": 4}}
    lines[4]["job"]["code"] = "for n in range(5000): print(n + (n == 2500), object())"  # In the part that a reply cuts.
    replay = Replay(fleet, write_lines(tmp_path / "altered", lines))
    assert replay.differences() == {
        ("agent", 2): ["value", "tool_calls"],
        ("agent", 3): ["artifacts"],
        ("agent", 5): ["stdout"],
        ("agent", 7): ["value"],
    }, replay


def test_inputs_and_long_output_are_recorded_from_s3(new_fleet, services):
    fleet = new_fleet("bwrap", env={"SANDFLEET_STORE": f"s3://{services.s3.bucket}/{unique('record')}"})
    fleet.start_worker()
    client = fleet.client()
    uri = client.run("open('big', 'w').write('x' * 1_200_000)")["artifacts"][0]["uri"]
    code = "for n in range(len(open('in').read()) // 20): print(n)"
    result = client.session("agent").ok(code, files=[{"path": "in", "uri": uri}])
    assert uri.startswith("s3://") and result["stdout_ref"]["uri"].startswith("s3://")
    [line] = lines_of(fleet.command("record", "--session", "agent"))
    assert line["job"]["files"] == [{"path": "in", "data": schemas.as_json(b"x" * 1_200_000)}]
    assert Replay(fleet, "-", stdin=json.dumps(line)).counts == (0, 1, 0, 0, 0)
    line["job"]["code"] = code.replace("print(n)", "print(n + (n == 30_000))")  # In the part that a reply cuts.
    assert Replay(fleet, "-", stdin=json.dumps(line)).differences() == {("agent", 1): ["stdout"]}


def test_times_pids_and_what_a_restore_lost_before_are_no_differences(new_fleet):
    fleet = new_fleet("bwrap")
    fleet.start_worker()
    session = fleet.client().session("agent")
    session.ok("rows = (n for n in [1])")
    session.ok(op="make_folder", path="a")
    session.ok(op="write_files", files=[{"path": "a/b", "text": "b"}])
    session.ok(op="move_file", path="a/b", to="c")
    session.ok(op="stat_file", path="c")
    session.ok(op="suspend")
    assert session.ok("1")["lost"] == ["rows"]
    session.ok(op="spawn", argv=["true"])
    lines = lines_of(fleet.command("record", "--session", "agent"))
    lines[-1]["result"]["value"]["pid"] += 1

    def replay():
        return Replay(fleet, "-", stdin="".join(json.dumps(line) + "\n" for line in lines))

    same = replay()
    assert same.counts == (0, 8, 0, 0, 0) and "spawned programs" in same.runs["agent"]["note"]
    lines[4]["result"]["value"]["size"] += 1
    lines[6]["result"]["lost"] = []
    assert replay().counts == (2, 5, 1, 0, 2)


def test_which_jobs_are_recorded(new_fleet, tmp_path):
    fleet = new_fleet("bwrap")
    worker = fleet.start_worker()
    client = fleet.client()
    first = {"id": "first", "session": "a,b", "code": "n = globals().get('n', 0) + 1"}
    client.call(first)
    client.call(first)
    client.call({"id": "second", "session": "a,b", "timeout": 1})
    middle = dt.datetime.now(dt.UTC).isoformat()
    client.call({"id": "second", "session": "a,b", "code": "n"})
    client.send({"id": "elsewhere", "code": "2", "reply_to": fleet.create_topic("replies.mine")})
    client.reader("replies.mine").wait()

    def ids(*argv):
        return [line["job"]["id"] for line in lines_of(fleet.command("record", *argv))]

    everything = fleet.command("record")
    assert [line["result"].get("value") for line in lines_of(everything)] == [None, 1, 2]
    assert "broke the protocol: 1" in everything.stderr
    assert Replay(fleet, "-", stdin=everything.stdout).counts == (0, 3, 0, 0, 0)
    assert ids("--since", "1h") == ["first", "second", "elsewhere"]  # And none of the replay's.
    assert ids("--until", middle) == ["first"]
    late = fleet.command("record", "--since", middle, "--session", "a,b")
    assert "began before the recording" in Replay(fleet, "-", stdin=late.stdout).runs["a,b"]["note"]

    worker.stop()
    client.send({"id": "waiting", "session": "w", "code": "1"})
    done = fleet.command("record", "--session", "w", "--session", "typo")
    assert done.returncode == 1
    assert 'no job of the session "typo"' in done.stderr
    schemas.validate("recording", json.loads(done.stdout))
    assert json.loads(done.stdout)["unanswered"]

    for argv, message in [
        (["--since", "1700000000"], "--since: expected a time"),
        (["--since", "1h", "--until", "2h"], "--since must be before --until"),
        (["--namespace", f"{fleet.namespace}-none"], "-none.jobs"),
        (["-o", tmp_path / "no/file"], "No such file"),
        (["-o", "/dev/full"], "No space left"),
    ]:
        done = fleet.command("record", *argv)
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr
