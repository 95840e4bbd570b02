apiVersion: apps/v1
kind: Deployment
metadata:
  name: mefa-runner
spec:
  replicas: 2 # Runners are stateless, and the server gives each round to only one.
  selector:
    matchLabels: { app.kubernetes.io/name: mefa, app.kubernetes.io/component: runner }
  template:
    metadata:
      labels: { app.kubernetes.io/name: mefa, app.kubernetes.io/component: runner }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # They would add variables such as MEFA_PORT to MeFA's settings.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: runner
          image: mefa-authentication
          args: [monitor, /config/fleet.toml, --metrics, "0.0.0.0:9464"]
          env:
            - { name: MEFA_SERVER, value: "mefa:50051" }
            - { name: MEFA_CA, value: /tls/ca.crt }
            - name: MEFA_TOKEN
              valueFrom:
                secretKeyRef: { name: mefa-token, key: token }
            - { name: HOME, value: /tmp }
          envFrom:
            - secretRef: { name: mefa-runner } # the variables in fleet.toml
          ports:
            - { name: metrics, containerPort: 9464 }
          # The metrics are served once fleet.toml is validated, even while the server is down.
          startupProbe:
            httpGet: { path: /metrics, port: metrics }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /metrics, port: metrics }
            periodSeconds: 15
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /metrics, port: metrics }
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: { cpu: 250m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /config, readOnly: true }
            - { name: tls, mountPath: /tls, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: config
          configMap: { name: mefa-fleet }
        - name: tls
          secret:
            secretName: mefa-tls
            items: [{ key: ca.crt, path: ca.crt }] # The server's private key is not mounted.
        - name: tmp
          emptyDir: {}
