# Every key. The other files have the values that cannot stand beside these.
kind: CpuherdConfiguration
cpuManagerPolicy: static
cpuManagerPolicyOptions: {full-pcpus-only: "true", distribute-cpus-across-numa: "true", align-by-socket: "true", strict-cpu-reservation: "true"}
reservedSystemCPUs: "0-1"
cpuCFSQuota: false
cpuCFSQuotaPeriod: 50ms
topologyManagerPolicy: restricted
topologyManagerScope: pod
topologyManagerPolicyOptions: {prefer-closest-numa-nodes: "true", max-allowable-numa-nodes: "16"}
memoryManagerPolicy: Static
reservedMemory: [{numaNode: 0, limits: {memory: 1Gi}}]
memorySwap: {swapBehavior: LimitedSwap}
singleProcessOOMKill: true
kubeReserved: {cpu: 500m, memory: 256Mi, pid: "100"}
systemReserved: {cpu: 500m, memory: 512Mi, pid: "200"}
evictionHard: {memory.available: 256Mi}
qosReserved: {memory: 50%}
enforceNodeAllocatable: [pods, system-reserved, kube-reserved]
systemReservedCgroup: /system.slice
kubeReservedCgroup: /kube.slice
cgroupsPerQOS: true
cgroupDriver: systemd
cgroupRoot: /node.slice
maxPods: 200
podsPerCore: 20
podPidsLimit: 1000
featureGates: {CPUManagerPolicyAlphaOptions: true}
isolation: full
kubernetes: {mode: observe, whenUnplaceable: share, annotationNamespaces: [shop]}
