import subprocess
import sys

import pytest

START_AND_STOP = """
import subprocess, psutil
from router_service.launch.children import killing_new_descendants

with subprocess.Popen("cat", stdin=subprocess.PIPE) as earlier:
    with killing_new_descendants():
        orphan = int(subprocess.check_output("sleep 60 >/dev/null & echo $!", shell=True))
        was_running = psutil.pid_exists(orphan)
    print(was_running, psutil.pid_exists(orphan), earlier.poll())
"""


@pytest.mark.slow
def test_an_orphan_is_killed_and_an_earlier_child_is_not():
    printed = subprocess.check_output([sys.executable, "-c", START_AND_STOP], text=True)
    assert printed.split() == ["True", "False", "None"]
