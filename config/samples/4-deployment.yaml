# A manifest that knows nothing of gpuslice. The policy gives it its share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inference
spec:
  replicas: 2
  selector:
    matchLabels: {app: inference}
  template:
    metadata:
      labels: {app: inference}
    spec:
      containers:
      - name: server
        image: localhost/gpuload
        imagePullPolicy: IfNotPresent
        args: [--memory, 3Gi, --busy, "20"]
        resources:
          limits:
            nvidia.com/gpu: 1
      - name: log-shipper
        image: localhost/pause
        imagePullPolicy: IfNotPresent
