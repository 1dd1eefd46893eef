"""The design's invariants under any order of faults and planned changes, with the real queue behind the operator.

To search for longer, set SHUNTER_EXAMPLES to a number of runs.
"""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from shunter_operator.recovery.world import Ending
from tests.operator.scene import TICK, Scene

NODES = st.sampled_from([f"n{number}" for number in range(6)])
SECONDS = st.sampled_from([TICK, TICK, 1, 1.5, 2, 5, 12])


class Watched(Scene):
    """Checks each decision. The scene itself checks that a slot has one holder, and a pod its reservation."""

    def _decide(self):
        old, pods = self.status, dict(self.pods)
        super()._decide()
        if not old.roster or not old.roster.pods:
            return
        before, after, orders = old.roster, self.roster, self.given
        assert self.status.phase in ("Starting", "Running", "Recovering"), self.message
        assert self.status.reason
        assert (self.status.phase == "Running") <= (not after.halted and all(after.pods))
        assert after.generation - before.generation in (0, 1)
        assert len(set(filter(None, after.pods))) == sum(map(bool, after.pods))
        if after.generation == before.generation and not after.halted:
            assert after.pods == before.pods, "a roster that has been published never changes"
        if len(after.pods) != len(before.pods):
            assert len(after.pods) in self.job.spec.sizes
        elif not self.job.spec.rebalance:
            for name, node, heir in zip(before.pods, before.nodes, after.pods, strict=True):
                assert heir == name or not name or self._may_lose(pods.get(name), node), "survivors keep their slots"
        donors = {donor.pod for donor in before.donors}
        for name in set(filter(None, after.pods)) - set(before.pods) - donors:
            assert pods[name].node not in self.marks, "a standby on a marked node is never promoted"
        needed = {*after.pods, *(donor.pod for donor in after.donors)}
        assert not needed & set(self.decision.delete)
        for name, given in orders.items():
            assert given.handover == (name in needed)
            assert given.action != "run" or (given.generation, after.pods[given.slot]) == (after.generation, name)
        assert self.status.faults.user == 0

    def _may_lose(self, pod, node):
        if not pod or pod.gone_by or pod.ending or pod.name in self._sigterms:
            return True
        return node in self.marks or node in self.dead or pod.name in self.ever_cut_off

    def _schedule(self):
        super()._schedule()
        if self.placement:
            status = self.placement.status
            held = [node for node in status.workers + status.standbys if node]
            assert len(held) == len(set(held))
            assert not status.proposal or len(set(status.proposal.workers) - {""}) == len(status.proposal.workers)


