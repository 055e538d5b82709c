cpuManagerPolicy: Static
memoryManagerPolicy: Static
systemReserved: {memory: 1Gi}
reservedMemory: [{numaNode: 0, limits: {memory: 1Gi}}]
