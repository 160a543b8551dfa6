# Everything here that places a pod or gives it a GPU is a field that the
# operator applies only through its own webhook.
apiVersion: sparkoperator.k8s.io/v1beta2
kind: SparkApplication
metadata:
  name: {{ .Name }}
spec:
  type: Java
  mode: cluster
  sparkVersion: 4.1.2
  image: localhost/spark:latest
  mainClass: Job
  mainApplicationFile: local:///opt/job/job.jar
  arguments: [{{ json .Signal }}]
  sparkConf: {{ json .Conf }}
  driver:
    serviceAccount: spark-operator-spark
    gpu: {name: nvidia.com/gpu, quantity: 1}
    env: [{name: GREETING, value: hello}]
    tolerations: [{key: dedicated, value: spark, effect: NoSchedule}]
    affinity: &host
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
          - matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [sandbox]}]
  executor:
    instances: 2
    gpu: {name: nvidia.com/gpu, quantity: 1}
    env: [{name: GREETING, value: hello}]
    tolerations: [{key: dedicated, value: spark, effect: NoSchedule}]
    affinity: *host
