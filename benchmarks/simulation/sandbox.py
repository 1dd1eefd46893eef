"""Does the simulator predict a real run? Each of two runs has a sandbox of its own.

The first measures the phases of a recovery. The second is another job, whose nodes lose power at other times.
`shunter simulate` is given the first run's times and the second's faults, and nothing else of the second.
"""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.recovery._cluster import sandbox_with_shunter
from benchmarks.recovery._timeline import RANKS, Marks
from benchmarks.report import Result
from e2e.driver import Driver, manifest
from shunter_sandbox import Layout
from shunter_simulator.reliability import DAY

SCRIPT = Path(__file__).with_name("_scripts") / "paced.py"
COMPUTE_SECONDS = 0.5
# When the node of each slot loses power, in seconds from the start of training. The last figure is the run's end.
MEASURED = ({0: 4.0, 1: 16.3, 2: 28.7, 3: 41.1}, 47.0)
PREDICTED = ({2: 6.4, 0: 21.9, 3: 34.2, 1: 52.6}, 60.0)
_NEVER = "1000d"


@dataclass(frozen=True)
class Run:
    document: dict
    nodes: str
    marks: Marks
    began: float
    seconds: float
    faults: dict[str, float]
    noticed: list[float]
    new_pods: list[float]
    steps: float
    """Those that were done and kept when the time was up, with the part of the one under way."""


def run() -> list[Result]:
    with sandbox_with_shunter(Layout()) as sandbox:
        times = _phases(_train(Driver(sandbox, "measured"), *MEASURED))
    with sandbox_with_shunter(Layout()) as sandbox:
        real = _train(Driver(sandbox, "predicted"), *PREDICTED)
        steps, own = real.steps, _phases(real)
    simulated = _simulate(real, times)
    if simulated["stops"] != len(real.faults):
        raise RuntimeError(f"{len(real.faults)} faults stopped the simulated job {simulated['stops']} times")
    predicted_steps = simulated["effectiveTrainingTime"] * real.seconds / times["step"]
    predicted_loss, loss = (1 - simulated["effectiveTrainingTime"]) * real.seconds, real.seconds - steps * own["step"]
    faults = f"in {real.seconds:g} s with {len(real.faults)} dead nodes"
    return [
        Result(
            "sandbox: steps, simulated over real",
            predicted_steps / steps,
            1.1,
            0.9,
            f"{predicted_steps:.1f} against {steps:.1f}, {faults}",
        ),
        Result(
            "sandbox: time lost, simulated over real",
            predicted_loss / loss,
            1.1,
            0.9,
            f"{predicted_loss:.1f} s against {loss:.1f} s",
        ),
    ]


def _train(cluster: Driver, plan: dict[int, float], seconds: float) -> Run:
    nodes, marks = cluster.sandbox.kubectl("get", "nodes,fabrics", "--output=json"), Marks(cluster.shared)
    command = "python", f"/script/{SCRIPT.name}", "/shared", str(COMPUTE_SECONDS)
    document = manifest("job", *command, launch="PerGPU", parallelism={"data": RANKS}, standby={"hot": 1})
    job = cluster.submit(document, SCRIPT)
    began = max(times[0] for times in marks.wait("restored").values())
    workers, faults, new_pods = job.status["roster"]["nodes"], {}, []
    for slot, due in plan.items():
        time.sleep(max(began + due - time.time(), 0))
        faults[workers[slot]] = time.time()
        cluster.power_off(workers[slot])
        job.wait(lambda status: status.get("recoveryCount", 0) >= len(faults), phase="Running")
        replaced = datetime.fromisoformat(job.status["recoveries"][-1]["time"]).timestamp()
        if len(faults) < len(plan):  # the last leaves no node for another standby
            job.wait(standbys="1/1")
            new_pods.append(time.time() - replaced)
    time.sleep(max(began + seconds + 1 - time.time(), 0))
    noticed = [datetime.fromisoformat(one["time"]).timestamp() for one in job.status["recoveries"]]
    if len(noticed) != len(faults):
        raise RuntimeError(f"{len(faults)} faults led to these recoveries: {job.status['recoveries']}")
    done = [line.split() for line in (cluster.shared / "marks").read_text().splitlines() if line.startswith("step-")]
    steps = np.interp(began + seconds, [float(one[2]) for one in done], [int(one[0][5:]) + 1 for one in done])
    return Run(document, nodes, marks, began, seconds, faults, noticed, new_pods, float(steps))


def _phases(real: Run) -> dict[str, float]:
    """What a first step takes beyond any other counts as part of the restart."""
    steps = pairwise(real.marks.since("stepped", real.began)["0"])
    step = fmean(end - start for start, end in steps if not any(start < seen < end for seen in real.noticed))
    faults = zip(real.faults.values(), real.noticed, strict=True)
    timelines = [replace(real.marks.timeline(seen, seen, None), detection=seen - fault) for fault, seen in faults]
    print(*timelines, sep="\n")
    phases = {
        "step": step,
        "detect": fmean(one.detection for one in timelines),
        "restart": fmean(one.restart + one.first_step - step for one in timelines),
        "peerCopy": fmean(one.transfer for one in timelines),
        "newPod": fmean(real.new_pods),
    }
    print(", ".join(f"{name} {seconds:.3f} s" for name, seconds in phases.items()), flush=True)
    return phases


def _simulate(real: Run, times: dict[str, float]) -> dict:
    """The measured step includes its snapshot, and the job writes no checkpoint."""
    start = times["newPod"] + times["restart"]
    faults = [f"{node},{(start + when - real.began) / DAY:.12f},fault_start" for node, when in real.faults.items()]
    files = {
        "job.json": json.dumps(real.document),
        "nodes.json": real.nodes,
        "times.json": json.dumps({"version": 1, "measured": times, "assumed": {"snapshotStall": 0}}),
        "faults.csv": "\n".join(["node_id,event_time,event_type", *faults]),
    }
    options = (
        f"job.json --cluster nodes.json --times times.json --faults faults.csv --checkpoint-every {_NEVER} "
        f"--days {(start + real.seconds) / DAY:.12f} --policy peerMemory --placement shunter -o json"
    )
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        command = [sys.executable, "-m", "shunter_cli", "simulate", *options.split()]
        return json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)["runs"][0]
