apiVersion: v1
kind: Pod
metadata: {name: db}
spec:
  initContainers:
    - {name: setup, resources: {limits: {cpu: 1, memory: 1Gi}}}
    - {name: proxy, restartPolicy: Always, resources: {limits: {cpu: 100m, memory: 64Mi}}}
  containers:
    - {name: app, resources: {limits: {cpu: 2, memory: 1Gi}}}
---
apiVersion: v1
kind: Pod
metadata: {name: web}
spec:
  containers:
    - {name: app, resources: {limits: {cpu: 500m, memory: 1Gi}}}
---
type: MODIFIED
object: {kind: Pod, metadata: {name: web}, spec: {containers: [{name: app, resources: {limits: {cpu: 600m, memory: 1Gi}}}]}}
---
type: DELETED
object: {kind: Pod, metadata: {name: db}, spec: {containers: [{name: app, resources: {limits: {cpu: 2, memory: 1Gi}}}]}}
---
apiVersion: v1
kind: Pod
metadata: {name: big}
spec:
  containers:
    - {name: app, resources: {limits: {cpu: 5, memory: 1Gi}}}
