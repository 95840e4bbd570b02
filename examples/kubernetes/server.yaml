apiVersion: v1
kind: Service
metadata:
  name: mefa
spec:
  selector: { app.kubernetes.io/name: mefa, app.kubernetes.io/component: server }
  ports:
    - { name: grpc-tls, port: 50051, targetPort: grpc, appProtocol: tls }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: mefa
spec:
  serviceName: mefa
  replicas: 1 # More need MEFA_DATABASE and MEFA_FILES, or each would have a separate store.
  selector:
    matchLabels: { app.kubernetes.io/name: mefa, app.kubernetes.io/component: server }
  template:
    metadata:
      labels: { app.kubernetes.io/name: mefa, app.kubernetes.io/component: server }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # They would add variables such as MEFA_PORT to MeFA's settings.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # Otherwise each start makes the store group-writable.
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: server
          image: mefa-server
          args: [serve]
          env:
            - { name: MEFA_STORE, value: /store/mefa } # The volume's root may contain lost+found.
            - { name: MEFA_LISTEN, value: "0.0.0.0:50051" }
            - { name: MEFA_METRICS, value: "0.0.0.0:9464" }
            - { name: MEFA_TLS_CERTIFICATE, value: /tls/tls.crt }
            - { name: MEFA_TLS_KEY, value: /tls/tls.key }
            - { name: MEFA_FIRST_TOKEN_FILE, value: /token/token }
            - { name: MEFA_WORKERS, value: "2" } # The default is the node's number of cores.
            - { name: HF_HOME, value: /store/huggingface }
            - { name: HOME, value: /tmp }
            # The probes use these two.
            - { name: MEFA_SERVER, value: "127.0.0.1:50051" }
            - { name: MEFA_CA, value: /tls/ca.crt }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: metrics, containerPort: 9464 }
          # Kubernetes' own gRPC probe does not support TLS.
          startupProbe: # It allows an hour, because a start may migrate the store.
            exec: { command: [mefa, health] }
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 360
          readinessProbe:
            exec: { command: [mefa, health] }
            periodSeconds: 15
            timeoutSeconds: 10
          livenessProbe: # `mefa health` fails in a storage outage, which a restart does not fix.
            tcpSocket: { port: grpc }
            periodSeconds: 30
            timeoutSeconds: 5
          resources:
            requests: { cpu: "2", memory: 8Gi }
            limits: { memory: 8Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: store, mountPath: /store }
            - { name: tmp, mountPath: /tmp }
            - { name: tls, mountPath: /tls, readOnly: true }
            - { name: token, mountPath: /token, readOnly: true }
      volumes:
        - name: tmp
          emptyDir: {}
        - name: tls
          secret: { secretName: mefa-tls, defaultMode: 0440 }
        - name: token
          secret: { secretName: mefa-token, defaultMode: 0440 }
  volumeClaimTemplates:
    - metadata:
        name: store
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 50Gi }
