"""A moto server on loopback, with what moto lacks: a spot market, prices and scaling activities.

Replies made here are checked against botocore's models, and come one item to a page.
"""

import functools
import json
import logging
import re
import threading
import time
from datetime import UTC, datetime, timedelta

import boto3
from botocore.loaders import create_loader
from botocore.validate import validate_parameters
from moto.autoscaling.models import FakeAutoScalingGroup, autoscaling_backends
from moto.core import DEFAULT_ACCOUNT_ID
from moto.core.base_backend import BackendDict
from moto.core.serialize import get_serializer_class
from moto.core.utils import get_service_model
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import make_server
from werkzeug.test import EnvironBuilder

from tests.end_to_end.deployment import ROOT

REGION, ZONES, TYPE = "us-east-1", ["us-east-1a", "us-east-1b"], "m5.large"
IMAGE = "ami-12c6146b"

_shared_loader = functools.cache(create_loader)  # Reading the models is most of a test's time.
_APP = DomainDispatcherApplication(create_backend_app)


class Aws:
    def __init__(self, monkeypatch):
        self.clock = time.time_ns
        self.has_spot = True
        self.on_demand = {TYPE: "0.1000000000"}
        self.quotes = [(TYPE, zone, "0.030000", 5) for zone in ZONES]  # The last is minutes ago.
        self.calls = []  # The service's, each an IAM action and its parameters.
        self.refusals = []  # Error codes, for the next of those.
        self.launched = []
        self.refreshes = []  # The statuses of every group's instance refreshes, newest first.
        self.denied = set()  # IAM actions.
        self._activities = []
        self._turn = threading.RLock()
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": self.url,
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
        monkeypatch.delenv("AWS_PROFILE", raising=False)
        monkeypatch.setattr("botocore.session.create_loader", _shared_loader)
        self._mend_moto(monkeypatch)
        session = boto3.Session(region_name=REGION)
        self.autoscaling, self.ec2, self.sqs, self.events = (
            session.client(name, endpoint_url=self.url)
            for name in ("autoscaling", "ec2", "sqs", "events")
        )
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        BackendDict.reset()

    @property
    def _backend(self):
        return autoscaling_backends[DEFAULT_ACCOUNT_ID][REGION]

    # Setting up, and looking

    def template(self, name="workers", **data):
        data = {"ImageId": IMAGE, "InstanceType": TYPE, **data}
        made = self.ec2.create_launch_template(LaunchTemplateName=name, LaunchTemplateData=data)
        return {
            "LaunchTemplateId": made["LaunchTemplate"]["LaunchTemplateId"],
            "Version": "$Latest",
        }

    def add_group(self, name="workers", size=0, **fields):
        if not {"LaunchTemplate", "LaunchConfigurationName", "MixedInstancesPolicy"} & {*fields}:
            fields["LaunchTemplate"] = self.template(name)
        fields = {"MinSize": size, "MaxSize": size, "AvailabilityZones": ZONES, **fields}
        self.autoscaling.create_auto_scaling_group(AutoScalingGroupName=name, **fields)

    def group(self, name="workers"):
        reply = self.autoscaling.describe_auto_scaling_groups(AutoScalingGroupNames=[name])
        return reply["AutoScalingGroups"][0]

    def instances(self, name="workers"):
        """moto's own objects."""
        return [state.instance for state in self._backend.autoscaling_groups[name].instance_states]

    def queue(self):
        """One that EventBridge fills, by the rule that the manual gives."""
        url = self.sqs.create_queue(QueueName="spot-notices")["QueueUrl"]
        arn = f"arn:aws:sqs:{REGION}:{DEFAULT_ACCOUNT_ID}:spot-notices"
        self.events.put_rule(Name="spot", EventPattern=json.dumps(manual_json("detail-type")))
        self.events.put_targets(Rule="spot", Targets=[{"Id": "queue", "Arn": arn}])
        return url

    def announce(self, kind, instance):
        detail = json.dumps({"instance-id": instance.id, "instance-action": "terminate"})
        entry = {"Source": "aws.ec2", "DetailType": kind, "Detail": detail, "Time": self._now()}
        assert not self.events.put_events(Entries=[entry])["FailedEntryCount"]

    def describe_as(self, group):
        """For fields that moto does not keep."""
        self._on_DescribeAutoScalingGroups = lambda _: {"AutoScalingGroups": [group]}

    def retry_launches(self):
        with self._turn:
            for group in self._backend.autoscaling_groups.values():
                if len(group.instance_states) < group.desired_capacity:
                    group.set_desired_capacity(group.desired_capacity)

    # Groups

    def _mend_moto(self, monkeypatch):
        launch, update = (
            FakeAutoScalingGroup.replace_autoscaling_group_instances,
            FakeAutoScalingGroup.update,
        )

        def launch_in_market(group, count, tags):
            is_spot, zones = _wants_spot(group), group.availability_zones
            if is_spot and not self.has_spot:
                self._note_failure(group)
                return
            for _ in range(count):
                taken = [state.instance.placement.zone for state in group.instance_states]
                group.availability_zones = [min(zones, key=taken.count)]
                launch(group, 1, tags)
                instance = group.instance_states[-1].instance
                instance.lifecycle = "spot" if is_spot else None
                instance.launch_time = self._now().replace(tzinfo=None)
                self.launched.append(instance)
            group.availability_zones = zones

        def update_keeping_policy(group, **fields):
            """moto forgets the policy on any update that does not repeat it."""
            policy = group.mixed_instances_policy
            update(group, **fields)
            group.mixed_instances_policy = group.mixed_instances_policy or policy

        monkeypatch.setattr(
            FakeAutoScalingGroup, "replace_autoscaling_group_instances", launch_in_market
        )
        monkeypatch.setattr(FakeAutoScalingGroup, "update", update_keeping_policy)

    def _note_failure(self, group):
        reason = "There is no Spot capacity available that matches your request."
        activity = {
            "ActivityId": str(len(self._activities)),
            "AutoScalingGroupName": group.name,
            "Description": f"Launching a new EC2 instance.  Status Reason: {reason}",
            "Cause": "an instance was started in response to a difference in capacity",
            "StartTime": self._now(),
            "StatusCode": "Failed",
            "StatusMessage": reason,
        }
        self._activities = [activity]

    def _now(self):
        return datetime.fromtimestamp(self.clock() // 10**9, UTC)

    # Serving

    def _serve(self, environ, start_response):
        request = Request(environ)
        body = request.get_data()
        if target := request.headers.get("X-Amz-Target"):
            action, asked = target.rpartition(".")[2], json.loads(body)
        else:
            action, asked = request.form["Action"], request.form.to_dict()
        service = re.search(
            r"Credential=testing/\d+/[^/]+/(\w+)/", request.headers["Authorization"]
        )[1]
        if "changeover" in request.user_agent.string:
            self.calls.append((f"{service}:{action}", asked))
            if f"{service}:{action}" in self.denied:
                return _refusal("AccessDenied")(environ, start_response)
            if self.refusals:
                return _refusal(self.refusals.pop(0))(environ, start_response)
        if supplied := getattr(self, f"_on_{action}", None):
            return _reply(service, action, supplied(asked))(environ, start_response)
        body += {
            "DescribeAutoScalingGroups": b"&MaxRecords=1",
            "DescribeInstances": b"&MaxResults=5",
        }.get(action, b"")
        if action == "ReceiveMessage":  # Waiting here would stop a test's virtual time.
            body = json.dumps(asked | {"WaitTimeSeconds": 0}).encode()
        headers = [(key, value) for key, value in request.headers if key != "Content-Length"]
        passed_on = EnvironBuilder(method="POST", headers=headers, data=body).get_environ()
        with self._turn:
            return _APP(passed_on, start_response)

    def _on_DescribeScalingActivities(self, asked):  # noqa: N802
        name = asked["AutoScalingGroupName"]
        return {"Activities": [a for a in self._activities if a["AutoScalingGroupName"] == name]}

    def _on_DescribeInstanceRefreshes(self, _):  # noqa: N802
        return {"InstanceRefreshes": [{"Status": status} for status in self.refreshes]}

    def _on_DescribeSpotPriceHistory(self, asked):  # noqa: N802
        quotes = [
            {
                "InstanceType": name,
                "AvailabilityZone": zone,
                "ProductDescription": "Linux/UNIX",
                "SpotPrice": price,
                "Timestamp": self._now() - timedelta(minutes=age),
            }
            for name, zone, price, age in self.quotes
            if (name, "Linux/UNIX") == (asked["InstanceType.1"], asked["ProductDescription.1"])
        ]
        return _page("SpotPriceHistory", quotes, asked)

    def _on_GetProducts(self, asked):  # noqa: N802
        products = []
        for name, price in self.on_demand.items():
            linux = {
                "instanceType": name,
                "regionCode": REGION,
                "operatingSystem": "Linux",
                "tenancy": "Shared",
                "preInstalledSw": "NA",
                "capacitystatus": "Used",
                "licenseModel": "No License required",
                "marketoption": "OnDemand",
            }
            # Each decoy is cheaper, and is kept out by one filter alone.
            decoys = [(linux | {key: "another"}, "0.001") for key in linux]
            for attributes, dollars in [*decoys, (linux, "0.0000000000"), (linux, price)]:
                if all(attributes[each["Field"]] == each["Value"] for each in asked["Filters"]):
                    rate = {"unit": "Hrs", "pricePerUnit": {"USD": dollars}}
                    terms = {"OnDemand": {"SKU.TERM": {"priceDimensions": {"SKU.TERM.RATE": rate}}}}
                    products.append(
                        json.dumps({"product": {"attributes": attributes}, "terms": terms})
                    )
        return {"FormatVersion": "aws_v1", **_page("PriceList", products, asked)}


def manual_json(key):
    """The JSON block of the manual that has this key."""
    text = (ROOT / "docs/spot.md").read_text()
    blocks = map(json.loads, re.findall(r"```json\n(.*?)```", text, re.DOTALL))
    return next(block for block in blocks if key in block)


def _wants_spot(group):
    if policy := group.mixed_instances_policy:
        return (
            policy.get("InstancesDistribution", {}).get("OnDemandPercentageAboveBaseCapacity") == 0
        )
    if template := group.ec2_launch_template:
        data = template.get_version(group.launch_template_version).data
        return data.get("InstanceMarketOptions", {}).get("MarketType") == "spot"
    return bool(group.launch_config.spot_price)


def _page(key, items, asked):
    at = int(asked.get("NextToken", 0))
    return {key: items[at : at + 1]} | ({"NextToken": str(at + 1)} if items[at + 1 :] else {})


def _reply(service, action, result):
    model = get_service_model(service)
    operation = model.operation_model(action)
    validate_parameters(result, operation.output_shape)
    made = get_serializer_class(service, model.protocol)(operation).serialize(result)
    return Response(made["body"], made["status_code"], dict(made["headers"]))


def _refusal(code):
    error = f"<Error><Code>{code}</Code><Message>as the test asked</Message></Error>"
    return Response(f"<ErrorResponse>{error}</ErrorResponse>", 400)
