# 3Gi of a card's memory, and the compute that the others leave.
apiVersion: v1
kind: Pod
metadata:
  name: notebook
spec:
  containers:
  - name: main
    image: localhost/gpuload
    imagePullPolicy: IfNotPresent
    args: [--memory, 2Gi, --busy, "5"]
    resources:
      limits:
        gpuslice.dev/memory: 3Gi
