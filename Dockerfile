# The gateway, for the kuberay and attached back ends. It holds no Ray, so it starts no local clusters.
ARG BASE=python:3.12-slim

FROM $BASE AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --constraint requirements.lock '.[kubernetes,postgres,otel]'

FROM $BASE
# It runs under any uid that is in group 0, as on OpenShift.
RUN mkdir -m 770 /data && chown 1000:0 /data
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH HOME=/data RAYGATE_HOME=/data
USER 1000
EXPOSE 8266
ENTRYPOINT ["raygate"]
CMD ["server", "--host", "0.0.0.0"]
