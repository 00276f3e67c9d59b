"""Harbor's own verifier, in a fresh sandbox that has only named paths of the agent's."""

from contextlib import suppress
from typing import Any

from coppice import AsyncSandbox, Carry, CarryException
from e2b import NotFoundException, SandboxException
from harbor.models.task.verifier_mode import resolve_verifier_environment_definition
from harbor.models.trial.paths import EnvironmentPaths
from harbor.models.verifier.result import VerifierResult
from harbor.verifier.verifier import Verifier

from .environment import Coppice

# What the agent leaves in these must not count, whichever paths are named.
NEVER_CARRIED = [str(EnvironmentPaths.tests_dir), str(EnvironmentPaths.verifier_dir)]


class CleanRoom(Verifier):
    """`carry` and `exclude` are lists, or strings with commas between the paths."""

    def __init__(
        self, *, carry: str | list[str] = "", exclude: str | list[str] = "", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._paths, self._excluded = _paths(carry), _paths(exclude)

    async def verify(self) -> VerifierResult:
        config = self.task.config
        step = next((it for it in config.steps or [] if it.name == self.step_name), None)
        if separate := resolve_verifier_environment_definition(config, self.task.paths, step):
            # The task has a clean room of its own. Harbor tells only its built-in verifier whether
            # the tests are in that image.
            self._skip_tests_upload = separate.bundled_tests
            return await super().verify()
        trial = self.environment
        if not isinstance(trial, Coppice):
            raise ValueError("CleanRoom needs `--env coppice_harbor:Coppice`.")
        paths = self._paths or [trial.working_directory]
        if not self._paths and paths == ["/"]:
            raise ValueError(
                "The task works in /, so name its outputs: `--verifier-kwarg carry=/path`."
            )
        carry = Carry(trial.sandbox_id, paths, exclude=[*self._excluded, *NEVER_CARRIED])
        result = await self._verify_with(trial, carry)
        if (reward := (result.rewards or {}).get("reward")) is not None:
            await AsyncSandbox.set_reward(trial.sandbox_id, reward)
        if step:
            # If the sandbox is gone, the next step fails, and this one keeps its reward.
            with suppress(NotFoundException):
                await trial.resume()
        return result

    async def _verify_with(self, trial: Coppice, carry: Carry) -> VerifierResult:
        involved = [trial.sandbox_id]
        try:
            async with trial.clean_room(carry, involved.append) as self.environment:
                result = await super().verify()
        except Exception as error:
            # Harbor retries or drops a trial that fails, so an agent that could make it fail would
            # escape a bad reward.
            if not (await _has_guest_fault(involved) or isinstance(error, CarryException)):
                raise
            self.logger.warning("The agent left nothing that can be verified: %s", error)
            return VerifierResult(rewards={"reward": 0})
        finally:
            self.environment = trial
        # A storage error can spoil a result without raising anything.
        await _has_guest_fault(involved)
        return result


async def _has_guest_fault(sandbox_ids: list[str]) -> bool:
    """Raises if the machine failed any of them, since the trial then deserves no reward."""
    records = [await AsyncSandbox.get_record(it) for it in sandbox_ids]
    for it in records:
        if it.fault == "machine":
            raise SandboxException(f"Sandbox {it.sandbox_id}: fault: machine ({it.fault_evidence})")
    return any(it.fault == "guest" for it in records)


def _paths(paths: str | list[str]) -> list[str]:
    if isinstance(paths, str):
        return [path for path in map(str.strip, paths.split(",")) if path]
    return paths
