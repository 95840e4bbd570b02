# A server and its monitor runners. docs/how-to/deploy.md lists the Secrets to create first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: mefa
resources:
  - namespace.yaml
  - server.yaml
  - runner.yaml
configMapGenerator: # The name includes a hash of the file, so an edit restarts the runners.
  - name: mefa-fleet
    files: [fleet.toml]
images: # Build the Dockerfile's two targets, and push them to your registry.
  - name: mefa-server
    newName: registry.example.com/mefa-server
    newTag: "0.2.0"
  - name: mefa-authentication
    newName: registry.example.com/mefa-authentication
    newTag: "0.2.0"
