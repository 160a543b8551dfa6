# Half of a card's memory and compute.
apiVersion: v1
kind: Pod
metadata:
  name: trainer
  annotations:
    gpuslice.dev/gpu: "0.5"
spec:
  containers:
  - name: main
    image: localhost/gpuload
    imagePullPolicy: IfNotPresent
    args: [--memory, 6Gi, --busy, "40"]
