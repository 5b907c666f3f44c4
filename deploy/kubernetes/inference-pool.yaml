# The pods of server.yaml as a pool for llm-d's endpoint picker. See docs/kubernetes.md.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: openai-frontend
spec:
  selector:
    matchLabels:
      app: openai-frontend
  targetPorts:
    - number: 9000
  endpointPickerRef:
    name: openai-frontend-epp # the Service of the picker that you installed
    port:
      number: 9002
    failureMode: FailOpen
