# The gateway, for the kuberay and attached back ends. It holds no Ray, so it starts no local clusters.
FROM python:3.12-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --constraint requirements.lock '.[kubernetes,postgres,otel]'

FROM python:3.12-slim
RUN useradd --uid 1000 --create-home raygate && install -d -o raygate /data
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH RAYGATE_HOME=/data
USER 1000
EXPOSE 8266
ENTRYPOINT ["raygate"]
CMD ["server", "--host", "0.0.0.0"]
