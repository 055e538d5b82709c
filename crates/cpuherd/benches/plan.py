#!/usr/bin/env python3
"""Time `cpuherd plan` on a long watch stream, against Python reading and rewriting the same JSON.

    crates/cpuherd/benches/plan.py target/release/cpuherd

Prints each ratio of CPU times, and exits 1 if plan is the slower in any.
"""
import json
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Iterator

Json = dict[str, Any]

EVENTS = 20_000
RUNS = 5
# The most pods at once. With the second, the node is often full and refuses.
LOADS = {"roomy": 35, "crowded": 90}
SETTINGS: dict[str, Json] = {
    "static": {},
    "restricted, by L3": {
        "topologyManagerPolicy": "restricted",
        "cpuManagerPolicyOptions": {"prefer-align-cpus-by-uncorecache": "true"},
    },
    "single node, Static memory": {
        "topologyManagerPolicy": "single-numa-node",
        "memoryManagerPolicy": "Static",
        "reservedMemory": [{"numaNode": 0, "limits": {"memory": "100Mi"}}],
    },
}
REWRITE = "import json, sys; print(json.dumps([json.loads(line) for line in open(sys.argv[1])]))"


def machine() -> Json:
    """384 CPUs: two sockets of 96 cores, with eight cores to an L3."""
    cpus = [
        {"cpu": cpu, "core": cpu % 96, "socket": cpu % 192 // 96, "numa": cpu % 192 // 96,
         "l3": cpu % 192 // 8, "online": True}
        for cpu in range(384)
    ]
    return {"cpus": cpus, "numa": [{"id": node, "memoryBytes": 384 << 30} for node in range(2)]}


def events(most_pods: int) -> Iterator[Json]:
    chance = random.Random(1)
    pods: list[Json] = []
    for number in range(EVENTS):
        if len(pods) > most_pods or (pods and chance.random() < 0.3):
            yield {"type": "DELETED", "object": pods.pop(chance.randrange(len(pods)))}
            continue
        sizes = chance.choices(["500m", "1", "2", "4", "8", "16"], k=chance.choice([1, 1, 2]))
        amounts = [{"cpu": cpu, "memory": "1Gi"} for cpu in sizes]
        containers = [
            {"name": f"c{at}", "resources": {"requests": amount, "limits": amount}}
            for at, amount in enumerate(amounts)
        ]
        metadata = {"name": f"p{number}", "namespace": "default"}
        pods.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": containers}})
        yield {"type": "ADDED", "object": pods[-1]}


def seconds(*command: str | Path) -> float:
    """The least CPU time of a few runs, which other work on the machine disturbs the least."""
    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    times = []
    for _ in range(RUNS):
        before = used()
        status = subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode
        if status not in (0, 1):
            sys.exit(f"{command[0]} failed with status {status}")
        times.append(used() - before)
    return min(times)


def main(binary: str, folder: Path) -> int:
    topology, config, stream = (folder / name for name in ("machine.json", "config.json", "events.json"))
    topology.write_text(json.dumps(machine()))
    worst = 0.0
    for load, most_pods in LOADS.items():
        stream.write_text("".join(json.dumps(event) + "\n" for event in events(most_pods)))
        python = seconds(sys.executable, "-c", REWRITE, stream)
        print(f"{load}: Python takes {python:.2f} s")
        for name, extra in SETTINGS.items():
            base = {"kind": "KubeletConfiguration", "cpuManagerPolicy": "static", "reservedSystemCPUs": "0,192"}
            config.write_text(json.dumps(base | extra))
            plan = (binary, "plan", "-o", "json", "--topology", topology, "--config", config, stream)
            ratios = {kind: seconds(*plan, "--placement", kind) / python for kind in ("native", "kubelet")}
            print(f"  {name:28}", *(f"{kind} {ratio:.2f} " for kind, ratio in ratios.items()))
            worst = max(worst, *ratios.values())
    return int(worst > 1)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(sys.argv[1], Path(scratch)))
