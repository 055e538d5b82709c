#!/usr/bin/env python3
"""Time `cpuherd doctor` on a 1 GB log, against `grep -c -F` of the phrases that it looks for.

    python3 crates/cpuherd/benches/doctor.py target/release/cpuherd

The log is made up, in the form that `journalctl -u kubelet` prints, and needs 1 GB in $TMPDIR.
The exit status is 1 if doctor takes more than 3 times as long as grep.
"""
import json
import random
import string
import time
import uuid
from collections import Counter
from pathlib import Path

import race

SIZE = 1_000_000_000
# What is written again and again. It is larger than the caches of a core.
BLOCK = 20_000_000

POD = 'pod="{namespace}/{pod}"'
# What a busy kubelet says at its default verbosity: how often, the level, the source and the message.
CHATTER = [
    (14, "I", "reconciler_common.go:251", '"operationExecutor.VerifyControllerAttachedVolume started for volume \\"kube-api-access-{tag}\\" (UniqueName: \\"kubernetes.io/projected/{uid}-kube-api-access-{tag}\\") pod \\"{pod}\\" (UID: \\"{uid}\\") " ' + POD),
    (8, "I", "reconciler_common.go:299", '"Volume detached for volume \\"config\\" (UniqueName: \\"kubernetes.io/configmap/{uid}-config\\") on node \\"worker-3\\" DevicePath \\"\\""'),
    (14, "I", "scope.go:117", '"RemoveContainer" containerID="{id}"'),
    (14, "E", "pod_workers.go:1324", '"Error syncing pod, skipping" err="failed to \\"StartContainer\\" for \\"main\\" with CrashLoopBackOff: \\"back-off 5m0s restarting failed container=main pod={pod}_{namespace}({uid})\\"" ' + POD + ' podUID="{uid}"'),
    (10, "I", "kubelet.go:2556", '"SyncLoop (PLEG): event for pod" ' + POD + ' event={{"ID":"{uid}","Type":"ContainerStarted","Data":"{id}"}}'),
    (8, "I", "prober.go:120", '"Probe failed" probeType="Readiness" ' + POD + ' podUID="{uid}" containerName="main" probeResult="failure" output="Get \\"http://10.244.3.{octet}:8080/ready\\": dial tcp 10.244.3.{octet}:8080: connect: connection refused"'),
    (6, "E", "log.go:32", '"ContainerStatus from runtime service failed" err="rpc error: code = NotFound desc = an error occurred when try to find container \\"{id}\\": not found" containerID="{id}"'),
    (5, "I", "kubelet_volumes.go:163", '"Cleaned up orphaned pod volumes dir" podUID="{uid}" path="/var/lib/kubelet/pods/{uid}/volumes"'),
    (5, "E", "dns.go:154", '"Nameserver limits exceeded" err="Nameserver limits were exceeded, some nameservers have been omitted, the applied nameserver line is: 10.0.0.2 10.0.0.3 10.0.0.4"'),
    (4, "I", "cpu_manager.go:410", '"RemoveStaleState: removing container" podUID="{uid}" containerName="main"'),
    (4, "I", "state_mem.go:107", '"Deleted CPUSet assignment" podUID="{uid}" containerName="main"'),
    (4, "I", "memory_manager.go:355", '"RemoveStaleState removing state" podUID="{uid}" containerName="main"'),
    (3, "W", "manager.go:1169", "Failed to process watch event {{EventType:0 Name:/kubepods.slice/kubepods-burstable.slice/cri-containerd-{id}.scope WatchSource:0}}: task {id} not found"),
]
# One line in a hundred is a cause, and so needs a closer look.
REJECTION = (1, "I", "kubelet.go:2420", '"Pod admission denied" podUID="{uid}" ' + POD + ' reason="TopologyAffinityError" message="Resources cannot be allocated with Topology locality"')
EXIT = (0, "E", "kubelet.go:1704", '"Failed to start ContainerManager" err="start cpu manager error: not all reserved cpus: \\"0,2\\" are present in defaultCpuSet: \\"0-1,4-7\\""')

Kind = tuple[int, str, str, str]


def line(kind: Kind, moment: float, chance: random.Random) -> bytes:
    _, level, source, message = kind
    tag = "".join(chance.choices(string.ascii_lowercase + string.digits, k=5))
    message = message.format(
        namespace=chance.choice(["default", "kube-system", "monitoring", "payments"]),
        pod=f"{chance.choice(['api', 'coredns', 'ingest', 'worker'])}-{chance.getrandbits(36):09x}-{tag}",
        tag=tag,
        uid=uuid.UUID(int=chance.getrandbits(128)),
        id=chance.randbytes(32).hex(),
        octet=chance.randrange(2, 255),
    )
    header = time.strftime(f"%b %d %T worker-3 kubelet[1131]: {level}%m%d %T", time.gmtime(moment))
    return f"{header}.{int(moment % 1 * 1e6):06}    1131 {source}] {message}\n".encode()


def write_log(path: Path) -> int:
    """Returns how many rejections it holds. Its last line is an exit."""
    chance, kinds = random.Random(1), [*CHATTER, REJECTION]
    weights = [weight for weight, *_ in kinds]
    block, moment = bytearray(), 1_750_000_000.0
    counts: Counter[Kind] = Counter()
    while len(block) < BLOCK:
        [kind] = chance.choices(kinds, weights)
        moment += chance.expovariate(5)
        block += line(kind, moment, chance)
        counts[kind] += 1
    with path.open("wb") as log:
        log.writelines([block] * (SIZE // BLOCK))
        log.write(line(EXIT, moment + 1, chance))
    return counts[REJECTION] * (SIZE // BLOCK)


def benchmark(binary: str, folder: Path) -> bool:
    log, signatures, root = (folder / name for name in ("kubelet.log", "signatures", "root"))
    root.mkdir()
    listed = race.once((binary, "doctor", "--signatures"))
    race.require(listed.status == 0, "doctor does not list its signatures")
    signatures.write_bytes(listed.output)
    rejections = write_log(log)

    doctor, grep = race.race(
        (binary, "doctor", "-o", "json", "--root", root, "--log", log), ("grep", "-c", "-F", "-f", signatures, log)
    )
    race.require(doctor.status == 1, f"doctor exits {doctor.status}")
    found = {one["code"]: one for one in json.loads(doctor.output)["findings"] if one["severity"] != "info"}
    race.require(list(found) == ["cpu-reservation-changed", "topology-affinity-rejected"], f"it finds {list(found)}")
    [evidence] = found["topology-affinity-rejected"]["evidence"]
    race.require(evidence.startswith(f"log, {rejections} times"), evidence)
    race.require(int(grep.output) == rejections + 1, f"grep counts {int(grep.output)} lines")

    print(f"{len(listed.output.splitlines())} signatures, on {rejections + 1} lines of {log.stat().st_size} bytes")
    return race.report("doctor on a 1 GB log", doctor.seconds, "grep -c -F", grep.seconds, limit=3)


if __name__ == "__main__":
    race.main(benchmark, __doc__)
