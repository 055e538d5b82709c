apiVersion: v1
kind: Pod
metadata: {name: web}
spec:
  containers:
    - name: app
      resources:
        limit:
          cpu: 2
        requests:
          memory: 1GB
