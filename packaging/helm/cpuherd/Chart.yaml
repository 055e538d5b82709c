apiVersion: v2
name: cpuherd
description: Exclusive CPUs and local memory for pods, beside a stock kubelet
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [cpu-pinning, numa, nri]
