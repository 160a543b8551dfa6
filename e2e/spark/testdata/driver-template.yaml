# The sandbox has only its GPU node, so a driver without a GPU has to be let onto it.
apiVersion: v1
kind: Pod
spec:
  tolerations: [{operator: Exists}]
