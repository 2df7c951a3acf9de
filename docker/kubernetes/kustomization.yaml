apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
images:
  - name: octavo
    newName: octavo # where you pushed the image
    newTag: gpu
