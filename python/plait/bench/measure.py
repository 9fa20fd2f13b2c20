"""Checks and times every contender on a row."""

import dataclasses

import torch

from plait.bench.timing import microseconds
from plait.bench.workload import Call, NotRun, Row, Workload


class WrongResult(RuntimeError):
    pass


@dataclasses.dataclass
class Result:
    row: Row
    bytes_moved: int
    floor: float
    #: Microseconds and relative errors, by contender.
    times: dict[str, float] = dataclasses.field(default_factory=dict)
    errors: dict[str, float] = dataclasses.field(default_factory=dict)
    peers: list[str] = dataclasses.field(default_factory=list)
    #: The reason, for each contender without a time.
    not_run: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def gigabytes_per_second(self) -> float:
        return self.bytes_moved / self.times["plait"] / 1e3

    @property
    def share_of_floor(self) -> float:
        return self.floor / self.times["plait"]

    @property
    def best_peer(self) -> float | None:
        return min((self.times[name] for name in self.peers), default=None)


def _checked_time(
    workload: Workload, name: str, call: Call, tolerance: float
) -> tuple[float, float]:
    error = workload.error(call)
    if not error <= tolerance:
        raise WrongResult(f"{name} is off by {error:.2g}")
    return microseconds(call, workload.layers, workload.device), error


def _best_setting(workload: Workload, name: str, calls: list[Call]) -> tuple[float, float]:
    timed, reason = [], ""
    for call in calls:
        try:
            timed.append(_checked_time(workload, name, call, workload.peer_tolerance))
        except Exception as error:  # A peer may refuse a shape in any way it likes.
            reason = reason or str(error).strip().partition("\n")[0]
    if not timed:
        raise NotRun(reason)
    return min(timed)


def measure(row: Row, device: torch.device, peers: bool) -> Result:
    workload = row.workload(device)
    result = Result(row, workload.bytes_moved, workload.floor())
    for name, call in workload.contenders():
        try:
            result.times[name], result.errors[name] = _checked_time(
                workload, name, call, workload.tolerance
            )
        except ValueError as refusal:  # A forced algorithm may not serve the row's sizes.
            if name == "plait":
                raise
            result.not_run[name] = str(refusal)
    for name, settings in workload.peers().items() if peers else ():
        try:
            result.times[name], result.errors[name] = _best_setting(workload, name, settings())
            result.peers.append(name)
        except NotRun as reason:
            result.not_run[name] = str(reason)
    return result