class Job(RuleBasedStateMachine):
    @initialize(
        data=st.sampled_from([4, 4, 3, 2, 1]),
        hot=st.integers(0, 2),
        cold=st.integers(0, 1),
        elastic=st.booleans(),
        rebalance=st.booleans(),
        library=st.sampled_from([True, True, True, False]),
        per_tor=st.sampled_from([2, 3]),
    )
    def start(self, data, hot, cold, elastic, rebalance, library, per_tor):
        self.scene = scene = Watched(
            nodes=6,
            per_tor=per_tor,
            library=library,
            parallelism={"data": data},
            standby={"hot": hot, "cold": cold},
            elastic={"dataSizes": [1, 2, 3, 4, 5], "growAfter": 2} if elastic else None,
            rebalance={"moveAfter": 2} if rebalance else None,
            timeouts={"startup": 120},
            backoffLimit=0,
        )
        scene.step, scene.ever_cut_off = 5, set()
        scene.run(4)
        self.memory_at_stake = False

    @rule(node=NODES, seconds=SECONDS)
    def die(self, node, seconds):
        self.memory_at_stake = True
        self.scene.dead.add(node)
        self.scene.run(seconds)

    @rule(node=NODES, seconds=SECONDS)
    def repair(self, node, seconds):
        self.mend(node)
        self.scene.run(seconds)

    def mend(self, node):
        scene = self.scene
        there = {name for name, pod in scene.pods.items() if pod.node == node}
        for name in there if node in scene.dead else ():
            scene.change_pod(name, ending=Ending("exited", "has ended"), finished=True)
        scene.dead.discard(node)
        scene.marks.pop(node, None)
        scene.muted -= there
        scene.isolated -= there

    @rule(node=NODES, sides=st.sets(st.sampled_from(["muted", "isolated"]), min_size=1), seconds=SECONDS)
    def partition(self, node, sides, seconds):
        for name in (name for name, pod in self.scene.live().items() if pod.node == node):
            self.memory_at_stake = True
            self.scene.ever_cut_off.add(name)
            for side in sides:
                getattr(self.scene, side).add(name)
        self.scene.run(seconds)

    @rule(node=NODES, act=st.sampled_from(["cordon", "give_notice"]), seconds=SECONDS)
    def mark(self, node, act, seconds):
        getattr(self.scene, act)(node).run(seconds)

    @rule(node=NODES, act=st.sampled_from(["drain", "evict", "shut_down"]), seconds=SECONDS)
    def end_pod(self, node, act, seconds):
        """One at a time from a job that trains costs no state. More may, once their grace periods are over."""
        scene = self.scene
        training = all(name in scene.agents and scene.agents[name].report.restored for name in scene.roster.pods)
        alone = not scene._sigterms.keys() & scene.pods.keys()
        self.memory_at_stake |= not (training and alone and len(scene.roster.pods) > 1 and not scene.roster.halted)
        getattr(scene, act)(node).run(seconds)

    @rule(slot=st.integers(0, 4), kind=st.sampled_from(["killed", "network"]), seconds=SECONDS)
    def fail(self, slot, kind, seconds):
        scene, pods = self.scene, self.scene.roster.pods
        agent = scene.agents.get(pods[slot % len(pods)])
        if agent and agent.report.state == "running" and scene.status.faults.unknown < 3:
            scene.fail(slot % len(pods), kind)
        scene.run(seconds)

    @rule(data=st.integers(1, 5), seconds=SECONDS)
    def scale(self, data, seconds):
        self.scene.scale(data).run(seconds)

    @rule(down=st.sampled_from([0, 1, 100]), seconds=SECONDS)
    def restart_operator(self, down, seconds):
        self.memory_at_stake |= down > 20 and bool(self.scene._sigterms.keys() & self.scene.pods.keys())
        self.scene.restart_operator(down)
        self.scene.run(seconds)

    @rule(
        after=st.sampled_from([0, TICK, 1]),
        act=st.sampled_from(["cordon", "drain", "give_notice", "scale"]),
        node=NODES,
    )
    def crash_the_operator_between_recording_and_acting(self, after, act, node):
        scene = self.scene
        if act == "drain":
            self.end_pod(node, act, after)
        else:
            getattr(scene, act)(max(int(node[1]), 1) if act == "scale" else node).run(after)
        scene.operator_acts = False
        scene.run(TICK).operator_acts = True
        scene.restart_operator()

    @rule(seconds=SECONDS)
    def stop_the_scheduler(self, seconds):
        self.scene.scheduler_up = False
        self.scene.run(seconds).scheduler_up = True

    def teardown(self):
        """Once all is mended, the job trains at its full size, holds nothing more than it should, and comes to rest."""
        if not (scene := getattr(self, "scene", None)):
            return
        for node in scene.nodes:
            self.mend(node)
        spec = scene.job.spec
        standbys = min(spec.standby.hot, 6 - spec.slots)

        def at_rest():
            status, granted = scene.status, scene.placement.status
            calm = not (status.avoided or granted.proposal or status.pause or status.roster.donors)
            whole = (status.reason, status.data, len(scene.pods)) == ("Training", spec.slots, spec.slots + standbys)
            return calm and whole

        for _ in range(200):
            if at_rest() and scene.status == scene.run(4).status:
                break
            scene.run(4)
        assert at_rest(), (scene.status.reason, scene.message, scene.placement.status)
        assert self.memory_at_stake or not scene.amnesias


TestJob = Job.TestCase
TestJob.settings = settings(
    max_examples=int(os.environ.get("SHUNTER_EXAMPLES", 40)),
    stateful_step_count=14,
    derandomize="SHUNTER_EXAMPLES" not in os.environ,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
