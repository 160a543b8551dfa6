# A quarter of a T4 is 3727 MiB. This pod tries to grow to 4Gi, and is refused.
apiVersion: v1
kind: Pod
metadata:
  name: leaky
  annotations:
    gpuslice.dev/gpu: "0.25"
spec:
  restartPolicy: Never
  containers:
  - name: main
    image: localhost/gpuload
    imagePullPolicy: IfNotPresent
    args: [--memory, 1Gi, --grow, 512Mi, --every, 2s, --until, 4Gi, --keep-going, --info]
