cpuManagerPolicyOptions: {distribute-cpus-across-cores: "true"}
topologyManagerPolicy: best-effort
topologyManagerScope: container
memoryManagerPolicy: None
memorySwap: {swapBehavior: NoSwap}
evictionHard: {memory.available: 12.5%}
enforceNodeAllocatable: [system-reserved-compressible, kube-reserved-compressible]
systemReservedCgroup: /system.slice
kubeReservedCgroup: /kube.slice
cgroupsPerQOS: false
cgroupDriver: cgroupfs
isolation: host
kubernetes: {mode: unpin, whenUnplaceable: fail, annotationNamespaces: ["*"]}
