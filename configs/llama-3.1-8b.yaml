# A shared server on one GPU. The model is gated, so set HF_TOKEN.
# It listens on every interface, so set OCTAVO_API_KEY too.
model: meta-llama/Llama-3.1-8B-Instruct
served-model-name: llama-3.1-8b
host: 0.0.0.0
port: 8000
max-num-queued-reqs: 2048
shutdown-timeout: 25
