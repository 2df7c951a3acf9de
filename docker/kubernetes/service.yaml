apiVersion: v1
kind: Service
metadata:
  name: octavo
spec:
  selector:
    app: octavo
  ports:
    - name: http
      port: 8000
      targetPort: http
