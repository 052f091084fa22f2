"""The health checks: that the engine is alive, and that it produces a token."""

import asyncio
import time

from turnout.config.sampling import SamplingParams
from turnout.outputs.parse_options import ParseOptions
from turnout.prompts.prompt import Prompt
from turnout.server.engine_client import EngineClient
from turnout.server.errors import ApiError
from turnout.server.served_model import ServedModel

RESULT_LIFETIME = 1.0  # seconds


class HealthProbe:
    """Waits for a token on behalf of any number of callers.

    Callers need no key, so they share one wait, and its result for a second. However many there
    are, they cost the engine at most one token a second.
    """

    def __init__(self, model: ServedModel, engine: EngineClient) -> None:
        self._model = model
        self._engine = engine
        self._probe: asyncio.Task[str | None] | None = None
        self._finish_time = 0.0

    def check_alive(self) -> None:
        """Raises a 503 once the engine is closed. The reason is not for callers without a key."""
        if not self._engine.is_alive:
            raise ApiError(503, "the engine has stopped; the server's log says why")

    async def check_generates(self, timeout: float) -> None:
        """Raises a 503 unless the engine produces a token within `timeout` seconds, or is busy.

        A long prefill gives no token. If that failed the check, a load of long prompts would take
        all of a service's replicas out at once.
        """
        self.check_alive()
        earlier_advances = self._engine.num_advances
        probe = self._current_probe()
        await asyncio.wait([probe], timeout=timeout)  # which leaves it running for other callers
        self.check_alive()
        if probe.done():
            failure = probe.result()
            if failure:
                raise ApiError(503, failure)
        elif self._engine.num_advances == earlier_advances:
            message = f"the engine has produced no token in {timeout:g} s"
            raise ApiError(503, message, code="probe_timeout")

    def _current_probe(self) -> "asyncio.Task[str | None]":
        """Returns the probe that is running or has just finished, or else starts one."""
        is_old = time.monotonic() - self._finish_time >= RESULT_LIFETIME
        if self._probe is None or (self._probe.done() and is_old):
            self._probe = asyncio.create_task(self._run_probe())
        return self._probe

    async def _run_probe(self) -> str | None:
        """Returns None once the engine has produced a token, or the reason why it cannot."""
        model = self._model
        prompt = Prompt(model.tokenizer.encode("a")[-1:])
        # Without a seed of its own, it would change the seeds that later requests draw.
        params = SamplingParams(max_tokens=1, temperature=0, seed=0)
        try:
            (request,) = model.make_requests([prompt], params, ParseOptions())
            await self._engine.wait_for_token(request)
        except ApiError as error:
            return str(error)
        finally:
            self._finish_time = time.monotonic()
        return None
