# NATS, shf and an endpoint that prints each request. From this directory:
#
#     docker compose up --build
#     docker compose exec shf shf publish greetings hello
name: shf

services:
  nats:
    image: nats:2-alpine
    command: ["--jetstream", "--store_dir", "/data"]
    ports: ["127.0.0.1:4222:4222"]
    volumes: ["nats:/data"]

  shf:
    build: ..
    environment:
      STAN_URL: nats://nats:4222
      SUBSCRIPTION_SUBJECT: greetings
      SUBSCRIPTION_ENDPOINT: http://receiver:8080/greetings
    depends_on: [nats, receiver]
    restart: on-failure
    stop_grace_period: 30s  # longer than shutdown-grace (20s)
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  receiver:
    image: python:3.15-slim
    command: ["python", "/receiver.py", "0.0.0.0", "8080"]
    init: true
    volumes: ["./receiver.py:/receiver.py:ro"]

volumes:
  nats:
