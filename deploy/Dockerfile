# One image for Dataflow's workers and for the Flex Template's launcher. See README.md.
FROM apache/beam_python3.11_sdk:2.79.0

COPY --from=gcr.io/dataflow-templates-base/python311-template-launcher-base:20230622_RC00 \
    /opt/google/dataflow/python_template_launcher /opt/google/dataflow/python_template_launcher

COPY . /fedbeam
# The lock file sets the versions, so that a round here can be replayed in a checkout's .venv.
RUN pip install --no-cache-dir --constraint /fedbeam/lock/current.txt "/fedbeam[dataflow]"

ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/fedbeam/deploy/launch.py
