#!/usr/bin/env python3
"""Time `cpuherd plan` on a long watch stream, against Python reading and rewriting the same JSON.

    python3 crates/cpuherd/benches/plan.py target/release/cpuherd

Both placements are timed under each load and each set of settings. The last line is for the
slowest of those cases, and the exit status is 1 if Python is faster than it.
"""
import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import race

Json = dict[str, Any]

EVENTS = 20_000
CPUS = 384
RESERVED = {0, 192}
PLACEMENTS = ("native", "kubelet")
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
# Line by line, which is faster for Python than holding the whole stream.
REWRITE = "import json, sys\nfor line in open(sys.argv[1]): print(json.dumps(json.loads(line)))"


def machine() -> Json:
    """384 CPUs: two sockets of 96 cores, with eight cores to an L3."""
    cpus = [
        {"cpu": cpu, "core": cpu % 96, "socket": cpu % 192 // 96, "numa": cpu % 192 // 96,
         "l3": cpu % 192 // 8, "online": True}
        for cpu in range(CPUS)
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


def cpu_list(text: str) -> set[int]:
    ranges = (part.split("-") for part in text.split(","))
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def check(plan: race.Result, stream: list[Json]) -> int:
    """Replays a plan with accounts of its own, and returns how many pods it refused."""
    race.require(plan.status in (0, 1), f"plan exits {plan.status}")
    steps = json.loads(plan.output)["steps"]
    race.require(len(steps) == len(stream), f"{len(steps)} steps")
    pool, refused = set(range(CPUS)), 0
    held: dict[str, set[int]] = {}
    for event, step in zip(stream, steps):
        pod, name = event["object"], event["object"]["metadata"]["name"]
        race.require(step["pod"] == name, f"{step['pod']} stands for {name}")
        if event["type"] == "DELETED":
            pool |= held.pop(name, set())
        elif not step["admitted"]:
            # No pod asks for more than 32 CPUs, so one of the two nodes would have had room.
            race.require(len(pool) < CPUS // 4, f"{name} is refused with {len(pool)} CPUs free")
            refused += 1
        else:
            for container in pod["spec"]["containers"]:
                asked, given = container["resources"]["limits"]["cpu"], step["containers"][container["name"]]
                cpus = cpu_list(given["cpus"]) if given["exclusive"] else set()
                due = int(asked) if asked.isdigit() else 0
                race.require(len(cpus) == due and cpus <= pool - RESERVED, f"{name} gets {given['cpus']}")
                held.setdefault(name, set()).update(cpus)
                pool -= cpus
        race.require(cpu_list(step["sharedCPUs"]) == pool, f"the shared pool after {name}")
    race.require(plan.status == int(refused > 0), f"plan exits {plan.status}")
    return refused


def benchmark(binary: str, folder: Path) -> bool:
    topology, config, file = (folder / name for name in ("machine.json", "config.json", "events.json"))
    topology.write_text(json.dumps(machine()))
    reserved = ",".join(map(str, sorted(RESERVED)))
    base = {"kind": "KubeletConfiguration", "cpuManagerPolicy": "static", "reservedSystemCPUs": reserved}
    plan = (binary, "plan", "-o", "json", "--topology", topology, "--config", config, file, "--placement")
    rewrite = (sys.executable, "-I", "-c", REWRITE, file)
    cases: list[tuple[float, float]] = []
    for load, most_pods in LOADS.items():
        stream = list(events(most_pods))
        file.write_text("".join(json.dumps(event) + "\n" for event in stream))
        for settings, extra in SETTINGS.items():
            config.write_text(json.dumps(base | extra))
            python, *plans = race.race(rewrite, *((*plan, placement) for placement in PLACEMENTS))
            race.require(python.status == 0, "Python fails")
            for placement, ours in zip(PLACEMENTS, plans):
                case = f"{load}; {settings}; {placement}; {check(ours, stream)} refused"
                print(f"{case:62} {ours.seconds:.3f} s, Python {python.seconds:.3f} s", flush=True)
                cases.append((ours.seconds, python.seconds))
    slowest, peer = max(cases, key=lambda case: case[0] / case[1])
    return race.report(f"plan, worst of {len(cases)} cases", slowest, "Python", peer, limit=1)


if __name__ == "__main__":
    race.main(benchmark, __doc__)
