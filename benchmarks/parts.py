"""Runs a benchmark: a package whose public modules are its parts, each with a `run()` that returns results."""

import argparse
import importlib
import pkgutil
import signal
import traceback
from types import ModuleType

from benchmarks.report import Result, report


def main(package: ModuleType) -> int:
    """Runs the parts that the command line names, or all. Returns the exit status."""
    known = [module.name for module in pkgutil.iter_modules(package.__path__) if not module.name.startswith("_")]
    parser = argparse.ArgumentParser(prog=f"python -m {package.__name__}", description=package.__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(known))
    parts = parser.parse_args().parts or known
    if unknown := [part for part in parts if part not in known]:
        parser.error(f"no part is named {unknown[0]}. The parts are {', '.join(known)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a part ends the programs that it started
    results: list[Result] = []
    for part in parts:
        print(f"== {part}", flush=True)
        try:
            results += importlib.import_module(f"{package.__name__}.{part}").run()
        except Exception as error:  # noqa: BLE001 - a part that breaks is a miss, and the others still run
            traceback.print_exc()
            results.append(Result(f"{part} ran", 0, at_least=1, detail=str(error)))
    return report(results)
