"""What each agent is told: its slot, which peers to watch, when to pause, and who keeps a copy of its state."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from shunter.protocol import LinkTest, Orders, join_address
from shunter_api.base import Json
from shunter_api.quantity import parse_duration
from shunter_operator.recovery import copies, stalls
from shunter_operator.recovery.draft import Draft
from shunter_operator.recovery.world import Told

_WATCHERS = 3
_MOST_WATCHED = 32
# A larger job sends half as many heartbeats, which are most of what it costs the operator while it trains.
_LARGE_PODS, _LARGE_HEARTBEATS_PER_SILENCE = 1024, 3


def orders_of(draft: Draft) -> dict[str, Told]:
    """By pod."""
    world, roster = draft.world, draft.roster
    slots = {name: slot for slot, name in enumerate(roster.pods) if name}
    if draft.status.finished:
        code, finish = int(draft.status.phase == "Failed"), Orders("finish")
        return {name: Told(finish, {"exit_code": code if name in slots else 0}) for name in world.agents}
    # With no pod left alive, the whole job is leaving, and its trainers may take their time over a checkpoint.
    gone = Told(Orders("fenced" if draft.live or draft.started else "leave"), {})
    donors = {donor.pod for donor in roster.donors}
    present = {name: pod for name, pod in world.pods.items() if name in draft.live or name in slots or name in donors}
    connected = {name: agent for name, agent in world.agents.items() if name in present}
    orders = dict.fromkeys(world.agents.keys() - connected.keys(), gone)
    if not connected:
        return orders

    def keeper(pod: str) -> str | None:
        agent = connected.get(pod)
        return join_address(host, agent.keeper_port) if agent and (host := present[pod].host) else None

    pings = {
        name: join_address(pod.host, agent.ping_port) if agent and pod.host else ""
        for name, pod in present.items()
        if (agent := connected.get(name)) or pod.started
    }
    watched = watchers(list(pings), [name for name in connected if name in world.reports])
    waiting = Orders("wait", roster.generation, key=world.key, silence_seconds=world.silence_seconds)
    if len(present) > _LARGE_PODS:
        waiting = replace(waiting, heartbeat_seconds=world.silence_seconds / _LARGE_HEARTBEATS_PER_SILENCE)
    seated = replace(waiting, action="halt" if roster.halted else "wait", handover=True)
    running, parts = _running(draft, seated, keeper) if slots and not roster.halted else (seated, {})
    # Tests can wait until a new generation has been told, and working them out would hold that up.
    recorded = world.job.status.roster
    partners = draft.survey.next if not recorded or recorded.generation == roster.generation else {}
    for name in connected:
        own = parts.get(name) or {}
        shared = running if own else seated if name in slots else waiting
        own["pod"], own["watch"] = name, {other: pings[other] for other in watched.get(name, ())}
        if name in donors:
            own["handover"] = True
        if name in partners and (address := keeper(partners[name])):
            own["link_test"] = LinkTest(draft.survey_number, partners[name], address)
        orders[name] = Told(shared, own)
    return orders


def _running(draft: Draft, seated: Orders, keeper: Callable[[str], str | None]) -> tuple[Orders, dict[str, Json]]:
    """The orders to run, and the part of each pod whose address is known."""
    roster, spec, slots = draft.roster, draft.spec, len(draft.roster.pods)
    domains = copies.failure_domains(draft)
    holder_of = copies.holders(domains)
    # A job of one slot has no other worker to copy its state to.
    giving = {donor.pod for donor in roster.donors}
    spares = [pod.name for pod in draft.spares() if draft.ready(pod) and pod.name not in giving] if slots == 1 else []
    spare_keepers = list(filter(None, map(keeper, sorted(spares)[:_WATCHERS])))
    keepers = list(map(keeper, roster.pods))
    parallelism, donors = draft.parallelism, [donor.keeper for donor in roster.donors]
    common = replace(
        seated,
        action="run",
        slots=slots,
        store=roster.store,
        degrees={str(axis): size for axis, size in parallelism.degrees.items()},
        expert_degrees={"expert": parallelism.expert, "expert_tensor": parallelism.expert_tensor_size},
        elastic=spec.elastic is not None,
        pause=draft.status.pause is not None,
        checkpoint_first=spec.checkpoint is not None and _memory_at_risk(draft),
        startup_seconds=draft.startup_seconds,
        step_timeout_seconds=parse_duration(spec.timeouts.step) if spec.timeouts.step else None,
        window_seconds=draft.window_seconds,
        disputed_step=stalls.disputed_step(draft),
    )
    return common, {
        roster.pods[slot]: {
            "slot": slot,
            "keeper": address,
            "domain": domains[slot],
            "holder": keepers[holder_of[slot]] if slots > 1 else next(iter(spare_keepers), ""),
            "spares": spare_keepers + donors[slot::slots],
        }
        for slot, address in enumerate(keepers)
        if address
    }


def _memory_at_risk(draft: Draft) -> bool:
    """It is said ahead of any pause, since an agent that gets SIGTERM starts one before new orders can reach it."""
    going = copies.going(draft)
    return not copies.outlast(draft, going) and len(draft.promotable()) < max(len(going), 1)


def watchers(pods: Sequence[str], able: Sequence[str]) -> dict[str, list[str]]:
    """The pods that each able agent watches. A pod's watchers follow it in order of name, which is random."""
    ring, order = sorted(able), sorted(pods)
    if len(ring) <= _WATCHERS:
        return {watcher: [pod for pod in order if pod != watcher][:_MOST_WATCHED] for watcher in ring}
    # So each watches from the third able agent before it up to itself. The first few reach back round the end.
    ends = [len(order) + bisect_left(order, watcher) for watcher in ring]
    starts = [end - len(order) for end in ends[-_WATCHERS:]] + ends[:-_WATCHERS]
    order += order
    return {one: order[start:end][:_MOST_WATCHED] for one, start, end in zip(ring, starts, ends, strict=True)}
