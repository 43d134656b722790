FROM apache/airflow:3.4.1
COPY --chown=airflow:root proto /tmp/tailrace/proto
COPY --chown=airflow:root integrations/airflow /tmp/tailrace/integrations/airflow
RUN pip install --no-cache-dir "apache-airflow==${AIRFLOW_VERSION}" /tmp/tailrace/integrations/airflow
