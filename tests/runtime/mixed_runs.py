"""Running mixed.py on a pool, and reading what it prints."""

from pathlib import Path

SCRIPT = Path(__file__).with_name("mixed.py")
RELEASED = Path(__file__).with_name("checkpoints-1")
STEPS = 12
FOR_EVER = 10**9


def shown(pool):
    """By steps done (or "restored"), for each rank of the last generation: the digests of the whole state, of its
    torch and Python generators, and of a buffer that is its own."""
    rows = {}
    for rank in range(sum(pod.processes for pod in pool.workers)):
        for when, *digests in (line.split() for line in pool.output(rank).splitlines() if line[0] != "["):
            rows.setdefault(int(when) if when.isdecimal() else when, []).append(tuple(digests))
    return rows


def whole_state(rows):
    (digest,) = {row[0] for row in rows}
    return digest


def flip_a_bit(file, at=0):
    with file.open("r+b") as memory:
        memory.seek(at)
        byte = memory.read(1)[0]
        memory.seek(at)
        memory.write(bytes([byte ^ 1]))


def pause(pool, **orders):
    """Let a generation that is held go on, and stop it at a step boundary. Returns the steps done."""
    pool.wait_until_held()
    pool.tell(pause=True, **orders)
    pool.release()
    steps = pool.wait(lambda: next((report.step for report in pool.reports if report.paused), None))
    pool.halt()
    return steps
