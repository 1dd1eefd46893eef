"""The faults: which are drawn, and how each is done and undone."""

import contextlib
import random
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from benchmarks.chaos._audit import Audit
from benchmarks.chaos._jobs import Subject
from e2e import leaders
from e2e.driver import Driver, wait_for
from shunter_cli.local import NAMESPACE
from shunter_sandbox import SandboxError

T = TypeVar("T")

# With their weights.
OF_A_JOB = {
    "kill a trainer": 3,
    "stop a trainer": 1,
    "raise in a script": 0.5,
    "delete a pod": 2,
    "cordon a node": 1,
    "cut the power": 3,
    "cut a link": 1.5,
    "cut a link inward": 2,
    "cut a link outward": 2,
    "drop a link briefly": 1,
    "cut a spare's power": 1,
    "resize": 1,
}
OF_SHUNTER = {
    "kill the operator": 2,
    "kill the scheduler": 2,
    "kill the API server": 2,
    "stop the operator": 1,
    "stop the scheduler": 1,
    "cut Shunter's node inward": 1,
    "cut Shunter's node outward": 1,
    "roll Shunter out": 1,
}
_SIGNALS = {"kill": "SIGKILL", "stop": "SIGSTOP"}


class Fault(NamedTuple):
    kind: str
    job: str  # none for Shunter itself
    slot: int
    delay: float
    seconds: float  # until it is undone

    def __str__(self) -> str:
        return f"{self.kind} of {self.job}" if self.job else self.kind


def draw(seed: int, count: int, jobs: dict[str, bool]) -> list[list[Fault]]:
    """Rounds of faults that overlap. A job meets one in each, since two could take a snapshot and its only copy."""
    rng, rounds = random.Random(seed), []
    while (left := count - sum(map(len, rounds))) > 0:
        faults = []
        for job in [job for job in ["", *jobs] if rng.random() < 0.9][:left]:
            kinds = {kind: weight for kind, weight in OF_A_JOB.items() if kind != "resize" or not jobs.get(job)}
            weights = kinds if job else OF_SHUNTER
            (kind,) = rng.choices(list(weights), list(weights.values()))
            faults.append(Fault(kind, job, rng.randrange(6), rng.uniform(0, 5), rng.uniform(2, 20)))
        rounds += [faults] if faults else []
    return rounds


def insist(action: Callable[[], T]) -> T:
    """The API server may be down."""

    def attempt() -> list[T]:
        with contextlib.suppress(SandboxError):
            return [action()]
        return []

    return wait_for(attempt, "the API server to take a request")[0]


def inflict(fault: Fault, cluster: Driver, subjects: dict[str, Subject], audit: Audit) -> None:
    """Returns once it is undone."""
    if fault.job:
        _on_job(fault, cluster, subjects[fault.job], audit)
    else:
        _on_shunter(fault, cluster)


def _on_job(fault: Fault, cluster: Driver, subject: Subject, audit: Audit) -> None:
    sandbox, roster = cluster.sandbox, audit.statuses[subject.name].roster
    slot = fault.slot % len(roster.pods)
    node = roster.nodes[slot]
    if fault.kind == "cut a spare's power":
        workers = {node for status in audit.statuses.values() for node in status.roster.nodes}
        spares = insist(lambda: cluster.get("placement", subject.name))["status"].get("standbys", [])
        node = next(one for one in [*spares, *(one.name for one in sandbox.layout.nodes)] if one not in workers)
    if fault.kind not in ("kill a trainer", "raise in a script", "resize"):
        audit.harmed.add(node)
    match fault.kind.split():
        case [verb, "a", "trainer"] | [verb, "in", "a", "script"]:
            audit.script_errors[subject.name] += verb == "raise"
            subject.tell("fault", f"{_SIGNALS.get(verb, verb)} {slot}")
            wait_for(lambda: not (subject.folder / "fault").exists(), f"{subject.name} to commit its fault")
        case ["delete", *_]:
            insist(lambda: cluster.kubectl("delete", "pod", roster.pods[slot], "--wait=false", "--ignore-not-found"))
        case ["cordon", *_]:
            insist(lambda: cluster.kubectl("cordon", node))
            time.sleep(fault.seconds)
            insist(lambda: cluster.kubectl("uncordon", node))
        case ["resize"]:
            audit.resized.add(subject.name)
            size = 5 - len(roster.pods)
            insist(lambda: cluster.kubectl("scale", f"trainingjob/{subject.name}", f"--replicas={size}"))
            wait_for(lambda: audit.statuses[subject.name].data == size, f"{subject.name} to have the size {size}")
        case [*_, "power"]:
            sandbox.power_off(node)
            time.sleep(fault.seconds)
            insist(lambda: (sandbox.power_off(node), sandbox.power_on(node)))
        case [verb, "a", "link", *way]:
            _cut(cluster, node, way, fault.seconds / (20 if verb == "drop" else 1))


def _on_shunter(fault: Fault, cluster: Driver) -> None:
    sandbox = cluster.sandbox
    match fault.kind.split():
        case [*_, "API", "server"]:
            sandbox.kill_api_server()
            time.sleep(fault.seconds)
            sandbox.start_api_server()
        case [verb, "the", component]:
            victim = leaders.living_leader(sandbox, component)
            if not leaders.signal(sandbox, victim, _SIGNALS[verb]):
                raise RuntimeError(f"the {component} that holds the Lease had no process")
            if verb == "stop":
                leaders.leader(sandbox, component, besides=victim)
        case [*_, "node", way]:
            _cut(cluster, "system", [way], fault.seconds)
        case ["roll", *_]:
            sandbox.kubectl("rollout", "restart", "deployment", f"--namespace={NAMESPACE}")
            sandbox.kubectl("rollout", "status", "deployment", f"--namespace={NAMESPACE}")


def _cut(cluster: Driver, node: str, way: list[str], seconds: float) -> None:
    cluster.sandbox.cut_link(node, {"inward": "in", "outward": "out"}.get("".join(way), "both"))
    time.sleep(seconds)
    cluster.sandbox.restore_link(node)
