# Each get_tracer() makes a meter, which the stand-in for a missing meter provider keeps in a list.
# After https://github.com/open-telemetry/opentelemetry-python/issues/5016.
# expect: leak needs=opentelemetry-sdk==1.40.0,opentelemetry-api==1.40.0,opentelemetry-semantic-conventions==0.61b0,importlib-metadata==8.7.0 holder=_meters library=opentelemetry
# fixed: opentelemetry-sdk==1.41.0,opentelemetry-api==1.41.0,opentelemetry-semantic-conventions==0.62b0,importlib-metadata==8.7.0
# ruff: noqa: E501
import time

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

trace.set_tracer_provider(TracerProvider(sampler=ALWAYS_OFF))


def handle(request):
    tracer = trace.get_tracer("checkout")  # blame
    span = tracer.start_span("handle")
    reply = {"order": request}
    span.end()
    return reply


end = time.monotonic() + 12
while time.monotonic() < end:
    for request in range(160):
        handle(request)
    time.sleep(0.005)
