"""Frameworks from PyPI and npm on a real fleet: the examples of docs/using/frameworks.md, and what an outage does."""

import contextlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import frameworks, images
from harness.examples import examples
from harness.fleet import Fleet
from harness.gateway import Gateway, key_of
from harness.machine import ROOT, run, wait_until

PAGE = "docs/using/frameworks.md"
PROGRAMS = Path(__file__).parent / "programs"
AWAIT_OUTAGE = "touch /tmp/waiting; sleep 600"

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def task_fleet(services, tmp_path_factory):
    """Its own image is not the tasks'. The package is installed, since Inspect looks for its entry point."""
    allowed = [images.task_image(), images.with_accounts()]
    for image in allowed:
        services.docker.load(image)
    site = tmp_path_factory.mktemp("site")
    offline = ["--no-build-isolation", "--no-index"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, ROOT / "common/python")
    settings = {
        "allow_writable": True,
        "allowed_hosts": "allowed.test",
        "allowed_images": [image.tag for image in allowed],
    }
    with Fleet(services, "docker", image=images.minimal(), **settings) as fleet:
        fleet.start_worker()
        fleet.gateway = Gateway(fleet, ["alice"])
        fleet.client_env = {
            "SANDFLEET_URL": fleet.gateway.url,
            "SANDFLEET_API_KEY": key_of("alice"),
            "PYTHONPATH": site,
        }
        yield fleet


def sessions(fleet):
    with fleet.gateway.http("alice") as http:
        return [entry["session"] for entry in http.get("/v1/sessions").json()["sessions"]]


@pytest.fixture
def env(task_fleet):
    yield task_fleet.client_env
    wait_until(lambda: not sessions(task_fleet), "the framework's sessions to be closed")
    task_fleet.check()


def example_under(heading):
    """The first example in that section of the page."""
    lines = (ROOT / PAGE).read_text().splitlines()
    start = next(number for number, line in enumerate(lines) if line.lstrip("#") == f" {heading}")
    return next(one for one in examples(PAGE, "python", "sh", "js") if int(one.place.rpartition(":")[2]) > start)


def run_example(heading, environment, directory, env):
    example = example_under(heading)
    script = directory / f"example.{example.language}"
    script.write_text(example.code.replace("tasks/inflection", images.task_image().tag))
    assert environment.run(script, cwd=directory, env=env) == example.output


@contextlib.contextmanager
def outage(fleet):
    """Destroys the sandboxes, once one of them runs AWAIT_OUTAGE. The harness must run one task at a time."""

    def strike():
        with fleet.gateway.http("alice") as http:

            def is_waiting(session):
                return http.get(f"/v1/sessions/{session}/files//tmp/waiting?concurrent=true").status_code == 200

            wait_until(lambda: is_over or any(map(is_waiting, sessions(fleet))), "the task to wait", 800, interval=0.3)
        fleet.destroy_sandboxes()

    is_over = False
    with ThreadPoolExecutor() as pool:
        struck = pool.submit(strike)
        try:
            yield
        finally:
            is_over = True
        struck.result()


@pytest.mark.parametrize(
    ("heading", "environment"),
    [("Inspect AI", frameworks.INSPECT), ("Harbor", frameworks.HARBOR), ("mini-swe-agent", frameworks.MINI_SWE_AGENT)],
    ids=["inspect", "harbor", "mini-swe-agent"],
)
def test_a_harness_solves_the_task(heading, environment, env, tmp_path):
    run_example(heading, environment, tmp_path, env)


@pytest.mark.parametrize(
    ("heading", "environment"),
    [
        ("LangChain", frameworks.LANGCHAIN),
        ("Pydantic AI", frameworks.PYDANTIC_AI),
        ("OpenAI Agents SDK", frameworks.OPENAI_AGENTS),
        ("smolagents", frameworks.SMOLAGENTS),
        ("E2B's JavaScript SDK", frameworks.E2B_JAVASCRIPT),
    ],
    ids=["langchain", "pydantic-ai", "openai-agents", "smolagents", "javascript"],
)
def test_a_framework_for_e2b_runs_its_example(heading, environment, e2b_gateway, tmp_path):
    run_example(heading, environment, tmp_path, e2b_gateway.env())


def test_the_sandbox_fusion_client_runs_code(served, tmp_path):
    run_example("SandboxFusion and verl", frameworks.SANDBOX_FUSION, tmp_path, {"SANDFLEET_URL": served.open.url})


def test_inspect_s_self_check_passes(env, tmp_path):
    env = env | {"IMAGE": images.with_accounts().tag}
    result = frameworks.INSPECT.pytest(PROGRAMS / "inspect_self_check.py", cwd=tmp_path, env=env)
    assert (len(result.passed), result.failed, result.skipped) == (50, {}, {}), result.output


