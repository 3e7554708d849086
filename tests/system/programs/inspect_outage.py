"""An Inspect evaluation in which each sample runs one command. Prints each sample's score or error."""

import json
import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash


def answer(messages, *_):
    """Runs the sample's input, and then answers with its output."""
    if len(messages) == 1:
        output = ModelOutput.for_tool_call("mockllm", "bash", {"command": messages[0].text})
    else:
        output = ModelOutput.from_content("mockllm", messages[-1].text)
    return output.model_copy(update={"usage": ModelUsage()})


image, commands = sys.argv[1], json.loads(sys.argv[2])
samples = [
    Sample(command, target="/testbed set", id=name, metadata={"image": image}) for name, command in commands.items()
]
task = Task(samples, solver=[use_tools(bash()), generate()], scorer=includes(), sandbox=("docker", "compose.yaml"))
model = get_model("mockllm/model", custom_outputs=answer)
(log,) = eval(task, model=model, sandbox="sandfleet", display="none", fail_on_error=False, max_samples=1)
log = read_eval_log(log.location)
outcomes = {one.id: one.scores["includes"].value if one.scores else one.error.message for one in log.samples}
print(json.dumps(outcomes | {"accuracy": log.results.scores[0].metrics["accuracy"].value}))
