"""Checks and times every contender on a row."""

import dataclasses

import torch

from plait.bench.decode import Call, Row, Workload
from plait.bench.peers import PEERS, NotRun
from plait.bench.timing import microseconds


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
    #: The reason, for each peer without a time.
    not_run: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def gigabytes_per_second(self) -> float:
        return self.bytes_moved / self.times["plait"] / 1e3

    @property
    def share_of_floor(self) -> float:
        return self.floor / self.times["plait"]

    @property
    def best_peer(self) -> float | None:
        return min((self.times[name] for name in PEERS if name in self.times), default=None)


def _checked_time(workload: Workload, name: str, call: Call) -> tuple[float, float]:
    error = workload.error(call)
    if not error <= workload.tolerance:
        row = workload.row
        raise WrongResult(f"{name} is off by {error:.2g} on {row.series}, batch {row.batch}")
    return microseconds(call, workload.layers, workload.device), error


def _best_setting(workload: Workload, name: str) -> tuple[float, float]:
    timed, reason = [], ""
    for call in PEERS[name](workload):
        try:
            timed.append(_checked_time(workload, name, call))
        except Exception as error:  # A peer may refuse a shape in any way it likes.
            reason = reason or str(error).strip().partition("\n")[0]
    if not timed:
        raise NotRun(reason)
    return min(timed)


def measure(row: Row, device: torch.device, peers: bool) -> Result:
    workload = Workload(row, device)
    result = Result(row, workload.bytes_moved, workload.floor())
    for name, call in workload.contenders():
        result.times[name], result.errors[name] = _checked_time(workload, name, call)
    for name in PEERS if peers and device.type == "cuda" else ():
        try:
            result.times[name], result.errors[name] = _best_setting(workload, name)
        except NotRun as reason:
            result.not_run[name] = str(reason)
    return result