def test_inspect_does_not_score_an_outage(task_fleet, env, tmp_path):
    service = {"image": "${SAMPLE_METADATA_IMAGE}", "network_mode": "none", "environment": {"STATE": "set"}}
    service |= {"command": "tail -f /dev/null", "mem_limit": "512m"}
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": {"default": service}}))
    commands = {"right": "echo $PWD $STATE", "struck": AWAIT_OUTAGE, "wrong": "kill -KILL $$"}
    with outage(task_fleet):
        arguments = [PROGRAMS / "inspect_outage.py", images.task_image().tag, json.dumps(commands)]
        outcomes = json.loads(frameworks.INSPECT.run(*arguments, cwd=tmp_path, env=env))
    assert "FleetError" in outcomes.pop("struck")
    assert outcomes == {"right": "C", "wrong": "I", "accuracy": 0.5}


def run_harbor_through_outage(fleet, env, directory, solutions, settings=""):
    """A separate verifier has a sandbox of its own, so it could still grade the task that was struck."""
    environment = f'docker_image = "{images.task_image().tag}"\nnetwork_mode = "allowlist"\n'
    environment += 'allowed_hosts = ["allowed.test"]\n'
    for name, solution in solutions.items():
        files = {
            "instruction.md": "Fix it.",
            "task.toml": f'[environment]\n{environment}[verifier]\nenvironment_mode = "separate"\n{settings}',
            "environment/notes.txt": "",
            "solution/solve.sh": f"#!/bin/sh\n{solution}\n",
            "tests/test.sh": "#!/bin/sh\necho 0 >/logs/verifier/reward.txt\n",
        }
        for path, text in files.items():
            (directory / "tasks" / name / path).parent.mkdir(parents=True, exist_ok=True)
            (directory / "tasks" / name / path).write_text(text)
    argv = ["run", "--path", "tasks", "--agent", "oracle", "--n-concurrent", "1"]
    argv += ["--env", "sandfleet.frameworks.harbor:SandfleetEnvironment"]
    with outage(fleet):
        done = frameworks.HARBOR.call("harbor", *argv, cwd=directory, env=env)
    trials = [json.loads(path.read_text()) for path in sorted(directory.glob("jobs/*/*/result.json"))]
    assert len(trials) == len(solutions), done.stdout + done.stderr
    return trials


def test_harbor_does_not_score_an_outage_after_the_agent_s_timeout(task_fleet, env, tmp_path):
    settings = f'[[verifier.collect]]\ncommand = "{AWAIT_OUTAGE}"\ntimeout_sec = 600\n[agent]\ntimeout_sec = 2\n'
    (trial,) = run_harbor_through_outage(task_fleet, env, tmp_path, {"late": "sleep 600"}, settings)
    assert trial["exception_info"]["exception_type"] == "AgentTimeoutError"
    assert (trial["verifier_result"], trial["reward_valid"]) == (None, False)


def test_harbor_does_not_score_an_outage(task_fleet, env, tmp_path):
    solutions = {"struck": AWAIT_OUTAGE, "wrong": 'echo "proxy=$http_proxy"; exit 1'}
    struck, wrong = run_harbor_through_outage(task_fleet, env, tmp_path, solutions)
    assert (wrong["verifier_result"], wrong["reward_valid"]) == ({"rewards": {"reward": 0}}, True), wrong
    assert "proxy=http://" in next(tmp_path.glob("jobs/*/wrong*/agent/oracle.txt")).read_text()
    assert (struck["verifier_result"], struck["reward_valid"]) == (None, False)
    assert struck["exception_info"]["policy"] == {
        "should_retry": True,
        "should_grade": False,
        "has_valid_reward": False,
    }


def test_mini_swe_agent_s_batch_does_not_score_an_outage(task_fleet, env, tmp_path):
    """The script is the same for each instance, so the one with the task's image is told apart by its /testbed."""
    tags = {"struck": images.with_accounts().tag, "wrong": images.task_image().tag}
    rows = [{"instance_id": name, "image_name": tag, "problem_statement": "Fix it."} for name, tag in tags.items()]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/test.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    commands = [f"[ -e setup.py ] || {{ {AWAIT_OUTAGE}; }}", "echo $PAGER >&2; exit 3"]
    commands += ["echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"]
    outputs = [{"role": "assistant", "content": "", "extra": {"actions": [{"command": line}]}} for line in commands]
    model = {"model_class": "deterministic", "model_name": "script", "outputs": outputs}
    (tmp_path / "script.yaml").write_text(json.dumps({"model": model, "environment": {"timeout": 700}}))
    argv = ["-m", "sandfleet.frameworks.mini_swe_agent", "--subset", "data", "--split", "test", "--output", "out"]
    with outage(task_fleet):
        frameworks.MINI_SWE_AGENT.run(*argv, "-c", "swebench.yaml", "-c", "script.yaml", cwd=tmp_path, env=env)
    struck, wrong = (json.loads((tmp_path / f"out/{name}/{name}.traj.json").read_text()) for name in tags)
    assert (struck["info"]["exit_status"], wrong["info"]["exit_status"]) == ("FleetError", "Submitted")
    assert "<returncode>3</returncode>\n<output>\ncat\n" in wrong["messages"][5]["content"]
    assert list(json.loads((tmp_path / "out/preds.json").read_text())) == ["wrong"]
