"""Makes actors read experts from a faulty disk. Python runs this if it is on PYTHONPATH.

The folder $FAULTY_DISK has the fault in a file named for an actor's pid, or `all`. Each read that
is begun adds its pid to the file `reads`.
"""

import os
import sys
import time
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path


def fault():
    for name in str(os.getpid()), "all":
        with suppress(FileNotFoundError):
            return Path(os.environ["FAULTY_DISK"], name).read_text()
    return None


def with_faults(read_expert):
    def read(*arguments):
        with Path(os.environ["FAULTY_DISK"], "reads").open("a") as reads:
            print(os.getpid(), file=reads)
        while fault() == "hang":
            time.sleep(0.1)
        if fault() in ("slow", "crash"):
            time.sleep(1)
        if fault() == "crash":
            os._exit(1)
        if fault() == "fail":
            raise OSError("The disk has failed")
        return read_expert(*arguments)

    return read


class ShardFinder:
    def find_spec(self, name, path, target=None):
        if name != "moeray.experts.shard":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_with_faults(module):
            execute(module)
            module.read_expert = with_faults(module.read_expert)

        spec.loader.exec_module = execute_with_faults
        return spec


sys.meta_path.insert(0, ShardFinder())
