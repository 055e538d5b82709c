apiVersion: v1
kind: Pod
metadata: {name: db}
spec:
  containers:
    - {name: app, resources: {limits: {cpu: 4, memory: 1Gi}}}
---
apiVersion: v1
kind: Pod
metadata: {name: web}
spec:
  containers:
    - {name: app, resources: {limits: {cpu: 1500m, memory: 1Gi}}}
---
apiVersion: v1
kind: Pod
metadata: {name: big}
spec:
  containers:
    - {name: app, resources: {limits: {cpu: 26, memory: 1Gi}}}
