"""Every message of the `changeover.v1` API under one name: `api.Task`, `api.AppSpec`."""

from changeover.v1.access_service_pb2 import *
from changeover.v1.alert_service_pb2 import *
from changeover.v1.app_pb2 import *
from changeover.v1.bounce_service_pb2 import *
from changeover.v1.canary_pb2 import *
from changeover.v1.capacity_service_pb2 import *
from changeover.v1.cluster_service_pb2 import *
from changeover.v1.common_pb2 import *
from changeover.v1.driver_pb2 import *
from changeover.v1.event_service_pb2 import *
from changeover.v1.guard_service_pb2 import *
from changeover.v1.guarded_pb2 import *
from changeover.v1.host_pb2 import *
from changeover.v1.maintenance_service_pb2 import *
from changeover.v1.offer_service_pb2 import *
from changeover.v1.one_off_service_pb2 import *
from changeover.v1.policy_pb2 import *
from changeover.v1.rollout_service_pb2 import *
from changeover.v1.sla_service_pb2 import *
from changeover.v1.task_pb2 import *
from changeover.v1.timeline_service_pb2 import *
