"""Reads what the state machine needs from jobs, pods and nodes, so that the rest of them need not be kept."""

import contextlib
from collections.abc import Collection

from pydantic import ValidationError

from shunter_api import names, quarantine
from shunter_api.base import Json
from shunter_api.job import JobSpec, TrainingJob
from shunter_api.manifests import explain
from shunter_api.parallelism import Parallelism
from shunter_api.pods import pinned_node
from shunter_operator.recovery.world import Ending, Mark, Pod, Seat, seconds_of

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
_DETAIL_CHARACTERS = 2000
_PHRASE_CHARACTERS = 150


def job(raw: Json) -> tuple[TrainingJob, str]:
    """The job, and what is wrong with its size if that is why it has the one that is running instead.

    The CRD's rules know only nvidia.com/gpu, so `kubectl scale` can get a bad size past them. That must end no job.
    """
    try:
        return TrainingJob.stored(raw), ""
    except ValidationError as error:
        if pods := (raw.get("status", {}).get("roster") or {}).get("pods"):
            with contextlib.suppress(ValidationError):
                return _job_on(raw, len(pods)), "; ".join(explain(error, TrainingJob))
        raise


def _job_on(raw: Json, slots: int) -> TrainingJob:
    one_pod = raw["spec"] | {"parallelism": {}, "elastic": None}
    ranks = slots * JobSpec.stored(one_pod).ranks_per_slot
    running = Parallelism.stored(raw["spec"]["parallelism"]).for_ranks(ranks)
    return TrainingJob.stored(raw | {"spec": one_pod | {"parallelism": running.to_json()}})


def pod(raw: Json) -> Pod:
    metadata, status = raw["metadata"], raw.get("status", {})
    annotations = metadata.get("annotations", {})
    containers = status.get("containerStatuses", [])
    states: dict[str, Json] = {one["name"]: one["state"] for one in containers}
    trainer = states.get(annotations.get(names.TRAINER_ANNOTATION, ""), {})
    slot, deleted = metadata.get("labels", {}).get(names.SLOT_LABEL, ""), metadata.get("deletionTimestamp")
    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        node=pinned_node(raw) or "",
        revision=annotations.get(names.REVISION_ANNOTATION, ""),
        created=seconds_of(metadata["creationTimestamp"]),
        seat=Seat(int(slot) if slot.isdecimal() else None),
        host=status.get("podIP", ""),
        started="running" in trainer,
        waiting=waiting(status),
        ending=_ending(status, trainer),
        finished=status.get("phase") in ("Succeeded", "Failed"),
        has_sidecars=len(raw["spec"]["containers"]) > 1,
        gone_by=seconds_of(deleted) if deleted else None,
    )


def node_is_ready(raw: Json) -> bool:
    conditions = raw.get("status", {}).get("conditions") or []
    return any((condition["type"], condition["status"]) == ("Ready", "True") for condition in conditions)


def mark(raw: Json, termination_taints: Collection[str], drain_taints: Collection[str]) -> Mark | None:
    spec = raw.get("spec", {})
    taints = [taint["key"] for taint in spec.get("taints") or []]
    if key := next((key for key in taints if key in termination_taints), None):
        return Mark("TerminationNotice", f"is about to end, as its taint {key} says")
    if quarantine.is_tainted(raw):
        why = quarantine.recorded(raw).message[:_PHRASE_CHARACTERS]
        return Mark("Quarantined", f"is quarantined ({why})" if why else "is quarantined")
    if spec.get("unschedulable"):
        return Mark("Cordoned", "is cordoned")
    key = next((key for key in taints if key in drain_taints), None)
    return Mark("Cordoned", f"has the taint {key}") if key else None


def waiting(status: Json) -> tuple[str, str]:
    for condition in status.get("conditions", []):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return condition.get("reason", "Unschedulable"), condition.get("message", "")
    for container in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
        state = container["state"].get("waiting", {})
        if state.get("reason") and state["reason"] not in _ORDINARY_WAITS:
            return state["reason"], state.get("message", "")
    return "", ""


def _ending(status: Json, trainer: Json) -> Ending | None:
    if status.get("phase") == "Failed" and status.get("reason"):
        return Ending("rejected", f"was ended by the kubelet ({status['reason']}): {status.get('message', '')}")
    if ended := trainer.get("terminated"):
        if ended.get("reason") == "OOMKilled":
            return Ending("oom", "ran out of memory")
        return Ending("exited", _exit_message("its trainer container", ended))
    if status.get("phase") not in ("Succeeded", "Failed"):
        return None
    for container in status.get("initContainerStatuses", []):
        if (ended := container["state"].get("terminated")) and ended["exitCode"]:
            return Ending("exited", _exit_message(f"its init container {container['name']}", ended))
    return Ending("exited", "has ended")


def _exit_message(what: str, ended: Json) -> str:
    detail = ended.get("message", "").strip()[-_DETAIL_CHARACTERS:]
    if ended.get("reason") == "StartError":
        hint = ". The image needs python3, 3.10 or newer, on its PATH" if '"python' in detail else ""
        return f"could not start {what}: {detail}{hint}"
    return f"has ended: {what} exited with code {ended['exitCode']}\n{detail}"
