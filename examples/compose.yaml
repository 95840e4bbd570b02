# A full replica and an authentication-only one, on PostgreSQL, your S3 bucket and Dask.
# docs/how-to/deploy.md says what to put in tls/ and in the environment.
x-replica: &replica
  restart: unless-stopped
  depends_on:
    postgres:
      condition: service_healthy
  environment:
    MEFA_DATABASE: postgresql://mefa@postgres/mefa
    PGPASSWORD: ${POSTGRES_PASSWORD:?} # in the URL it would need escaping
    MEFA_FILES: ${MEFA_FILES:?an s3://BUCKET/PREFIX URL}
    MEFA_DASK: tcp://scheduler:8786
    MEFA_TLS_CERTIFICATE: /tls/server.pem
    MEFA_TLS_KEY: /tls/server.key
    MEFA_CA: /tls/ca.pem # for the health check
    AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?}
    AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?}
    AWS_SESSION_TOKEN: # these two are passed on if they are set
    AWS_ENDPOINT_URL:
    AWS_DEFAULT_REGION: ${AWS_DEFAULT_REGION:-us-east-1}
  volumes:
    - ./tls:/tls:ro

x-dask: &dask
  build: { context: .., target: server }
  entrypoint: [dask]
  restart: unless-stopped
  healthcheck: { disable: true }
  networks: [training] # Dask trusts whoever can reach it

services:
  mefa:
    <<: *replica
    build: { context: .., target: server }
    networks: [default, training]
    ports: ["50051:50051"]
  authentication:
    <<: *replica
    build: { context: .., target: authentication }
    ports: ["50052:50051"]
  scheduler:
    <<: *dask
    command: [scheduler, --no-dashboard]
  worker:
    <<: *dask
    # By default a worker with one thread is killed at the machine's memory over its cores.
    command: worker tcp://scheduler:8786 --nthreads 1 --nworkers 2 --memory-limit 0 --no-dashboard
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: mefa
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, mefa]
      interval: 5s
    volumes:
      - catalogue:/var/lib/postgresql/data

networks:
  training: { internal: true }

volumes:
  catalogue:
