"""Tells an engine that has stopped from one whose step is slow."""

import psutil

DEFAULT_TIMEOUT_S = 30.0
_LOOKS_IN_A_TIMEOUT = 10
_IDLE_SHARE = 0.01  # of one core: background threads use less
# An engine that uses the processor is killed only after so many timeouts, as its step may yet end:
# on a CPU a large model's takes minutes. But a loop may be endless, and a wait for a GPU spins.
_BUSY_TIMEOUTS_ON_CPU, _BUSY_TIMEOUTS_ON_GPU = 60, 4


class Watchdog:
    """Is told every `interval_s` whether the engine has answered.

    It counts those calls, not the clock, so a pause of the whole machine is not held against it.
    """

    def __init__(self, process_id: int, timeout_s: float, device: str) -> None:
        self.interval_s = timeout_s / _LOOKS_IN_A_TIMEOUT
        self._process = psutil.Process(process_id)
        self._idle_s = _IDLE_SHARE * timeout_s
        timeouts = _BUSY_TIMEOUTS_ON_CPU if device == "cpu" else _BUSY_TIMEOUTS_ON_GPU
        self._most_looks = timeouts * _LOOKS_IN_A_TIMEOUT
        self._cpu_s: list[float] = []  # the engine's total at each look since it fell silent

    @property
    def is_overdue(self) -> bool:
        """Whether the silence has lasted for one timeout, however busy the engine is."""
        return len(self._cpu_s) >= _LOOKS_IN_A_TIMEOUT

    def reset(self) -> None:
        self._cpu_s.clear()

    def note_silence(self) -> float | None:
        """How long the silence has lasted, if the engine should now be killed."""
        cpu_s = self._cpu_s
        cpu_s.append(sum(self._process.cpu_times()[:2]))
        num_looks = len(cpu_s) - 1
        if num_looks < _LOOKS_IN_A_TIMEOUT:
            return None
        is_idle = cpu_s[-1] - cpu_s[-1 - _LOOKS_IN_A_TIMEOUT] < self._idle_s
        return num_looks * self.interval_s if is_idle or num_looks >= self._most_looks else None
