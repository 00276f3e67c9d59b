"""Inspect's self-check and a scripted agent, in the Docker sandbox that ./Dockerfile describes."""

import json
import traceback
from pathlib import Path

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import Generate, Solver, TaskState, generate, solver, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox
from inspect_ai.util._sandbox import self_check

MODEL = "mockllm/model"
passed: list[str] = []
failed: dict[str, str] = {}


@solver
def every_check() -> Solver:
    async def solve(state: TaskState, _: Generate) -> TaskState:
        for name, check in vars(self_check).items():
            if name.startswith("test_"):
                try:
                    await check(sandbox())
                    passed.append(name)
                except Exception:
                    failed[name] = traceback.format_exc()[-1500:]
        return state

    return solve


script = [
    ModelOutput.for_tool_call(MODEL, "bash", {"command": "echo $(($(cat factor) * 7))"}),
    ModelOutput.from_content(MODEL, "It is 42."),
]
for output in script:
    # Without this, Inspect downloads a tokenizer to count.
    output.usage = ModelUsage()
task = inspect_ai.Task(
    dataset=[Sample("Multiply the factor by 7.", target="42", files={"factor": "6"})],
    solver=[use_tools(bash()), generate(), every_check()],
    scorer=includes(),
    sandbox=("docker", "Dockerfile"),
)
(log,) = inspect_ai.eval(task, model=get_model(MODEL, custom_outputs=script), display="plain")
assert log.status == "success", log.error and log.error.traceback
assert log.samples
heard = [message.text for message in log.samples[0].messages if message.role == "tool"]
Path("outcome.json").write_text(json.dumps({"heard": heard, "passed": passed, "failed": failed}))
