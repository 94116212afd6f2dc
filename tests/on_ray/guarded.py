"""Runs a program under network_guard.c, which records and stops what is aimed at another host.

The settings of isolated.sh stay in force, so that even a faulty start sends no probe. Ray probes
when it fails to open ray_bootstrap_config.yaml, so a program that opens this file would have probed
on a user's machine. Each such opening is recorded too.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from isolation import require_isolation

import rollout_engine

HERE = Path(__file__).parent
# Every program begins with this, and so ends at once if the guard is not in force.
PRELUDE = """
import errno, json, os, socket, time, psutil
with socket.create_server(("127.0.0.2", 0)) as server, socket.socket() as client:
    assert client.connect_ex(server.getsockname()) == errno.ENETUNREACH

def survey():
    time.sleep(5)  # Ray's agents start in the background
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    processes = [p for p in processes if p.status() != psutil.STATUS_ZOMBIE]
    assert all(any("network_guard" in m.path for m in p.memory_maps()) for p in processes)
    sockets = [s for p in processes for s in p.net_connections() if s.status == "LISTEN"]
    return sorted({s.laddr.ip.removeprefix("::ffff:") for s in sockets})

def report(**facts):
    print("REPORT", json.dumps(facts))
"""
SITECUSTOMIZE = """
import os, sys

def record(event, arguments):
    if event == "open" and str(arguments[0]).endswith("ray_bootstrap_config.yaml"):
        with open(os.environ["PROBE_LOG"], "a") as log:
            print(os.path.basename(sys.argv[0]), file=log)

sys.addaudithook(record)
"""


class Machine:
    def __init__(self, folder):
        require_isolation()
        self.home, self._log = folder / "home", folder / "refused"
        self.home.mkdir()
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self._probes = folder / "probes"
        self._probes.touch()
        (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
        guard = folder / "network_guard.so"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", guard, HERE / "network_guard.c", "-ldl"], check=True
        )
        paths = [Path(rollout_engine.__file__).parents[1], HERE.parent, folder]
        paths += filter(None, [os.environ.get("PYTHONPATH")])
        self.environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "HOME": str(self.home),
            "RAY_TMPDIR": str(folder),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "HF_HUB_OFFLINE": "1",
            "PROBE_LOG": str(self._probes),
            "OMP_NUM_THREADS": "1",
            "LD_PRELOAD": str(guard),
            "NETWORK_GUARD_LOG": str(self._log),
        }

    def run(self, program):
        """Returns what the program gave to `report`."""
        done = subprocess.run(
            [sys.executable, "-c", PRELUDE + program],
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stderr
        [line] = [line for line in done.stdout.splitlines() if line.startswith("REPORT ")]
        return json.loads(line.removeprefix("REPORT "))

    def hosts_tried(self):
        hosts = {line.split()[-1] for line in self._log.read_text().splitlines()}
        hosts.remove("127.0.0.2")  # the prelude's, which shows that the log works
        return hosts

    def programs_that_would_probe(self):
        return set(self._probes.read_text().split())
