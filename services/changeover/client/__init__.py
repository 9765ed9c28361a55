"""The typed Python client.

from changeover import api
from changeover.client import Client

with Client.from_environment() as client:
    spec = api.AppSpec(name="web", task=api.TaskSpec(command="exec ./serve $PORT"))
    client.wait_for_app(client.apply(spec), timeout=60)
"""

from changeover.client.client import Client
from changeover.client.waiting import NotDoneError
from changeover.runtime.config.home import SetupError
from changeover.runtime.config.tls import Tls
from changeover.runtime.errors import Code, ServiceError

__all__ = ["Client", "Code", "NotDoneError", "ServiceError", "SetupError", "Tls"]
