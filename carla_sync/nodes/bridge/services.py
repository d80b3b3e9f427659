"""Plays, pauses, steps and quits a run through the services of simulation_interfaces."""

import threading
from collections.abc import Callable
from typing import Any

from rclpy.task import Future

from carla_sync.nodes.base import BaseNode

_CUT_SHORT = "The run ended or was resumed before it could pause."


class RunState:
    """Says whether the run is paused. Services set it, and the run reads it between ticks."""

    def __init__(self, node: BaseNode, *, paused: bool) -> None:
        self._node = node
        self._lock = threading.Lock()
        self.is_paused = paused
        self._steps_left = 0
        self._is_over = False
        self._waiting: list[Future] = []

    def play(self) -> None:
        with self._lock:
            self.is_paused = False
            self._release(False)

    def pause(self, steps: int = 0) -> Future:
        """Pauses the run after this many more ticks. The future's result is True once the world has
        stopped, and False if the run ends or is resumed first."""
        rested = Future()
        with self._lock:
            self.is_paused = True
            self._steps_left += steps
            self._waiting.append(rested)
            if self._is_over:
                self._release(False)
        return rested

    def wait_for_turn(self, check: Callable[[], None]) -> None:
        """Returns when the next tick may start."""
        while True:
            with self._lock:
                if not self.is_paused or self._steps_left:
                    self._steps_left = max(self._steps_left - 1, 0)
                    return
                self._release(True)
            check()
            self._node.spin_once()

    def end(self, *, is_complete: bool) -> None:
        with self._lock:
            self._is_over = True
            self._release(is_complete and not self._steps_left)

    def _release(self, has_rested: bool) -> None:
        self._steps_left = 0
        while self._waiting:
            self._waiting.pop().set_result(has_rested)
            self._node.executor.wake()


class SimulationServices:
    def __init__(self, node: BaseNode, state: RunState) -> None:
        from simulation_interfaces import msg, srv

        self._node, self._state, self._msg = node, state, msg
        node.create_service(srv.GetSimulatorFeatures, "~/get_simulator_features", self._features)
        node.create_service(srv.GetSimulationState, "~/get_simulation_state", self._get_state)
        node.create_service(srv.SetSimulationState, "~/set_simulation_state", self._set_state)
        node.create_service(srv.StepSimulation, "~/step_simulation", self._step)

    def _features(self, _request: Any, response: Any) -> Any:
        known = self._msg.SimulatorFeatures
        response.features.features = [
            known.SIMULATION_STATE_GETTING,
            known.SIMULATION_STATE_SETTING,
            known.SIMULATION_STATE_PAUSE,
            known.STEP_SIMULATION_SINGLE,
            known.STEP_SIMULATION_MULTIPLE,
        ]
        return response

    def _get_state(self, _request: Any, response: Any) -> Any:
        response.state.state = self._current()
        return _answer(response, self._msg.Result.RESULT_OK)

    async def _set_state(self, request: Any, response: Any) -> Any:
        states, wanted = self._msg.SimulationState, request.state.state
        if wanted == self._current():
            return _answer(response, response.ALREADY_IN_TARGET_STATE)
        if self._node.stop.is_set():
            return _answer(response, response.INCORRECT_TRANSITION, "The run is ending.")
        if wanted == states.STATE_PLAYING:
            self._state.play()
        elif wanted == states.STATE_PAUSED:
            if not await self._state.pause():
                return _answer(response, response.STATE_TRANSITION_ERROR, _CUT_SHORT)
        elif wanted == states.STATE_QUITTING:
            self._node.stop.set()
        else:
            reason = "A run cannot be reset; play, pause or quit it."
            return _answer(response, self._msg.Result.RESULT_FEATURE_UNSUPPORTED, reason)
        return _answer(response, self._msg.Result.RESULT_OK)

    async def _step(self, request: Any, response: Any) -> Any:
        results = self._msg.Result
        if not self._state.is_paused:
            return _answer(response, results.RESULT_OPERATION_FAILED, "Pause the run first.")
        if not await self._state.pause(request.steps):
            return _answer(response, results.RESULT_OPERATION_FAILED, _CUT_SHORT)
        return _answer(response, results.RESULT_OK)

    def _current(self) -> int:
        states = self._msg.SimulationState
        if self._node.stop.is_set():
            return states.STATE_QUITTING
        return states.STATE_PAUSED if self._state.is_paused else states.STATE_PLAYING


def _answer(response: Any, code: int, error_message: str = "") -> Any:
    response.result.result, response.result.error_message = code, error_message
    return response
