"""boto3's clients. It is slow to import and looks for credentials, so both wait for first use."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from changeover.capacity.cloud import CloudError
from changeover.internal.v1.capacity_pb2 import CapacityConfig

if TYPE_CHECKING:
    from boto3 import Session
    from types_boto3_autoscaling import AutoScalingClient
    from types_boto3_ec2 import EC2Client
    from types_boto3_pricing import PricingClient
    from types_boto3_sqs import SQSClient

T = TypeVar("T")

LONG_POLL_SECONDS = 20

_ATTEMPTS = 3
_CONNECT_SECONDS = 5
_READ_SECONDS = 15


class Clients:
    """One boto3 client for each AWS service that is called."""

    def __init__(self, config: CapacityConfig) -> None:
        self._config = config
        self._session: Session | None = None
        self._made: dict[tuple[str, int], Any] = {}
        self._making = threading.Lock()  # Clients may be shared by threads, but a session not.

    @property
    def autoscaling(self) -> "AutoScalingClient":
        client: AutoScalingClient = self._client("autoscaling", self._config.region)
        return client

    @property
    def autoscaling_once(self) -> "AutoScalingClient":
        """For a call that is not safe to repeat, and takes no idempotency token."""
        client: AutoScalingClient = self._client("autoscaling", self._config.region, attempts=1)
        return client

    @property
    def ec2(self) -> "EC2Client":
        client: EC2Client = self._client("ec2", self._config.region)
        return client

    @property
    def sqs(self) -> "SQSClient":
        client: SQSClient = self._client("sqs", self._config.region, LONG_POLL_SECONDS)
        return client

    @property
    def pricing(self) -> "PricingClient":
        """Only a few regions serve it, and each of those has the prices of all."""
        client: PricingClient = self._client("pricing", "us-east-1")
        return client

    def _client(
        self, service: Any, region: str, extra_seconds: int = 0, attempts: int = _ATTEMPTS
    ) -> Any:
        with self._making:
            if (service, attempts) not in self._made:
                import boto3
                from botocore.config import Config

                self._session = self._session or boto3.Session(
                    profile_name=self._config.profile or None, region_name=self._config.region
                )
                if self._session.get_credentials() is None:  # A client would never look again.
                    self._session = None
                    raise CloudError(
                        "found no AWS credentials; set capacity.profile, or give a role"
                    )
                self._made[service, attempts] = self._session.client(
                    service,
                    region_name=region,
                    endpoint_url=self._config.endpoint_url or None,
                    config=Config(
                        retries={"mode": "standard", "total_max_attempts": attempts},
                        connect_timeout=_CONNECT_SECONDS,
                        read_timeout=_READ_SECONDS + extra_seconds,
                        user_agent_extra="changeover",
                    ),
                )
            return self._made[service, attempts]


def translating_errors(work: Callable[[], T]) -> T:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        return work()
    except CloudError:
        raise
    except ClientError as error:
        said = error.response.get("Error", {})
        code, message = said.get("Code", "an error"), said.get("Message", "no reason was given")
        raise CloudError(f"{error.operation_name} failed with {code}: {message}") from None
    except BotoCoreError as error:
        raise CloudError(str(error).replace("\n", " ")) from None
    except Exception as error:  # A reply that is not what AWS sends must fail only its own group.
        raise CloudError(f"cannot make sense of AWS's reply: {error!r:.300}") from error


async def in_thread(work: Callable[[], T]) -> T:
    """One of its own: slow groups would fill a pool, and a long poll would hold up its exit."""
    outcome: Future[T] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=run, name="aws", daemon=True).start()
    return await asyncio.wrap_future(outcome)
