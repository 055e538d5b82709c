cpuManagerPolicy: none
topologyManagerPolicy: none
evictionHard: {}
mergeDefaultEvictionSettings: true
enforceNodeAllocatable: [none]
isolation: workloads
kubernetes: {mode: enforce}
